"""Finding the files that a path, a folder, a glob or a URI names, and opening them."""

import bz2
import contextlib
import functools
import gzip
import lzma
import os
import re
import time
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.fs
import pyzstd
from fsspec.utils import glob_translate

from raysplit.cluster import compat
from raysplit.cluster.remote import reaching, retrying
from raysplit.errors import InputError
from raysplit.files import published, splits
from raysplit.files.ranges import ListedFile, ask_a_web_server, open_remote
from raysplit.health.logs import logger
from raysplit.safe_text import with_quoted_credentials, without_credentials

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
# In a folder, these are no data, whatever their endings. `datasets` writes all but the first.
_BESIDE_DATA = re.compile(r"/((readme|licen[cs]e|notice)\.txt|dataset_infos?\.json|cache-\w+\.arrow)$", re.IGNORECASE)
_COMMIT = re.compile(r"@[0-9a-f]{40}/")
_KNOWN = f"{', '.join(FORMATS)}, or one of those followed by {', '.join(_DECOMPRESSORS)}"


@dataclass(frozen=True)
class File(ListedFile):
    found_in: tuple[str, bool] | None = None  # the folder whose listing had it, and whether that was recursive
    is_table: bool = False  # though its name says text

    @cached_property
    def compression(self) -> str | None:
        suffix = PurePosixPath(self._plain_path).suffix
        return suffix if suffix in _DECOMPRESSORS else None

    @cached_property
    def extension(self) -> str:
        return PurePosixPath(self._plain_path.removesuffix(self.compression or "")).suffix

    @property
    def _plain_path(self) -> str:
        """In lower case, and without the query that a signed URL ends in."""
        return (self.path.partition("?")[0] if self.is_over_http else self.path).lower()

    @property
    def identity(self) -> str:
        """What stays the same however the file is named, and through whichever link."""
        return os.path.realpath(self.path) if self.is_local else self.name

    @property
    def format(self) -> str | None:
        return "CSV" if self.is_table else FORMATS.get(self.extension)

    @property
    def is_columnar(self) -> bool:
        return self.format in ("Parquet", "Arrow")

    @property
    def is_at_a_commit(self) -> bool:
        """Whether it is on the Hub, under a path that will always give the same bytes."""
        return self.name.startswith("hf://") and bool(_COMMIT.search(self.path))

    @contextlib.contextmanager
    def open(self, ahead: int | None = None) -> Iterator[tuple[Any, Any]]:
        """Gives the decompressed bytes, and the file under them, whose position says how much has been read.

        A request for a remote file fetches at least `ahead` bytes. The default suits a look at its start.
        """
        if ahead == 0 and self.compression:
            ahead = None
        with reaching(self.name), self._open_raw(ahead) as raw:
            yield (_DECOMPRESSORS[self.compression](raw) if self.compression else raw), raw

    def _open_raw(self, ahead: int | None) -> Any:
        return self.filesystem.open_input_file(self.path) if self.is_local else open_remote(self, ahead)


def find_files(
    places: Sequence[str], split: str | None = None, subset: str | None = None, held_out: Sequence[File] = ()
) -> list[File]:
    """Returns the files of these places, each once. Of a folder or a glob with several splits, `split` is taken.

    Those that are `held_out` for evaluation are left out.
    """
    evaluated = {file.identity for file in held_out}
    found = {file.path: file for place in places for file in _of_place(place, split, subset, evaluated)}
    if evaluated and not found:
        raise InputError(
            f"Every file of {', '.join(places)} is also evaluated on, so the evaluation would score trained rows. "
            "Name other files with --eval_data, or hold rows out with --eval_fraction."
        )
    if split == "train" and len(places) > 1:
        splits.refuse_evaluation_files(list(found))
    return list(found.values())


def _of_place(place: str, split: str | None, subset: str | None, evaluated: set[str]) -> list[File]:
    names = published.data_files(place, split, subset, is_usual_split=split in (None, *splits.NAMES))
    places = [place] if names is None else names
    found = [file for each in places for file in _find(each)]
    files = {file.path: file for file in found if file.identity not in evaluated}
    if names is not None or not files:
        return list(files.values())
    return [files[path] for path in splits.of_split(place, list(files), split)]


def _find(place: str) -> list[File]:
    listed_ns = time.time_ns()
    try:
        with reaching(place):
            if place.startswith(("http://", "https://")):
                return [_with_a_format(place, _on_a_web_server(place, listed_ns))]
            filesystem, path = _resolve(place)
            found = (asking := retrying(filesystem)).get_file_info(path)
            if found.type == pa.fs.FileType.File:
                file = File(filesystem, path, found.size, _name(place, path), found.mtime_ns, listed_ns=listed_ns)
                return [_with_a_format(place, file)]
            is_folder = found.type == pa.fs.FileType.Directory
            found_in = (path, True) if is_folder else _folder_to_list(path)
            listed = files_below(asking, *found_in) if found_in else []
    except InputError:
        raise
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"{place} cannot be read: {error}") from error
    listed = listed if is_folder else _matching(listed, path)
    files = [
        File(filesystem, each.path, each.size, _name(place, each.path), each.mtime_ns, None, listed_ns, found_in)
        for each in sorted(listed, key=lambda each: each.path)
    ]
    below = len(_folder_of(path, is_folder))
    # What tools leave behind, such as .cache and _SUCCESS, goes without saying. But _more.jsonl may be data.
    unread = [file.path for file in files if file.format and re.fullmatch(r"(/[^._][^/]*)*/_[^/]*", file.path[below:])]
    files = [file for file in files if not re.search(r"/[._]", file.path[below:])]
    unread += [file.path for file in files if not file.format and not _NOT_DATA.search(file.path)]
    unread += [file.path for file in files if _BESIDE_DATA.search(file.path)]
    files = [file for file in files if file.format and not _BESIDE_DATA.search(file.path)]
    if not files and not is_folder and not listed:
        raise InputError(f"There is no file at {place}. Check the path; a relative one starts from {os.getcwd()}.")
    if not files:
        raise InputError(f"{place} holds no data files. Their names must end in {_KNOWN}.")
    if unread:
        logger.warning(
            "%s has files that are not read: %s. A data file's name ends in %s, and starts with neither . nor _.",
            place,
            splits.listed(unread),
            _KNOWN,
        )
    examples = {file.format: file.path for file in files}
    if is_folder and len(examples) > 1:
        raise InputError(
            f"{place} holds files of several formats ({', '.join(examples.values())}), and they may not all be data. "
            f'Choose with a glob, such as "{place.rstrip("/")}/*{files[0].extension}".'
        )
    return files


def _with_a_format(place: str, file: File) -> File:
    if file.format is None:
        raise InputError(f"The format of {place} cannot be told from its name. End it in {_KNOWN}.")
    return file


def _resolve(place: str) -> tuple[Any, str]:
    if "://" not in place:
        return pa.fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(place))
    return compat.resolve_path(with_quoted_credentials(published.at_its_commit(place)))


def _on_a_web_server(url: str, listed_ns: int) -> File:
    from aiohttp import ClientError
    from fsspec.implementations.http import HTTPFileSystem

    filesystem = pa.fs.PyFileSystem(pa.fs.FSSpecHandler(HTTPFileSystem()))
    try:
        size, version, _ = ask_a_web_server(filesystem, url)
    except ClientError as error:
        raise OSError(error) from error
    changed_ns = None
    with contextlib.suppress(ValueError):  # an ETag is no date
        changed_ns = int(parsedate_to_datetime(version or "").timestamp()) * 10**9
    return File(filesystem, url, size, _name(url, url), changed_ns, version, listed_ns)


def _name(place: str, path: str) -> str:
    """A URI keeps its scheme and the options that say where its store is. It loses any password or signature."""
    uri = urllib.parse.urlsplit(with_quoted_credentials(place))
    if "://" not in place or uri.scheme == "file":
        return path
    if "://" in path:
        return without_credentials(path)
    return without_credentials(f"{uri.scheme}://{path}" + (f"?{uri.query}" if "=" in uri.query else ""))


def _folder_of(path: str, is_folder: bool) -> str:
    """Returns the folder itself, or the one that a glob starts from."""
    return path.rstrip("/") if is_folder else re.split(r"[*?[]", path)[0].rpartition("/")[0]


def files_below(filesystem: Any, folder: str, recursive: bool) -> list[Any]:
    entries = filesystem.get_file_info(pa.fs.FileSelector(folder, allow_not_found=True, recursive=recursive))
    return [each for each in entries if each.is_file]


def _folder_to_list(pattern: str) -> tuple[str, bool] | None:
    """Returns the folder that holds all that a glob can match, and whether its subfolders may. None for no glob."""
    if not (magic := re.search(r"[*?[]", pattern)):
        return None
    folder = pattern[: magic.start()].rpartition("/")[0]
    return folder or "/", "**" in pattern or "/" in pattern[magic.start() :]


def _matching(listed: list[Any], pattern: str) -> list[Any]:
    wanted = re.compile(glob_translate(re.sub(r"/\*\*(?=[^/])", "/**/*", pattern)))
    return [each for each in listed if wanted.match(each.path)]
