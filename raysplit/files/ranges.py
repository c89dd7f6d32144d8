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

    return patiently(request)


_fetch_once = functools.lru_cache(64)(fetch)


class RangeFile(io.RawIOBase):
    """A remote file. With `in_order` it will be read from its start, so it reads ahead once its head is passed."""

    def __init__(self, filesystem: Any, path: str, size: int, in_order: bool) -> None:
        self._filesystem, self._path, self._size, self._in_order = filesystem, path, size, in_order
        self._at = 0
        self._block_start, self._block = 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        start, stop = self._at, min(self._size, self._at + len(buffer))
        while self._at < stop:
            if not 0 <= self._at - self._block_start < len(self._block):
                self._block_start, self._block = self._next_block(stop)
            part = memoryview(self._block)[self._at - self._block_start : stop - self._block_start]
            if not part:
                raise EOFError("it is shorter than it was when it was listed")
            buffer[self._at - start : self._at - start + len(part)] = part
            self._at += len(part)
        return self._at - start

    def _next_block(self, stop: int) -> tuple[int, bytes]:
        head = min(self._size, head_size(self._size))
        if self._in_order and self._at < head:
            return 0, _fetch_once(self._filesystem, self._path, 0, head)
        ahead = min(2 * self._at, 2 * REQUEST_BYTES) if self._in_order else 0
        return self._at, fetch(self._filesystem, self._path, self._at, min(self._size, max(stop, self._at + ahead)))
