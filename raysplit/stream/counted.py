"""Rounds of plain rows from one source that has no order to keep. The ranks tell each other only how many they have."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from raysplit.arrow import columns
from raysplit.dist.groups import Groups
from raysplit.dist.meeting import Meeting
from raysplit.plan.backlog import Rules
from raysplit.plan.counts import Holding, RoundPlan, plan_round
from raysplit.plan.deal import Assignment, Batching, deal
from raysplit.plan.items import STARTS_BLOCK, Bundles, joined
from raysplit.plan.schedule import UNIT, Schedule
from raysplit.plan.updates import Updates
from raysplit.stream.reader import ROUND_BYTES
from raysplit.stream.reading import ReadRounds
from raysplit.stream.source import Source
from raysplit.stream.state import Position

_BALANCED_AT_ONCE = 1 << 14  # rows over all ranks, so that what a rank gathers does not grow with their number


class CountedRounds:
    def __init__(
        self, source: Source, rules: Rules, batching: Batching, groups: Groups, start: Position, meeting: Meeting
    ) -> None:
        """Collective."""
        self.sources, self._source, self._start = [source], source, start
        self._rules, self._batching, self._groups, self._rank = rules, batching, groups, meeting.rank
        self._round_rows = source.options.round_rows
        if batching.by_cost:
            self._round_rows = max(
                source.options.update_rows, min(self._round_rows, _BALANCED_AT_ONCE // meeting.world)
            )
        self._schedule: Schedule | None = None
        self._settled = self._updates = 0  # steps of this round whose rows are in the ledger; updates before it
        self._waiting = 0  # units over all ranks that have no step yet
        # Stored rows were counted as made before the resume.
        self._dealt = -int(meeting.gather([len(source.pool.items)]).sum()) * (not source.options.whole_blocks)

    def next(self, meeting: Meeting, step: int) -> Schedule:
        if self._schedule is not None:
            self._settle(len(self._schedule.sizes))
            self._updates += len(self._schedule.update_ends)
            self._schedule = None
        reading = ReadRounds(meeting)
        while True:
            (headers,) = reading.read({self._source: self._round_rows}, ROUND_BYTES)
            self._source.take_new_items()
            holdings = list(map(Holding, headers.units, headers.rows, headers.exhausted))
            plan = plan_round(holdings, self._batching, self._groups.leaders, self._rules.shape.drop_last, step)
            if len(plan.sizes) or plan.is_last:
                break
        self._dealt += int(plan.sizes.sum())
        self._waiting = int((headers.units + plan.opens).sum() - plan.sizes.sum())
        self._schedule, self._settled = self._routed(plan, step), 0
        if self._batching.by_cost and len(plan.sizes):
            self._schedule = self._balanced(self._schedule, meeting, step)
        return self._schedule

    def _routed(self, plan: RoundPlan, step: int) -> Schedule:
        """This rank's first rows, each with its step and its rank."""
        items, (of_units, places) = self._source.pool.items, plan.route(self._rank, self._groups.leaders)
        assignment, order = of_units, places * UNIT
        if self._source.options.whole_blocks:
            blocks = Bundles(items, np.append(np.flatnonzero(items["flags"] & STARTS_BLOCK), len(items)))
            rows = np.diff(blocks.opened(len(blocks) + int(plan.opens[self._rank])).bounds)[: len(places)]
            assignment = Assignment(of_units.step.repeat(rows), of_units.rank.repeat(rows))
            order = columns.ranges(order, rows)
        each = self._batching.update_steps
        ends = np.unique([*range(-step % self._batching.multiple or each, len(plan.sizes), each), len(plan.sizes)])
        dealt, left = np.split(items, [len(order)])
        moves = bool(plan.moves) or self._groups.width < len(self._groups.leader_of)
        return Schedule(
            dealt, assignment, order, plan.sizes, ends[ends > 0], plan.is_last, left[: len(left) * plan.is_last], moves
        )

    def _balanced(self, plain: Schedule, meeting: Meeting, step: int) -> Schedule:
        """The same updates, with each one's rows dealt anew by their lengths."""
        mine = joined([plain.items])
        mine["reach"] = plain.assignment.step
        items, _ = meeting.gather_records(mine)
        items = items.take(np.argsort(items["reach"], kind="stable"))
        edges = np.searchsorted(items["reach"], np.append(0, plain.update_ends))
        owners = self._groups.dp_rank_of[items["row"] % meeting.world]
        dealt = deal(Updates(Bundles.singly(items), edges), self._rules, self._batching, step, owners)
        return Schedule.of_dealt(items, dealt, plain.is_last, plain.dropped)

    def prefetch(self) -> None:
        self._source.request(self._round_rows, ROUND_BYTES)

    def _settle(self, done: int) -> None:
        if self._schedule is not None and done > self._settled:
            steps, rows = self._schedule.assignment.step, self._schedule.items["row"]
            self._source.finish(rows[(steps >= self._settled) & (steps < done)], self._start.epoch)
            self._settled = done

    def _counter(self, updates: int) -> int:
        return self._start.counter + (self._updates + updates) * self._rules.counts_per_update

    def _usage(self) -> tuple[int, float]:
        before = self._start.sources[""]
        return before.rows_used + self._source.used, float(before.units_made + self._dealt + self._waiting)

    def position(self, meeting: Meeting, done: int) -> Position:
        self._settle(done)
        rows, units = self._usage()
        source = replace(self._source.position(meeting), reading=self._start.epoch, rows_used=rows, units_made=units)
        updates = int(np.searchsorted(self._schedule.update_ends, done, "right")) if self._schedule else 0
        return Position(counter=self._counter(updates), sources={"": source})

    def end(self, done: int) -> Position:
        rows, units = self._usage()
        begun = int(np.searchsorted(self._schedule.update_ends, done)) + 1 if self._schedule and done else 0
        source = replace(self._source.outline(), rows_used=rows, units_made=units)
        return Position(counter=self._counter(begun), sources={"": source})

    def forecast(self, done: int, sizes: Sequence[int | None], epochs: int) -> list[float] | None:
        assert self._schedule is not None
        planned, source = float(self._schedule.sizes[done:].sum()), self._source
        if self._schedule.is_last:
            return [planned]
        if (size := source.rows or source.estimated_rows(source.pulled) or sizes[0]) is None:
            return None
        rows, units = self._usage()
        unread = max(0, size - source.used - source.accounts.earlier(self._start.epoch))
        return [planned + self._waiting + unread * (units / rows if rows else 1)]
