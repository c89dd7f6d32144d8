"""Finding the files that `--data` names, and opening them."""

import bz2
import contextlib
import fnmatch
import functools
import gzip
import lzma
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.fs

from raysplit.cluster import compat
from raysplit.core.errors import InputError

FORMATS = {
    ".parquet": "Parquet",
    ".pq": "Parquet",
    ".jsonl": "JSON",
    ".ndjson": "JSON",
    ".json": "JSON",
    ".csv": "CSV",
    ".tsv": "CSV",
    ".txt": "text",
}
_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": functools.partial(pa.CompressedInputStream, compression="zstd"),
    ".lz4": functools.partial(pa.CompressedInputStream, compression="lz4"),
}
_KNOWN = f"{', '.join(FORMATS)}, or one of those followed by {', '.join(_DECOMPRESSORS)}"


@dataclass(frozen=True)
class File:
    filesystem: Any
    path: str
    size: int

    @property
    def compression(self) -> str | None:
        suffix = PurePosixPath(self.path.lower()).suffix
        return suffix if suffix in _DECOMPRESSORS else None

    @property
    def extension(self) -> str:
        return PurePosixPath(self.path.lower().removesuffix(self.compression or "")).suffix

    @property
    def format(self) -> str | None:
        return FORMATS.get(self.extension)

    @contextlib.contextmanager
    def open(self) -> Iterator[tuple[Any, Any]]:
        """The decompressed bytes, and the file under them, whose position says how much has been read."""
        with self.filesystem.open_input_file(self.path) as raw:
            yield (_DECOMPRESSORS[self.compression](raw) if self.compression else raw), raw


def find_files(places: Sequence[str]) -> list[File]:
    """Each place is a file, a folder, a glob or a URI. A file that several name is read once."""
    return list({file.path: file for place in places for file in _find(place)}.values())


def _find(place: str) -> list[File]:
    try:
        if "://" in place:
            filesystem, path = compat.resolve_path(place)
        else:
            filesystem, path = pa.fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(place))
        found = filesystem.get_file_info(path)
        if found.type == pa.fs.FileType.File:
            file = File(filesystem, path, found.size)
            if file.format is None:
                raise InputError(f"The format of {place} cannot be told from its name. End it in {_KNOWN}.")
            return [file]
        is_folder = found.type == pa.fs.FileType.Directory
        listed = _below(filesystem, path) if is_folder else _matching(filesystem, path)
    except InputError:
        raise
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"{place} cannot be read: {error}") from error
    files = [File(filesystem, each.path, each.size) for each in sorted(listed, key=lambda each: each.path)]
    files = [file for file in files if file.format]
    if not files and not is_folder and not listed:
        raise InputError(f"There is no file at {place}. Check the path; a relative one starts from {os.getcwd()}.")
    if not files:
        raise InputError(f"{place} holds no data files. Their names must end in {_KNOWN}.")
    examples = {file.format: file.path for file in files}
    if is_folder and len(examples) > 1:
        raise InputError(
            f"{place} holds files of several formats ({', '.join(examples.values())}), and they may not all be data. "
            f'Choose with a glob, such as "{place.rstrip("/")}/*{files[0].extension}".'
        )
    return files


def _below(filesystem: Any, folder: str, recursive: bool = True) -> list[Any]:
    """Leaves out what tools leave behind, such as .DS_Store and _SUCCESS."""
    entries = filesystem.get_file_info(pa.fs.FileSelector(folder, allow_not_found=True, recursive=recursive))
    return [each for each in entries if each.is_file and not re.search(r"/[._]", each.path[len(folder.rstrip("/")) :])]


def _matching(filesystem: Any, pattern: str) -> list[Any]:
    if not (magic := re.search(r"[*?[]", pattern)):
        return []
    folder = pattern[: magic.start()].rpartition("/")[0]
    deep, depth = "**" in pattern, pattern.count("/")
    return [
        each
        for each in _below(filesystem, folder or "/", recursive=deep or depth > folder.count("/") + 1)
        if fnmatch.fnmatchcase(each.path, pattern.replace("**/", "*")) and (deep or each.path.count("/") == depth)
    ]
