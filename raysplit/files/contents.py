"""Telling whether files still hold what they held, within a job and at a resume.

| Files | Are known by |
|---|---|
| local, up to 1 GiB in all | all their bytes, since a name, a size and a date prove nothing |
| local, and larger | their dates, and some spots of their bytes |
| a few in a store | their ETags |
| many in a store | their names and dates, which one listing gives |
| on a web server | their ETags or dates |
| on the Hub | their commit |
"""

import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from raysplit.cluster.remote import reaching, retrying
from raysplit.files import ranges
from raysplit.files.find import File, files_below

_SPOT_BYTES = 16 << 10
_SPOTS = 64  # over all files, but each has one at its start and one at its end
_MOST_SAMPLED_FILES = 128
_MOST_ETAGS = 64  # each takes a request
_CHUNK_BYTES = 4 << 20

_found_unchanged: set[tuple[str, int, str]] = set()  # files with a new date: their names, those dates, their hashes


class FileContent(NamedTuple):
    """What a file held when it was listed."""

    file: File
    digest: str | None  # None if nothing says what it held
    spots: int | None = 0  # of a local file, that were hashed. None for the whole file
    hashed: str | None = None  # of those


def with_versions(files: Sequence[File], pool: Executor) -> list[File]:
    """Returns the files, ready to be told from later versions of themselves. Call it before any is read."""
    in_stores = [file for file in files if not (file.is_local or file.is_over_http)]
    tagged = in_stores if len(in_stores) <= _MOST_ETAGS else []
    _wait_until_dates_differ([file for file in files if not file.is_local])
    etags = dict(zip(tagged, pool.map(_etag_of, tagged), strict=True))
    return [replace(file, version=etags[file]) if file in etags else file for file in files]


def _etag_of(file: File) -> str | None:
    with reaching(file.name):
        return ranges.etag_of(file)


def _wait_until_dates_differ(files: Sequence[File]) -> None:
    """Stores keep whole seconds. An edit in the second in which a file was written would leave its date as it was."""
    latest = max((file.changed_ns or 0 for file in files), default=0) // 10**9
    time.sleep(min(max(0, latest + 1.05 - time.time()), 1.05))


def contents_of(files: Sequence[File], are_small: bool, pool: Executor) -> dict[str, FileContent]:
    """Returns each file's content, by its path."""
    step = -(-len(files) // _MOST_SAMPLED_FILES)

    def content(number: int, file: File) -> FileContent:
        if not file.is_local:
            return FileContent(file, _remote_digest(file))
        if are_small:
            hashed = _hash(file, None)
            return FileContent(file, hashed, None, hashed)
        if number % step:
            return FileContent(file, f"{file.name} {file.changed_ns}")
        spots = max(2, _SPOTS // len(files))
        hashed = _hash(file, spots)
        return FileContent(file, f"{hashed} {file.changed_ns}", spots, hashed)

    return {each.file.path: each for each in pool.map(content, range(len(files)), files)}


def _remote_digest(file: File) -> str | None:
    if file.is_at_a_commit:
        return file.path
    if file.is_on_a_web_server:  # its ETag need not be a hash
        return file.version and f"{file.name} {file.version}"
    if file.version:
        return file.version
    return None if file.changed_ns is None else f"{file.name} {file.changed_ns}"


def check_local(contents: Iterable[FileContent], distrusts_dates: bool = False) -> None:
    """Raises if a local file has changed. The rows were counted and divided among the tasks by its old bytes."""
    for content in contents:
        if content.file.is_local and not _is_the_same_here(content, distrusts_dates):
            raise ranges.changed(content.file)


def _is_the_same_here(content: FileContent, distrusts_date: bool) -> bool:
    file = content.file
    now = file.filesystem.get_file_info(file.path)
    if now.size != file.size:
        return False
    has_new_date = now.mtime_ns != file.changed_ns
    if content.spots == 0:
        return not has_new_date
    # A date from before the listing is that of this node's own copy. A later one is an edit, which spots may miss.
    if has_new_date and content.spots is not None and now.mtime_ns > file.listed_ns:
        return False
    known_as = file.name, now.mtime_ns, str(content.hashed)
    if not distrusts_date and (not has_new_date or known_as in _found_unchanged):
        return True
    is_same = _hash(file, content.spots) == content.hashed
    if is_same:
        _found_unchanged.add(known_as)
    return is_same


def check_remote(files: Iterable[File]) -> None:
    """Raises if a remote file has changed. It makes the requests that listing them took."""
    listings: dict[tuple[str, bool], dict[str, Any]] = {}
    for file in files:
        if file.is_local or file.is_at_a_commit:
            continue
        with reaching(file.name):
            is_same = _is_the_same_on_the_web(file) if file.is_on_a_web_server else _is_the_same_stored(file, listings)
        if not is_same:
            raise ranges.changed(file)


def _is_the_same_on_the_web(file: File) -> bool:
    now = ranges.ask_a_web_server(file.filesystem, file.path)
    return (now.size, now.version) == (file.size, file.version)


def _is_the_same_stored(file: File, listings: dict[tuple[str, bool], dict[str, Any]]) -> bool:
    """`listings` are those that have been made so far."""
    filesystem = retrying(file.filesystem)
    if file.found_in is None:
        now = filesystem.get_file_info(file.path)
    else:
        if file.found_in not in listings:
            listings[file.found_in] = {each.path: each for each in files_below(filesystem, *file.found_in)}
        now = listings[file.found_in].get(file.path)
    if now is None or now.size != file.size:
        return False
    return now.mtime_ns == file.changed_ns or (file.version is not None and ranges.etag_of(file) == file.version)


def _hash(file: File, spots: int | None) -> str:
    if spots is None or file.size <= spots * _SPOT_BYTES:
        starts = list(range(0, file.size, _CHUNK_BYTES))
        size = _CHUNK_BYTES
    else:
        starts = np.linspace(0, file.size - _SPOT_BYTES, spots).astype(np.int64).tolist()
        size = _SPOT_BYTES
    digest = xxhash.xxh3_64()
    with file.filesystem.open_input_file(file.path) as stream:
        for start in starts:
            stream.seek(start)
            digest.update(stream.read(min(size, file.size - start)))
    return digest.hexdigest()
