"""Handing rows to a transform a chunk at a time: by their positions, or from a queue or a shuffle buffer."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Protocol

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, join
from raysplit.arrow.columns import PASS, POSITION
from raysplit.plan.items import UNTRACED, joined
from raysplit.stream.stats import Stats
from raysplit.stream.transform import Made, Transform, as_untraced

BUFFER_BYTES = 256 << 20  # that a shuffle buffer holds on a rank, at most
_CHUNK_ROWS = 128  # a tokenizer holds the GIL while it converts its output: for 30 ms of a step with 1,024 rows


class RowQueue:
    """Gives rows out in the order of their arrival. With `whole`, it never cuts a table."""

    size = 0  # rows kept back

    def __init__(self, whole: bool) -> None:
        self._whole = whole
        self._rows = 0
        self._tables: deque[pa.Table] = deque()

    def __len__(self) -> int:
        return self._rows

    def add(self, table: pa.Table) -> None:
        if table.num_rows:
            self._tables.append(table)
            self._rows += table.num_rows

    def take(self, most: int, drain: bool) -> pa.Table:
        taken: list[pa.Table] = []
        while self._tables and most > 0 and not (self._whole and taken):
            table = self._tables.popleft()
            if table.num_rows > most and not self._whole:
                self._tables.appendleft(table.slice(most))
                table = table.slice(0, most)
            taken.append(table)
            most -= table.num_rows
            self._rows -= table.num_rows
        return join.concat(taken)


class ShuffleBuffer:
    """Keeps `size` rows back and gives out a uniform sample of all that it holds, without copying them all.

    Each table is shuffled as it comes in, so a sample is a slice from the front of each.
    """

    def __init__(self, size: int, rng: np.random.Generator) -> None:
        self._most_rows = size
        self.rng = rng
        self._tables: list[tuple[pa.Table, int]] = []  # the rows left, and how many rows their memory holds

    @property
    def size(self) -> int:
        """The rows that it keeps back. They are fewer than was asked for where those would not fit in memory."""
        held = sum(table.nbytes for table, _ in self._tables)
        return min(self._most_rows, BUFFER_BYTES * len(self) // held) if held else self._most_rows

    def __len__(self) -> int:
        return sum(table.num_rows for table, _ in self._tables)

    def add(self, table: pa.Table) -> None:
        if table.num_rows:
            self._tables.append((self._shuffled(table), table.num_rows))

    def take(self, most: int, drain: bool) -> pa.Table:
        count = min(most, len(self) - (0 if drain else self.size))
        if count <= 0:
            return columns.EMPTY
        draws = self.rng.multivariate_hypergeometric([table.num_rows for table, _ in self._tables], count)
        taken = []
        kept = []
        for (table, stored), drawn in zip(self._tables, draws, strict=True):
            taken.append(table.slice(0, drawn))
            rest = table.slice(drawn)
            if rest.num_rows * 2 > stored:
                kept.append((rest, stored))
            elif rest.num_rows:
                kept.append((self._shuffled(rest), rest.num_rows))  # the copy frees the half already given out
        self._tables = kept
        return self._shuffled(join.concat(taken))

    def _shuffled(self, table: pa.Table) -> pa.Table:
        return table.take(self.rng.permutation(table.num_rows))


class Chunker(Protocol):
    @property
    def waiting(self) -> int:
        """The rows that it has been given and has not handed on."""

    @property
    def lacking(self) -> int:
        """The rows that its shuffle buffer is short of. It is below 0 if more than that are waiting."""

    def chunks(
        self, tables: Sequence[pa.Table], rows: int, is_last: bool, is_full: Callable[[], bool]
    ) -> Iterator[pa.Table]:
        """Takes these tables in, and gives chunks of about so many `rows` in all. It may stop once `is_full`."""

    def transformed(self, transform: Transform, chunk: Made, stats: Stats) -> Made:
        """Returns what the transform makes of one of those chunks."""


class FixedChunks:
    """Chunks are cut by their rows' positions, so a transform gets the same ones on any number of ranks."""

    waiting = 0
    lacking = 0

    def __init__(self, transform: Transform | None, block_rows: int) -> None:
        self._transform = transform
        self._block_rows = block_rows

    def chunks(
        self, tables: Sequence[pa.Table], rows: int, is_last: bool, is_full: Callable[[], bool]
    ) -> Iterator[pa.Table]:
        for table in tables:
            for start, stop in pairwise([*self._starts(table), len(table)]):
                yield table.slice(start, stop - start)

    def _starts(self, table: pa.Table) -> Sequence[int]:
        if self._transform is None:
            return [0]
        if self._transform.is_row_wise:
            return range(0, len(table), _CHUNK_ROWS)
        size = self._block_rows if self._transform.batch_rows else _CHUNK_ROWS
        positions = table[POSITION].to_numpy()
        chunk_of_row = positions - positions % self._block_rows % size
        return np.flatnonzero(np.diff(chunk_of_row, prepend=-1) | _starts_a_pass(table)).tolist()

    def transformed(self, transform: Transform, chunk: Made, stats: Stats) -> Made:
        made = transform.apply(chunk.table, chunk.items, stats, flush=True)
        is_untraced = made.items["flags"] & UNTRACED > 0
        if is_untraced.all() or not is_untraced.any():
            return made
        # A resume would run the transform on the traced rows alone, which could give other rows. So none stays traced.
        sources = made.items[~is_untraced]
        sources["cut"] = 0
        return made._replace(items=as_untraced(made.items), spent=joined([made.spent, sources]))


def _starts_a_pass(table: pa.Table) -> np.ndarray:
    return np.diff(table[PASS].to_numpy(), prepend=-1) != 0


class QueuedChunks:
    """Rows wait in a queue or a shuffle buffer, and the transform may hold some back until it has a whole batch."""

    def __init__(self, transform: Transform | None, queue: RowQueue | ShuffleBuffer) -> None:
        self._transform = transform
        self._queue = queue

    @property
    def waiting(self) -> int:
        return len(self._queue)

    @property
    def lacking(self) -> int:
        return self._queue.size - len(self._queue)

    def chunks(
        self, tables: Sequence[pa.Table], rows: int, is_last: bool, is_full: Callable[[], bool]
    ) -> Iterator[pa.Table]:
        for table in tables:
            self._queue.add(table)
        while rows > 0 and not is_full():
            chunk = self._queue.take(min(rows, _CHUNK_ROWS) if self._transform else rows, drain=is_last)
            if not len(chunk):
                return
            rows -= len(chunk)
            yield chunk

    def transformed(self, transform: Transform, chunk: Made, stats: Stats) -> Made:
        return transform.apply(chunk.table, chunk.items, stats, flush=False)
