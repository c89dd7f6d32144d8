"""Cutting files into pieces, dealing the pieces to read tasks, and what one task gives.

To shuffle, each task reads a window's worth of pieces and gives their rows in a random order. Neighbouring pieces are
dealt to different tasks at random, so every window draws evenly on all of the data. Data that fits one window is
shuffled whole. The order depends on the seed and the epoch, and not on the cluster.
"""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_hexdigest

import raysplit
from raysplit.arrow import columns, join, objects
from raysplit.arrow.canonical import canonical
from raysplit.cluster.shard import BlocksInTurn, ShardFacts, rows_in_a_block
from raysplit.files import parquet, records
from raysplit.files.delimited import Dialect
from raysplit.files.find import File
from raysplit.files.ranges import REQUEST_BYTES, head_size
from raysplit.files.rows import lines_at, with_places

WINDOW = 128 << 20
_TASK_BYTES = 16 << 20  # without a shuffle
_PIECES_IN_A_WINDOW = 512
_MOST_PIECES = 1 << 20
_FEWEST_PIECES = 16  # in a window, over HTTP
_SIDE_BY_SIDE = 8  # pieces that a task reads at once
_COMPRESSION = 4  # a guess at how much a compressed file grows
_TABLE_CHARACTERS = 1 << 20
_SAMPLE_CHARACTERS = 8 << 20
_WHOLE = -1
_TASK_ROWS = 1 << 40  # a mark is a task's number times this, plus a row's number in that task
_COUNTED_BYTES = 1 << 30  # in larger data, counting the lines would hold up the start. Rows are then placed by byte


class Piece(NamedTuple):
    file: File
    start: int  # a byte, or a row group
    stop: int  # `_WHOLE` for a file that can only be read from its start
    size: int  # in bytes, uncompressed
    line: int | None = None  # that holds the byte before its start, if the file's lines have been counted


@dataclass(frozen=True)
class PieceReader:
    dialect: Dialect
    as_records: bool  # for Parquet
    check: Callable[[File], object] | None  # of each file, by the task that reads its start
    select: Callable[[pa.Table], pa.Table] | None = None  # keeps some of the rows
    table_characters: int = _TABLE_CHARACTERS

    def tables(self, piece: Piece) -> Iterator[pa.Table]:
        return map(self.select, self._all_rows(piece)) if self.select else self._all_rows(piece)

    def _all_rows(self, piece: Piece) -> Iterator[pa.Table]:
        file = piece.file
        if self.check and not piece.start:
            self.check(file)
        if file.is_columnar:
            yield from parquet.read_groups(file, piece.start, piece.stop, self.as_records)
            return
        if piece.stop != _WHOLE:
            at, lines = records.read_range(file, piece.start, piece.stop, piece.line)
            yield from [_table(lines, file, "byte" if piece.line is None else "line", at)] if len(at) else ()
            return
        found = iter(whole := records.Records(file, self.dialect))
        while batch := _take(found, self.table_characters):
            numbers, texts = zip(*batch, strict=True)
            yield _table(texts, file, whole.unit, numbers)

    def in_order(self, pieces: Sequence[Piece]) -> Iterator[pa.Table]:
        for piece in pieces:
            yield from self.tables(piece)

    def shuffled(self, pieces: Sequence[Piece], window: int, seed: Sequence[int]) -> Iterator[pa.Table]:
        rng, large = np.random.default_rng(seed), window // _SIDE_BY_SIDE
        with ThreadPoolExecutor(_SIDE_BY_SIDE) as pool:
            small = pool.map(lambda piece: list(self.tables(piece)), (each for each in pieces if each.size <= large))
            held = [canonical(table) for tables in small for table in tables]
        # A piece that may not fit passes through the window, in turns with the others of its kind.
        readers, size = deque(self.tables(each) for each in pieces if each.size > large), 0
        while readers:
            if (table := next(reader := readers.popleft(), None)) is not None:
                readers.append(reader)
                held.append(canonical(table))
                size += columns.without_places(held[-1]).nbytes
            if size > 2 * window:
                yield from _in_random_order(held, rng)
                size = 0
        yield from _in_random_order(held, rng)


def _table(texts: Sequence[str], file: File, unit: str, numbers: Sequence[int] | np.ndarray) -> pa.Table:
    return with_places(pa.table({columns.RECORD: objects.from_json(texts)}), file.name, unit, numbers)


def _in_random_order(held: list[pa.Table], rng: np.random.Generator) -> Iterator[pa.Table]:
    """Empties `held`."""
    table = join.concat(held).combine_chunks()
    held.clear()
    order, step = rng.permutation(table.num_rows), max(1, 4 * _TABLE_CHARACTERS * len(table) // max(1, table.nbytes))
    for start in range(0, len(order), step):
        yield table.take(order[start : start + step])


def _take(found: Iterator[tuple[int, str]], characters: int) -> list[tuple[int, str]]:
    batch = []
    while characters > 0 and (record := next(found, None)):
        batch.append(record)
        characters -= len(record[1]) + 16
    return batch


class FileSet:
    def __init__(
        self,
        files: Sequence[File],
        dialect: Dialect,
        seed: int | None = None,
        window: int = WINDOW,
        check: Callable[[File], object] | None = None,
        counts_lines: bool = False,
    ) -> None:
        """A set of files in pieces. With no `seed`, rows keep the order of the files.

        With `counts_lines`, rows are placed by their lines however large or remote the files are.
        """
        files = dialect.applied_to(files)
        self.files, self.seed, self._window = files, seed, window
        with ThreadPoolExecutor(_SIDE_BY_SIDE) as pool:
            columnar = [file for file in files if file.is_columnar]
            footers = dict(zip((file.path for file in columnar), pool.map(parquet.read_footer, columnar), strict=True))
            total = sum(file.size for file in files)
            size = _TASK_BYTES if seed is None else max(window // _PIECES_IN_A_WINDOW, total // _MOST_PIECES, 1)
            over_http = max(size, min(REQUEST_BYTES, window // _FEWEST_PIECES))
            counts_lines |= total <= _COUNTED_BYTES and all(file.filesystem.type_name == "local" for file in files)
            cut = pool.map(
                lambda f: _cut(f, footers.get(f.path), over_http if f.is_over_http else size, counts_lines), files
            )
            self._pieces = list(itertools.chain.from_iterable(cut))
        schemas = [footer.schema for footer in footers.values()]
        alike = len(schemas) == len(files) and all(schema == schemas[0] for schema in schemas)
        self._reader = PieceReader(dialect, not alike, check)
        # On the Hub a file's path has its commit.
        is_dated = all(file.changed_ns or file.name.startswith("hf://") for file in files)
        known = [(file.name, file.size, file.changed_ns) for file in files], replace(dialect, has_columns=None), window
        self._identity = xxh3_64_hexdigest(repr([raysplit.__version__, *known]).encode()) if is_dated else None
        self.size = sum(piece.size for piece in self._pieces)
        rows, self.is_counted = _count([file for file in files if file.path not in footers], dialect)
        self.rows = rows + sum(sum(footer.rows) for footer in footers.values())  # an estimate unless `is_counted`

    @property
    def signature(self) -> str | None:
        """While this stays the same, so do the rows and their order. None if that cannot be known."""
        return self._identity and f"{self._identity} {self.seed}"

    def part(self, select: Callable[[pa.Table], pa.Table], share: float, shuffled: bool, rule: str) -> "FileSet":
        """Only the rows that `select` keeps, which are about `share` of them. `rule` tells it from other choices."""
        part = copy.copy(self)
        part._identity = self._identity and xxh3_64_hexdigest(f"{self._identity} {rule}".encode())
        part._reader, part.seed = replace(self._reader, select=select), self.seed if shuffled else None
        part.rows, part.size, part.is_counted = max(1, round(self.rows * share)), round(self.size * share), False
        return part

    @property
    def block_rows(self) -> int:
        return rows_in_a_block(self.rows, self.size)

    def tasks(self, epoch: int) -> list[Callable[[], Iterator[pa.Table]]]:
        """The read tasks of one epoch. Their number is the same in every epoch."""
        pieces, order = self._pieces, np.arange(len(self._pieces))
        limit, most = (_TASK_BYTES,) * 2 if self.seed is None else (self._window, self._window // _SIDE_BY_SIDE)
        sizes = np.array([min(piece.size, most) for piece in pieces], np.int64)
        count = max(1, -(-int(sizes.sum()) // limit))
        if self.seed is not None:
            order = _spread_neighbours(len(pieces), count, np.random.default_rng([self.seed, epoch]))
        ends = columns.offsets_of(sizes[order])
        groups = np.split(order, np.searchsorted(ends[:-1], np.arange(1, count) * ends[-1] / count))
        chosen = [[pieces[index] for index in group] for group in groups]
        if self.seed is None:
            return [partial(self._reader.in_order, group) for group in chosen]
        return [partial(self._reader.shuffled, group, limit, [self.seed, epoch, n]) for n, group in enumerate(chosen)]

    def marked_tasks(self, epoch: int, mark: int = 0) -> list[Callable[[], Iterator[pa.Table]]]:
        """The tasks from the row with this mark on. Each row that they give has its own."""
        first, skipped = divmod(mark, _TASK_ROWS)
        return [
            partial(_marked, task, n, skipped * (n == first)) for n, task in enumerate(self.tasks(epoch)) if n >= first
        ]

    def marked_tables(self, epoch: int, mark: int) -> Iterator[pa.Table]:
        return (table for task in self.marked_tasks(epoch, mark) for table in task())

    def shard(self, rank: int = 0, world: int = 1) -> BlocksInTurn:
        """The blocks that Ray Data would give this rank."""
        facts = ShardFacts(
            rows=self.rows if self.is_counted else None,
            estimate=self.rows,
            shuffled=self.seed is not None,
            block_rows=self.block_rows,
            signature=self.signature,
        )
        return BlocksInTurn(self.tables, facts, rank, world, self.marked_tables)

    def in_file_order(self) -> Iterator[pa.Table]:
        return self._reader.in_order(self._pieces)

    def from_the_start(self) -> Iterator[pa.Table]:
        """The same rows, for a look at the first few. It reads little more than is taken."""
        for file, pieces in itertools.groupby(self._pieces, lambda piece: piece.file):
            if file.is_columnar:
                yield from self._reader.in_order(list(pieces))
            else:
                characters = head_size(file.size) // 2 if file.is_over_http else _TABLE_CHARACTERS
                yield from replace(self._reader, table_characters=characters).tables(Piece(file, 0, _WHOLE, file.size))

    def tables(self, epoch: int = 0) -> Iterator[pa.Table]:
        """What the tasks give, one after another."""
        for task in self.tasks(epoch):
            yield from task()


def _marked(task: Callable[[], Iterator[pa.Table]], number: int, skipped: int) -> Iterator[pa.Table]:
    end = 0
    for table in task():
        start, end = end, end + len(table)
        if end > skipped:
            marks = number * _TASK_ROWS + np.arange(max(start, skipped), end)
            yield table.slice(len(table) - len(marks)).append_column(columns.MARK, pa.array(marks))


def _spread_neighbours(pieces: int, windows: int, rng: np.random.Generator) -> np.ndarray:
    """A random order of the pieces, each of whose `windows` parts has one of every `windows` neighbours."""
    runs = -(-pieces // windows)
    window_of = rng.permuted(np.tile(np.arange(windows), (runs, 1)), axis=1).ravel()[:pieces]
    return np.argsort(window_of + rng.random(pieces))


def _cut(file: File, footer: parquet.Footer | None, size: int, counts_lines: bool) -> list[Piece]:
    if footer is not None:
        ends, count = columns.offsets_of(footer.sizes), len(footer.sizes)
        starts = [0][:count] if file.compression else np.unique(ends[:-1] // size, return_index=True)[1].tolist()
        return [Piece(file, a, b, int(ends[b] - ends[a])) for a, b in itertools.pairwise([*starts, count])]
    if file.size > size and file.format != "CSV" and not file.compression and records.has_lines(file):
        spans = list(itertools.pairwise([*range(0, file.size, size), file.size]))
        lines = lines_at(file, [a - 1 for a, _ in spans]) if counts_lines else [None] * len(spans)
        return [Piece(file, a, b, b - a, line) for (a, b), line in zip(spans, lines, strict=True)]
    return [Piece(file, 0, _WHOLE, file.size * (_COMPRESSION if file.compression else 1))]


def _count(files: Sequence[File], dialect: Dialect) -> tuple[int, bool]:
    """The rows, and whether the sample reached their end. If not, they are estimated from it."""
    rows = characters = done = 0
    total = sum(file.size for file in files)
    for file in files:
        for _, text in (found := records.Records(file, dialect)):
            rows, characters = rows + 1, characters + len(text) + 16
            if characters > _SAMPLE_CHARACTERS or (file.is_over_http and characters > head_size(total) // 2):
                return round(rows * total / (done + found.share_read() * file.size)), False
        done += file.size
    return rows, True
