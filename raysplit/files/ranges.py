"""Reading a file over HTTP, as from the Hugging Face Hub, which limits the requests and counts the bytes."""

import functools
import io
from typing import Any

from raysplit.cluster.remote import patiently

REQUEST_BYTES = 8 << 20  # what a request should be worth: 120 of them make a GB


def head_size(size: int) -> int:
    """The bytes at a file's start that are fetched once, for all that looks at its first rows."""
    return min(max(size // 16, 64 << 10), 2 << 20)


def fetch(filesystem: Any, path: str, start: int, stop: int) -> bytes:
    """One request for exactly these bytes. `filesystem` is fsspec's, whose files would otherwise read 5 MiB ahead."""

    def request() -> bytes:
        with filesystem.open(path, "rb", cache_type="none") as file:
            file.seek(start)
            return file.read(stop - start)

    data = patiently(request)
    if len(data) < stop - start:
        raise EOFError("it is shorter than it was when it was listed")
    return data


_fetch_once = functools.lru_cache(64)(fetch)


def open_remote(filesystem: Any, path: str, size: int, in_order: bool) -> io.IOBase:
    """Opens a remote file. With `in_order` it will be read from its start, so it reads ahead."""
    if not in_order:
        return _RangeFile(filesystem, path, size)
    return io.BufferedReader(_GrowingRangeFile(filesystem, path, size), 2 * REQUEST_BYTES)


class _RangeFile(io.RawIOBase):
    """Each read is one request."""

    def __init__(self, filesystem: Any, path: str, size: int) -> None:
        self._filesystem = filesystem
        self._path = path
        self._size = size
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        stop = min(self._size, self._at + len(buffer))
        if stop <= self._at:
            return 0
        data = self._bytes(self._at, stop)
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def _bytes(self, start: int, stop: int) -> bytes:
        return fetch(self._filesystem, self._path, start, stop)


class _GrowingRangeFile(_RangeFile):
    """It gives fewer bytes than a buffer asks for at first, so that a look at a file's top fetches little."""

    def _bytes(self, start: int, stop: int) -> bytes:
        head = min(self._size, head_size(self._size))
        if start < head:
            return _fetch_once(self._filesystem, self._path, 0, head)[start:stop]
        return super()._bytes(start, min(stop, 3 * start))
