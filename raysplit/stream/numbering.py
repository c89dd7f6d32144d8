"""Giving each row that a rank reads its *spot*: the pass that it is in, and its position there, as one number."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, fingerprint, join
from raysplit.arrow.columns import KEY, SPOT
from raysplit.stream.reader import Cursor

PASS_SPOTS = 1 << 36  # a spot is the pass times this, plus the position


class NumberedRows:
    """A rank's part of one pass over a shard.

    With `block_rows`, blocks of that size are dealt to the ranks in turn, and that gives each row its position.
    Without it all rows have position 0.
    """

    def __init__(
        self, cursor: Cursor, of_pass: int, block_rows: int | None, rank: int, world: int, first: int = 0
    ) -> None:
        """The read starts at the position `first`."""
        self.block_rows, self.pulled, self.is_irregular, self._first = block_rows, 0, False, first
        self._cursor, self._start, self._rank, self._world = cursor, of_pass * PASS_SPOTS, rank, world

    @property
    def exhausted(self) -> bool:
        return self._cursor.exhausted

    @property
    def next_spot(self) -> int:
        """No row before this is still to be pulled."""
        return self._start + (PASS_SPOTS if self.exhausted else int(self.positions(np.array(self.pulled))))

    def pull(self, rows: int, size: int, whole_blocks: bool) -> list[pa.Table]:
        """About so many rows, or fewer if they come to `size` bytes."""
        parts, first = self._cursor.take(rows, size, whole_blocks or bool(self.block_rows)), self.pulled
        for part in parts:
            self.is_irregular |= bool(
                self.block_rows and (self.pulled % self.block_rows or len(part) > self.block_rows)
            )
            self.pulled += len(part)
        if not whole_blocks and parts and all(part.schema == parts[0].schema for part in parts):
            parts = [join.concat(parts)]  # blocks of other types are hashed first: joining may change their form
        spots = np.split(self._start + self.positions(np.arange(first, self.pulled)), np.cumsum(list(map(len, parts))))
        return [part.append_column(SPOT, pa.array(own)) for part, own in zip(parts, spots, strict=False)]

    def positions(self, counts: np.ndarray) -> np.ndarray:
        if not self.block_rows:
            return 0 * counts
        return (
            self._first
            + (counts // self.block_rows * self._world + self._rank) * self.block_rows
            + counts % self.block_rows
        )


class KeptRows:
    """A rank's part of pass after pass over a small source, all of which every rank has in memory.

    Ray takes a second or more to start a read, and a pass over a few rows may be trained in less.
    """

    exhausted = is_irregular = False

    def __init__(
        self, table: pa.Table, first_pass: int, block_rows: int, seed: Sequence[int] | None, rank: int, world: int
    ) -> None:
        """`table` has the rows' keys. With a `seed`, each pass has an order of its own."""
        self.block_rows, self.pulled = block_rows, 0
        self._salt = None if seed is None else np.random.SeedSequence(seed).generate_state(1, np.uint64)
        # Shuffled rows came in the order of one pass or another, which must not matter.
        self._table = (table if seed is None else table.sort_by(KEY)).combine_chunks()
        self._blocks_in_a_pass, self._nominal = -(-len(table) // block_rows), min(len(table), block_rows)
        self._next_block, self._world = first_pass * self._blocks_in_a_pass + rank, world

    @property
    def next_spot(self) -> int:
        of_pass, block = divmod(self._next_block, self._blocks_in_a_pass)
        return of_pass * PASS_SPOTS + block * self.block_rows

    def pull(self, rows: int, size: int, whole_blocks: bool) -> list[pa.Table]:
        """A short block counts as a whole one, so that all ranks go through the passes at one pace."""
        rows = min(rows, max(1, size * len(self._table) // self._table.nbytes))
        if (count := -(-rows // self._nominal)) <= 0:
            return []
        passes, blocks = np.divmod(self._next_block + self._world * np.arange(count), self._blocks_in_a_pass)
        self._next_block, self.pulled = self._next_block + self._world * count, self.pulled + count * self._nominal
        sizes = np.minimum(self.block_rows, len(self._table) - blocks * self.block_rows)
        positions, passes = columns.ranges(blocks * self.block_rows, sizes), passes.repeat(sizes)
        taken = self._table.take(positions if self._salt is None else self._shuffled(passes, positions))
        return [taken.append_column(SPOT, pa.array(passes * PASS_SPOTS + positions))]

    def _shuffled(self, passes: np.ndarray, positions: np.ndarray) -> np.ndarray:
        distinct, which = np.unique(passes, return_inverse=True)
        spots = (distinct[:, None] * PASS_SPOTS + np.arange(len(self._table))).view(np.uint64)
        return np.argsort(fingerprint.mix(spots ^ self._salt), axis=1, kind="stable")[which, positions]
