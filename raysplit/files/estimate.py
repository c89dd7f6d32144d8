"""Estimates how many rows some files have, and where in each file they lie, without parsing them all."""

import bisect
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from raysplit.files.delimited import Dialect
from raysplit.files.find import File
from raysplit.files.ranges import head_size
from raysplit.files.records import Records, reading
from raysplit.files.rows import lines_at

SAMPLE_CHARACTERS = 16 << 20  # that are parsed, over all files
_LEAST_CHARACTERS = 128 << 10  # of one file
# The files that are sampled. Any others are taken to be like them.
_MOST_LOCAL_FILES = 1024
_MOST_STORED_FILES = 64
_MOST_FILES_OVER_HTTP = 32
_SPAN_BYTES = 256 << 10  # lines are counted for spans of this size
_MOST_SAMPLED_SPANS = 256  # over all files, where there is too much data to count every line


class RowCurve(NamedTuple):
    """How many rows of a file begin before each of some offsets. Between two, they are taken to lie evenly."""

    offsets: Sequence[float]
    rows: Sequence[float]
    is_counted: bool = False  # the last number is exact
    growth: float = 1.0  # the characters of its rows for each byte, where it is read from its start

    def before(self, offset: float) -> float:
        """It is called for every piece of a file, and `np.interp` would copy the whole curve each time."""
        after = bisect.bisect_right(self.offsets, offset)
        near = slice(max(0, after - 1), after + 1)
        return float(np.interp(offset, self.offsets[near], self.rows[near]))

    @property
    def total(self) -> float:
        return self.rows[-1]


def estimate_rows(files: Sequence[File], dialect: Dialect, counts_lines: bool, pool: Executor) -> dict[str, RowCurve]:
    """Returns a curve for each of these JSON, CSV or text files, by its path."""
    if not files:
        return {}
    size = max(1, sum(file.size for file in files))
    sampled = files[:: -(-len(files) // _most_sampled(files[0]))]

    def sample(file: File) -> RowCurve:
        share = file.size / size
        characters = max(_LEAST_CHARACTERS, int(SAMPLE_CHARACTERS * share))
        if file.is_over_http:
            return _curve(file, dialect, min(characters, head_size(file.size) // 2), spans=0)
        return _curve(file, dialect, characters, None if counts_lines else round(_MOST_SAMPLED_SPANS * share))

    curves = dict(zip((file.path for file in sampled), pool.map(sample, sampled), strict=True))
    rows_in_a_byte = sum(each.total for each in curves.values()) / max(1, sum(file.size for file in sampled))
    growth = max(each.growth for each in curves.values())
    for file in files:
        curves.setdefault(file.path, RowCurve([0, file.size], [0, file.size * rows_in_a_byte], growth=growth))
    return curves


def _most_sampled(file: File) -> int:
    if file.is_local:
        return _MOST_LOCAL_FILES
    return _MOST_FILES_OVER_HTTP if file.is_over_http else _MOST_STORED_FILES


def _curve(file: File, dialect: Dialect, characters: int, spans: int | None) -> RowCurve:
    """Parses so many characters, and counts the lines in so many spans of the file. With None, it counts all."""
    rows = 0
    parsed = 0  # characters
    records = Records(file, dialect)
    for number, text in records:
        rows += 1
        parsed += len(text)
        if parsed + 16 * rows <= characters:
            continue
        if file.compression or records.unit != "line" or spans == 0:
            share = records.share_read()
            return RowCurve([0, file.size], [0, rows / share], growth=parsed / share / file.size)
        offsets, lines = _counted_lines(file) if spans is None else _sampled_lines(file, spans)
        rows_in_a_line = rows / number  # a row may have several, and a blank one is no row
        return RowCurve(offsets.tolist(), np.maximum(lines * rows_in_a_line, rows * offsets / file.size).tolist())
    return RowCurve([0, file.size], [0, rows], is_counted=True, growth=parsed / max(1, file.size))


def _counted_lines(file: File) -> tuple[np.ndarray, np.ndarray]:
    offsets = np.append(np.arange(0, file.size, _SPAN_BYTES), file.size)
    return offsets, np.array(lines_at(file, offsets.tolist())) - 1


def _sampled_lines(file: File, spans: int) -> tuple[np.ndarray, np.ndarray]:
    """Cuts the file into equal parts, and takes each to be like a span from its middle."""
    offsets = np.linspace(0, file.size, spans + 1)
    lines = [0.0]
    with reading(file), file.open(ahead=0) as (stream, _):
        for start, stop in zip(offsets, offsets[1:], strict=False):
            stream.seek(int(max(start, (start + stop - _SPAN_BYTES) / 2)))
            data = stream.read(_SPAN_BYTES)
            lines.append(lines[-1] + max(0.5, data.count(b"\n")) * (stop - start) / max(1, len(data)))
    return offsets, np.array(lines)


def fewest_rows_in(size: int, curves: Sequence[RowCurve]) -> float | None:
    """Returns the fewest rows that any `size` bytes of these files, end to end, hold. None if they have no more."""
    offsets = np.cumsum([0, *(step for each in curves for step in np.diff(each.offsets))])
    rows = np.cumsum([0, *(step for each in curves for step in np.diff(each.rows))])
    if offsets[-1] <= size:
        return None
    starts = np.append(offsets[offsets + size < offsets[-1]], offsets[-1] - size)
    return float(np.min(np.interp(starts + size, offsets, rows) - np.interp(starts, offsets, rows)))
