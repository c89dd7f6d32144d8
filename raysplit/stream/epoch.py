"""One epoch: rounds in, batches out, and the count of what has been yielded."""

import contextlib
import sys
import time
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from raysplit.arrow import columns
from raysplit.arrow.units import NO_UNITS, Units
from raysplit.background import BackgroundThread
from raysplit.dist.groups import Groups
from raysplit.dist.meeting import Meeting
from raysplit.errors import InputError
from raysplit.health.logs import logger
from raysplit.plan.schedule import Schedule
from raysplit.record.notes import Note
from raysplit.record.origins import labels_of
from raysplit.stream import counting, windows
from raysplit.stream.collate import Collator
from raysplit.stream.device import Placement
from raysplit.stream.executor import Delivery, move_units
from raysplit.stream.options import Options
from raysplit.stream.rounds import Rounds
from raysplit.stream.screening import Findings
from raysplit.stream.state import Position
from raysplit.stream.stats import SourceStats, Stats
from raysplit.stream.step import RoundLabels, Step
from raysplit.stream.waiting import WaitWatch


class Epoch:
    def __init__(
        self,
        rounds: Rounds,
        options: Options,
        groups: Groups,
        start: Position,
        meeting: Meeting,
        findings: Findings,
        watch: WaitWatch,
    ) -> None:
        self.rounds, self._options, self._groups, self._start, self._meeting = rounds, options, groups, start, meeting
        self._findings, self._watch = findings, watch
        self._left_over: list[tuple[int, Note]] = []  # by `drop_last`
        self._pulse, self._dp_rank = meeting.comm.pulse, int(groups.dp_rank_of[meeting.rank])
        self._leads = groups.leader_of[meeting.rank] == meeting.rank  # a batch that ranks share counts on the first
        self.step: Step | None = None
        self._stats = Stats(sources={each.name: SourceStats() for each in rounds.sources if each.name})
        self._schedule: Schedule | None = None
        self._units = NO_UNITS
        self._index = start.step
        self._done = self._counted = 0  # steps of the round that have been yielded, and that are in the stats
        self._yielded = 0  # this rank's units of the round

    @property
    def stats(self) -> Stats:
        self._count()
        return self._stats

    @property
    def is_planned_to_its_end(self) -> bool:
        return self._schedule is not None and self._schedule.is_last

    def run(self, collator: Collator, placement: Placement) -> Generator[Any, None, None]:
        worker = BackgroundThread("raysplit-collate", collator.threads) if collator.threads else None
        self._pulse.loops += 1
        is_finalizing = sys.is_finalizing
        try:
            while self._schedule is None or not self._schedule.is_last:
                schedule, delivery = self._next_round()
                left_over = self._close_accounts(schedule) if schedule.is_last else Stats()
                if len(schedule.sizes):
                    yield from self._steps(schedule, delivery, left_over, collator, placement, worker)
        finally:
            if not is_finalizing():  # by then the modules that this needs may have been emptied
                self._pulse.helper = None
                self._pulse.loops -= 1
                for source in () if self._options.is_mixed else self.rounds.sources:
                    source.close()
                if worker:
                    worker.stop()

    def _next_round(self) -> tuple[Schedule, Delivery]:
        self._count()
        sources, self._units, self._schedule = self.rounds.sources, NO_UNITS, None
        with self._waiting(reads=True):
            self._schedule = schedule = self.rounds.next(self._meeting, self._index)
            self._done = self._counted = self._yielded = 0
            pools, is_packed = [each.pool for each in sources], self._options.packing is not None
            delivery = move_units(self._meeting, schedule, pools, self._groups, is_packed)
        self._units = delivery.units
        self._stats.moved += delivery.moved
        return schedule, delivery

    def _steps(
        self,
        schedule: Schedule,
        delivery: Delivery,
        left_over: Stats,
        collator: Collator,
        placement: Placement,
        worker: BackgroundThread | None,
    ) -> Generator[Any, None, None]:
        stats, packing, leads = self._stats, self._options.packing, int(self._leads)
        bounds = columns.offsets_of(schedule.sizes[:, self._dp_rank])
        table, edges = delivery.units.table, delivery.units.bounds[bounds]
        lengths = self._options.tokens(table)
        labels = RoundLabels(labels_of(table, lengths), self._findings.sources, self._start.epoch, self._meeting.rank)
        counted, spans = (columns.firsts(table) * leads, lengths * leads), edges.tolist()
        rows, tokens = (np.diff(columns.offsets_of(counts)[edges]).tolist() for counts in counted)
        totals, units, ends = schedule.sizes.sum(axis=1).tolist(), bounds.tolist(), set(schedule.update_ends.tolist())
        batches = windows.batches(delivery, units, collator, placement, worker, self._collating, self._meeting)
        for step, batch in enumerate(batches):
            if step == 0 and self._options.prefetch_batches:
                self.rounds.prefetch()  # only now, or making the first batch would have to share the GIL with it
            size, is_last = units[step + 1] - units[step], schedule.is_last and step == len(totals) - 1
            span = labels, spans[step], spans[step + 1]
            self.step = Step(self._index, is_last, size, totals[step], tokens[step], step + 1 in ends, span)
            self._yielded += size
            self._done += 1
            self._index += 1
            stats.steps += 1
            stats.filler += leads * (not size)
            stats.rows += rows[step]
            stats.tokens += tokens[step]
            stats.capacity += leads * size * packing.max_length if packing else 0
            if is_last:
                self._take_in(left_over)
            self._pulse.beat(self._index, begins=True)
            yield placement.move(batch)

    @contextlib.contextmanager
    def _waiting(self, reads: bool = False) -> Generator[None, None, None]:
        began, patient, for_ranks = time.monotonic(), self._pulse.patient, self._meeting.comm.waited_s
        # Ray starts its pipeline anew for each epoch.
        self._pulse.enter(self._pulse.phase, patient or self.step is None)
        try:
            yield
        finally:
            self._pulse.enter(self._pulse.phase, patient)
            news = Stats(waited_s=time.monotonic() - began, waited_for_ranks_s=self._meeting.comm.waited_s - for_ranks)
            for source in self.rounds.sources if reads else ():
                news.add(source.take_stats())
            self._stats.add(news)
            if self._meeting.rank == 0 and not self._options.is_evaluation:
                self._watch.note(news)

    @contextlib.contextmanager
    def _collating(self) -> Generator[None, None, None]:
        with self._waiting(), self._meeting.at(f"batch {self._index} of {self._meeting.label}").fail_together():
            yield

    def _take_in(self, left_over: Stats) -> None:
        self._stats.add(left_over)
        self._findings.notes += [each for each in self._left_over if each[1].kind in self._findings.kept_kinds]

    def take_back(self, steps: int) -> bool:
        """After an error, makes the position that of so many steps earlier. It cannot go back past a round's start."""
        if steps and (steps > self._done or self._schedule is None):
            return False
        self._done, self._index = self._done - steps, self._index - steps
        return True

    def current_units(self) -> Units:
        """The real units of the batch just yielded."""
        return self._units.slice(self._yielded - self.step.size, self._yielded) if self.step else NO_UNITS

    def _count(self) -> None:
        """Brings the counts that are not kept step by step up to date."""
        if self._schedule is not None and self._done > self._counted:
            self._stats.add(self._counts_of(self._schedule, range(self._counted, self._done)))
            self._counted = self._done

    def _counts_of(self, schedule: Schedule, steps: range) -> Stats:
        if not (self._options.is_mixed or self._options.packing or self._options.transform):
            return Stats()
        is_among = (schedule.assignment.step >= steps.start) & (schedule.assignment.step < steps.stop)
        counts = counting.cuts(schedule.items, is_among, self._options, self._meeting)
        if self._options.is_mixed and self._leads:
            is_here, names = is_among & (schedule.assignment.rank == self._dp_rank), list(self._stats.sources)
            counts.sources = counting.by_source(schedule.items, is_here, names)
        return counts

    def _close_accounts(self, schedule: Schedule) -> Stats:
        """Collective. What `drop_last` leaves. It counts only from the last batch on: a resume may yet train it."""
        meeting, pools = self._meeting, [each.pool for each in self.rounds.sources]
        left_over, self._left_over = counting.dropped(schedule.dropped, pools, self._options, meeting)
        own = Stats.total([self._stats, left_over, self._counts_of(schedule, range(len(schedule.sizes)))])
        dropped, dropped_tokens, truncated = (
            meeting.gather([own.dropped, own.dropped_tokens, own.truncated]).sum(0).tolist()
        )
        if not len(schedule.sizes):
            self._take_in(left_over)
        if not self._index and not len(schedule.sizes):
            used = sum(each.used for each in self.rounds.sources)
            cause = (
                f"All {used} rows were dropped, by drop_last, a filter or the transform, or as bad or excluded. "
                "Check those, and the batch and sequence lengths."
                if used
                else "The data set is empty. Check its path and its filters."
            )
            raise InputError(f"There are no batches in {meeting.label}. {cause}")
        if meeting.rank == 0 and (dropped or dropped_tokens or truncated) and self._start.epoch == 0:
            also = f" What was dropped held {dropped_tokens} tokens." if dropped_tokens else ""
            logger.warning(
                "In %s, %d rows were dropped and %d tokens truncated.%s", meeting.label, dropped, truncated, also
            )
        if meeting.rank == 0 and own.missing:
            logger.warning(
                "%d rows that were trained before the resume never turned up in %s, so the data has changed. "
                "Rows that were edited have been trained again.",
                own.missing,
                meeting.label,
            )
        return left_over

    def position(self) -> Position:
        """Collective. Where a resume would start, after a batch that is not the last."""
        meeting = self._meeting.at(f"state_dict() after batch {self._index - 1} of {self._meeting.label}")
        return replace(self.rounds.position(meeting, self._done), epoch=self._start.epoch, step=self._index)

    def end(self) -> Position:
        return replace(self.rounds.end(self._done), epoch=self._start.epoch, step=self._index, finished=True)

    def forecast(self, sizes: Sequence[int | None], epochs: int) -> list[float] | None:
        """See `Rounds.forecast`."""
        return self.rounds.forecast(self._done, sizes, epochs)
