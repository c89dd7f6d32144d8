"""One source of a stream on one rank: it gives prepared rows when asked, holds them, and records them when done."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa

from raysplit.errors import InputError, RaysplitError
from raysplit.plan.items import ROW, STARTS_BLOCK, UNTRACED
from raysplit.plan.order import Frontier
from raysplit.ranks.meeting import Meeting
from raysplit.record.exclusion import Matcher
from raysplit.record.notes import BAD, EMPTY_TEXT, EXCLUDED
from raysplit.stream.findings import ASSUMED_ROWS, Findings
from raysplit.stream.options import Options, SourceOptions
from raysplit.stream.position import SourcePosition
from raysplit.stream.prepare.preparer import PreparedRows, RowPreparer, measured, without_excluded
from raysplit.stream.reports import Report, Reports
from raysplit.stream.resume.catch_up import CatchUp
from raysplit.stream.resume.trained import AddKeys, Trained
from raysplit.stream.source.passes import Passes
from raysplit.stream.source.pool import GATHERED_ROWS, NewItems, Pool
from raysplit.stream.source.reader import TAKEN_OVER
from raysplit.stream.source.reads import Read, ShardRead
from raysplit.stream.source.requests import Requests
from raysplit.stream.stats import Stats
from raysplit.stream.transform import Made

_FIRST_ROWS = 8


class Source:
    """Every rank has one for each source, and only the training thread calls it.

    To read, all ranks call `open` and `request`. They call `receive` and gather its reports until those will do, and
    then hand them to `take_reports`. `request` alone may also be called earlier, to work ahead. Once rows have been
    trained, all ranks call `finish`. Apart from `pool` and `new_items`, its public fields are the same on every rank.
    """

    def __init__(
        self,
        *,
        name: str,
        number: int,
        own: SourceOptions,
        options: Options,
        passes: Passes,
        trained: Trained,
        catch_up: CatchUp,
        excluded: Matcher,
        findings: Findings,
        at: SourcePosition,
        meeting: Meeting,
    ) -> None:
        """A data set that is no part of a mix has the name "". `at` is where to go on from."""
        self.name = name
        self.number = number
        self.own = own
        self.passes = passes
        self.order = passes.order
        self.size = passes.size
        self.catch_up = catch_up
        self.round_rows = own.round_rows(options.batches)
        self.pool = Pool(number, meeting.rank, meeting.world)
        self.frontier = Frontier(at.reading, 0)  # every row up to here is in some rank's pool, or is done
        self.new_items = NewItems(self.frontier)
        self.reports: Reports | None = None  # the latest
        self.rows_used = 0  # that all ranks have prepared, in all reads

        self._options = options
        self._trained = trained
        self._excluded = excluded
        self._findings = findings
        self._pulse = meeting.comm.pulse
        self._stats = Stats()
        self._requests: Requests | None = None  # of the read under way
        # Rows that may yet stop the run as bad ones leave no trace in the state, so that they are met again.
        self._unjudged: PreparedRows | None = None
        self._has_given_rows = catch_up.has_given_rows

        stored = without_excluded(catch_up.stored_rows, excluded)
        self._stats.excluded += len(stored.spent)
        self._hold(measured(stored, options, Stats()))
        findings.begin_source(name, own.skip_rules, at.bad, self._has_given_rows)

    def _hold(self, rows: Made) -> None:
        self.new_items.add(self.pool.add(rows.table, rows.items))

    @property
    def is_closed(self) -> bool:
        return self._requests is not None and self._requests.read.is_closed

    @property
    def row_bytes(self) -> int:
        """The size of a row, on the rank where they are largest."""
        return int(self.reports.by_rank.row_bytes.max()) if self.reports else 1

    @property
    def pool_bytes(self) -> int:
        """The size of the largest pool."""
        return int(self.reports.by_rank.pool_bytes.max()) if self.reports else 0

    def open(self, meeting: Meeting) -> None:
        """Collective. Starts the next read, unless one is under way."""
        if self._requests is not None:
            return
        of_pass = self.frontier.of_pass
        read, add_keys = self._begin_read(meeting, of_pass)
        self.new_items.skip_to(Frontier(of_pass, read.first * ROW))
        if meeting.rank == 0:
            self._stats.skipped += read.first
        with meeting.fail_together():
            # Rows that keep their positions come in the batches that they were in before.
            begun = () if self.catch_up.is_in_order else self.catch_up.begun_keys
            transform = self.own.transform and self.own.transform.start(self._trained.held, of_pass, begun)
            chunker = read.order.chunker(of_pass)
            preparer = RowPreparer(chunker, transform, self.own, self._options, self._trained.functions, self._excluded)
        first_rows = max(_FIRST_ROWS, self._options.batches.update_rows)
        growth = 2 if transform else 8  # a slow transform must keep up with the steps of the round before
        self._requests = Requests(read, add_keys, self.catch_up, preparer, first_rows, growth)

    def _begin_read(self, meeting: Meeting, of_pass: int) -> tuple[Read, AddKeys]:
        """Collective. Hashing takes time, so a shard's rows get keys only for a state or for `exclude`."""
        if from_memory := self.passes.read_from_memory(meeting, of_pass):
            self.catch_up.begin_all_passes(meeting)
            return from_memory, _as_it_is  # they have their keys
        start, done_rows = self.catch_up.begin_read(meeting, of_pass, self.order.block_rows)
        read = self.passes.read_shard(meeting, of_pass, start, done_rows)
        self._trained.begin_read(of_pass, read, self.order.has_positions)
        needs_keys = self._options.resumable or self._excluded.lines
        return read, self._trained.key_adder(of_pass) if needs_keys else _as_it_is

    def request(self, rows: int, size: int) -> None:
        """Starts preparing about so many rows, or so many bytes, if a read is open."""
        if self.is_closed:
            raise RaysplitError(TAKEN_OVER)
        if self._requests is not None:
            self._requests.request(rows, size)

    def receive(self, until: float) -> Report:
        """Moves the prepared rows into the pool, if they are ready by the time `until`. Returns this rank's report."""
        assert self._requests is not None
        prepared, waited_s = self._requests.receive(until, self._pulse)
        self._stats.waited_for_ray_s += waited_s
        if prepared:
            self._hold(prepared.made)
            self._unjudged = prepared
        rows = len(self.pool.items)
        units = rows
        if self._options.batches.whole_blocks:
            units = int(np.count_nonzero(self.pool.items["flags"] & STARTS_BLOCK))
        notes = len(self._unjudged.made.notes) if self._unjudged else 0
        report = self._requests.report()
        return report._replace(pool_units=units, pool_rows=rows, pool_bytes=self.pool.table.nbytes, notes=notes)

    def take_reports(self, meeting: Meeting, reports: Reports) -> None:
        """Collective. Acts on all ranks' reports, and ends the read if it is over.

        The order of the rows is checked first, since rows from the wrong place could pass for bad ones. Bad rows are
        judged before anything is recorded. An error is raised on all ranks.
        """
        assert self._requests is not None
        read = self._requests.read
        before = self.frontier
        newly_used = self._requests.take_reports(reports)
        self.reports = reports
        self.rows_used += newly_used
        self._has_given_rows |= bool(reports.by_rank.pool_rows.any())

        if isinstance(read, ShardRead):
            self.catch_up.check(meeting, reports, read, read.is_regular(reports))
        self._judge(meeting, reports, newly_used, read)
        self._stats.skipped += self.catch_up.settle(meeting, reports, self.passes.expected_rows)
        self.frontier = read.frontier(before, reports)
        if isinstance(read, ShardRead):
            self.passes.note_progress(meeting, read, reports, before.of_pass)
            if reports.is_over:
                self._end_read(meeting, before.of_pass, read)
        if self._options.batches.is_mixed and self.frontier.of_pass > before.of_pass and not self._has_given_rows:
            cause = f"All its {self.size.counted} rows were dropped" if self.size.counted else "It has no rows"
            raise InputError(f"Source {self.name!r} of the mix is empty. {cause}. Check its path and its filters.")

    def _judge(self, meeting: Meeting, reports: Reports, newly_used: int, read: Read) -> None:
        """Collective. Stops the run if there are too many bad rows. Otherwise those that were left out are done."""
        prepared = self._unjudged
        notes = prepared.made.notes if prepared else ()
        rows = read.rows_in_a_pass(reports, self.size.expected or ASSUMED_ROWS)
        self._findings.judge(meeting, self.name, notes, bool(reports.by_rank.notes.any()), newly_used, rows)
        if prepared is None:
            return
        self._unjudged = None
        self._trained.note_held(prepared.held, prepared.why_not_held)
        self._record(prepared.made.spent)
        kinds = Counter(note.kind for note in notes)
        self._stats.add(replace(prepared.stats, bad=kinds[BAD], excluded=kinds[EXCLUDED], empty=kinds[EMPTY_TEXT]))

    def _end_read(self, meeting: Meeting, of_pass: int, read: ShardRead) -> None:
        has_matched = self._excluded.has_matched
        if read.first:  # it has not seen the rows that some lines of `exclude` are about
            has_matched = np.ones_like(has_matched)
        self._findings.end_read(meeting, self.name, self.size.pulled, has_matched)
        if self._options.resumable:
            self._trained.end_read(meeting, of_pass)
        self._stats.missing += self.catch_up.end_read(of_pass)
        self.passes.end(meeting, read, of_pass)
        self._requests = None

    def take_new_items(self) -> np.ndarray:
        """Returns this rank's items for the next gather. It may leave some for later ones."""
        held = int(self.reports.by_rank.pool_rows.sum()) if self.reports else 0
        if self.order.has_positions and held > GATHERED_ROWS:
            return self.new_items.take_next(self.frontier, self.size.counted)
        return self.new_items.take_all(self.frontier)

    @property
    def has_items_to_gather(self) -> bool:
        """Whether some rank has prepared rows that the others do not know of yet."""
        return self.new_items.gathered_to < self.frontier

    def placed(self, arrived: np.ndarray, before: Frontier) -> np.ndarray:
        """Returns all ranks' new items with their places. `before` was the frontier before they came."""
        if self.passes.is_kept(before.of_pass):
            return arrived  # rows from memory have positions
        has_ended = self.frontier.of_pass > before.of_pass
        stop = (self.size.counted or 0) * ROW if has_ended else self.frontier.place
        return self.order.placed(arrived, before.place, stop)

    def take_stats(self) -> Stats:
        """Returns this rank's counts since the last call."""
        stats = self._stats
        self._stats = Stats()
        return stats

    def are_excluded(self, stored: np.ndarray) -> np.ndarray:
        """Returns a mask of the stored items that belong to this source and are in `exclude`."""
        is_own = (stored["source"] == self.number) & (stored["flags"] & UNTRACED == 0)
        return is_own & np.isin(stored["key"], self._excluded.keys.view(np.int64))

    def finish(self, slots: np.ndarray, first_open_pass: int) -> None:
        """Records the rows in these slots, of any rank's, as done. No pass before `first_open_pass` has rows left."""
        self._trained.close_before(first_open_pass)
        self.catch_up.close_before(first_open_pass)
        self._record(self.pool.remove(slots))

    def _record(self, items: np.ndarray) -> None:
        if self._options.resumable and len(items):
            self._trained.record(items)

    def with_outline(self, position: SourcePosition) -> SourcePosition:
        """Returns the position with the part that the next epoch needs, which takes no message."""
        return replace(
            position,
            id_column=self.own.id_column,
            ray_steps=self._trained.functions.steps,
            first_read=self.passes.first_read,
            rows=self.size.counted,
            kept_from=self.passes.kept_from,
        )

    def position(self, meeting: Meeting) -> SourcePosition:
        """Collective. Returns which rows are done, and the content of those that cannot be read again."""
        judged = len(self.pool.items) - (len(self._unjudged.made.items) if self._unjudged else 0)
        waiting = Made(self.pool.table, self.pool.items[:judged])
        position = self._trained.position(meeting, waiting, self.catch_up.unconfirmed_passes(), self.passes.may_be_kept)
        return replace(self.with_outline(position), bad=self._findings.bad_rows_by_pass(self.name))

    def close(self) -> None:
        if self._requests is not None:
            self._requests.read.close()
        self.passes.close()


def _as_it_is(table: pa.Table) -> pa.Table:
    return table
