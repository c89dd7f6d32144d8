"""Planning from items: the ranks gather a few numbers for each row, and all work out the same updates from them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from raysplit.plan import pack, planner
from raysplit.plan.arrivals import Arrivals
from raysplit.plan.backlog import Backlog, Rules
from raysplit.plan.deal import Batching, deal
from raysplit.plan.items import NO_BUNDLES, ROW, joined
from raysplit.plan.order import Frontier
from raysplit.plan.schedule import Schedule
from raysplit.plan.updates import Updates
from raysplit.ranks.groups import Groups
from raysplit.ranks.meeting import Meeting
from raysplit.stream.position import StoredPlan
from raysplit.stream.resume import stored_plan
from raysplit.stream.schedule.planning import Attempt, ReadMore
from raysplit.stream.schedule.reading import ReadAhead, Wanted
from raysplit.stream.source.source import Source


class ItemRound(NamedTuple):
    updates: Updates
    schedule: Schedule
    rules: Rules
    longest_before: int  # the longest row that its first update had before a resume

    def after(self, backlog: Backlog, steps: int) -> Backlog:
        schedule = self.schedule
        whole_updates = schedule.updates_in(steps)
        start = self._first_item(whole_updates)
        if whole_updates:
            backlog = backlog.after_updates(whole_updates, start, self.rules)
        if schedule.is_last and steps == schedule.steps:
            if self.updates.drops_the_next_stage:
                backlog = planner.plan(backlog, self.rules).backlog
            return replace(backlog, queue=NO_BUNDLES, grouped=0, begun=0)
        if schedule.is_in_mid_update(steps):
            steps_of_items = schedule.assignment.step[start : self._first_item(whole_updates + 1)]
            return backlog.after_steps(steps_of_items < steps, self.rules)
        return backlog

    def _first_item(self, update: int) -> int:
        return int(self.updates.bundles.bounds[self.updates.edges[update]])

    def longest_in_update(self, steps: int) -> int:
        update = int(np.searchsorted(self.schedule.update_ends, steps))
        items = self.updates.bundles.items[self._first_item(update) : self._first_item(update + 1)]
        return int(items["length"].max(initial=self.longest_before if update == 0 else 0))


class _ByItems(ABC):
    """Every rank takes in all items, puts each source's in their order, and runs the planner on them."""

    def __init__(
        self,
        sources: list[Source],
        arrivals: Sequence[Arrivals],
        rules: Rules,
        batching: Batching,
        groups: Groups,
        longest_before: int,
    ) -> None:
        self._sources = sources
        self._arrivals = arrivals
        self._rules = rules
        self._batching = batching
        self._groups = groups
        self._longest_before = longest_before  # the longest row of an update that was begun before a resume
        self._read_ahead = ReadAhead(sources, rules, groups.world)

    @abstractmethod
    def _owners(self, items: np.ndarray) -> np.ndarray | None:
        """Returns the data-parallel rank on which each item should stay, or None if that must not matter."""

    @abstractmethod
    def _must_hurry(self) -> bool:
        """Whether to group the rows that are there by length, and wait for no whole window."""

    def wanted(self, backlog: Backlog, short: Sequence[int]) -> Wanted:
        return self._read_ahead.wanted(backlog, short)

    def take_in(self, backlog: Backlog, meeting: Meeting, before: Mapping[Source, Frontier]) -> Backlog:
        gathered, _ = meeting.gather_records(joined([source.take_new_items() for source in before]))
        for source, frontier in before.items():
            number = source.number
            arrived = gathered.compress(gathered["source"] == number) if len(before) > 1 else gathered
            self._read_ahead.note_arrivals(number, arrived)
            items = self._in_their_order(source, source.placed(arrived, frontier))
            if self._rules.packing:
                items = pack.cut_to_fit(items, self._rules.packing)
            backlog = backlog.with_arrivals(number, items, self._arrivals[number].frontier.of_pass)
        return backlog

    def _in_their_order(self, source: Source, arrived: np.ndarray) -> np.ndarray:
        """Returns those of the source's items whose order no later row can change."""
        arrivals = self._arrivals[source.number]
        items, has_moved = arrivals.settle(
            arrived,
            source.new_items.gathered_to,
            source.size.counted or 0,
            source.passes.kept_from,
            source.catch_up.is_in_order,
        )
        if has_moved:
            source.catch_up.lose_order()
        return items

    def plan(self, backlog: Backlog, meeting: Meeting, step: int) -> Attempt:
        backlog, updates, short = planner.plan(backlog, self._rules, self._must_hurry())
        if updates is None:
            return Attempt(backlog, None, short)
        items = updates.bundles.items
        longest = self._longest_before
        self._longest_before = 0
        dealt = deal(updates, self._rules, self._batching, step, self._owners(items), longest, backlog.widest)
        schedule = Schedule.of_dealt(items, dealt, updates.is_last, updates.dropped.items)
        self._read_ahead.note_round(len(items))
        return Attempt(backlog, ItemRound(updates, schedule, self._rules, longest))

    def _without_excluded(self, stored: StoredPlan) -> StoredPlan:
        items = stored_plan.bundles_of(stored).items
        is_excluded = np.any([source.are_excluded(items) for source in self._sources], axis=0)
        return stored_plan.keeping_items(stored, ~is_excluded)

    def _going_on(
        self, backlog: Backlog, stored: StoredPlan, known_by: tuple[str, ...], read_more: ReadMore
    ) -> Backlog:
        """Collective. Takes up a stored plan whose rows should all have come by now."""
        taken_up = stored_plan.taken_up(backlog, self._rules, stored, known_by)
        if taken_up is None:
            self._sources[0].catch_up.lose_order()
            return backlog
        if not stored.ended:
            return taken_up
        while True:  # the epoch may have more rows than it had
            with_the_rest, short = planner.take(taken_up, self._rules)
            if with_the_rest is not None:
                return with_the_rest
            taken_up = read_more(taken_up, [short])

    def _size(self, source: Source, backlog: Backlog, counted: int | None, expected: int | None) -> int | None:
        trained = int(backlog.tally["shuffled_place"][source.number]) // ROW
        return counted or source.size.estimate(trained) or expected


class RepeatablePlanning(_ByItems):
    """For sources that all have positions. Nothing in a plan depends on where its rows are, or on how far was read."""

    is_repeatable = True

    def _owners(self, items: np.ndarray) -> None:
        return None

    def _must_hurry(self) -> bool:
        return False

    def worth_storing(self, backlog: Backlog) -> Backlog:
        if self._rules.bundles_rows:
            return backlog
        # Plain rows that only wait their turn will come in the same order again.
        queue = backlog.queue.slice(0, max(backlog.grouped, backlog.begun))
        return replace(backlog, queue=queue, ended=backlog.ended and len(queue) == len(backlog.queue))

    def take_up(self, backlog: Backlog, stored: StoredPlan, read_more: ReadMore) -> Backlog:
        stored = self._without_excluded(stored)
        items = stored_plan.bundles_of(stored).items
        while all(source.catch_up.is_in_order for source in self._sources):
            if not (short := self._not_read_up_to(items)):
                return self._going_on(backlog, stored, ("pass", "key", "total", "place"), read_more)
            backlog = read_more(backlog, short)
        return backlog

    def _not_read_up_to(self, items: np.ndarray) -> list[int]:
        """Returns the sources that have not given all of these stored items yet."""
        return [
            number
            for number, arrivals in enumerate(self._arrivals)
            if not arrivals.frontier.covers(items.compress(items["source"] == number)).all()
        ]

    def size_of(self, source: Source, backlog: Backlog, expected: int | None) -> int | None:
        # The true size counts only once a whole pass has been trained: how early it was read must not show.
        is_known = backlog.tally["pass"][source.number] > 0
        return self._size(source, backlog, source.size.counted if is_known else None, expected)


class ArrivalPlanning(_ByItems):
    """For rows that come in any order. They stay on the rank that has them where they can."""

    is_repeatable = False

    def _owners(self, items: np.ndarray) -> np.ndarray:
        return self._groups.dp_rank_of[items["slot"] % self._groups.world]

    def _must_hurry(self) -> bool:
        return self._read_ahead.is_over_memory_limit

    def worth_storing(self, backlog: Backlog) -> Backlog | None:
        """Such rows may come again anywhere, so a plan is stored only if it holds all that are left of one source."""
        is_all_read = 0 <= backlog.goals[0] < backlog.reading[0]
        if len(self._sources) > 1 or not is_all_read:
            return None
        planned: Backlog | None = backlog
        while planned is not None and not planned.ended:
            planned, _ = planner.take(planned, self._rules)
        return planned

    def take_up(self, backlog: Backlog, stored: StoredPlan, read_more: ReadMore) -> Backlog:
        if not stored.ended:
            return backlog
        stored = self._without_excluded(stored)
        stored_items = len(stored_plan.bundles_of(stored).items)
        while len(backlog.waiting[0]) <= stored_items:  # more rows than were left would mean other data
            if not (short := np.flatnonzero(backlog.reading <= backlog.goals).tolist()):
                return self._going_on(backlog, stored, ("pass", "key", "total"), read_more)
            backlog = read_more(backlog, short)
        return backlog

    def size_of(self, source: Source, backlog: Backlog, expected: int | None) -> int | None:
        return self._size(source, backlog, source.size.counted, expected)
