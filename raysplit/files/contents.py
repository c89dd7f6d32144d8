"""Telling whether files still hold what they held: by their bytes, since a name, a size and a date prove nothing.

Small local data is hashed whole. Of the rest, some spots of each file are, or of some files where there are very many.
"""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
import xxhash

from raysplit.cluster.remote import reaching, retrying
from raysplit.errors import InputError
from raysplit.files.find import File

_SPOT_BYTES = 16 << 10
_SPOTS = 64  # over all files, but each has one at its start and one at its end
_MOST_SAMPLED_FILES = 128
_CHUNK_BYTES = 4 << 20

_found_unchanged: set[tuple[str, int, str]] = set()  # files with a new date: their names, those dates, their digests


class FileContent(NamedTuple):
    """What a file held when it was listed."""

    file: File
    spots: int | None  # that were hashed. None for the whole file, and 0 if it is known by its date or its commit
    digest: str | None  # None if nothing says what it held

    def check(self, distrusts_date: bool) -> None:
        """Raises if the file has changed. The rows were counted and divided among the tasks by its old bytes."""
        file = self.file
        if file.is_over_http:  # each request counts there, and a file on the Hub is read at its commit
            return
        with reaching(file.name):
            now = retrying(file.filesystem).get_file_info(file.path)
        is_same = now.size == file.size
        known_as = file.name, now.mtime_ns, str(self.digest)
        has_new_date = file.changed_ns is not None and now.mtime_ns != file.changed_ns
        if is_same and self.spots == 0:
            is_same = not has_new_date
        elif is_same and (distrusts_date or (has_new_date and known_as not in _found_unchanged)):
            is_same = _digest(file, self.spots) == self.digest
        if not is_same:
            raise InputError(
                f"{file.name} has changed or gone since this job listed its files, so rows would be lost or repeated. "
                "Start the job again, with a resume: it will list them anew."
            )
        if has_new_date:
            _found_unchanged.add(known_as)


def contents_of(files: Sequence[File], are_small: bool, pool: Executor) -> dict[str, FileContent]:
    """Returns each file's content, by its path."""
    step = -(-len(files) // _MOST_SAMPLED_FILES)

    def content(number: int, file: File) -> FileContent:
        if file.is_over_http:  # on the Hub a file's path has its commit
            return FileContent(file, 0, file.path if file.name.startswith("hf://") else None)
        if number % step and not are_small:
            return FileContent(file, 0, None if file.changed_ns is None else f"{file.name} {file.changed_ns}")
        spots = None if are_small else max(2, _SPOTS // len(files))
        return FileContent(file, spots, _digest(file, spots))

    return {each.file.path: each for each in pool.map(content, range(len(files)), files)}


def check_unchanged(contents: Iterable[FileContent], distrusts_dates: bool) -> None:
    for content in contents:
        content.check(distrusts_dates)


def _digest(file: File, spots: int | None) -> str:
    if spots is None or file.size <= spots * _SPOT_BYTES:
        starts = list(range(0, file.size, _CHUNK_BYTES))
        size = _CHUNK_BYTES
    else:
        starts = np.linspace(0, file.size - _SPOT_BYTES, spots).astype(np.int64).tolist()
        size = _SPOT_BYTES
    digest = xxhash.xxh3_64()
    with reaching(file.name), retrying(file.filesystem).open_input_file(file.path) as stream:
        for start in starts:
            stream.seek(start)
            digest.update(stream.read(min(size, file.size - start)))
    return digest.hexdigest()
