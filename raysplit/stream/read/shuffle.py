"""Where rows wait between being read and being used: a queue, or a shuffle buffer."""

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, join

BUFFER_BYTES = 256 << 20  # that a shuffle buffer holds on a rank, at most
_SLICE_ROWS = 8
_SLICES_AT_ONCE = 128


def in_random_slices(tables: Sequence[pa.Table], rng: np.random.Generator) -> Iterator[pa.Table]:
    """Gives a few neighbouring rows at a time, from anywhere in the tables, with no copy. A buffer parts them."""
    schemas: list[pa.Schema] = []
    for table in tables:
        if table.schema not in schemas:
            schemas.append(table.schema)
    kinds = [schemas.index(table.schema) for table in tables]
    slices_before = columns.offsets_of([-(-len(table) // _SLICE_ROWS) for table in tables])
    order = rng.permutation(slices_before[-1])
    for first in range(0, len(order), _SLICES_AT_ONCE):
        numbers = order[first : first + _SLICES_AT_ONCE]
        owners = np.searchsorted(slices_before, numbers, "right") - 1
        starts = (numbers - slices_before[owners]) * _SLICE_ROWS
        by_kind: dict[int, list[pa.Table]] = {}  # tables of different types stay apart until their rows are hashed
        for owner, start in zip(owners.tolist(), starts.tolist(), strict=True):
            by_kind.setdefault(kinds[owner], []).append(tables[owner].slice(start, _SLICE_ROWS))
        yield from map(pa.concat_tables, by_kind.values())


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
