"""What one read task does: it reads its pieces in their order, or gives their rows in a random one."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, fingerprint, join, objects
from raysplit.arrow.canonical import canonical
from raysplit.files import parquet, records
from raysplit.files.cutting import WHOLE, Piece
from raysplit.files.delimited import Dialect
from raysplit.files.estimate import RowCurve
from raysplit.files.find import File
from raysplit.files.ranges import REQUEST_BYTES
from raysplit.files.rows import with_places

SIDE_BY_SIDE = 8  # pieces that a task reads at once
TABLE_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class PieceReader:
    dialect: Dialect
    as_records: bool  # for Parquet
    check: Callable[[File], object] | None  # of each file, by the task that reads its start
    select: Callable[[pa.Table], pa.Table] | None = None  # keeps some of the rows
    table_characters: int = TABLE_CHARACTERS
    ahead: int | None = REQUEST_BYTES  # as for `File.open`, where a file is read from its start
    # By path. With these, each row gets a `SHARE`: the number of rows that its bytes were expected to hold.
    curves: Mapping[str, RowCurve] | None = None

    def tables(self, piece: Piece) -> Iterator[pa.Table]:
        for table, expected in self._all_rows(piece):
            if piece.stride:
                table = _stride_of(table, *piece.stride)
                expected = len(table) if piece.groups else expected / piece.stride[1]
            kept = self.select(table) if self.select else table
            if self.curves is not None:
                kept = kept.append_column(columns.SHARE, pa.array(np.full(len(kept), expected / max(1, len(kept)))))
            yield kept

    def _all_rows(self, piece: Piece) -> Iterator[tuple[pa.Table, float]]:
        """Gives the piece's tables, each with the number of rows that it was expected to have."""
        file = piece.file
        if self.check and not piece.start:
            self.check(file)
        if piece.groups:
            for table in parquet.read_groups(file, piece.groups, self.as_records):
                yield table, len(table)
        elif piece.stop == WHOLE:
            found = iter(whole := records.Records(file, self.dialect, self.ahead))
            read = 0.0
            while batch := _take(found, self.table_characters):
                before = read
                read = whole.share_read() * file.size
                yield _table(file, whole.unit, *zip(*batch, strict=True)), self._expected(file, before, read)
        elif len(table := _of_range(piece, self.dialect)):
            yield table, self._expected(file, piece.start, piece.stop)

    def _expected(self, file: File, start: float, stop: float) -> float:
        return self.curves[file.path].before(stop) - self.curves[file.path].before(start) if self.curves else 0.0

    def in_order(self, pieces: Sequence[Piece]) -> Iterator[pa.Table]:
        for piece in pieces:
            yield from self.tables(piece)

    def shuffled(self, pieces: Sequence[Piece], window: int, seed: Sequence[int]) -> Iterator[pa.Table]:
        rng = np.random.default_rng(seed)
        with ThreadPoolExecutor(SIDE_BY_SIDE) as pool:
            read = list(pool.map(partial(self._if_small, window, len(pieces)), pieces))
        held = [table for tables in read for table in tables or ()]
        large = map(self.tables, [piece for piece, tables in zip(pieces, read, strict=True) if tables is None])
        del read

        # A piece that may not fit passes through the window, in turns with the others of its kind.
        readers = deque(itertools.islice(large, SIDE_BY_SIDE + 1))
        size = 0
        while readers:
            if (table := next(reader := readers.popleft(), None)) is None:
                readers.extend(itertools.islice(large, 1))
                continue
            readers.append(reader)
            held.append(canonical(table))
            size += columns.without_places(held[-1]).nbytes
            if size > 2 * window:
                yield from _in_random_order(held, rng)
                size = 0
        yield from _in_random_order(held, rng)

    def _if_small(self, window: int, pieces: int, piece: Piece) -> list[pa.Table] | None:
        """Returns the piece's tables, or None if it is large. Parquet's may be far larger than its footer says."""
        if piece.size > window // SIDE_BY_SIDE:
            return None
        tables = []
        room = max(2 * piece.size, window // pieces)
        for table in map(canonical, self.tables(piece)):
            tables.append(table)
            room -= columns.without_places(table).nbytes
            if room < 0 and piece.file.is_columnar:
                return None
        return tables


def _of_range(piece: Piece, dialect: Dialect) -> pa.Table:
    file = piece.file
    start = piece.start
    stop = piece.stop
    if piece.header and piece.line is not None:
        rows = list(records.rows_in_range(file, start, stop, piece.header, piece.line, dialect))
        return _table(file, "line", *zip(*rows, strict=True)) if rows else columns.EMPTY
    if piece.first_item is not None:
        texts = records.items_in_range(file, start, stop)
        return _table(file, "item", np.arange(len(texts)) + piece.first_item, texts)
    return _table(file, "byte" if piece.line is None else "line", *records.read_range(file, start, stop, piece.line))


def _table(file: File, unit: str, numbers: Sequence[int] | np.ndarray, texts: Sequence[str]) -> pa.Table:
    if not len(numbers):
        return columns.EMPTY
    return with_places(pa.table({columns.RECORD: objects.from_json(texts)}), file.name, unit, numbers)


def _stride_of(table: pa.Table, part: int, parts: int) -> pa.Table:
    """Returns the rows that fall to one of some parts, by a hash of their numbers."""
    if not len(table):
        return table
    hashes = fingerprint.mix(table[columns.AT].to_numpy().view(np.uint64))
    return canonical(table).filter(hashes % np.uint64(parts) == part)


def _in_random_order(held: list[pa.Table], rng: np.random.Generator) -> Iterator[pa.Table]:
    """Empties `held`."""
    table = join.concat(held).combine_chunks()
    held.clear()
    order = rng.permutation(table.num_rows)
    step = max(1, 4 * TABLE_CHARACTERS * len(table) // max(1, table.nbytes))
    for start in range(0, len(order), step):
        yield table.take(order[start : start + step])


def _take(found: Iterator[tuple[int, str]], characters: int) -> list[tuple[int, str]]:
    batch = []
    while characters > 0 and (record := next(found, None)):
        batch.append(record)
        characters -= len(record[1]) + 16
    return batch
