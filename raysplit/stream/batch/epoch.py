"""One epoch on one rank: for each round it gets the schedule, fetches its rows, and yields their batches."""

import contextlib
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns
from raysplit.arrow.columns import EMPTY
from raysplit.plan.schedule import Schedule
from raysplit.ranks.groups import Groups
from raysplit.ranks.meeting import Meeting
from raysplit.record.origins import labels_of
from raysplit.stream.batch.collate import Collator
from raysplit.stream.batch.device import Placement
from raysplit.stream.batch.epoch_stats import EpochStats
from raysplit.stream.batch.gather import Gathering
from raysplit.stream.batch.move import Delivery, move_units
from raysplit.stream.batch.step import RoundLabels, Span, Step
from raysplit.stream.batch.windows import BatchMaker
from raysplit.stream.findings import LeftOutRows
from raysplit.stream.options import Options
from raysplit.stream.position import Position
from raysplit.stream.schedule.scheduler import Scheduler
from raysplit.stream.stats import Stats, WaitWatch


class Epoch:
    def __init__(
        self,
        scheduler: Scheduler,
        options: Options,
        groups: Groups,
        start: Position,
        meeting: Meeting,
        left_out: LeftOutRows,
        is_a_loops: bool,
    ) -> None:
        self.sources = scheduler.sources
        self.step: Step | None = None  # the batch just yielded
        self._scheduler = scheduler
        self._options = options
        self._groups = groups
        self._number = start.epoch
        self._meeting = meeting
        self._pulse = meeting.comm.pulse
        self._stats = EpochStats(scheduler.sources, options, groups, meeting, left_out)
        self.gathering = Gathering(meeting, self._stats.counts_batches, is_a_loops)
        self._next_step = start.step  # within the epoch
        self._schedule: Schedule | None = None  # of the round under way
        self._round_rows = EMPTY  # this rank's
        self._round_steps = 0  # that have been yielded

    @property
    def stats(self) -> Stats:
        return self._stats.after(self._round_steps)

    @property
    def is_planned_to_its_end(self) -> bool:
        return self._schedule is not None and self._schedule.is_last

    def run(self, collator: Collator, placement: Placement, watch: WaitWatch) -> Generator[Any, None, None]:
        """Collective. Yields the batches."""
        maker = BatchMaker(collator, placement, self._meeting, lambda: self._collating(watch))
        self._pulse.loops += 1
        is_finalizing = sys.is_finalizing
        try:
            while not self.is_planned_to_its_end:
                schedule, delivery = self._next_round(watch)
                if schedule.is_last:
                    self._stats.close(schedule, has_had_steps=self._next_step > 0, is_first_epoch=self._number == 0)
                if schedule.steps:
                    yield from map(placement.move, self._batches(schedule, delivery, maker))
        finally:
            if not is_finalizing():  # by then the modules that this needs may have been emptied
                self._clean_up(maker)

    def _clean_up(self, maker: BatchMaker) -> None:
        self._pulse.helper = None
        self._pulse.loops -= 1
        maker.close()
        if not self._scheduler.outlasts_epochs:
            self._scheduler.close()

    def _next_round(self, watch: WaitWatch) -> tuple[Schedule, Delivery]:
        self._stats.after(self._round_steps)
        self._schedule = None
        self._round_rows = EMPTY
        with self._waiting(watch):
            schedule = self._scheduler.next_round(self._meeting, self._next_step).schedule
            self._schedule = schedule
            self._round_steps = 0
            self._stats.begin_round(schedule)
            pools = [source.pool for source in self.sources]
            is_packed = self._options.batches.packing is not None
            delivery = move_units(self._meeting, schedule, pools, self._groups, is_packed)
        self._round_rows = delivery.units.table
        self._stats.add(Stats(moved=delivery.moved))
        return schedule, delivery

    def _batches(self, schedule: Schedule, delivery: Delivery, maker: BatchMaker) -> Iterator[Any]:
        own_sizes = schedule.sizes[:, self._groups.dp_rank_of[self._meeting.rank]]
        unit_bounds = columns.offsets_of(own_sizes)
        steps = self._steps(schedule, own_sizes, delivery.units.bounds)
        are_even = (schedule.sizes == schedule.sizes[:, :1]).all(axis=1).tolist()
        for batch, (step, rows) in zip(maker.batches(delivery, unit_bounds.tolist()), steps, strict=True):
            if self._round_steps == 0 and self._options.prefetch_batches:
                self._scheduler.prefetch()  # only now, or making the first batch would have to share the GIL with it
            self.step = step
            self.gathering.note_step(step.size, are_even[self._round_steps])
            self._round_steps += 1
            self._next_step += 1
            self._stats.add_step(step, rows)
            self._pulse.beat(self._next_step, begins=True)
            yield batch

    def _steps(self, schedule: Schedule, own_sizes: np.ndarray, of_units: np.ndarray) -> Iterator[tuple[Step, int]]:
        """Gives each step of the round, with the number of rows that begin in this rank's batch."""
        table = self._round_rows
        row_bounds = of_units[columns.offsets_of(own_sizes)]
        lengths = self._options.tokens(table)
        names = [source.name for source in self.sources]
        labels = RoundLabels(labels_of(table, lengths), names, self._number, self._meeting.rank, of_units)
        rows = _sums(columns.firsts(table), row_bounds)
        tokens = _sums(lengths, row_bounds) if self._stats.counts_batches else [0] * schedule.steps
        sizes = own_sizes.tolist()
        totals = schedule.sizes.sum(axis=1).tolist()
        bounds = row_bounds.tolist()
        update_ends = set(schedule.update_ends.tolist())
        first_step = self._next_step
        for n in range(schedule.steps):
            is_last = schedule.is_last and n + 1 == len(sizes)
            span = Span(labels, bounds[n], bounds[n + 1])
            yield Step(first_step + n, is_last, sizes[n], totals[n], tokens[n], n + 1 in update_ends, span), rows[n]

    @contextlib.contextmanager
    def _waiting(self, watch: WaitWatch) -> Iterator[None]:
        """Counts the time inside as spent waiting for data."""
        began = time.monotonic()
        waited_for_ranks = self._meeting.comm.waited_s
        was_patient = self._pulse.patient
        # Ray starts its pipeline anew for each epoch, so the watchdog allows the first batch longer.
        self._pulse.enter(self._pulse.phase, was_patient or self.step is None)
        try:
            yield
        finally:
            self._pulse.enter(self._pulse.phase, was_patient)
            news = Stats.total(source.take_stats() for source in self.sources)
            news.waited_s += time.monotonic() - began
            news.waited_for_ranks_s += self._meeting.comm.waited_s - waited_for_ranks
            self._stats.add(news)
            if self._meeting.rank == 0 and not self._options.is_evaluation:
                watch.note(news)

    @contextlib.contextmanager
    def _collating(self, watch: WaitWatch) -> Iterator[None]:
        meeting = self._meeting.at(f"batch {self._next_step} of {self._meeting.label}")
        with self._waiting(watch), meeting.fail_together():
            yield

    def rows_of_batch(self) -> pa.Table:
        if self.step is None or self.step.span is None:
            return EMPTY
        _, start, stop = self.step.span
        return self._round_rows.slice(start, stop - start)

    def take_back(self, steps: int) -> bool:
        """Makes the position that of so many steps earlier, unless they began before this round."""
        if steps and (self._schedule is None or steps > self._round_steps):
            return False
        self._round_steps -= steps
        self._next_step -= steps
        return True

    def position(self) -> Position:
        """Collective. Returns where a resume would start, after a batch that is not the last."""
        meeting = self._meeting.at(f"state_dict() after batch {self._next_step - 1} of {self._meeting.label}")
        return replace(self._scheduler.position(meeting, self._round_steps), epoch=self._number, step=self._next_step)

    def end(self) -> Position:
        """Ends the epoch here, and returns where a resume would start."""
        position = self._scheduler.end_epoch(self._round_steps)
        return replace(position, epoch=self._number, step=self._next_step, finished=True)

    def forecast(self, expected: Sequence[int | None], epochs: int) -> list[float] | None:
        return self._scheduler.forecast(self._round_steps, expected, epochs)


def _sums(values: np.ndarray, bounds: np.ndarray) -> list[int]:
    """Returns the sum of the values from each bound to the next."""
    return np.diff(columns.offsets_of(values)[bounds]).tolist()
