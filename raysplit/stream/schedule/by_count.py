"""Planning from counts, for plain rows of one source that come in any order.

The ranks tell each other only how many rows they hold. Each trains its own first, and only the surplus moves.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from raysplit.arrow import columns
from raysplit.plan.backlog import Backlog, Rules
from raysplit.plan.counts import Holding, RoundPlan, plan_round
from raysplit.plan.deal import Assignment, Batching, deal
from raysplit.plan.items import NO_ITEMS, ROW, STARTS_BLOCK, Bundles, joined
from raysplit.plan.order import Frontier
from raysplit.plan.schedule import UNIT, Schedule
from raysplit.plan.updates import Updates
from raysplit.ranks.groups import Groups
from raysplit.ranks.meeting import Meeting
from raysplit.stream.options import ROUND_BYTES, BatchOptions
from raysplit.stream.position import StoredPlan
from raysplit.stream.reports import Reports
from raysplit.stream.schedule.planning import Attempt, ReadMore
from raysplit.stream.schedule.reading import Wanted
from raysplit.stream.source.source import Source

_BALANCED_AT_ONCE = 1 << 14  # rows over all ranks, so that what a rank gathers does not grow with their number


class CountRound(NamedTuple):
    schedule: Schedule
    rules: Rules
    held: int  # the units in all pools when it was planned
    prepared_to: int  # the place in the pass up to which those were made
    fits_steps: bool  # to the widest row so far

    def after(self, backlog: Backlog, steps: int) -> Backlog:
        trained = int(self.schedule.sizes[:steps].sum())
        left = int(self.schedule.sizes[steps:].sum()) if self.schedule.is_last else self.held - trained
        backlog = replace(backlog, counted=left, ended=self.schedule.is_last)
        if not steps:
            return backlog
        return replace(
            backlog,
            tally=self._tally(backlog, trained),
            counter=backlog.counter + self.schedule.updates_in(steps) * self.rules.counts_per_update,
            begun=int(self.schedule.is_in_mid_update(steps)),
            has_steps=True,
            widest=self._widest(backlog, steps),
        )

    def _widest(self, backlog: Backlog, steps: int) -> int:
        if not self.fits_steps:
            return backlog.widest
        trained = self.schedule.items["padded"][self.schedule.assignment.step < steps]
        return int(trained.max(initial=backlog.widest))

    def _tally(self, backlog: Backlog, trained: int) -> np.ndarray:
        """The units that were held are taken to be spread evenly over the source rows that they were made of."""
        tally = backlog.tally.copy()
        start = int(tally["shuffled_place"][0]) if tally["pass"][0] == backlog.epoch else 0
        tally["pass"] = backlog.epoch
        tally["shuffled_place"] = start + (self.prepared_to - start) * trained // max(1, self.held)
        tally["rows"] += trained * ROW
        tally["amount"] += trained * ROW
        return tally

    def longest_in_update(self, steps: int) -> int:
        return 0


class CountPlanning:
    is_repeatable = False

    def __init__(self, source: Source, rules: Rules, batches: BatchOptions, batching: Batching, groups: Groups) -> None:
        self._source = source
        self._rules = rules
        self._batches = batches
        self._batching = batching
        self._groups = groups
        self._reports: Reports | None = None  # that no round has been planned from yet

    def wanted(self, backlog: Backlog, short: Sequence[int]) -> Wanted:
        rows = self._source.round_rows
        if self._batching.deals_by_length:
            fewest = self._batches.update_rows
            rows = max(fewest, min(rows, _BALANCED_AT_ONCE // self._groups.world))
        return Wanted({self._source: rows}, ROUND_BYTES)

    def take_in(self, backlog: Backlog, meeting: Meeting, before: Mapping[Source, Frontier]) -> Backlog:
        self._source.take_new_items()  # no other rank needs them
        self._reports = self._source.reports
        return backlog

    def plan(self, backlog: Backlog, meeting: Meeting, step: int) -> Attempt:
        if self._reports is None:
            return Attempt(backlog, None)
        ranks = self._reports.by_rank
        self._reports = None
        holdings = list(map(Holding, ranks.pool_units, ranks.pool_rows, ranks.has_prepared_all))
        plan = plan_round(holdings, self._batching, self._groups.leaders, self._rules.shape.drop_last, step)
        if not len(plan.sizes) and not plan.is_last:
            return Attempt(backlog, None)
        schedule = self._own_schedule(plan, meeting.rank, step)
        if self._batching.deals_by_length and schedule.steps:
            schedule = self._balanced(schedule, meeting, step, backlog.widest)
        held = int((ranks.pool_units + plan.opens).sum())
        fits_steps = self._batching.room is not None
        return Attempt(backlog, CountRound(schedule, self._rules, held, self._prepared_to(backlog), fits_steps))

    def _prepared_to(self, backlog: Backlog) -> int:
        if self._source.frontier.of_pass > backlog.epoch:
            return (self._source.size.counted or 0) * ROW
        return self._source.frontier.place

    def _own_schedule(self, plan: RoundPlan, rank: int, step: int) -> Schedule:
        """Returns a schedule that holds only this rank's rows."""
        items = self._source.pool.items
        assignment, turns = plan.route(rank, self._groups.leaders)
        order = turns * UNIT
        if self._batches.whole_blocks:
            rows = _rows_of_blocks(items, int(plan.opens[rank]))[: len(turns)]
            assignment = Assignment(assignment.step.repeat(rows), assignment.rank.repeat(rows))
            order = columns.ranges(order, rows)
        return Schedule(
            items=items[: len(order)],
            assignment=assignment,
            order=order,
            sizes=plan.sizes,
            update_ends=self._update_ends(step, len(plan.sizes)),
            is_last=plan.is_last,
            dropped=items[len(order) :] if plan.is_last else NO_ITEMS,
            moves_rows=bool(plan.moves) or self._groups.width < self._groups.world,
        )

    def _update_ends(self, first_step: int, steps: int) -> np.ndarray:
        update_steps = self._batching.update_steps
        first_end = -first_step % self._batching.multiple or update_steps
        ends = np.append(np.arange(first_end, steps, update_steps), steps)
        return ends[ends > 0]

    def _balanced(self, own: Schedule, meeting: Meeting, step: int, widest: int) -> Schedule:
        """Collective. Returns the same updates, with each one's rows dealt anew by their lengths."""
        mine = joined([own.items])
        mine["shuffled_place"] = own.assignment.step  # rows are taken in the order of their steps
        items, _ = meeting.gather_records(mine)
        items = items.take(np.argsort(items["shuffled_place"], kind="stable"))
        edges = np.searchsorted(items["shuffled_place"], np.append(0, own.update_ends))
        owners = self._groups.dp_rank_of[items["slot"] % meeting.world]
        dealt = deal(Updates(Bundles.singly(items), edges), self._rules, self._batching, step, owners, widest=widest)
        return Schedule.of_dealt(items, dealt, own.is_last, own.dropped)

    def worth_storing(self, backlog: Backlog) -> None:
        return None

    def take_up(self, backlog: Backlog, stored: StoredPlan, read_more: ReadMore) -> Backlog:
        return backlog

    def size_of(self, source: Source, backlog: Backlog, expected: int | None) -> int | None:
        size = source.size.counted or source.size.estimate(source.size.pulled) or expected
        return size and max(size, self._prepared_to(backlog) // ROW)


def _rows_of_blocks(items: np.ndarray, more: int) -> np.ndarray:
    """Returns the size of each block of these rows, once the largest have been halved to make so many `more`."""
    starts = np.flatnonzero(items["flags"] & STARTS_BLOCK)
    blocks = Bundles(items, np.append(starts, len(items)))
    return np.diff(blocks.opened(len(blocks) + more).bounds)
