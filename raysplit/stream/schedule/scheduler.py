"""The scheduler reads the sources until a round of updates can be planned, and records its rows as they are trained."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import numpy as np

from raysplit.background import in_background
from raysplit.plan import planner
from raysplit.plan.arrivals import Arrivals
from raysplit.plan.backlog import Backlog, Rules
from raysplit.plan.forecast import forecast, reached_by_count
from raysplit.plan.items import NO_ITEMS, joined
from raysplit.plan.mix import Mixing
from raysplit.ranks.groups import Groups
from raysplit.ranks.meeting import Meeting
from raysplit.stream.options import BatchOptions
from raysplit.stream.position import Position, SourcePosition
from raysplit.stream.resume import state, stored_plan
from raysplit.stream.schedule.by_count import CountPlanning
from raysplit.stream.schedule.by_items import ArrivalPlanning, RepeatablePlanning
from raysplit.stream.schedule.planning import Planning, Round
from raysplit.stream.schedule.reading import JointReads
from raysplit.stream.source.source import Source


class Scheduler:
    """A single data set has a new one for each epoch. A mix keeps its own, since its sources go on where they stopped.

    Every rank has one, with the same plans, and only the training thread calls it. For each round all ranks call
    `next_round`, and may call `prefetch` while it trains. In the other methods, `steps` is how many steps of that round
    have been trained. Rows are recorded as done only when `next_round`, `position` or `end_epoch` is called.
    """

    def __init__(
        self, sources: list[Source], batches: BatchOptions, mixing: Mixing, groups: Groups, width: int, start: Position
    ) -> None:
        """It plans for `width` data-parallel ranks."""
        is_repeatable = all(each.order.has_positions for each in sources)
        rules = batches.rules(mixing, width, for_any_ranks=is_repeatable, seed=sources[0].own.seed)
        batching = batches.batching(width)
        self.sources = sources
        self.rules = rules
        self.outlasts_epochs = batches.is_mixed
        stored = [start.sources[each.name] for each in sources]
        self._arrivals = [_arrivals(source, at) for source, at in zip(sources, stored, strict=True)]
        self._latest_passes = np.array([at.taken for at in stored])  # that rows have been trained from
        self._signature = state.plan_signature(rules, {each.name: _shuffle_size(each) for each in sources})
        plan = start.plan if start.plan and start.plan.signature == self._signature else None

        self._backlog = stored_plan.first_backlog(start, stored, rules, plan)
        self._first_tally = self._backlog.tally
        if steps_left := -start.step % batching.multiple:  # of an update that a torch loop had begun
            self._backlog = replace(self._backlog, begun=steps_left * batching.width * batching.batch_size)
        longest = plan.longest_in_update if plan else 0
        self._planning: Planning
        if is_repeatable:
            self._planning = RepeatablePlanning(sources, self._arrivals, rules, batching, groups, longest)
        elif batches.needs_items or batching.uneven_size:
            self._planning = ArrivalPlanning(sources, self._arrivals, rules, batching, groups, longest)
        else:
            self._planning = CountPlanning(sources[0], rules, batches, batching, groups)
        self._plan_to_take_up = plan if start.step else None
        self._has_stored_rows = any(at.untraced for at in stored)
        self._round: Round | None = None
        self._next_backlog: Future[Backlog] | None = None  # after that round, with the next one's packs made
        self._recorded_steps = 0  # of that round
        self._has_recorded_dropped = False

    def begin_epoch(self, epoch: int) -> None:
        self._backlog = replace(self._backlog, epoch=epoch)

    def next_round(self, meeting: Meeting, step: int) -> Round:
        """Collective, once the round before has been trained. Only the epoch's last round may have no steps."""
        next_backlog = self._next_backlog
        self._close_round(self._round.schedule.steps if self._round else 0)
        if next_backlog is not None:
            self._backlog = next_backlog.result()
        reads = JointReads(meeting)

        def read_more(backlog: Backlog, short: Sequence[int]) -> Backlog:
            wanted = self._planning.wanted(backlog, short)
            before = {source: source.frontier for source in wanted.rows}
            to_read = {source: rows for source, rows in wanted.rows.items() if not source.has_items_to_gather}
            if to_read:
                reads.read(wanted._replace(rows=to_read))
            return self._planning.take_in(backlog, meeting, before)

        if self._has_stored_rows:
            self._has_stored_rows = False
            self._backlog = self._planning.take_in(
                self._backlog, meeting, {each: each.frontier for each in self.sources}
            )
        self._set_goals()
        if plan := self._plan_to_take_up:
            self._plan_to_take_up = None
            self._backlog = self._planning.take_up(self._backlog, plan, read_more)
        while True:
            self._backlog, self._round, short = self._planning.plan(self._backlog, meeting, step)
            if self._round is not None:
                self._gather_ahead(meeting)
                return self._round
            self._backlog = read_more(self._backlog, [short])

    def _gather_ahead(self, meeting: Meeting) -> None:
        """Collective. Gathers the next round's items, as far as they are prepared. So it waits for no data."""
        while any(each.has_items_to_gather for each in self.sources):
            wanted = self._planning.wanted(self._backlog, []).rows
            if not (before := {source: source.frontier for source in wanted if source.has_items_to_gather}):
                return
            self._backlog = self._planning.take_in(self._backlog, meeting, before)

    def _set_goals(self) -> None:
        """Sets the pass that each source must finish in this epoch."""
        is_unset = self._backlog.goals < 0
        if not is_unset.any():
            return
        goals = np.array([self._first_open_pass(self._backlog, number) for number in range(len(self.sources))])
        if self.rules.mixing.stop == "first":
            # With three rows left of a pass that the last epoch began, this one would otherwise end after them.
            goals = np.maximum(goals, self._latest_passes + 1)
        self._backlog = replace(self._backlog, goals=np.where(is_unset, goals, self._backlog.goals))

    def prefetch(self) -> None:
        """Starts preparing the next round's rows, and packing those that have been gathered."""
        if self._round is None or self._round.schedule.is_last:
            return
        wanted = self._planning.wanted(self._backlog, [])
        for source, rows in wanted.rows.items():
            source.request(rows, wanted.size)
        if self._planning.is_repeatable and self.rules.bundles_rows:  # such a plan is the same whenever it is made
            plan_next = partial(_planned_after, self._round, self._backlog, self.rules)
            self._next_backlog = in_background("raysplit-plan", plan_next)

    def _after(self, steps: int) -> Backlog:
        return self._round.after(self._backlog, steps) if self._round else self._backlog

    def _record(self, steps: int) -> Backlog:
        """Records the rows that those steps have finished, and returns the backlog after them."""
        backlog = self._after(steps)
        if self._round is None:
            return backlog
        done = self._take_newly_done(steps)
        planned = backlog.planned_items()
        for number, source in enumerate(self.sources):
            own = done
            if self.outlasts_epochs:  # every rank then has all ranks' items
                own = done.compress(done["source"] == number)
                self._latest_passes[number] = own["pass"].max(initial=self._latest_passes[number])
            # A row that was cut is finished only when no piece of it is left.
            slots_left = np.append(planned["slot"][planned["source"] == number], backlog.waiting[number]["slot"])
            finished = self._arrivals[number].finished_slots(own, slots_left)
            source.finish(finished, self._first_open_pass(backlog, number))
        return backlog

    def _take_newly_done(self, steps: int) -> np.ndarray:
        """Returns the items of those steps that have not been recorded. After the last, `drop_last`'s are too."""
        assert self._round is not None
        schedule = self._round.schedule
        if steps <= self._recorded_steps:
            done = NO_ITEMS
        elif self._recorded_steps == 0 and steps == schedule.steps:
            done = schedule.items
        else:
            of_items = schedule.assignment.step
            done = schedule.items.compress((of_items >= self._recorded_steps) & (of_items < steps))
        self._recorded_steps = steps
        if steps == schedule.steps and len(schedule.dropped) and not self._has_recorded_dropped:
            self._has_recorded_dropped = True
            return joined([done, schedule.dropped])
        return done

    def _first_open_pass(self, backlog: Backlog, number: int) -> int:
        """Returns the first pass over this source that has rows left."""
        arrivals = self._arrivals[number]
        first = arrivals.frontier.of_pass
        for items in (backlog.queue.items, backlog.carry.items, backlog.waiting[number], arrivals.unsettled):
            first = int(items["pass"][items["source"] == number].min(initial=first))
        return first

    def _close_round(self, steps: int) -> None:
        self._backlog = self._record(steps)
        self._round = None
        self._next_backlog = None
        self._recorded_steps = 0
        self._has_recorded_dropped = False

    def position(self, meeting: Meeting, steps: int) -> Position:
        """Collective. Returns where a resume would start, but for the epoch and the step."""
        backlog = self._record(steps)
        served = backlog.served_before(backlog.planned_items(), self.rules)
        sources = {}
        for number, source in enumerate(self.sources):
            sources[source.name] = replace(
                source.position(meeting),
                reading=self._first_open_pass(backlog, number),
                pieces=state.store_items(self._arrivals[number].trained_pieces),
                goal=int(backlog.goals[number]),
                taken=int(self._latest_passes[number]),
                served=int(served[number]),
                weight=int(backlog.weights[number]),
            )
        plan = stored_plan.without_bundles(backlog, self._signature)
        if (kept := self._planning.worth_storing(backlog)) is not None:
            longest = self._round.longest_in_update(steps) if self._round and backlog.begun else plan.longest
            plan = stored_plan.with_bundles(plan, kept, longest)
        return Position(counter=backlog.counter, by=self.rules.mixing.by, sources=sources, plan=plan)

    def end_epoch(self, steps: int) -> Position:
        """Ends the epoch, and returns what a single data set's next one starts from. A mix needs `position` too."""
        schedule = self._round.schedule if self._round else None
        is_whole = schedule is None or (schedule.is_last and steps == schedule.steps)
        self._close_round(steps)
        backlog = self._backlog.unplanned(self.rules)
        counter = backlog.counter + self.rules.counts_per_update if backlog.begun else backlog.counter
        goals = np.full(len(self.sources), -1)
        self._backlog = replace(backlog, goals=goals, counter=counter, has_steps=False, taken=0, begun=0)
        plan = stored_plan.without_bundles(self._backlog, self._signature) if is_whole else None
        outlines = {each.name: each.with_outline(SourcePosition()) for each in self.sources}
        return Position(counter=counter, sources=outlines, plan=plan)

    def forecast(self, steps: int, expected: Sequence[int | None], epochs: int) -> list[float] | None:
        """Returns the rows or packs left in this epoch, and those of some of the `epochs` after it. None if unknown.

        `expected` are the sources' numbers of rows, as far as they were known at the start.
        """
        backlog = self._after(steps)
        sizes = [self._planning.size_of(each, backlog, rows) for each, rows in zip(self.sources, expected, strict=True)]
        has_changed = np.array([each.catch_up.has_other_rows for each in self.sources])
        backlog = replace(backlog, tally=reached_by_count(backlog.tally, self._first_tally, has_changed))
        return forecast(backlog, self.rules, sizes, epochs, self._planning.is_repeatable)

    def close(self) -> None:
        for source in self.sources:
            source.close()


def _planned_after(latest: Round, backlog: Backlog, rules: Rules) -> Backlog:
    return planner.plan(latest.after(backlog, latest.schedule.steps), rules).backlog


def _arrivals(source: Source, at: SourcePosition) -> Arrivals:
    pieces = state.read_items(at.pieces)
    return Arrivals(at.reading, pieces.compress(~source.are_excluded(pieces)), source.order.shuffle)


def _shuffle_size(source: Source) -> int | None:
    """Returns the size of the shuffle that the planner does, as stored plans have it: False without positions."""
    return source.own.shuffle_buffer if source.order.has_positions else False
