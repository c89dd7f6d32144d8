"""Reading a remote file in ranges. Stores count requests and bytes, and their files may be replaced at any time."""

import functools
import io
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.fs

from raysplit.cluster.remote import patiently, retrying
from raysplit.errors import InputError, JobError

REQUEST_BYTES = 8 << 20  # what a request should be worth: 120 of them make a GB


@dataclass(frozen=True)
class ListedFile:
    """A file as it was when the job listed it."""

    filesystem: Any = field(compare=False)
    path: str
    size: int
    name: str  # the full path or the URI, by which any node finds it again
    changed_ns: int | None = None  # when, if its store says
    version: str | None = None  # its ETag, or the date that its web server gives
    listed_ns: int = 0  # when

    @property
    def is_local(self) -> bool:
        return self.filesystem.type_name == "local"

    @property
    def is_over_http(self) -> bool:
        """Whether it is read through fsspec, as on the Hub, where each request is slow and is counted."""
        return isinstance(getattr(self.filesystem, "handler", None), pa.fs.FSSpecHandler)

    @property
    def is_on_a_web_server(self) -> bool:
        return self.path.startswith(("http://", "https://"))


def changed(file: ListedFile) -> JobError:
    return JobError(
        f"{file.name} has changed or gone since this job listed its files, so rows would be lost or repeated. "
        "Start the job again, with a resume: it will list them anew."
    )


def head_size(size: int) -> int:
    """Returns the bytes at a file's start that are fetched once, for all that looks at its first rows."""
    return min(max(size // 16, 64 << 10), 2 << 20)


def fetch(file: ListedFile, start: int, stop: int) -> bytes:
    """Returns these bytes, from one request. Raises if the answer shows that the file has changed."""
    if file.is_on_a_web_server:
        data = _from_a_web_server(file, start, stop)
    elif file.is_over_http:
        data = patiently(lambda: _through_fsspec(file, start, stop))
    else:
        data = _from_a_store(file, start, stop)
    if len(data) < stop - start:
        raise changed(file)
    return data


def _through_fsspec(file: ListedFile, start: int, stop: int) -> bytes:
    """By default its files ask for their size, and read 5 MiB ahead."""
    with file.filesystem.handler.fs.open(file.path, "rb", cache_type="none", size=file.size) as opened:
        opened.seek(start)
        return opened.read(stop - start)


def _from_a_store(file: ListedFile, start: int, stop: int) -> bytes:
    """Arrow asks for a file's facts whenever it opens one, so they cost nothing more."""
    with retrying(file.filesystem).open_input_file(file.path) as opened:
        if opened.size() != file.size or _is_another_version(file, opened.metadata()):
            raise changed(file)
        return opened.read_at(stop - start, start)


def _is_another_version(file: ListedFile, facts: dict[str, bytes]) -> bool:
    if file.version:
        return _etag_in(facts) != file.version
    if file.changed_ns is None or "Last-Modified" not in facts:
        return False
    seconds = datetime.fromisoformat(facts["Last-Modified"].decode()).timestamp()
    return int(seconds) != file.changed_ns // 10**9


def etag_of(file: ListedFile) -> str | None:
    """Returns a store's name for the present content of a file, if it has one. A copy usually gets the same."""
    with retrying(file.filesystem).open_input_file(file.path) as opened:
        return _etag_in(opened.metadata())


def _etag_in(facts: dict[str, bytes]) -> str | None:
    found = facts.get("ETag") or facts.get("md5Hash")
    return found.decode() if found else None


class WebAnswer(NamedTuple):
    size: int  # of the whole file
    version: str | None
    data: bytes


def ask_a_web_server(filesystem: Any, url: str) -> WebAnswer:
    """Returns the size and the version that a file has now. A signed URL may allow no HEAD, so that comes second."""
    answer = _get(filesystem, url, 0, 1)
    if answer.version is not None:
        return answer
    facts = patiently(lambda: filesystem.handler.fs.info(url))
    return answer._replace(version=_version_in(facts))


def _from_a_web_server(file: ListedFile, start: int, stop: int) -> bytes:
    answer = _get(file.filesystem, file.path, start, stop)
    if answer.size != file.size or answer.version not in (None, file.version):
        raise changed(file)
    return answer.data


def _version_in(headers: Any) -> str | None:
    return headers.get("ETag") or headers.get("Last-Modified")


def _get(filesystem: Any, url: str, start: int, stop: int) -> WebAnswer:
    """fsspec's own reads do not show the answer's headers."""
    from fsspec.asyn import sync

    web = filesystem.handler.fs
    return patiently(lambda: sync(web.loop, _request, web, url, start, stop))


async def _request(web: Any, url: str, start: int, stop: int) -> WebAnswer:
    session = await web.set_session()
    headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    async with session.get(web.encode_url(url), headers=headers) as response:
        version = _version_in(response.headers)
        if response.status == 416:  # the range begins past the end
            return WebAnswer(0, version, b"")
        response.raise_for_status()
        size = response.headers.get("Content-Range", "").rpartition("/")[2]
        if response.status == 206 and size.isdecimal():
            return WebAnswer(int(size), version, await response.read())
        whole = bytearray()
        async for chunk in response.content.iter_any():
            whole += chunk
            if len(whole) > REQUEST_BYTES:
                break
        if response.status == 206 or len(whole) > REQUEST_BYTES:
            raise InputError(
                f"The server of {url} does not send parts of a file (HTTP ranges), and files over "
                f"{REQUEST_BYTES >> 20} MiB are read in parts. `python -m http.server` is such a server. Use another, "
                "such as nginx, or copy the file to a disk or a store that every node can read."
            )
        return WebAnswer(len(whole), version, bytes(whole[start:stop]))


def open_remote(file: ListedFile, ahead: int | None) -> io.IOBase:
    """Opens a file so that a request fetches at least `ahead` bytes. With None, it fetches more the further it gets."""
    return _RangeFile(file, 0) if ahead == 0 else io.BufferedReader(_RangeFile(file, ahead))


class _RangeFile(io.RawIOBase):
    """It keeps its latest range itself. Text is read past a `BufferedReader`'s buffer, and Arrow's seeks empty it."""

    def __init__(self, file: ListedFile, ahead: int | None) -> None:
        self._file = file
        self._ahead = ahead
        self._at = 0
        self._held = memoryview(b"")
        self._held_from = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        stop = min(self._file.size, self._at + len(buffer))
        if stop <= self._at:
            return 0
        if self._ahead == 0 or not 0 <= self._at - self._held_from < len(self._held):
            self._held_from, data = self._range_from(self._at, stop)
            self._held = memoryview(data)
        part = self._held[self._at - self._held_from : stop - self._held_from]
        buffer[: len(part)] = part
        self._at += len(part)
        return len(part)

    def _range_from(self, start: int, stop: int) -> tuple[int, bytes]:
        """Returns where a range begins that has the byte at `start`, and the range."""
        if self._ahead is None and start < head_size(self._file.size):
            return 0, _head_of(self._file)
        ahead = min(2 * start, REQUEST_BYTES) if self._ahead is None else self._ahead
        return start, fetch(self._file, start, min(self._file.size, max(stop, start + ahead)))


@functools.lru_cache(64)
def _head_of(file: ListedFile) -> bytes:
    return fetch(file, 0, min(file.size, head_size(file.size)))
