"""Finding the files that a path, a folder, a glob or a URI names, and opening them."""

import bz2
import contextlib
import fnmatch
import functools
import gzip
import lzma
import os
import re
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.fs
import pyzstd

from raysplit.cluster import compat
from raysplit.cluster.remote import reaching, retrying
from raysplit.errors import InputError
from raysplit.files import published
from raysplit.files.ranges import RangeFile
from raysplit.health.logs import logger

FORMATS = {
    ".parquet": "Parquet",
    ".pq": "Parquet",
    ".jsonl": "JSON",
    ".ndjson": "JSON",
    ".json": "JSON",
    ".csv": "CSV",
    ".tsv": "CSV",
    ".txt": "text",
    ".arrow": "Arrow",
    ".feather": "Arrow",
    ".ipc": "Arrow",
}
_open_zstd = functools.partial(pyzstd.ZstdFile, level_or_option={pyzstd.DParameter.windowLogMax: 31})  # for `--long`
_NOT_DATA = re.compile(r"(readme|licen[cs]e|notice)[^/]*$|\.(md|py|sh|ya?ml|lock|crc)$", re.IGNORECASE)
_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
    ".lz4": functools.partial(pa.CompressedInputStream, compression="lz4"),
}
_SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_KNOWN = f"{', '.join(FORMATS)}, or one of those followed by {', '.join(_DECOMPRESSORS)}"


@dataclass(frozen=True)
class File:
    filesystem: Any
    path: str
    size: int
    name: str  # the full path or the URI, by which any node finds it again
    changed_ns: int | None = None  # when, if its store says
    is_table: bool = False  # though its name says text

    @property
    def compression(self) -> str | None:
        suffix = PurePosixPath(self.path.lower()).suffix
        return suffix if suffix in _DECOMPRESSORS else None

    @property
    def extension(self) -> str:
        return PurePosixPath(self.path.lower().removesuffix(self.compression or "")).suffix

    @property
    def format(self) -> str | None:
        return "CSV" if self.is_table else FORMATS.get(self.extension)

    @property
    def is_columnar(self) -> bool:
        return self.format in ("Parquet", "Arrow")

    @property
    def is_over_http(self) -> bool:
        """Whether it is read through fsspec, as on the Hub, where each request is slow and is counted."""
        return isinstance(getattr(self.filesystem, "handler", None), pa.fs.FSSpecHandler)

    @contextlib.contextmanager
    def open(self, in_order: bool = True) -> Iterator[tuple[Any, Any]]:
        """The decompressed bytes, and the file under them, whose position says how much has been read."""
        with reaching(self.name), self._open_raw(in_order or bool(self.compression)) as raw:
            yield (_DECOMPRESSORS[self.compression](raw) if self.compression else raw), raw

    def _open_raw(self, in_order: bool) -> Any:
        if self.is_over_http:
            return RangeFile(self.filesystem.handler.fs, self.path, self.size, in_order)
        return retrying(self.filesystem).open_input_file(self.path)


def find_files(places: Sequence[str], split: str | None = None, subset: str | None = None) -> list[File]:
    """A file that several places name is read once. Of a folder or a glob with several splits, `split` is taken."""
    files = list({file.path: file for place in places for file in _of_place(place, split, subset)}.values())
    by_split = _by_split(files)
    if split == "train" and len(by_split) > 1 and (others := by_split.get("validation") or by_split.get("test")):
        logger.warning("%s is trained on with the other files. If it is for evaluation, leave it out.", others[0].name)
    return files


def _of_place(place: str, split: str | None, subset: str | None) -> list[File]:
    if (names := published.data_files(place, split, subset, is_usual_split=split in (None, *_SPLITS))) is not None:
        return [file for name in names for file in _find(name)]
    return _of_split(place, _find(place), split)


def _by_split(files: list[File]) -> dict[str | None, list[File]]:
    """A split shows in a word of a file's name or of its folders', below the folder that all the files share."""
    shared = len(os.path.commonprefix([file.path for file in files]).rpartition("/")[0])
    found: dict[str | None, list[File]] = {}
    for file in files:
        words = reversed(re.findall("[a-z]+", file.path[shared:].lower()))
        split = next((name for word in words for name, names in _SPLITS.items() if word in names), None)
        found.setdefault(split, []).append(file)
    return found


def _of_split(place: str, files: list[File], split: str | None) -> list[File]:
    by_split = _by_split(files)
    if split is None or len(by_split.keys() - {None}) < 2:
        return files
    chosen = "test" if split == "validation" and split not in by_split else split
    if chosen not in by_split:
        raise InputError(f"{place} holds several splits, and none is {split}. Name the files to read.")
    left = [os.path.basename(file.path) for name, group in by_split.items() if name != chosen for file in group]
    logger.warning("%s holds several splits, so only %s is read. Left out: %s.", place, chosen, _listed(left))
    return by_split[chosen]


def _listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _find(place: str) -> list[File]:
    try:
        if "://" in place:
            filesystem, path = compat.resolve_path(place)
        else:
            filesystem, path = pa.fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(place))
        with reaching(place):
            found = (asking := retrying(filesystem)).get_file_info(path)
            if found.type == pa.fs.FileType.File:
                file = File(filesystem, path, found.size, _name(place, path), found.mtime_ns)
                if file.format is None:
                    raise InputError(f"The format of {place} cannot be told from its name. End it in {_KNOWN}.")
                return [file]
            is_folder = found.type == pa.fs.FileType.Directory
            listed = _below(asking, path) if is_folder else _matching(asking, path)
    except InputError:
        raise
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"{place} cannot be read: {error}") from error
    files = [
        File(filesystem, each.path, each.size, _name(place, each.path), each.mtime_ns)
        for each in sorted(listed, key=lambda each: each.path)
    ]
    unknown = [os.path.basename(file.path) for file in files if not file.format and not _NOT_DATA.search(file.path)]
    # Beside other data, Arrow files are what `datasets` has cached.
    files = [file for file in files if file.format not in (None, "Arrow")] or [file for file in files if file.format]
    if not files and not is_folder and not listed:
        raise InputError(f"There is no file at {place}. Check the path; a relative one starts from {os.getcwd()}.")
    if not files:
        raise InputError(f"{place} holds no data files. Their names must end in {_KNOWN}.")
    if unknown:
        logger.warning(
            "%s has files that are not read: %s. A data file's name ends in %s.", place, _listed(unknown), _KNOWN
        )
    examples = {file.format: file.path for file in files}
    if is_folder and len(examples) > 1:
        raise InputError(
            f"{place} holds files of several formats ({', '.join(examples.values())}), and they may not all be data. "
            f'Choose with a glob, such as "{place.rstrip("/")}/*{files[0].extension}".'
        )
    return files


def _name(place: str, path: str) -> str:
    """A URI keeps its scheme and its options, such as an endpoint, and loses any password."""
    uri = urllib.parse.urlsplit(place)
    if "://" not in place or uri.scheme == "file":
        return path
    return f"{uri.scheme}://{path}" + (f"?{uri.query}" if "=" in uri.query else "")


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
