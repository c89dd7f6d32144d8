"""One source of a stream on one rank: it gives prepared rows when asked, holds them, and records them when done.

To read, all ranks call `request` and then `receive`, gather the reports, and hand those to `take_reports`.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raysplit.arrow import join
from raysplit.arrow.columns import EMPTY
from raysplit.arrow.units import to_bytes
from raysplit.cluster.shard import ShardFacts
from raysplit.dist.meeting import Meeting
from raysplit.errors import InputError, RaysplitError, name_source
from raysplit.health.logs import logger
from raysplit.plan.items import ROW, STARTS_BLOCK, UNTRACED
from raysplit.plan.order import Frontier
from raysplit.record.notes import BAD, EMPTY_TEXT, EXCLUDED
from raysplit.stream.notes.findings import ASSUMED_ROWS, Findings
from raysplit.stream.options import Options, SourceOptions
from raysplit.stream.position import Buffer, SourcePosition
from raysplit.stream.read.measure import measured
from raysplit.stream.read.new_items import GATHERED_ROWS, NewItems
from raysplit.stream.read.order import choose_order
from raysplit.stream.read.passes import Passes
from raysplit.stream.read.pool import Pool
from raysplit.stream.read.prepare import PreparedRows, RowPreparer, without_excluded
from raysplit.stream.read.reader import TAKEN_OVER
from raysplit.stream.read.reads import Read
from raysplit.stream.read.requests import Growth, Requests
from raysplit.stream.read.shard import ShardInput
from raysplit.stream.reports import Report, Reports
from raysplit.stream.resume import state
from raysplit.stream.resume.filters import Filters
from raysplit.stream.resume.keys import RowKeys
from raysplit.stream.resume.ledger_parts import LedgerParts
from raysplit.stream.resume.ray_steps import RaySteps
from raysplit.stream.resume.source_ledger import SourceLedger
from raysplit.stream.stats import Stats
from raysplit.stream.transform import Made

_FIRST_ROWS = 8


class SourceSetup(NamedTuple):
    """What a source is made from."""

    name: str  # "" for a data set that is no part of a mix
    number: int  # in the mix
    shard: ShardInput
    own: SourceOptions
    options: Options
    ledger_parts: LedgerParts | None


class _OpenRead(NamedTuple):
    read: Read
    requests: Requests


class Source:
    """Apart from `pool` and `new_items`, its public fields are the same on every rank."""

    def __init__(self, setup: SourceSetup, at: SourcePosition, findings: Findings, meeting: Meeting) -> None:
        """`at` is where to go on from."""
        name, number, shard, own, options, ledger_parts = setup
        self.setup = setup
        self.name = name
        self._ray_steps = RaySteps(name, shard.facts, at, own.id_column, meeting.rank)
        has_envelopes = self._ray_steps.has_envelopes
        shard.keep_envelopes(has_envelopes)
        # Once they are out of their envelopes, the rows no longer come in equal blocks.
        block_rows = None if shard.facts.followed_steps and not has_envelopes else shard.facts.block_rows
        self.order = choose_order(
            block_rows, name, own, options, meeting.rank, meeting.world, shard.facts.has_fixed_blocks
        )
        self.pool = Pool(number, meeting.rank, meeting.world)
        self.frontier = Frontier(at.reading, 0)  # every row up to here is in some rank's pool, or is done
        self.reports: Reports | None = None  # the latest
        self.rows_used = 0  # that all ranks have prepared, in all reads

        keys = RowKeys(None if has_envelopes else own.id_column, at.key_kind, own.legacy_rows)
        filters = Filters(name, own.filters, at, keys.id_column, meeting.rank)
        at = filters.position
        tell = partial(_tell_of_lost_order, name, shard.facts, meeting.rank)
        self._ledger = SourceLedger(
            keys, self._ray_steps, filters, at.records, ledger_parts, self.order.block_rows is not None, tell
        )
        self.passes = Passes(name, shard, own, options, self.order, self._ledger, at)
        self._excluded = keys.matcher(own.skip_rules.exclusion.lines_for(name), shard.facts.rows_at)
        self._findings = findings
        self._pulse = meeting.comm.pulse
        self._stats = Stats()
        self._open: _OpenRead | None = None
        self._used = 0  # rows, in the open read
        # Rows that may yet stop the run as bad ones leave no trace in the state, so that a resume meets them again.
        self._unjudged: PreparedRows | None = None

        self._begun_keys = set(state.read_items(at.pieces)["key"].tolist())
        self._held: pa.Table | InputError = _own_part(at.held, meeting)
        self._has_given_rows = bool(at.untraced or at.held or self._ledger.earlier_rows(at.reading))
        self.new_items = NewItems(self.frontier)
        self.new_items.add(self._take_stored_rows(_own_part(at.untraced, meeting)))
        findings.begin_source(name, own.skip_rules, at.bad, is_resumed=self._has_given_rows)

    def _take_stored_rows(self, stored: pa.Table) -> np.ndarray:
        options = self.setup.options
        rows = without_excluded(Made(*state.split_off_items(stored)), self._excluded)
        self._stats.excluded += len(rows.spent)
        rows = measured(rows, options, Stats())
        return self.pool.add(rows.table, rows.items)

    @property
    def is_in_order(self) -> bool:
        """Whether its rows have positions, and after a resume the same ones as before."""
        return self._ledger.is_in_order

    @property
    def has_other_rows(self) -> bool:
        """Whether what it is read from has changed since the checkpoint."""
        return self._ray_steps.has_other_rows

    def lose_order(self) -> None:
        self._ledger.lose_order()

    @property
    def is_closed(self) -> bool:
        return self._open is not None and self._open.read.is_closed

    @property
    def row_bytes(self) -> int:
        """The size of a row, on the rank where they are largest."""
        return int(self.reports.by_rank.row_bytes.max()) if self.reports else 1

    @property
    def pool_bytes(self) -> int:
        """The size of the largest pool."""
        return int(self.reports.by_rank.pool_bytes.max()) if self.reports else 0

    @property
    def round_rows(self) -> int:
        return self.setup.own.round_rows(self.setup.options.batches)

    def open(self, meeting: Meeting) -> None:
        """Collective. Starts the next read, unless one is under way."""
        if self._open is not None:
            return
        own, options = self.setup.own, self.setup.options
        read = self.passes.begin(meeting, self.frontier.of_pass)
        self.new_items.skip_to(Frontier(self.frontier.of_pass, read.first * ROW))
        if meeting.rank == 0:
            self._stats.skipped += read.first
        with meeting.fail_together():
            assert isinstance(self._held, pa.Table)
            # Rows that keep their positions come in the batches that they were in before.
            begun = () if self.is_in_order else self._begun_keys
            transform = own.transform and own.transform.start(self._held, self.frontier.of_pass, begun)
            preparer = RowPreparer(read.supply, transform, own, options, self._ledger, self._excluded)
        # A slow transform must keep up with the steps of the round before, so its rounds grow slowly.
        growth = Growth(max(_FIRST_ROWS, options.batches.update_rows), factor=2 if transform else 8)
        self._open = _OpenRead(read, Requests(read.supply.rows, preparer, read.worker, self._ledger, growth))
        self._used = 0

    def request(self, rows: int, size: int) -> None:
        """Starts preparing about so many rows, or so many bytes, if a read is open."""
        if self.is_closed:
            raise RaysplitError(TAKEN_OVER)
        if self._open is not None:
            self._open.requests.request(rows, size)

    def receive(self, until: float) -> Report:
        """Moves the prepared rows into the pool, if they are ready by the time `until`. Returns this rank's report."""
        assert self._open is not None
        prepared, waited_s = self._open.requests.receive(until, self._pulse)
        self._stats.waited_for_ray_s += waited_s
        if prepared:
            self.new_items.add(self.pool.add(prepared.made.table, prepared.made.items))
            self._unjudged = prepared
        rows = len(self.pool.items)
        units = rows
        if self.setup.options.batches.whole_blocks:
            units = int(np.count_nonzero(self.pool.items["flags"] & STARTS_BLOCK))
        notes = len(self._unjudged.made.notes) if self._unjudged else 0
        report = self._open.requests.report()
        return report._replace(pool_units=units, pool_rows=rows, pool_bytes=self.pool.table.nbytes, notes=notes)

    def take_reports(self, meeting: Meeting, reports: Reports) -> None:
        """Collective. Acts on all ranks' reports, and ends the read if it is over."""
        assert self._open is not None
        read, requests = self._open
        before = self.frontier
        newly_used = reports.used - self._used
        self.reports = reports
        self._used = reports.used
        self.rows_used += newly_used
        self._has_given_rows |= bool(reports.by_rank.pool_rows.any())

        read.check(meeting, reports)
        self._judge(meeting, reports, newly_used, read)
        self._stats.skipped += requests.take_reports(meeting, reports)
        self.passes.take_reports(meeting, reports, before)
        self.frontier = read.frontier(before, reports)
        if reports.is_over:
            self._end_read(meeting, before.of_pass, read)
        if self.name and self.frontier.of_pass > before.of_pass and not self._has_given_rows:
            cause = f"All its {self.passes.rows} rows were dropped" if self.passes.rows else "It has no rows"
            raise InputError(f"Source {self.name!r} of the mix is empty. {cause}. Check its path and its filters.")

    def _judge(self, meeting: Meeting, reports: Reports, newly_used: int, read: Read) -> None:
        """Collective. Stops the run if there are too many bad rows. Otherwise those that were left out are done."""
        prepared = self._unjudged
        notes = prepared.made.notes if prepared else ()
        rows = read.rows_in_a_pass(reports, self.passes.expected_rows or ASSUMED_ROWS)
        self._findings.judge(meeting, self.name, notes, bool(reports.by_rank.notes.any()), newly_used, rows)
        if prepared is None:
            return
        self._unjudged = None
        self._held = prepared.held
        self._record(prepared.made.spent)
        kinds = Counter(note.kind for note in notes)
        self._stats.add(replace(prepared.stats, bad=kinds[BAD], excluded=kinds[EXCLUDED], empty=kinds[EMPTY_TEXT]))

    def _end_read(self, meeting: Meeting, of_pass: int, read: Read) -> None:
        # A resume that started in the middle has not seen the rows that some lines of `exclude` are about.
        has_matched = self._excluded.has_matched | (read.first > 0)
        self._findings.end_read(meeting, self.name, self.passes.pulled, has_matched)
        if self.setup.options.resumable and (missing := self._ledger.end_read(meeting, of_pass)):
            self._stats.missing += 0 if self._ledger.misses_no_row else missing
            self.lose_order()
        self.passes.end(meeting, of_pass)
        self._open = None

    def take_new_items(self) -> np.ndarray:
        """Returns this rank's items for the next gather. It may leave some for later ones."""
        held = int(self.reports.by_rank.pool_rows.sum()) if self.reports else 0
        if self.order.block_rows is None or held <= GATHERED_ROWS:
            return self.new_items.take_all(self.frontier)
        return self.new_items.take_next(self.frontier, self.passes.rows)

    @property
    def has_items_to_gather(self) -> bool:
        """Whether some rank has prepared rows that the others do not know of yet."""
        return self.new_items.gathered_to < self.frontier

    def placed(self, arrived: np.ndarray, before: Frontier) -> np.ndarray:
        """Returns all ranks' new items with their places. `before` was the frontier before they came."""
        has_ended = self.frontier.of_pass > before.of_pass
        stop = (self.passes.rows or 0) * ROW if has_ended else self.frontier.place
        kept_from = self.passes.kept_from
        if kept_from is not None and before.of_pass >= kept_from:
            return arrived  # rows from memory have positions
        return self.order.placed(arrived, before.place, stop)

    def take_stats(self) -> Stats:
        """Returns this rank's counts since the last call."""
        stats = self._stats
        self._stats = Stats()
        return stats

    def are_excluded(self, stored: np.ndarray) -> np.ndarray:
        """Returns a mask of the stored items that belong to this source and are in `exclude`."""
        is_own = (stored["source"] == self.setup.number) & (stored["flags"] & UNTRACED == 0)
        return is_own & np.isin(stored["key"], self._excluded.keys.view(np.int64))

    def finish(self, slots: np.ndarray, first_open_pass: int) -> None:
        """Records the rows in these slots, of any rank's, as done. No pass before `first_open_pass` has rows left."""
        self.passes.close_before(first_open_pass)
        self._record(self.pool.remove(slots))

    def _record(self, items: np.ndarray) -> None:
        if self.setup.options.resumable and len(items):
            self._ledger.record(items)

    def outline(self) -> SourcePosition:
        """Returns the part of its position that the next epoch needs, which takes no message."""
        return self.passes.added_to(
            SourcePosition(id_column=self.setup.own.id_column, ray_steps=self._ray_steps.digest)
        )

    def position(self, meeting: Meeting) -> SourcePosition:
        """Collective. Returns which rows are done, and the content of those that cannot be read again."""
        with meeting.fail_together():
            if isinstance(self._held, InputError):
                raise self._held
            own_untraced = to_bytes(self._untraced_rows(), "zstd")
            own_held = to_bytes(self._held, "zstd")
        return replace(
            self.outline(),
            untraced=[each for each in meeting.gather_bytes(own_untraced) if each],
            held=[each for each in meeting.gather_bytes(own_held) if each],
            records=self.passes.records(meeting),
            bad=self._findings.bad_rows_by_pass(self.name),
            key_kind=self._ledger.keys.kind,
            filters=self._ledger.filters.digests,
            files=self.setup.shard.facts.files,
            content=self.setup.shard.facts.content,
            is_tied=self._ray_steps.is_tied(meeting),
        )

    def _untraced_rows(self) -> pa.Table:
        unjudged = len(self._unjudged.made.items) if self._unjudged else 0
        judged = self.pool.items[: len(self.pool.items) - unjudged]
        rows = np.flatnonzero(judged["flags"] & UNTRACED)
        return state.with_items(self.pool.table.take(rows), judged.take(rows)) if len(rows) else EMPTY

    def close(self) -> None:
        if self._open is not None:
            self._open.read.close()
        self.passes.close()


def _own_part(stored: Sequence[Buffer], meeting: Meeting) -> pa.Table:
    """Returns this rank's share of rows that were stored by rank. With as many ranks, it is what this one held."""
    return join.concat([state.read_table(each) for each in stored[meeting.rank :: meeting.world]])


def _tell_of_lost_order(name: str, facts: ShardFacts, rank: int, why: str) -> None:
    if rank == 0 and facts.is_repeatable:
        source = name_source(name)
        said = "%s %s, so this epoch's updates cannot be repeated. No row is lost or trained twice."
        logger.warning(said, source[0].upper() + source[1:], why)
