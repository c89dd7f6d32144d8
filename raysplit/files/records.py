"""The rows of a JSON, CSV or text file, each as JSON text. They are parsed only where they become Python values."""

import contextlib
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from raysplit.errors import InputError
from raysplit.files import delimited
from raysplit.files.find import File
from raysplit.files.limits import MAX_ROW_SIZE, too_big, too_deep
from raysplit.files.rows import NOT_JSON, Place

_CHUNK = 1 << 20
_START = 1 << 14  # characters that show how a JSON file is laid out
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_SKIM = json.JSONDecoder(parse_float=len, parse_int=len)  # it only has to find where a value ends


@contextlib.contextmanager
def reading(file: File) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(
            f"{file.name} is not UTF-8 ({error.reason}). Save it again with the encoding UTF-8."
        ) from error
    except RecursionError as error:
        raise too_deep(file.name) from error
    except (OSError, EOFError, lzma.LZMAError, zlib.error, pa.ArrowException) as error:
        raise InputError(
            f"{file.name} cannot be read as {file.format}: {error}. Check that it is whole, that its name says "
            "what it holds, and that every node can reach it."
        ) from error


class Records:
    """A file from its start. Iterating gives each row's number and its text."""

    def __init__(self, file: File, dialect: delimited.Dialect) -> None:
        self._file, self._dialect = file, dialect
        self.unit = "line"  # what the numbers count
        self.share_read: Callable[[], float] = lambda: 1.0

    def __iter__(self) -> Iterator[tuple[int, str]]:
        return (record for record in self._read() if isinstance(record[1], str))

    def header(self) -> list[str]:
        """The names above a table."""
        return next((names for _, names in self._read()), [])

    def _read(self) -> Iterator[tuple[int, Any]]:
        file = self._file
        with reading(file), file.open() as (stream, raw):
            self.share_read = lambda: raw.tell() / file.size
            text = io.TextIOWrapper(stream, encoding="utf-8-sig")
            start = text.read(_START) if file.format == "JSON" else ""
            if file.format == "JSON" and not has_a_row_on_each_line(start):
                self.unit = "item"
                yield from enumerate(self._items(start, text), 1)
                return
            first = io.StringIO(start + text.readline(MAX_ROW_SIZE + 2))
            rest = iter(lambda: text.readline(MAX_ROW_SIZE + 2), "")
            lines = (_checked(line, file, "line", n) for n, line in enumerate(itertools.chain(first, rest), 1))
            if file.format != "CSV":
                yield from ((n, _as_json(line, file)) for n, line in enumerate(lines, 1) if line.strip())
                return
            for number, row in delimited.read_rows(file.name, lines, file.extension == ".tsv", self._dialect):
                yield number, row if isinstance(row, list) else json.dumps(row, ensure_ascii=False)

    def _items(self, buffer: str, text: io.TextIOWrapper) -> Iterator[str]:
        """The items of an array, or objects that are spread over lines. Only one is in memory at a time."""
        at = len(buffer) - len(buffer.lstrip())
        in_array, lines_before, ended = buffer.startswith("[", at), 0, False
        at += in_array
        while True:
            at = _BETWEEN_ITEMS.match(buffer, at).end()  # type: ignore[union-attr]
            if in_array and buffer.startswith("]", at):
                at, in_array = at + 1, False
                continue
            if ended and at == len(buffer) and not in_array:
                return
            try:
                stop = _SKIM.raw_decode(buffer, at)[1]
            except json.JSONDecodeError as error:
                cut_short = len(buffer) - error.pos < 16 or error.msg.startswith("Unterminated")
                if ended or not cut_short:
                    place = Place(self._file.name, "line", lines_before + error.lineno)
                    raise InputError(NOT_JSON.format(place, error.msg)) from error
                stop = None
            if (stop or len(buffer)) - at > MAX_ROW_SIZE:
                raise too_big(str(Place(self._file.name, "line", lines_before + buffer.count("\n", 0, at) + 1)))
            if stop is None:
                more = text.read(max(_CHUNK, len(buffer) - at))
                lines_before += buffer.count("\n", 0, at)
                buffer, at, ended = buffer[at:] + more, 0, not more
            else:
                yield buffer[at:stop]
                at = stop


def has_a_row_on_each_line(start: str) -> bool:
    """Of a JSON file that begins with `start`."""
    first, ends, _ = start.lstrip().partition("\n")
    return not first.startswith("[") and not (ends and first.startswith("{") and not first.rstrip().endswith("}"))


def read_range(file: File, start: int, stop: int) -> Iterator[tuple[int, str]]:
    """The rows of a file of lines that begin within these bytes, each with its offset."""
    with reading(file), file.open(in_order=False) as (raw, _):
        raw.seek(at := max(0, start - 1))
        read = raw.read(stop - at + (stop - at) // 32)  # so that the last line's end needs no request of its own
        data, beyond = read[: stop - at], read[stop - at :]
        if start:  # the line that began earlier belongs to the range before
            skipped = data.find(b"\n") + 1 or len(data)
            at, data = at + skipped, data[skipped:]
        data += _rest_of_line(beyond, raw) if data and not data.endswith(b"\n") else b""
        for line in data.splitlines(keepends=True):
            text = line.decode("utf-8" if at else "utf-8-sig").rstrip("\r\n")
            if text.strip():
                yield at, _as_json(_checked(text, file, "byte", at), file)
            at += len(line)


def _rest_of_line(begun: bytes, raw: Any) -> bytes:
    rest = begun
    while b"\n" not in rest and len(rest) <= 4 * MAX_ROW_SIZE and (more := raw.read(max(1 << 14, len(rest)))):
        rest += more
    return rest.partition(b"\n")[0]


def has_lines(file: File) -> bool:
    """Whether a text or JSON file has a row on each line, so that it can be read from anywhere."""
    with reading(file), file.open() as (stream, _):
        start = stream.read(_START)
        while b"\n" not in start and len(start) < _CHUNK and (more := stream.read(len(start))):
            start += more
    return b"\n" in start and (file.format == "text" or has_a_row_on_each_line(start.decode("utf-8-sig", "replace")))


def _checked(line: str, file: File, unit: str, number: int) -> str:
    if len(line) > MAX_ROW_SIZE + 1:
        raise too_big(str(Place(file.name, unit, number)))
    if "\0" in line:
        raise InputError(
            f"{Place(file.name, unit, number)} has a NUL, so the file is not UTF-8 text. Save it as UTF-8."
        )
    return line


def _as_json(line: str, file: File) -> str:
    return line.strip() if file.format == "JSON" else json.dumps({"text": line.removesuffix("\n")}, ensure_ascii=False)
