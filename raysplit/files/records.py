"""The rows of a JSON, CSV or text file, each as JSON text. They are parsed only where they become Python values."""

import codecs
import contextlib
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyzstd

from raysplit.errors import InputError
from raysplit.files import delimited
from raysplit.files.find import File
from raysplit.files.limits import MAX_ROW_SIZE, TOO_DEEP, too_big
from raysplit.files.rows import BROKEN, NOT_JSON, Place, UnreadableRowError, is_turn

_CHUNK = 1 << 20
_LARGEST_RANGE = 1 << 30  # bytes. A larger one has a row that is over the limit, which shows long before its end
_START = 1 << 14  # characters that show how a JSON file is laid out
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_SCALAR = r'"\w+"\s*:\s*(?:"[^"]*"|[\w.+-]+)\s*'  # a key with a value that holds no rows
# A whole file may be one object, with its rows in an array under one of these keys.
_BEFORE_THE_ROWS = re.compile(
    rf'\s*\{{\s*(?:{_SCALAR},\s*)*"(?:data|rows|examples|records|instances)"\s*:\s*(?=\[\s*\{{(?!\s*"(?:role|from)"))'
)
_AFTER_THE_ROWS = re.compile(rf"\s*(?:,\s*{_SCALAR})*\}}\s*")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # a NUL, or a byte that is not UTF-8
_SKIM = json.JSONDecoder(parse_float=len, parse_int=len)  # it only has to find where a value ends


@contextlib.contextmanager
def reading(file: File) -> Iterator[None]:
    try:
        yield
    except RecursionError as error:
        raise InputError(f"{file.name} {TOO_DEEP}") from error
    except (OSError, EOFError, lzma.LZMAError, zlib.error, pyzstd.ZstdError, pa.ArrowException) as error:
        raise InputError(
            f"{file.name} cannot be read as {file.format}: {error}. Check that it is whole, that its name says "
            "what it holds, and that every node can reach it."
        ) from error


class Records:
    """A file from its start. Iterating gives each row's number and its text."""

    def __init__(self, file: File, dialect: delimited.Dialect, ahead: int | None = None) -> None:
        """`ahead` is as for `File.open`."""
        self._file = file
        self._ahead = ahead
        self._dialect = dialect
        self.unit = "line"  # what the numbers count
        self.share_read: Callable[[], float] = lambda: 1.0

    def __iter__(self) -> Iterator[tuple[int, str]]:
        file = self._file
        with self._opened() as (start, first, text):
            if file.format == "JSON" and not has_a_row_on_each_line(start, file):
                self.unit = "item"
                yield from enumerate((_unless_flawed(item) for _, item in _items(file, "".join(first), text)), 1)
            elif file.format != "CSV":
                lines = enumerate(_lines(file, first, text), 1)
                yield from ((number, _as_json(line, file)) for number, line in lines if line.strip())
            else:
                header, rest = self._header(first, text)
                yield from _of_table(file, rest, header, header.lines, self._dialect) if header else ()

    def header(self) -> delimited.Header | None:
        """That of a table. None if the file has nothing in it."""
        with self._opened() as (_, first, text):
            return self._header(first, text)[0]

    def _header(self, first: list[str], text: io.TextIOWrapper) -> tuple[delimited.Header | None, Iterator[str]]:
        file = self._file
        return delimited.read_header(file.name, _lines(file, first, text), file.extension == ".tsv", self._dialect)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[str, list[str], io.TextIOWrapper]]:
        """Gives the start of a JSON file, the first lines, and the text that follows them."""
        file = self._file
        with reading(file), file.open(self._ahead) as (stream, raw):
            self.share_read = lambda: 1.0 if raw.closed else raw.tell() / max(1, file.size)
            # A line break inside a quoted cell is part of its value.
            text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", "" if file.format == "CSV" else None)
            start = text.read(_START) if file.format == "JSON" else ""
            first = list(io.StringIO(start + text.readline(MAX_ROW_SIZE + 2), newline=""))
            if first and _NOT_TEXT.search(first[0]):
                raise UnreadableRowError(Place(file.name, "line", 1), _flaw(first[0]))
            yield start, first, text


def _lines(file: File, first: list[str], text: io.TextIOWrapper) -> Iterator[str]:
    rest = iter(lambda: text.readline(MAX_ROW_SIZE + 2), "")
    return (_checked(line, file, "line", number) for number, line in enumerate(itertools.chain(first, rest), 1))


def _of_table(
    file: File, lines: Iterator[str], header: delimited.Header, above: int, dialect: delimited.Dialect
) -> Iterator[tuple[int, str]]:
    for number, row in delimited.read_rows(file.name, lines, header, above, dialect):
        if isinstance(row, delimited.Misfit):
            yield number, _broken(row.reason, str(row.cells))
        else:
            yield number, _unless_flawed(json.dumps(row, ensure_ascii=False), "".join(row.values()))


def rows_in_range(
    file: File, start: int, stop: int, header: delimited.Header, above: int, dialect: delimited.Dialect
) -> Iterator[tuple[int, str]]:
    """Gives the rows of a table that these bytes hold whole, as `Records` would. So many lines are `above` them."""
    with _text_of_range(file, start, stop, newline="") as text:
        yield from _of_table(file, iter(text), header, above, dialect)


def items_in_range(file: File, start: int, stop: int) -> list[str]:
    """Returns the items of a JSON file that these bytes hold whole."""
    with _text_of_range(file, start, stop, newline=None) as text:
        return [_unless_flawed(item) for _, item in _items(file, "", text)]


@contextlib.contextmanager
def _text_of_range(file: File, start: int, stop: int, newline: str | None) -> Iterator[io.TextIOWrapper]:
    with reading(file), file.open(ahead=0) as (raw, _):
        raw.seek(start)
        data = raw.read(min(stop - start, _LARGEST_RANGE))
        yield io.TextIOWrapper(io.BytesIO(data), "utf-8" if start else "utf-8-sig", "surrogateescape", newline)


def item_spans(file: File) -> Iterator[tuple[int, int]]:
    """Gives the bytes at which each item of a JSON array starts and stops. Nothing for a file of lines."""
    with reading(file), file.open() as (stream, _):
        text = io.TextIOWrapper(stream, "latin-1", newline="")  # so that a character is a byte
        start = text.read(_START).replace(codecs.BOM_UTF8.decode("latin-1"), "   ", 1)
        for at, item in () if has_a_row_on_each_line(start, file) else _items(file, start, text):
            yield at, at + len(item)


def _items(file: File, buffer: str, text: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    """Gives the items of an array, or objects that are spread over lines, each with the place of its first character.

    Only one is in memory at a time.
    """
    wrapper = _wrapper(buffer, file)
    at = wrapper.end() if wrapper else len(buffer) - len(buffer.lstrip())
    in_array = buffer.startswith("[", at)
    lines_before = 0
    characters_before = 0
    ended = False
    at += in_array
    while True:
        at = _BETWEEN_ITEMS.match(buffer, at).end()  # type: ignore[union-attr]
        if in_array and buffer.startswith("]", at):
            at = at + 1
            in_array = False
            if not wrapper:
                continue
            if _AFTER_THE_ROWS.fullmatch(buffer[at:] + text.read(_CHUNK)):
                return
            raise InputError(
                f"{file.name} has more than its one array of rows. Save each split as a file of its own. If it has a "
                "row on each line, end its name in .jsonl."
            )
        if ended and at == len(buffer) and not in_array:
            return
        try:
            stop = _SKIM.raw_decode(buffer, at)[1]
        except json.JSONDecodeError as error:
            cut_short = len(buffer) - error.pos < 16 or error.msg.startswith("Unterminated")
            if ended or not cut_short:
                place = Place(file.name, "line", lines_before + error.lineno)
                raise UnreadableRowError(place, NOT_JSON.format(error.msg)) from error
            stop = None
        if (stop or len(buffer)) - at > MAX_ROW_SIZE:
            raise too_big(str(Place(file.name, "line", lines_before + buffer.count("\n", 0, at) + 1)))
        if stop is None:
            more = text.read(max(_CHUNK, len(buffer) - at))
            lines_before += buffer.count("\n", 0, at)
            characters_before += at
            buffer = buffer[at:] + more
            at = 0
            ended = not more
        else:
            yield characters_before + at, buffer[at:stop]
            at = stop


def _wrapper(start: str, file: File) -> re.Match[str] | None:
    """Matches what comes before the rows, in a file that is one object with an array of them."""
    first, _, rest = start.lstrip().partition("\n")
    is_followed = first.rstrip().endswith("}") and rest.lstrip().startswith("{")
    return _BEFORE_THE_ROWS.match(start) if file.extension == ".json" and not is_followed else None


def has_a_row_on_each_line(start: str, file: File) -> bool:
    """Of a JSON file that begins with `start`. Its first line may be one that was cut off."""
    if _wrapper(start, file):
        return False
    first, ends, rest = start.lstrip().partition("\n")
    first = first.rstrip()
    second = rest.lstrip().partition("\n")[0].rstrip()
    if first.startswith("["):  # a chat, or the start of an array of rows
        has_more = second.startswith("[") or file.extension != ".json"
        return has_more and (first.endswith("]") or not ends) and _starts_with_a_turn(first)
    # Two objects with no comma between them cannot be parts of a third.
    is_apart = not first.endswith(("[", ",", ":")) or rest.lstrip().partition("\n")[2].startswith("{")
    is_whole_row = second.startswith("{") and second.endswith("}") and is_apart
    return not (ends and first.startswith("{") and not first.endswith("}")) or is_whole_row


def _starts_with_a_turn(array: str) -> bool:
    try:
        item = _SKIM.raw_decode(array[1:].lstrip())[0]
    except (ValueError, RecursionError):  # it is longer than the start that was read
        return bool(re.match(r'\[\s*\{\s*"(role|from)"', array))
    return is_turn(item) and not item.keys().isdisjoint(("content", "value", "parts"))


def read_range(file: File, start: int, stop: int, line: int | None) -> tuple[np.ndarray, pa.Array]:
    """The rows of a file of lines that begin within these bytes: their numbers and their texts.

    `line` is the number of the one that holds the byte before `start`. Without it, rows are numbered by their bytes.
    """
    with reading(file), file.open(ahead=0) as (raw, _):
        at = max(0, start - 1)
        raw.seek(at)
        data = raw.read(stop - at + (stop - at) // 32 + 3)  # so that the last line's end needs no request of its own
        first = _first_line_in(data, is_the_top=not start)
        if start and first >= stop - at:
            return np.zeros(0, np.int64), pa.array([], pa.large_string())
        last = data.find(b"\n", stop - at - 1) + 1
        if not last:
            data += _rest_of_line(raw)
            last = len(data)
    codes = np.frombuffer(data, np.uint8)[first:last]
    breaks = np.flatnonzero(codes == ord("\n")) + first
    ends = breaks
    if b"\r" in data:
        ends = np.union1d(breaks, np.flatnonzero(codes == ord("\r")) + first)
    edges = np.concatenate([[first], ends + 1, [last]])
    if line is None:
        numbers = at + edges[:-1]
    else:
        first_line = line + 1 if start else line
        numbers = first_line + np.searchsorted(breaks, edges[:-1])
    lines = pa.Array.from_buffers(pa.large_binary(), len(numbers), [None, pa.py_buffer(edges), pa.py_buffer(data)])
    texts = _sound_json(lines) if file.format == "JSON" and b"\0" not in data else None
    if texts is None or np.diff(edges).max() > MAX_ROW_SIZE:
        decoded = (each.decode(errors="surrogateescape").rstrip("\r\n") for each in lines.to_pylist())
        unit = "byte" if line is None else "line"
        checked = (_checked(each, file, unit, n) for n, each in zip(numbers.tolist(), decoded, strict=True))
        texts = pa.array([each.strip() and _as_json(each, file) for each in checked], pa.large_string())
    has_text = pc.binary_length(texts).to_numpy() > 0
    count = int(has_text.sum())
    return numbers[has_text], texts[:count] if has_text[:count].all() else texts.filter(has_text)


def _first_line_in(data: bytes, is_the_top: bool) -> int:
    """Returns where it starts. A line that began earlier belongs to the range before."""
    if is_the_top:
        return len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
    return data.find(b"\n") + 1 or len(data)


def _sound_json(lines: pa.Array) -> pa.Array | None:
    """What `_as_json` gives, for all lines at once. None if one of them is not UTF-8."""
    try:
        return pc.utf8_trim_whitespace(lines.cast(pa.large_string()))
    except pa.ArrowInvalid:
        return None


def _rest_of_line(raw: Any) -> bytes:
    rest = b""
    while b"\n" not in rest and len(rest) <= 4 * MAX_ROW_SIZE:
        more = raw.read(max(1 << 14, len(rest)))
        if not more:
            break
        rest += more
    return rest.partition(b"\n")[0]


def has_lines(file: File) -> bool:
    """Whether a text or JSON file has a row on each line, so that it can be read from anywhere."""
    with reading(file), file.open() as (stream, _):
        start = stream.read(_START)
        while b"\n" not in start and len(start) < _CHUNK and (more := stream.read(len(start))):
            start += more
    text = start.decode("utf-8-sig", "replace")
    return "\n" in text and (file.format == "text" or has_a_row_on_each_line(text, file))


def _checked(line: str, file: File, unit: str, number: int) -> str:
    if len(line) > MAX_ROW_SIZE + 1:
        raise too_big(str(Place(file.name, unit, number)))
    return line


def _as_json(line: str, file: File) -> str:
    if file.format == "JSON":
        return _unless_flawed(line.strip())
    return _unless_flawed(json.dumps({"text": line.removesuffix("\n")}, ensure_ascii=False), line)


def _unless_flawed(text: str, as_read: str | None = None) -> str:
    as_read = as_read or text
    is_flawed = "\0" in as_read if as_read.isascii() else _NOT_TEXT.search(as_read)
    return _broken(_flaw(as_read), text) if is_flawed else text


def _flaw(text: str) -> str:
    what = "has a NUL, so it is not UTF-8 text" if "\0" in text else "is not UTF-8"
    return f"{what}. Save the file again with the encoding UTF-8."


def _broken(reason: str, text: str) -> str:
    """It travels on, so that a stream can name it or pass over it. `text` gives it a key of its own."""
    return f"{BROKEN}{reason}{BROKEN}{text!a}"
