"""The two kinds of read: one pass over a shard, and endless passes over a small source that is kept in memory."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import pyarrow as pa

from raysplit.background import BackgroundThread
from raysplit.dist.meeting import Meeting
from raysplit.errors import RaysplitError
from raysplit.plan.order import Frontier
from raysplit.stream.position import SeekPoint
from raysplit.stream.read.order import ByPosition, Order
from raysplit.stream.read.prepare import Supply
from raysplit.stream.read.reader import Reader
from raysplit.stream.read.row_estimate import SAMPLE
from raysplit.stream.read.rows import KeptRows, ShardRows
from raysplit.stream.reports import Reports
from raysplit.stream.resume.seek import BlockStart
from raysplit.stream.resume.source_ledger import SourceLedger

_NOT_AS_BEFORE = (
    "The files look as they did at the checkpoint, and yet their rows come in another order. Put the old files back. "
    "Or shuffle them with another seed, and the resume will go by the rows themselves."
)


class Read(Protocol):
    """Gives rows to prepare, and works out from the ranks' reports how far all have got."""

    supply: Supply
    worker: BackgroundThread  # that pulls and prepares its rows

    @property
    def order(self) -> Order: ...

    @property
    def first(self) -> int:
        """The position at which it starts."""

    @property
    def is_closed(self) -> bool: ...

    def rows_in_a_pass(self, reports: Reports, expected: int) -> int:
        """Returns the best guess at a pass's size."""

    def check(self, meeting: Meeting, reports: Reports) -> None:
        """Collective. Checks that the rows come as they should."""

    def frontier(self, before: Frontier, reports: Reports) -> Frontier:
        """Returns the point up to which every row has been prepared, or is done."""

    def close(self) -> None: ...


class ShardRead:
    """One pass over a shard. After a resume it may start at a `SeekPoint`."""

    def __init__(
        self,
        reader: Reader,
        order: Order,
        of_pass: int,
        start: SeekPoint | None,
        ledger: SourceLedger,
        add_keys: Callable[[pa.Table], pa.Table],
        joins_blocks: bool,
    ) -> None:
        self.reader = reader
        self.worker = reader.worker
        self.order = order
        self.first = start.position if start else 0
        rows = ShardRows(reader, order, of_pass, self.first, joins_blocks)
        self.supply = Supply(rows, order.chunker(of_pass), add_keys)
        self._ledger = ledger
        self.unchecked_start = start  # until rank 0 has seen that its first row is the right one
        self._samples_given = 0

    @property
    def is_closed(self) -> bool:
        return self.reader.closed

    def rows_in_a_pass(self, reports: Reports, expected: int) -> int:
        pulled = self.first + reports.pulled
        return pulled if reports.by_rank.has_pulled_all.all() else max(expected, pulled)

    def check(self, meeting: Meeting, reports: Reports) -> None:
        ranks = reports.by_rank
        if self.unchecked_start and (ranks.pulled[0] or ranks.has_pulled_all[0]):
            self._check_start(meeting, self.unchecked_start)
            self.unchecked_start = None
        is_uneven = reports.is_over and not self.order.is_dealt_in_turn(ranks.pulled)
        if is_uneven or ranks.is_irregular.any():
            if self.first:  # the resume has gone by the positions alone
                raise RaysplitError(_NOT_AS_BEFORE)
            self._ledger.lose_order("does not come in equal blocks, dealt to the ranks in turn")

    def _check_start(self, meeting: Meeting, start: SeekPoint) -> None:
        with meeting.fail_together():
            found = [(block.rows_before, block.mark, block.line) for block in self.reader.marked_blocks[:1]]
            if meeting.rank == 0 and found != [(0, start.mark, start.line)]:
                raise RaysplitError(_NOT_AS_BEFORE)

    def frontier(self, before: Frontier, reports: Reports) -> Frontier:
        if reports.is_over:
            return Frontier(before.of_pass + 1, 0)
        return self.order.frontier(before, reports, self.first, self._ledger.earlier_rows(before.of_pass))

    @property
    def bytes_read(self) -> int:
        return self.reader.size

    def last_block_before(self, position: int) -> BlockStart | None:
        """Returns this rank's last block that starts before this position."""
        blocks = self.reader.marked_blocks[:]  # the other thread may be adding to them
        counts = np.array([block.rows_before for block in blocks], np.int64)
        positions = self.first + self.order.positions(counts)
        last = int(np.searchsorted(positions, position)) - 1
        if last < 0:
            return None
        return BlockStart(int(positions[last]), blocks[last].mark, blocks[last].line)

    def new_samples(self) -> np.ndarray:
        """Returns, for each block since the last call, the rows up to its first and their share of the files."""
        samples = np.array(self.reader.shares[self._samples_given :], SAMPLE)
        self._samples_given += len(samples)
        samples["rows"] = self.first + self.order.rows_before(samples["rows"]) + 1
        return samples

    def close(self) -> None:
        self.reader.close()


class MemoryRead:
    """Pass after pass over rows in memory. Ray takes a second to start a read, and a small pass may last less."""

    first = 0

    def __init__(self, rows: KeptRows, order: ByPosition, first_pass: int) -> None:
        self._idle_reader = Reader([])  # for its thread
        self.worker = self._idle_reader.worker
        self.order = order
        self.supply = Supply(rows, order.chunker(first_pass), add_keys=lambda table: table)  # they have them

    @property
    def is_closed(self) -> bool:
        return self._idle_reader.closed

    def rows_in_a_pass(self, reports: Reports, expected: int) -> int:
        return expected

    def check(self, meeting: Meeting, reports: Reports) -> None:
        """Rows in memory cannot change."""

    def frontier(self, before: Frontier, reports: Reports) -> Frontier:
        return reports.prepared_to

    def close(self) -> None:
        self._idle_reader.close()
