"""How a source's rows get their places in a pass. Every rank works out the same places.

A repeatable source comes in equal blocks that the ranks get in turn, so a rank can count out each row's position.
The rows of any other source are placed as they arrive.
"""

import zlib
from typing import Protocol

import numpy as np
import pyarrow as pa

from raysplit.cluster.facts import ShardFacts
from raysplit.plan.items import ROW
from raysplit.plan.order import Frontier, Shuffle, generator, in_turns
from raysplit.ranks.meeting import Meeting
from raysplit.stream.options import Options, SourceOptions
from raysplit.stream.prepare.chunks import Chunker, FixedChunks, QueuedChunks, RowQueue, ShuffleBuffer
from raysplit.stream.reports import Reports


class Order(Protocol):
    has_positions: bool  # a row has the same place on any number of ranks

    @property
    def block_rows(self) -> int | None:
        """The size of the blocks that the shard must come in, or None if any will do."""

    @property
    def shuffle(self) -> Shuffle | None:
        """The shuffle that is left for the planner to do."""

    @property
    def takes_whole_blocks(self) -> bool:
        """Whether a rank pulls a block in one piece."""

    def positions(self, counts: np.ndarray) -> np.ndarray:
        """Returns where in a read the row stands that this rank pulls after so many others. 0 if that is unknown."""

    def rows_before(self, counts: np.ndarray) -> np.ndarray:
        """Returns about how many rows all ranks have pulled, once this one has pulled so many."""

    def fits(self, pulled: int, block: pa.Table) -> bool:
        """Whether this block can come after so many rows on one rank."""

    def is_dealt_in_turn(self, pulled: np.ndarray) -> bool:
        """Whether a read can end with so many rows on each rank."""

    def chunker(self, of_pass: int) -> Chunker:
        """Returns what hands this pass's rows to the transform."""

    def frontier(self, before: Frontier, reports: Reports, first: int, done_rows: int) -> Frontier:
        """Returns how far all ranks have prepared a read that has not ended. It began at position `first`.

        So many `done_rows` of its pass will never be prepared.
        """

    def placed(self, arrived: np.ndarray, start: int, stop: int) -> np.ndarray:
        """Returns all ranks' new items with their places, which lie between `start` and `stop`."""


class ByPosition:
    """A row's place is its position, whatever the number of ranks and their timing."""

    has_positions = True
    takes_whole_blocks = True

    def __init__(
        self, block_rows: int, source: str, options: SourceOptions, rank: int, world: int, is_fixed: bool = False
    ) -> None:
        self._transform = options.transform
        self._rank = rank
        self._world = world
        # A batch of the transform's must not span two ranks, so a block holds whole ones.
        batch_rows = options.transform.batch_rows if options.transform and not is_fixed else 0
        self.block_rows = batch_rows * max(1, block_rows // batch_rows) if batch_rows else block_rows
        self.shuffle = None
        if options.shuffle_buffer:
            self.shuffle = Shuffle(options.shuffle_buffer, (options.seed, zlib.crc32(source.encode())))

    def positions(self, counts: np.ndarray) -> np.ndarray:
        own_blocks, within = np.divmod(counts, self.block_rows)
        return (own_blocks * self._world + self._rank) * self.block_rows + within

    def rows_before(self, counts: np.ndarray) -> np.ndarray:
        return self.positions(counts)

    def fits(self, pulled: int, block: pa.Table) -> bool:
        return pulled % self.block_rows == 0 and len(block) <= self.block_rows

    def is_dealt_in_turn(self, pulled: np.ndarray) -> bool:
        return bool((np.diff(pulled) <= 0).all() and np.ptp(pulled) <= self.block_rows)

    def chunker(self, of_pass: int) -> Chunker:
        return FixedChunks(self._transform, self.block_rows)

    def frontier(self, before: Frontier, reports: Reports, first: int, done_rows: int) -> Frontier:
        prepared = reports.prepared_to
        if prepared.of_pass != before.of_pass:
            return before
        # A rank may not know yet that its next block will never come.
        return Frontier(before.of_pass, min(prepared.place, (first + reports.pulled) * ROW))

    def placed(self, arrived: np.ndarray, start: int, stop: int) -> np.ndarray:
        return arrived


class ByArrival:
    """The ranks take turns to give their next row, so that few rows have to move. Each shuffles its own."""

    has_positions = False
    block_rows = None
    shuffle = None

    def __init__(self, source: str, options: SourceOptions, whole_blocks: bool, rank: int, world: int) -> None:
        self._source = source
        self._options = options
        self.takes_whole_blocks = whole_blocks
        self._rank = rank
        self._world = world

    def positions(self, counts: np.ndarray) -> np.ndarray:
        return np.zeros_like(counts)

    def rows_before(self, counts: np.ndarray) -> np.ndarray:
        return counts * self._world

    def fits(self, pulled: int, block: pa.Table) -> bool:
        return True

    def is_dealt_in_turn(self, pulled: np.ndarray) -> bool:
        return True

    def chunker(self, of_pass: int) -> Chunker:
        options = self._options
        if options.shuffle_buffer is None:
            return QueuedChunks(options.transform, RowQueue(self.takes_whole_blocks))
        rng = generator(f"buffer of {self._source}", options.seed, of_pass, self._rank)
        return QueuedChunks(options.transform, ShuffleBuffer(options.shuffle_buffer, rng))

    def frontier(self, before: Frontier, reports: Reports, first: int, done_rows: int) -> Frontier:
        return Frontier(before.of_pass, (done_rows + reports.used) * ROW)

    def placed(self, arrived: np.ndarray, start: int, stop: int) -> np.ndarray:
        by_rank = np.bincount(arrived["slot"] % self._world)
        return in_turns(arrived, by_rank, start, stop)


def choose_order(
    source: str, facts: ShardFacts, has_envelopes: bool, own: SourceOptions, options: Options, meeting: Meeting
) -> Order:
    # Once they are out of their envelopes, the rows no longer come in equal blocks.
    has_equal_blocks = has_envelopes or not facts.followed_steps
    if facts.block_rows and has_equal_blocks and options.keeps_order:
        return ByPosition(facts.block_rows, source, own, meeting.rank, meeting.world, facts.has_fixed_blocks)
    return ByArrival(source, own, options.batches.whole_blocks, meeting.rank, meeting.world)
