"""Starting each pass over one source: from its shard, or from memory once a mix has found it small."""

import zlib
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from raysplit.arrow import join
from raysplit.arrow.units import from_bytes, to_bytes
from raysplit.ranks.meeting import Meeting
from raysplit.stream.options import SMALL_BYTES, Options, SourceOptions
from raysplit.stream.position import BlockStart, SourcePosition
from raysplit.stream.reports import Reports
from raysplit.stream.source.order import ByPosition, Order
from raysplit.stream.source.reader import Reader
from raysplit.stream.source.reads import MemoryRead, ShardRead
from raysplit.stream.source.shard import ShardInput
from raysplit.stream.source.size import SourceSize

_KEPT_BLOCK_ROWS = 256


class Passes:
    """Its public fields are the same on every rank."""

    def __init__(
        self,
        name: str,
        shard: ShardInput,
        order: Order,
        own: SourceOptions,
        options: Options,
        add_keys: Callable[[pa.Table], pa.Table],
        at: SourcePosition,
    ) -> None:
        self._name = name
        self._shard = shard
        self._own = own
        self._options = options
        self._add_keys = add_keys
        self._kept_rows: pa.Table | None = None
        self.order = order
        self.size = SourceSize(shard.facts, own.expected_rows, at.rows)
        self.is_ordered = shard.facts.ordered
        self.may_be_kept = options.batches.is_mixed and not options.is_evaluation
        self.kept_from = at.kept_from  # the first pass that comes from memory
        self.first_read = at.first_read  # see `ShardInput`

    @property
    def expected_rows(self) -> int | None:
        return self.size.expected or self._shard.rows_in_memory

    def is_kept(self, of_pass: int) -> bool:
        return self.kept_from is not None and of_pass >= self.kept_from

    def read_from_memory(self, meeting: Meeting, of_pass: int) -> MemoryRead | None:
        """Collective. Starts reading at this pass, unless that is to come from the shard."""
        if self.is_kept(of_pass) and self._kept_rows is None:
            self._fetch_kept_rows(meeting, of_pass)
        if not self.is_kept(of_pass) or self._kept_rows is None:
            return None
        is_shuffled = self._shard.facts.shuffled or self._own.shuffle_buffer is not None
        seed = [self._own.seed, zlib.crc32(self._name.encode())] if is_shuffled else None
        order = ByPosition(_KEPT_BLOCK_ROWS, self._name, self._own, meeting.rank, meeting.world)
        return MemoryRead(self._kept_rows, order, of_pass, seed, meeting.rank, meeting.world)

    def _fetch_kept_rows(self, meeting: Meeting, of_pass: int) -> None:
        """Collective, in a new process. They may have grown too many since."""
        reader, _ = self._shard.read(meeting, of_pass, None, None)
        try:
            meeting.transfer(lambda: reader.take(SMALL_BYTES, SMALL_BYTES + 1, whole_blocks=True))
            self._kept_rows = self._all_rows_if_small(meeting, reader)
        finally:
            reader.close()
        if self._kept_rows is None:
            self.kept_from = None

    def read_shard(self, meeting: Meeting, of_pass: int, start: BlockStart, done_rows: int) -> ShardRead:
        """Collective."""
        reader, self.first_read = self._shard.read(meeting, of_pass, self.first_read, self.order.block_rows, start.mark)
        self.size.pulled = start.position
        joins_blocks = not self._options.batches.whole_blocks
        return ShardRead(reader, self.order, of_pass, start.position, done_rows, joins_blocks)

    def note_progress(self, meeting: Meeting, read: ShardRead, reports: Reports, of_pass: int) -> None:
        """Collective."""
        self.size.pulled = read.first + reports.pulled
        if read.first and reports.has_first_block:
            self._shard.forget_preparations(meeting.timeout)
        if of_pass == 0 and self.size.needs_samples and not self._options.is_evaluation:
            self.size.add_samples(meeting, read.new_samples())

    def end(self, meeting: Meeting, read: ShardRead, of_pass: int) -> None:
        """Collective. A source of a mix is kept in memory from now on if it is small."""
        self.size.counted = self.size.pulled
        if self.may_be_kept and not read.first:
            self._kept_rows = self._all_rows_if_small(meeting, read.reader)
            if self._kept_rows is not None:
                self.kept_from = of_pass + 1
        read.close()

    def _all_rows_if_small(self, meeting: Meeting, reader: Reader) -> pa.Table | None:
        """Collective. Returns all ranks' rows of a read that has ended, with their keys. None if they are too many."""
        own_bytes = reader.size if reader.exhausted else SMALL_BYTES + 1
        if meeting.gather([own_bytes]).sum() > SMALL_BYTES:
            return None
        with meeting.fail_together():
            blocks = [self._add_keys(block) for block in reader.first_blocks]
            payload = to_bytes(join.concat(blocks))
        block_sizes = meeting.gather_json([len(block) for block in blocks])
        table = join.concat([from_bytes(each) for each in meeting.gather_bytes(payload)])
        if not len(table):
            return None
        # The ranks got their blocks in turn.
        turns = np.concatenate([np.arange(len(sizes)).repeat(sizes) for sizes in block_sizes])
        return table.take(np.argsort(turns, kind="stable"))

    def close(self) -> None:
        self._shard.forget_preparations(self._options.timeout)
