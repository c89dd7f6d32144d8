"""The records in a file of each format, with the place of each for error messages."""

import csv
import io
import itertools
import json
import lzma
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raysplit.cli.data.files import File
from raysplit.core.errors import InputError

MAX_ROW_SIZE = 16 << 20  # characters
MAX_NESTING = 32
MAX_WHOLE_FILE = 512 << 20  # for what cannot be read piece by piece: a JSON array, or Parquet inside an archive
_MOST_TITLE_LINES = 50

Record = tuple[str, dict[str, Any]]
IsHeader = Callable[[Sequence[str]], bool]


class Records:
    """Iterating gives (place, record). `share_read` is how much of the file those so far took up."""

    def __init__(self, file: File, is_header: IsHeader, numbers_as_text: bool = False) -> None:
        self._file, self._is_header = file, is_header
        as_typed = str if numbers_as_text else None
        self._json = json.JSONDecoder(parse_float=as_typed, parse_int=as_typed, parse_constant=lambda _: None)
        self.share_read: Callable[[], float] = lambda: 1.0

    def __iter__(self) -> Iterator[Record]:
        path = self._file.path
        try:
            with self._file.open() as (stream, raw):
                if self._file.format == "Parquet":
                    yield from self._parquet(stream)
                    return
                self.share_read = lambda: raw.tell() / self._file.size
                text = io.TextIOWrapper(stream, encoding="utf-8-sig")
                readers = {"JSON": self._json_records, "CSV": self._table, "text": self._plain}
                yield from readers[str(self._file.format)](text)
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not UTF-8 ({error.reason}). Save it again with the encoding UTF-8.") from error
        except RecursionError as error:
            raise too_deep(path) from error
        except (OSError, EOFError, lzma.LZMAError, zlib.error, pa.ArrowException) as error:
            raise InputError(
                f"{path} cannot be read as {self._file.format}: {error}. Check that it is whole, that its name says "
                "what it holds, and that every node can reach it."
            ) from error

    def _lines(self, text: io.TextIOWrapper, start: str = "") -> Iterator[str]:
        for number in itertools.count(1):
            line, start = start + text.readline(MAX_ROW_SIZE + 2), ""
            if not line:
                return
            if len(line) > MAX_ROW_SIZE + 1:
                raise too_big(f"{self._file.path}, line {number}")
            if "\0" in line:
                raise InputError(f"{self._file.path} is not UTF-8 text: line {number} has a NUL. Save it as UTF-8.")
            yield line

    def _plain(self, text: io.TextIOWrapper) -> Iterator[Record]:
        for number, line in enumerate(self._lines(text), 1):
            if line.strip():
                yield f"line {number}", {"text": line.removesuffix("\n")}

    def _json_records(self, text: io.TextIOWrapper) -> Iterator[Record]:
        blank_lines = 0
        while (first := text.read(1)).isspace():
            blank_lines += first == "\n"
        if first == "[":
            whole = first + self._read_whole(text, "JSON Lines")
            items = ((f"item {number}", item) for number, item in enumerate(self._decode(whole, blank_lines), 1))
            self.share_read = lambda: 0.0  # unknown, and counting the rest costs nothing more
        else:
            lines = enumerate(self._lines(text, first), blank_lines)
            items = ((f"line {before + 1}", self._decode(line, before)) for before, line in lines if line.strip())
        for place, item in items:
            if not isinstance(item, dict):
                raise InputError(f'{self._file.path}, {place} is not an object. Write each row as {{"text": "..."}}.')
            yield place, item

    def _decode(self, text: str, lines_before: int) -> Any:
        try:
            return self._json.decode(text.rstrip())
        except ValueError as error:
            raise InputError(
                f"{self._file.path}, line {lines_before + getattr(error, 'lineno', 1)} is not valid JSON: "
                f"{getattr(error, 'msg', error)}. The file must hold one object on each line, or one array of objects."
            ) from error

    def _read_whole(self, stream: Any, instead: str) -> Any:
        if self._file.size > MAX_WHOLE_FILE or len(whole := stream.read(MAX_WHOLE_FILE + 1)) > MAX_WHOLE_FILE:
            raise InputError(
                f"{self._file.path} would have to be read whole, and is over the limit of {MAX_WHOLE_FILE >> 20} MiB "
                f"for that. Save it as {instead}, which streams."
            )
        return whole

    def _table(self, text: io.TextIOWrapper) -> Iterator[Record]:
        csv.field_size_limit(MAX_ROW_SIZE)
        lines = self._lines(text)
        top = list(itertools.islice(lines, _MOST_TITLE_LINES + 1))
        if not top:
            return
        above, delimiter = self._find_header(top)
        # Where the header has a space after each separator, so do the rows, and it is no part of their text.
        spaced = 0 < top[above].count(delimiter) == top[above].count(delimiter + " ")
        rest = itertools.chain(top[above:], lines)
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        place = f"line {above + 1}"
        try:
            header = next(reader)
            for name, count in Counter(header).items():
                others = [other for other in header if other != name]
                if count > 1 and self._is_header(header) and not self._is_header(others):
                    raise InputError(f"{self._file.path} has two columns named {name!r}. Rename one.")
            yield place, dict.fromkeys(header, NO_ROW)
            while True:
                place = f"line {above + reader.line_num + 1}"
                if (cells := next(reader, None)) is None:
                    return
                if not cells or (len(cells) == 1 and cells[0].isspace()):  # a blank line
                    continue
                if any(name.strip() for name in header[len(cells) :]) or any(cells[len(header) :]):
                    raise InputError(
                        f"{self._file.path}, {place} has {len(cells)} cells, and the header has {len(header)}. "
                        f"Put double quotes round cells that hold {delimiter!r} or a line break."
                    )
                yield place, dict(zip(header, cells, strict=False))
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_big(f"{self._file.path}, {place}") from error
            raise InputError(
                f"{self._file.path}, {place} has a quote that is not closed or not doubled ({error}). "
                'Put double quotes round the cell, and write "" for each one inside it.'
            ) from error

    def _find_header(self, top: list[str]) -> tuple[int, str]:
        """The first line that names the wanted columns. Failing that, the widest, whose names the error will list."""
        delimiters = "\t,;" if self._file.extension == ".tsv" else ",;\t"
        readings = {
            (number, delimiter): next(csv.reader([line], delimiter=delimiter))
            for number, line in enumerate(top)
            for delimiter in delimiters
            if line.strip()
        }
        headers = [key for key, cells in readings.items() if self._is_header(cells)]
        width = {key: sum(bool(cell.strip()) for cell in cells) for key, cells in readings.items()}
        if headers:
            # A title can be the name of a column, and then the header is the next line with more names.
            return next((key for key in headers if width[key] > 1), headers[0])
        return next((key for key in readings if width[key] > 1), next(iter(readings), (0, ",")))

    def _parquet(self, stream: Any) -> Iterator[Record]:
        source = io.BytesIO(self._read_whole(stream, "plain Parquet")) if self._file.compression else stream
        parquet, number = pq.ParquetFile(source), 0
        self.share_read = lambda: number / parquet.metadata.num_rows
        yield "the schema", dict.fromkeys(parquet.schema_arrow.names, NO_ROW)
        for batch in parquet.iter_batches(batch_size=256):
            for record in batch.to_pylist():
                number += 1
                yield f"row {number}", record


NO_ROW = object()  # the values of a record that only names a file's columns


def too_big(place: str) -> InputError:
    return InputError(
        f"{place} is over the limit of {MAX_ROW_SIZE:,} characters for a row. "
        "Split it, or look for a missing line break or an unclosed quote."
    )


def too_deep(place: str) -> InputError:
    return InputError(
        f"{place} has lists or objects nested more than {MAX_NESTING} deep, which is the limit. Flatten it."
    )
