"""The two kinds of read: one pass over a shard, and endless passes over a small source that is kept in memory."""

import weakref
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, fingerprint, join
from raysplit.arrow.columns import KEY, PASS, POSITION
from raysplit.background import BackgroundThread
from raysplit.plan.items import ROW
from raysplit.plan.order import Frontier
from raysplit.stream.position import BlockStart
from raysplit.stream.reports import Reports
from raysplit.stream.source.order import ByPosition, Order
from raysplit.stream.source.reader import Reader
from raysplit.stream.source.size import SAMPLE

_PASS_STRIDE = 1 << 36  # more than a pass has rows


class Read(Protocol):
    """Gives this rank's rows, each with its pass and its position there. Only its `worker` may call `pull`."""

    worker: BackgroundThread
    first: int  # the position at which it starts
    pulled: int  # rows
    is_irregular: bool  # a block did not have the size that it should

    @property
    def order(self) -> Order: ...

    @property
    def is_closed(self) -> bool: ...

    @property
    def is_exhausted(self) -> bool: ...

    @property
    def next_row(self) -> Frontier:
        """No row before this point is still to be pulled by this rank."""

    def pull(self, rows: int, size: int) -> list[pa.Table]:
        """Returns about so many rows, or fewer if they come to `size` bytes."""

    def rows_in_a_pass(self, reports: Reports, expected: int) -> int:
        """Returns the best guess at a pass's size."""

    def frontier(self, before: Frontier, reports: Reports) -> Frontier:
        """Returns the point up to which all ranks have prepared every row, or found it done."""

    def close(self) -> None: ...


class ShardRead:
    """One pass over a shard, from the position `first` on. So many `done_rows` of the pass will not be prepared."""

    def __init__(
        self, reader: Reader, order: Order, of_pass: int, first: int, done_rows: int, joins_blocks: bool
    ) -> None:
        self.reader = reader
        self.worker = reader.worker
        self.order = order
        self.first = first
        self.pulled = 0
        self.is_irregular = False
        self._of_pass = of_pass
        self._done_rows = done_rows
        self._joins_blocks = joins_blocks
        self._samples_given = 0

    @property
    def is_closed(self) -> bool:
        return self.reader.closed

    @property
    def is_exhausted(self) -> bool:
        return self.reader.exhausted

    @property
    def next_row(self) -> Frontier:
        if self.is_exhausted:
            return Frontier(self._of_pass + 1, 0)
        position = self.first + int(self.order.positions(np.array(self.pulled)))
        return Frontier(self._of_pass, position * ROW)

    def pull(self, rows: int, size: int) -> list[pa.Table]:
        blocks = self.reader.take(rows, size, self.order.takes_whole_blocks)
        count = self.pulled
        for block in blocks:
            if not self.order.fits(self.pulled, block):
                self.is_irregular = True
            self.pulled += len(block)
        # Blocks of different types stay apart until they are hashed, since joining may change their values' form.
        if self._joins_blocks and blocks and all(block.schema == blocks[0].schema for block in blocks):
            blocks = [join.concat(blocks)]
        numbered = []
        for block in blocks:
            positions = self.first + self.order.positions(np.arange(count, count + len(block)))
            numbered.append(_with_positions(block, np.full(len(block), self._of_pass), positions))
            count += len(block)
        return numbered

    def rows_in_a_pass(self, reports: Reports, expected: int) -> int:
        pulled = self.first + reports.pulled
        return pulled if reports.by_rank.has_pulled_all.all() else max(expected, pulled)

    def is_regular(self, reports: Reports) -> bool:
        """Whether all ranks' blocks have come as its order needs them."""
        is_uneven = reports.is_over and not self.order.is_dealt_in_turn(reports.by_rank.pulled)
        return not (is_uneven or reports.by_rank.is_irregular.any())

    def frontier(self, before: Frontier, reports: Reports) -> Frontier:
        if reports.is_over:
            return Frontier(before.of_pass + 1, 0)
        return self.order.frontier(before, reports, self.first, self._done_rows)

    @property
    def bytes_read(self) -> int:
        return self.reader.size

    def last_block_before(self, position: int) -> BlockStart | None:
        """Returns this rank's last block from `read_files` that starts before this position."""
        blocks = self.reader.marked_blocks[:]  # the other thread may be adding to them
        counts = np.array([block.position for block in blocks], np.int64)
        positions = self.first + self.order.positions(counts)
        last = int(np.searchsorted(positions, position)) - 1
        return blocks[last]._replace(position=int(positions[last])) if last >= 0 else None

    def new_samples(self) -> np.ndarray:
        """Returns, for each block since the last call, the rows up to its first and their share of the files."""
        samples = np.array(self.reader.shares[self._samples_given :], SAMPLE)
        self._samples_given += len(samples)
        samples["rows"] = self.first + self.order.rows_before(samples["rows"]) + 1
        return samples

    def close(self) -> None:
        self.reader.close()


class MemoryRead:
    """Pass after pass over rows that every rank has. Ray takes a second to start a read, and a pass may last less."""

    first = 0
    is_exhausted = False
    is_irregular = False

    def __init__(
        self, table: pa.Table, order: ByPosition, first_pass: int, seed: Sequence[int] | None, rank: int, world: int
    ) -> None:
        """`table` has the rows' keys. With a `seed`, each pass has an order of its own."""
        self.order = order
        self.worker = BackgroundThread("raysplit-feed")
        weakref.finalize(self, self.worker.stop)
        self.pulled = 0
        self.is_closed = False
        self._salt = None
        if seed is not None:
            self._salt = np.random.SeedSequence(seed).generate_state(1, np.uint64)
            table = table.sort_by(KEY)  # they came in the order of one pass or another, which must not matter
        self._table = table.combine_chunks()
        self._blocks_in_a_pass = -(-len(table) // order.block_rows)
        self._next_block = first_pass * self._blocks_in_a_pass + rank  # counted over all passes
        self._world = world

    @property
    def next_row(self) -> Frontier:
        of_pass, block = divmod(self._next_block, self._blocks_in_a_pass)
        return Frontier(of_pass, block * self.order.block_rows * ROW)

    def pull(self, rows: int, size: int) -> list[pa.Table]:
        block_rows = self.order.block_rows
        rows = min(rows, max(1, size * len(self._table) // self._table.nbytes))
        # A pass's short last block counts as a whole one, so that all ranks go through the passes at one pace.
        whole_block = min(len(self._table), block_rows)
        count = -(-rows // whole_block)
        if count <= 0:
            return []
        passes, blocks = np.divmod(self._next_block + self._world * np.arange(count), self._blocks_in_a_pass)
        self._next_block += self._world * count
        self.pulled += count * whole_block

        starts = blocks * block_rows
        sizes = np.minimum(block_rows, len(self._table) - starts)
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

    def rows_in_a_pass(self, reports: Reports, expected: int) -> int:
        return expected

    def frontier(self, before: Frontier, reports: Reports) -> Frontier:
        return reports.prepared_to

    def close(self) -> None:
        self.is_closed = True
        self.worker.stop()


def _with_positions(table: pa.Table, passes: np.ndarray, positions: np.ndarray) -> pa.Table:
    return table.append_column(PASS, pa.array(passes)).append_column(POSITION, pa.array(positions))
