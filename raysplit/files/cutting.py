"""Cuts a file into pieces that can be read apart from each other."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from raysplit.arrow import columns
from raysplit.files import parquet, records
from raysplit.files.delimited import Dialect, Header
from raysplit.files.find import File
from raysplit.files.limits import MAX_ROW_SIZE
from raysplit.files.rows import lines_at

WHOLE = -1
COMPRESSION = 4  # a guess at how much a compressed file grows


class Piece(NamedTuple):
    file: File
    start: int  # a byte, or a row group
    stop: int  # `WHOLE` for a file that can only be read from its start
    size: int  # in bytes, uncompressed
    line: int | None = None  # that holds the byte before its start, if the file's lines have been counted
    header: Header | None = None  # of a table that has been cut between its rows
    first_item: int | None = None  # of a JSON array that has been cut between its items
    stride: tuple[int, int] | None = None  # it stands only for one of so many random parts of its rows
    groups: parquet.Groups | None = None  # of Parquet or Arrow


def by_row_groups(file: File, footer: parquet.Footer, size: int) -> list[Piece]:
    ends = columns.offsets_of(footer.sizes)
    count = len(footer.sizes)
    starts = np.unique(ends[:-1] // size, return_index=True)[1].tolist() if footer.can_be_cut else [0][:count]
    return [
        Piece(file, a, b, int(ends[b] - ends[a]), groups=footer.groups(a, b))
        for a, b in itertools.pairwise([*starts, count])
    ]


def by_bytes(file: File, dialect: Dialect, size: int, counts_lines: bool, may_scan: bool) -> list[Piece]:
    """Cuts a JSON, CSV or text file into pieces of about `size` bytes, or else leaves it whole.

    A table or an array shows where its rows end only when it is read from its start. `may_scan` allows that.
    """
    if file.compression:
        return [Piece(file, 0, WHOLE, file.size * COMPRESSION)]
    if file.size > size and file.format != "CSV" and records.has_lines(file):
        spans = list(itertools.pairwise([*range(0, file.size, size), file.size]))
        lines = lines_at(file, [a - 1 for a, _ in spans]) if counts_lines else [None] * len(spans)
        return [Piece(file, a, b, b - a, line) for (a, b), line in zip(spans, lines, strict=True)]
    pieces = []
    if file.size > size and may_scan and file.format == "CSV":
        pieces = list(_between_rows(file, dialect, size))
    elif file.size > size and may_scan and file.format == "JSON":
        pieces = list(_between_items(file, size))
    return pieces if len(pieces) > 1 else [Piece(file, 0, WHOLE, file.size)]


def _between_rows(file: File, dialect: Dialect, size: int) -> Iterator[Piece]:
    header = records.Records(file, dialect).header()
    if header is None:
        return
    whole_rows = _pattern_of_whole_rows(header)
    with records.reading(file), file.open() as (stream, _):
        data = stream.read(max(size, 2 << 20))
        start = sum(map(len, data.splitlines(keepends=True)[: header.lines]))
        data = data[start:]
        line = header.lines
        # A row past the limit is left in the last piece, whose reader names it.
        while len(data) <= 4 * MAX_ROW_SIZE + size:
            while len(data) >= size and (end := _end_of_rows(data, size, whole_rows)):
                yield Piece(file, start, start + end, end, line, header)
                line += data.count(b"\n", 0, end) + data.count(b"\r", 0, end) - data.count(b"\r\n", 0, end)
                start = start + end
                data = data[end:]
            if not (more := stream.read(size)):
                break
            data += more
    if start < file.size:
        yield Piece(file, start, file.size, file.size - start, line, header)


def _pattern_of_whole_rows(header: Header) -> re.Pattern[bytes]:
    """Matches rows up to a line break that is in no quoted cell. As for `csv`, only a cell's first quote opens one."""
    if not header.quoting:
        return re.compile(rb"(?:[^\n]*+\n)*+")
    separator = re.escape(header.separator.encode())
    befores = [separator, rb"\n", rb"\r", rb"\A", *([separator + b" "] if header.spaced else [])]
    opens = b"(?:" + b"|".join(b"(?<=" + each + b")" for each in befores) + b")"
    quoted_cell = opens + rb'"(?:[^"]++|"")*+"'
    plain_quote = b"(?!" + opens + b')"'
    return re.compile(rb'(?:(?:[^"\n]++|' + quoted_cell + b"|" + plain_quote + rb")*+\n)*+")


def _end_of_rows(data: bytes, size: int, whole_rows: re.Pattern[bytes]) -> int:
    """Returns where the last row that ends within `size` bytes does, or else within all of them. 0 if none ends."""
    for limit in (size, len(data)):
        has_quotes = data.find(b'"', 0, limit) >= 0
        found = whole_rows.match(data, 0, limit) if has_quotes else None
        end = found.end() if found else data.rfind(b"\n", 0, limit) + 1
        if end:
            return end
    return 0


def _between_items(file: File, size: int) -> Iterator[Piece]:
    start = None
    first_item = 1
    end = 0
    for number, (begin, end) in enumerate(records.item_spans(file), 1):
        start = begin if start is None else start
        if end - start >= size:
            yield Piece(file, start, end, end - start, first_item=first_item)
            start = None
            first_item = number + 1
    if start is not None:
        yield Piece(file, start, end, end - start, first_item=first_item)
