"""Going through one source's passes: starting each read, and remembering what the earlier ones have shown."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import pyarrow as pa

from raysplit.dist.meeting import Meeting
from raysplit.plan.order import Frontier
from raysplit.stream.options import Options, SourceOptions
from raysplit.stream.position import PassRecord, SourcePosition
from raysplit.stream.read import keeping
from raysplit.stream.read.order import ByPosition, Order
from raysplit.stream.read.reads import MemoryRead, Read, ShardRead
from raysplit.stream.read.row_estimate import RowEstimate
from raysplit.stream.read.rows import KeptRows
from raysplit.stream.read.shard import ShardInput
from raysplit.stream.reports import Reports
from raysplit.stream.resume.ledger import open_ledger
from raysplit.stream.resume.progress import ResumeProgress
from raysplit.stream.resume.seek import SeekPoints
from raysplit.stream.resume.source_ledger import SourceLedger
from raysplit.stream.resume.turnout import Turnout, TurnoutCheck

_KEPT_BLOCK_ROWS = 256


class Passes:
    """Every rank's object has the same public fields."""

    def __init__(
        self,
        name: str,
        shard: ShardInput,
        own: SourceOptions,
        options: Options,
        order: Order,
        ledger: SourceLedger,
        at: SourcePosition,
    ) -> None:
        self._name = name
        self._shard = shard
        self._own = own
        self._options = options
        self._order = order
        self._ledger = ledger
        self._first_read = at.first_read
        # Other steps may let rows through that lie before any point.
        signature = shard.facts.signature and f"{shard.facts.signature} {shard.facts.followed_steps}".rstrip()
        self._seek_points = SeekPoints(signature, at.records, is_in_a_mix=bool(name))
        self._progress = ResumeProgress(name, self._seek_points.files_have_changed)
        self._estimate = RowEstimate()
        self._turnout = TurnoutCheck(name, own.id_column)
        self._shard_read: ShardRead | None = None  # if one is under way
        self._kept_rows: pa.Table | None = None
        self.kept_from = at.kept_from  # the first pass that comes from memory
        self.rows = at.rows  # in the latest pass that was read to its end
        self.pulled = 0  # by all ranks in the read of the shard, with those that a resume has left unread

    @property
    def expected_rows(self) -> int | None:
        """The best that is known of a pass's size."""
        facts = self._shard.facts
        return self.rows or facts.rows or self._own.expected_rows or facts.estimate

    def estimated_rows(self, trained: int) -> int | None:
        """Returns the rows of its files, going by the bytes that the first `trained` rows of the first pass took."""
        return self._estimate.at(trained)

    @property
    def is_in_doubt(self) -> bool:
        """Whether the rows that were trained before the resume may have come back changed."""
        return self._turnout.is_in_doubt

    def begin(self, meeting: Meeting, of_pass: int) -> Read:
        """Collective. Starts reading at this pass."""
        is_kept = self.kept_from is not None and of_pass >= self.kept_from
        if is_kept and self._kept_rows is None:  # a resume has to fetch them again, and they may have grown
            reader, _ = self._shard.read(meeting, of_pass, None, None)
            self._kept_rows = keeping.read_whole_if_small(meeting, reader, self._ledger.keys)
            if self._kept_rows is None:
                self.kept_from = None
        if is_kept and self._kept_rows is not None:
            return self._read_memory(meeting, self._kept_rows, of_pass)
        self._shard_read = self._read_shard(meeting, of_pass)
        self.pulled = self._shard_read.first
        self._turnout.begin(self._turnout_of(of_pass))
        return self._shard_read

    def _read_memory(self, meeting: Meeting, table: pa.Table, of_pass: int) -> MemoryRead:
        self._ledger.begin_all_passes(meeting)
        seed = None
        if self._shard.facts.shuffled or self._own.shuffle_buffer is not None:
            seed = [self._own.seed, zlib.crc32(self._name.encode())]
        order = ByPosition(_KEPT_BLOCK_ROWS, self._name, self._own, meeting.rank, meeting.world)
        return MemoryRead(KeptRows(table, of_pass, order.block_rows, seed, meeting.rank, meeting.world), order, of_pass)

    def _read_shard(self, meeting: Meeting, of_pass: int) -> ShardRead:
        block_rows = self._order.block_rows
        start = self._seek_points.into(of_pass, block_rows) if block_rows and self._ledger.is_in_order else None
        add_keys = self._key_adder(meeting, of_pass, seeks=start is not None)
        mark = start.mark if start else 0
        reader, self._first_read = self._shard.read(meeting, of_pass, self._first_read, block_rows, mark)
        joins_blocks = not self._options.batches.whole_blocks
        read = ShardRead(reader, self._order, of_pass, start, self._ledger, add_keys, joins_blocks)
        if block_rows and self._options.resumable:
            self._seek_points.follow(of_pass, read)
        return read

    def _key_adder(self, meeting: Meeting, of_pass: int, seeks: bool) -> Callable[[pa.Table], pa.Table]:
        """Collective. Hashing takes time, so rows get keys only for a state or for `exclude`."""
        keys = self._ledger.keys
        if self._options.resumable:
            return partial(keys.added_to, ledger=self._ledger.begin_read(meeting, of_pass, seeks))
        if self._own.skip_rules.exclusion.lines_for(self._name):
            return partial(keys.added_to, ledger=open_ledger(keys.id_column))
        return lambda table: table

    def take_reports(self, meeting: Meeting, reports: Reports, at: Frontier) -> None:
        """Collective. Takes in what the ranks have read, once they have settled which of those rows are done."""
        earlier_rows = self._ledger.earlier_rows(at.of_pass)
        if meeting.rank == 0 and earlier_rows and reports.by_rank.unsettled.any():
            self._progress.note(max(0, earlier_rows - self._ledger.unclaimed), earlier_rows)
        if (read := self._shard_read) is None:
            return
        self.pulled = read.first + reports.pulled
        if read.first and not read.unchecked_start:
            self._shard.forget_preparations(meeting.timeout)
        if at.of_pass == 0 and self._is_estimated:
            self._estimate.add(meeting, read.new_samples())
        self._turnout.check(self._turnout_of(at.of_pass), reports.is_over, int(reports.by_rank.pool_bytes.max()))

    @property
    def _is_estimated(self) -> bool:
        facts = self._shard.facts
        is_not_needed = facts.rows or self._own.expected_rows or self._options.is_evaluation
        return bool(facts.estimate and facts.has_shares and not is_not_needed)

    def _turnout_of(self, of_pass: int) -> Turnout:
        return Turnout(
            recorded=0 if self._ledger.misses_no_row else self._ledger.earlier_rows(of_pass),
            found=self._ledger.found(of_pass),
            read=self.pulled,
            rows=self.expected_rows or self._shard.rows_in_memory,
            is_shuffled=self._shard.facts.shuffled,
        )

    def end(self, meeting: Meeting, of_pass: int) -> None:
        """Collective. Ends a read of the shard. A source of a mix is kept in memory from now on if it is small."""
        read = self._shard_read
        assert read is not None
        self.rows = self.pulled
        if self._name and not (self._options.is_evaluation or read.first):
            self._kept_rows = keeping.all_rows_if_small(meeting, read.reader, self._ledger.keys)
            if self._kept_rows is not None:
                self.kept_from = of_pass + 1
        read.close()
        self._shard_read = None

    def close_before(self, first_open_pass: int) -> None:
        self._ledger.close_before(first_open_pass)
        self._seek_points.close_before(first_open_pass)

    def records(self, meeting: Meeting) -> dict[int, PassRecord]:
        """Collective. Returns the rows that are done in each open pass, and where a resume can start to read it."""
        records = self._ledger.stored(meeting)
        # Until all earlier rows have turned up at them, the stored positions may be those of other files.
        unconfirmed = {each for each in records if self._ledger.found(each) < self._ledger.earlier_rows(each)}
        records = self._seek_points.added_to(meeting, records, unconfirmed)
        return self._ledger.with_new_parts(meeting, records, can_seek=self._shard.facts.signature is not None)

    def added_to(self, position: SourcePosition) -> SourcePosition:
        """Returns the position with what later epochs need to know of the reads so far."""
        return replace(position, first_read=self._first_read, rows=self.rows, kept_from=self.kept_from)

    def close(self) -> None:
        self._shard.forget_preparations(self._options.timeout)
