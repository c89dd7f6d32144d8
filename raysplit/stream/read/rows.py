"""Pulling a rank's rows, from its shard or from memory, each with its pass and its position there."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, fingerprint, join
from raysplit.arrow.columns import KEY, PASS, POSITION
from raysplit.plan.items import ROW
from raysplit.plan.order import Frontier
from raysplit.stream.read.order import Order
from raysplit.stream.read.reader import Cursor

_PASS_STRIDE = 1 << 36  # more than a pass has rows


class Rows(Protocol):
    pulled: int
    is_irregular: bool  # a block did not have the size that it should

    @property
    def exhausted(self) -> bool: ...

    @property
    def next_row(self) -> Frontier:
        """No row before this point is still to be pulled by this rank."""

    def pull(self, rows: int, size: int) -> list[pa.Table]:
        """Returns about so many rows, or fewer if they come to `size` bytes."""


class ShardRows:
    """A rank's part of one pass over a shard, from the position `first` on."""

    def __init__(self, cursor: Cursor, order: Order, of_pass: int, first: int, joins_blocks: bool) -> None:
        self._cursor = cursor
        self._order = order
        self._of_pass = of_pass
        self._first = first
        self._joins_blocks = joins_blocks
        self.pulled = 0
        self.is_irregular = False

    @property
    def exhausted(self) -> bool:
        return self._cursor.exhausted

    @property
    def next_row(self) -> Frontier:
        if self.exhausted:
            return Frontier(self._of_pass + 1, 0)
        position = self._first + int(self._order.positions(np.array(self.pulled)))
        return Frontier(self._of_pass, position * ROW)

    def pull(self, rows: int, size: int) -> list[pa.Table]:
        blocks = self._order.take(self._cursor, rows, size)
        count = self.pulled
        for block in blocks:
            if not self._order.fits(self.pulled, block):
                self.is_irregular = True
            self.pulled += len(block)
        # Blocks of different types stay apart until they are hashed, since joining may change their values' form.
        if self._joins_blocks and blocks and all(block.schema == blocks[0].schema for block in blocks):
            blocks = [join.concat(blocks)]
        numbered = []
        for block in blocks:
            positions = self._first + self._order.positions(np.arange(count, count + len(block)))
            numbered.append(_with_positions(block, np.full(len(block), self._of_pass), positions))
            count += len(block)
        return numbered


class KeptRows:
    """A rank's part of pass after pass over a small source, all of which every rank has in memory."""

    exhausted = False
    is_irregular = False

    def __init__(
        self, table: pa.Table, first_pass: int, block_rows: int, seed: Sequence[int] | None, rank: int, world: int
    ) -> None:
        """`table` has the rows' keys. With a `seed`, each pass has an order of its own."""
        self._salt = None
        if seed is not None:
            self._salt = np.random.SeedSequence(seed).generate_state(1, np.uint64)
            table = table.sort_by(KEY)  # they came in the order of one pass or another, which must not matter
        self._table = table.combine_chunks()
        self._block_rows = block_rows
        self._blocks_in_a_pass = -(-len(table) // block_rows)
        self._next_block = first_pass * self._blocks_in_a_pass + rank  # counted over all passes
        self._world = world
        self.pulled = 0

    @property
    def next_row(self) -> Frontier:
        of_pass, block = divmod(self._next_block, self._blocks_in_a_pass)
        return Frontier(of_pass, block * self._block_rows * ROW)

    def pull(self, rows: int, size: int) -> list[pa.Table]:
        rows = min(rows, max(1, size * len(self._table) // self._table.nbytes))
        # A pass's short last block counts as a whole one, so that all ranks go through the passes at one pace.
        whole_block = min(len(self._table), self._block_rows)
        count = -(-rows // whole_block)
        if count <= 0:
            return []
        passes, blocks = np.divmod(self._next_block + self._world * np.arange(count), self._blocks_in_a_pass)
        self._next_block += self._world * count
        self.pulled += count * whole_block

        starts = blocks * self._block_rows
        sizes = np.minimum(self._block_rows, len(self._table) - starts)
        positions = columns.ranges(starts, sizes)
        passes = passes.repeat(sizes)
        indices = positions if self._salt is None else self._shuffled(passes, positions)
        return [_with_positions(self._table.take(indices), passes, positions)]

    def _shuffled(self, passes: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Returns the index of the row at each position, where each pass is sorted by a hash."""
        distinct, which = np.unique(passes, return_inverse=True)
        numbers = (distinct[:, None] * _PASS_STRIDE + np.arange(len(self._table))).view(np.uint64)
        orders = np.argsort(fingerprint.mix(numbers ^ self._salt), axis=1, kind="stable")
        return orders[which, positions]


def _with_positions(table: pa.Table, passes: np.ndarray, positions: np.ndarray) -> pa.Table:
    return table.append_column(PASS, pa.array(passes)).append_column(POSITION, pa.array(positions))
