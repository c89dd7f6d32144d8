"""Passing over the rows that were trained before a resume, and checking that they do turn up again."""

import time
from collections.abc import Container, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raysplit.arrow.columns import KEY, PASS, POSITION
from raysplit.cluster.facts import ShardFacts
from raysplit.errors import InputError, RaysplitError
from raysplit.health.logs import logger
from raysplit.plan.items import ROW
from raysplit.plan.order import Frontier
from raysplit.ranks.meeting import Meeting
from raysplit.record.exclusion import Matcher
from raysplit.stream.position import BlockStart, SourcePosition
from raysplit.stream.reports import Report, Reports
from raysplit.stream.resume import done, state
from raysplit.stream.resume.catch_up import CatchUp, Sorted
from raysplit.stream.resume.done import CLAIM, ByKey, BySeek, Done, MaybeDone
from raysplit.stream.resume.ledger import Ledger, joined, open_ledger, read_bitmap
from raysplit.stream.resume.ledger_parts import FOLDER, LedgerParts
from raysplit.stream.resume.trained import AddKeys, MarkedRead, Trained, points_that_hold
from raysplit.stream.transform import Made

_FEW = 8  # missing rows, which are taken for edits however few have been trained
_ENOUGH = 32  # rows, for a share of them to mean something
MOST_HELD_BYTES = 16 << 20  # on a rank, while it reads ahead
PROGRESS_INTERVAL_S = 15.0
_MOST_SKIPPED = 1 << 16  # rows, for one request
_NOT_AS_BEFORE = (
    "The files look as they did at the checkpoint, and yet their rows come in another order. Put the old files back. "
    "Or shuffle them with another seed, and the resume will go by the rows themselves."
)


class FoundRows(NamedTuple):
    """The counts of one pass, over all ranks.

    If most trained rows do not turn up, their values have changed, as with a random step in Ray Data. They would then
    pass for new rows, and be trained twice. So a source reads ahead, and trains nothing, until it has seen enough.
    """

    recorded: int  # before the resume
    found: int  # of those
    read: int
    rows: int | None  # in the pass, if that is known
    is_shuffled: bool

    @property
    def _by_chance(self) -> float:
        """The recorded rows that a random order would have given by now."""
        return self.read * self.recorded / max(self.rows, self.read, 1) if self.rows else 0

    @property
    def is_short(self) -> bool:
        """Whether most have not come."""
        return 2 * self.found < self.recorded and self.recorded - self.found >= _FEW

    @property
    def is_convincing(self) -> bool:
        """Whether most have come, or are coming at the rate that they should."""
        expected = self._by_chance if self.is_shuffled else min(self.read, self.recorded)
        is_on_course = self.found >= _ENOUGH and self.found > 0.75 * expected
        return is_on_course or not self.is_short

    @property
    def is_far_behind(self) -> bool:
        """Whether too few have come for any order of the rows that is to be expected."""
        if not self.is_shuffled and not self.found:
            return True
        return self._by_chance >= _ENOUGH and self.found < self._by_chance / 2

    def error(self, source: str, id_column: str | None) -> InputError:
        if id_column:
            fix = f"The values of id_column {id_column!r} must be the same on every read."
        else:
            fix = (
                "If a step in Ray Data changes the rows at random, move it to a transform or the collator, or start "
                "the run again with id_column. If a filter has changed, change it back."
            )
        return InputError(
            f"Only {self.found:,} of the {self.recorded:,} rows that were trained before the resume are among the "
            f"{self.read:,} that {source} has given, so they would be trained twice. {fix} If the data "
            "is meant to be new, start its epoch again with ignore_data_skip=True, or in a torch loop load no state."
        )


class Resumed(CatchUp):
    """See `CatchUp` for what each method is for, and who calls it."""

    def __init__(
        self,
        name: str,
        facts: ShardFacts,
        trained: Trained,
        has_positions: bool,
        id_column: str | None,
        at: SourcePosition,
        parts: LedgerParts | None,
        excluded: Matcher,
        meeting: Meeting,
    ) -> None:
        super().__init__(name, facts, trained, has_positions, meeting.rank)
        if parts is None and any(each.ledger_parts for each in at.records.values()):
            raise InputError(f"This state is a trainer's, and most of it lies in its checkpoint's {FOLDER}.")
        self._facts = facts
        self._id_column = id_column
        self._keys = trained.keys
        self._functions = trained.functions
        self._records = at.records
        self._parts = parts
        self._excluded = excluded
        self._points = points_that_hold(at, facts)
        # The passes whose trained rows may still be read. It is replaced and never changed, since `sort_out` reads it.
        self._done: dict[int, Done] = {
            of_pass: ByKey(
                open_ledger(self._keys.id_column), None if each.positions is None else read_bitmap(each.positions)
            )
            for of_pass, each in at.records.items()
            if each.rows
        }
        self._set_aside: list[MaybeDone] = []
        self._shard_pass: int | None = None  # that is being read from the shard
        self._start = BlockStart()  # of that read
        self._is_start_checked = True
        self._last_told: float | None = None

        self.is_in_order &= all(each.positions is not None for each in self._done.values())
        self.stored_rows = Made(*state.split_off_items(state.own_part(at.untraced, meeting)))
        self.begun_keys = set(state.read_items(at.pieces)["key"].tolist())
        self.has_given_rows = bool(at.untraced or at.held or at.reading in self._done)
        before, now = (at.content, facts.content) if at.content else (at.files, facts.files)
        self.has_other_rows = bool(before and now) and before != now

    def _earlier_rows(self, of_pass: int) -> int:
        return self._records[of_pass].rows if of_pass in self._done else 0

    @property
    def _unclaimed(self) -> int:
        return sum(each.unclaimed for each in self._done.values())

    def lose_order(self, why: str | None = None) -> None:
        super().lose_order(why)
        for each in self._done.values():
            each.doubt_positions()

    def begin_read(self, meeting: Meeting, of_pass: int, block_rows: int | None) -> tuple[BlockStart, int]:
        self._shard_pass = of_pass
        self._start = self._start_of(of_pass, block_rows)
        self._is_start_checked = not self._start.position
        if self._start.position:
            positions = read_bitmap(self._records[of_pass].positions or b"")
            self._done = self._done | {of_pass: BySeek(positions, self._earlier_rows(of_pass))}
        elif of_pass in self._done:
            self._load_keys(meeting, of_pass)
            if block_rows is None:
                self._done[of_pass].doubt_positions()
        self.is_in_doubt = not self._found_rows(of_pass, self._start.position, None).is_convincing
        return self._start, self._earlier_rows(of_pass)

    def _start_of(self, of_pass: int, block_rows: int | None) -> BlockStart:
        point = self._points.get(of_pass)
        if point and block_rows and self.is_in_order and point.position and point.position % block_rows == 0:
            return BlockStart(point.position, point.mark, point.line)
        return BlockStart()

    def begin_all_passes(self, meeting: Meeting) -> None:
        for of_pass in self._done:
            self._load_keys(meeting, of_pass)

    def _load_keys(self, meeting: Meeting, of_pass: int) -> None:
        """Collective."""
        record = self._records[of_pass]
        keys = record.keys
        if self._parts and record.ledger_parts:
            older = [self._parts.get(meeting, name) for name in record.ledger_parts]
            keys = joined(self._keys.id_column, [keys, *older])
        ledger = open_ledger(self._keys.id_column, keys)
        self._done = self._done | {of_pass: ByKey(ledger, self._done[of_pass].positions)}

    def sort_out(self, pulled: Sequence[pa.Table], add_keys: AddKeys) -> Sorted:
        passes = self._done
        fresh = []
        set_aside = []
        skipped = 0
        has_any_moved = False
        for table in filter(len, pulled):
            left = _without_certain(table, passes.get(table[PASS][0].as_py()))
            skipped += len(table) - len(left)
            if not len(left):
                continue
            rows, has_moved = self._look_up(add_keys(left), passes)
            self._functions.check_tied_rows(table, left, has_moved)
            has_any_moved |= has_moved
            if rows.is_settled:
                fresh.append(rows.table)
            else:
                self._excluded.note_matches(rows.table)  # a line of `exclude` has found its row, even if that is done
                set_aside.append(rows)
        return Sorted(fresh, set_aside, skipped, has_any_moved)

    def _look_up(self, table: pa.Table, passes: dict[int, Done]) -> tuple[MaybeDone, bool]:
        """Returns the rows with their claims, and whether one that was not trained stands at a position that was."""
        claims = np.zeros(len(table), CLAIM)
        # Once all have been claimed, a further copy of a row is new. A further copy of an id is an error to be found.
        if not passes or (not self._unclaimed and self._keys.id_column is None):
            return MaybeDone(table, claims), False
        pass_of_row = table[PASS].to_numpy()
        positions = table[POSITION].to_numpy()
        keys = table[KEY].to_numpy().copy()

        def keys_for(of_pass: int, rows: np.ndarray, stored: Ledger) -> np.ndarray:
            kind = self._records[of_pass].key_kind
            if self._functions.has_envelopes:
                keys[rows] = self._functions.as_recorded_by_steps(table, stored)[rows]
            else:
                keys[rows] = self._keys.as_recorded(table, stored, kind, passes[of_pass].positions is not None)[rows]
            recorded = self._functions.as_recorded_by_filters(keys[rows], stored)
            if self.has_other_rows and not kind:
                self._keys.check_are_new(table.take(rows[~stored.find(recorded)[0]]), stored)
            return recorded

        has_any_moved = False
        for of_pass in passes.keys() & np.unique(pass_of_row).tolist():
            rows = np.flatnonzero(pass_of_row == of_pass)
            claims[rows], has_moved = passes[of_pass].look_up(positions[rows], partial(keys_for, of_pass, rows))
            has_any_moved |= has_moved
        claims["pass"] = pass_of_row
        as_recorded = MaybeDone(table.set_column(table.column_names.index(KEY), KEY, pa.array(keys)), claims)
        return MaybeDone(table, claims) if as_recorded.is_settled else as_recorded, has_any_moved

    def take_in(self, rows: Sorted, report: Report) -> Report:
        self._set_aside += rows.set_aside
        firsts = [Frontier(table[PASS][0].as_py(), table[POSITION][0].as_py() * ROW) for table, _ in self._set_aside]
        of_pass, place = min([Frontier(report.prepared_pass, report.prepared_place), *firsts])
        return report._replace(prepared_pass=of_pass, prepared_place=place, has_moved=rows.has_moved)

    @property
    def unsettled(self) -> int:
        return sum(not each.is_settled for each in self._set_aside)

    def take_back(self) -> list[pa.Table]:
        settled = [each.table for each in self._set_aside if each.is_settled]
        self._set_aside = [each for each in self._set_aside if not each.is_settled]
        return settled

    def check(self, meeting: Meeting, reports: Reports, read: MarkedRead, is_regular: bool) -> None:
        if not self._is_start_checked and reports.has_first_block:
            with meeting.fail_together():
                if meeting.rank == 0 and read.last_block_before(read.first + 1) != self._start:
                    raise RaysplitError(_NOT_AS_BEFORE)
            self._is_start_checked = True
        if not is_regular and self._start.position:  # the resume has gone by the positions alone
            raise RaysplitError(_NOT_AS_BEFORE)
        super().check(meeting, reports, read, is_regular)

    def settle(self, meeting: Meeting, reports: Reports, rows_in_a_pass: int | None) -> int:
        skipped = np.zeros(meeting.world, np.int64)
        if reports.by_rank.has_moved.any():
            self.lose_order()
        if reports.by_rank.set_aside.any():
            self._set_aside, skipped, has_moved = done.settle(meeting, self._done, self._set_aside, reports.read_to)
            if has_moved:
                self.lose_order()
            if meeting.rank == 0:
                self._tell_of_progress()
        # Rows that are being skipped are cheap, and are pulled in bulk.
        self.rows_to_skip = min(4 * int(skipped.max()), self._unclaimed // meeting.world, _MOST_SKIPPED)
        if self._shard_pass is not None:
            found = self._found_rows(self._shard_pass, self._start.position + reports.pulled, rows_in_a_pass)
            self._check_found_rows(found, reports)
        return int(skipped[meeting.rank])

    def _found_rows(self, of_pass: int, read: int, rows_in_a_pass: int | None) -> FoundRows:
        return FoundRows(
            recorded=0 if self._functions.misses_no_row else self._earlier_rows(of_pass),
            found=self._done[of_pass].found if of_pass in self._done else 0,
            read=read,
            rows=rows_in_a_pass,
            is_shuffled=self._facts.shuffled,
        )

    def _check_found_rows(self, found: FoundRows, reports: Reports) -> None:
        """Once a rank has read too far ahead, what is known by then has to do."""
        is_out_of_room = self.is_in_doubt and reports.by_rank.pool_bytes.max() > MOST_HELD_BYTES
        if reports.is_over:
            has_failed = found.is_short
        else:
            has_failed = is_out_of_room and not found.is_convincing and found.is_far_behind
        if has_failed:
            raise found.error(self._source, self._id_column)
        if reports.is_over or found.is_convincing or is_out_of_room:
            self.is_in_doubt = False

    def _tell_of_progress(self) -> None:
        now = time.monotonic()
        if self._last_told is None:
            self._last_told = now
        total = self._earlier_rows(min(self._done, default=0))
        passed = max(0, total - self._unclaimed)
        if now - self._last_told < PROGRESS_INTERVAL_S or passed == total:
            return
        self._last_told = now
        had_points = [each for each in self._records.values() if each.seek_point and each.positions]
        has_changed = self._facts.signature is not None and len(self._points) < len(had_points)
        why = "its files or steps have changed" if has_changed else "only rows from read_files can be skipped"
        counts = f"{passed:,} of the {total:,}"
        logger.warning("The resume reads %s again, since %s: past %s trained rows.", self._source, why, counts)

    def end_read(self, of_pass: int) -> int:
        missing = self._done[of_pass].unclaimed if of_pass in self._done else 0
        self._done = {number: each for number, each in self._done.items() if number != of_pass}
        self._shard_pass = None
        if missing:
            self.lose_order()
        return 0 if self._functions.misses_no_row else missing

    def close_before(self, first_open_pass: int) -> None:
        self._done = {number: each for number, each in self._done.items() if number >= first_open_pass}

    def unconfirmed_passes(self) -> Container[int]:
        return {of_pass for of_pass, each in self._done.items() if each.found < self._earlier_rows(of_pass)}


def _without_certain(table: pa.Table, of_its_pass: Done | None) -> pa.Table:
    """Returns the rows without those that are done by their positions alone."""
    if of_its_pass is None:
        return table
    is_done = of_its_pass.certain(table[POSITION].to_numpy())
    return table.filter(~is_done) if is_done.any() else table
