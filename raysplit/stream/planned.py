"""Rounds from the planner: the ranks gather a few numbers of each row, and all work out the same updates."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from raysplit.dist.groups import Groups
from raysplit.dist.meeting import Meeting
from raysplit.plan import order, pack, planner
from raysplit.plan.arrivals import Arrivals
from raysplit.plan.backlog import Backlog, Rules
from raysplit.plan.deal import Batching, deal
from raysplit.plan.forecast import forecast
from raysplit.plan.items import ITEM, NO_BUNDLES, ROW, joined
from raysplit.plan.schedule import Schedule
from raysplit.plan.updates import Updates
from raysplit.stream import stored_plan
from raysplit.stream.appetite import Appetite
from raysplit.stream.reading import ReadRounds
from raysplit.stream.source import Source
from raysplit.stream.state import Position, SourcePosition, read_numbers, store_numbers


class _Round(NamedTuple):
    updates: Updates
    schedule: Schedule


class PlannedRounds:
    """The planner's rounds. Those of a mix outlast the epoch, since the sources go on where they stopped."""

    def __init__(
        self, sources: list[Source], rules: Rules, batching: Batching, groups: Groups, start: Position, in_order: bool
    ) -> None:
        """With `in_order`, nothing in a plan depends on where its rows are or on how far the ranks have read."""
        self.sources, self.rules, self._batching, self._groups = sources, rules, batching, groups
        self._in_order, self._world = in_order, len(groups.leader_of)
        self._signature = stored_plan.signature(rules, sources)
        plan = start.plan if start.plan and start.plan.signature == self._signature else None
        self._backlog = stored_plan.fresh_backlog(start, rules, sources, plan)
        if steps_left := -start.step % batching.multiple:
            self._backlog = replace(self._backlog, begun=steps_left * batching.width * batching.batch_size)
        self._to_adopt = (
            stored_plan.less_excluded(plan, sources) if plan and start.step and (in_order or plan.ended) else None
        )
        self._longest = plan.longest if plan else 0
        stored = [start.sources[each.name] for each in sources]
        self._arrivals = [_arrivals(source, at) for source, at in zip(sources, stored, strict=True)]
        self._latest_pass = np.array([each.taken for each in stored])  # that rows have been trained from
        self._appetite = Appetite(sources, rules, self._world)
        self._round: _Round | None = None
        self._settled = 0  # steps of that round whose rows are in the ledger
        self._has_stored_rows = any(each.loose for each in stored)

    @property
    def updates(self) -> Updates:
        """Those of the latest round."""
        assert self._round is not None
        return self._round.updates

    def next(self, meeting: Meeting, step: int) -> Schedule:
        self._close_round(len(self._round.schedule.sizes) if self._round else 0)
        reading = ReadRounds(meeting)
        if self._has_stored_rows:
            self._has_stored_rows = False
            self._gather_arrivals(meeting, self.sources, [each.frontier for each in self.sources])
        self._set_goals()
        if self._to_adopt:
            self._adopt(reading, meeting)
        while True:
            is_cramped = not self._in_order and self._appetite.is_cramped
            self._backlog, updates, short = planner.plan(self._backlog, self.rules, is_cramped)
            if updates is not None:
                break
            self._read(reading, meeting, [short])
        items = updates.bundles.items
        owners = None if self._in_order else self._groups.dp_rank_of[items["row"] % self._world]
        dealt = deal(updates, self.rules, self._batching, step, owners, self._longest)
        self._round = _Round(updates, Schedule.of_dealt(items, dealt, updates.is_last, updates.dropped.items))
        self._appetite.note_round(len(items))
        return self._round.schedule

    def _set_goals(self) -> None:
        """Sets the pass that each source must finish. Under "first" it is one not yet begun, so no epoch is a stub."""
        if (self._backlog.goals < 0).any():
            goals = np.array([self._first_open_pass(self._backlog, n) for n in range(len(self.sources))])
            goals = np.maximum(goals, self._latest_pass + 1) if self.rules.mixing.stop == "first" else goals
            self._backlog = replace(self._backlog, goals=np.where(self._backlog.goals < 0, goals, self._backlog.goals))

    def _adopt(self, reading: ReadRounds, meeting: Meeting) -> None:
        """Reads until the rows of the stored plan have come, and goes on with it if they are as they were."""
        plan, self._to_adopt = self._to_adopt, None
        assert plan is not None
        items = stored_plan.stored_bundles(plan).items
        while (short := self._lacking(items)) and self._may_adopt(len(items)):
            self._read(reading, meeting, short)
        if not self._may_adopt(len(items)):
            return
        if (backlog := stored_plan.adopted(self._backlog, self.rules, plan, self._in_order)) is None:
            self.sources[0].lose_order()
            return
        self._backlog = backlog
        while plan.ended:  # the epoch may have more rows than it had
            taken, source = planner.take(self._backlog, self.rules)
            if taken is not None:
                self._backlog = taken
                return
            self._read(reading, meeting, [source])

    def _lacking(self, items: np.ndarray) -> list[int]:
        """The sources that may not have given all of these stored items yet."""
        if not self._in_order:
            return np.flatnonzero(self._backlog.reading <= self._backlog.goals).tolist()
        by_source = (items.compress(items["source"] == number) for number in range(len(self.sources)))
        return [number for number, own in enumerate(by_source) if not self._arrivals[number].frontier.covers(own).all()]

    def _may_adopt(self, stored_items: int) -> bool:
        """A plan of rows with no positions held all that were left, so more than those mean other data."""
        if self._in_order:
            return all(each.is_in_order for each in self.sources)
        return len(self._backlog.waiting[0]) <= stored_items

    def _read(self, reading: ReadRounds, meeting: Meeting, short: list[int]) -> None:
        wanted = self._appetite.wanted(self._backlog, short)
        before = [each.frontier for each in wanted]
        reading.read(wanted, self._appetite.round_bytes)
        self._gather_arrivals(meeting, list(wanted), before)

    def _gather_arrivals(self, meeting: Meeting, sources: list[Source], before: list[order.Frontier]) -> None:
        """Collective. Puts the rows that have joined any rank's pool in their order, and gives them to the planner."""
        gathered, _ = meeting.gather_records(joined([each.take_new_items() for each in sources]))
        for source, start in zip(sources, before, strict=True):
            number, frontier = self.sources.index(source), source.frontier
            items = gathered.compress(gathered["source"] == number) if len(sources) > 1 else gathered
            self._appetite.note_arrivals(number, items)
            if not source.has_positions and start.of_pass < (source.kept_from or start.of_pass + 1):
                stop = frontier.place if frontier.of_pass == start.of_pass else (source.rows or 0) * ROW
                items = order.in_turns(items, np.bincount(items["row"] % self._world), start.place, stop)
            arrivals = self._arrivals[number]
            items, has_moved = arrivals.settle(items, frontier, source.rows or 0, source.kept_from, source.is_in_order)
            if has_moved:
                source.lose_order()
            items = pack.cut_to_fit(items, self.rules.packing) if self.rules.packing else items
            self._backlog = self._backlog.with_arrivals(number, items, arrivals.frontier.of_pass)

    def prefetch(self) -> None:
        if self._round and not self._round.schedule.is_last:
            for source, rows in self._appetite.wanted(self._backlog, []).items():
                source.request(rows, self._appetite.round_bytes)

    def _after(self, done: int) -> Backlog:
        """The backlog once so many steps of the round have been trained."""
        if self._round is None:
            return self._backlog
        (bundles, edges, is_last, _), schedule = self._round
        count = int(np.searchsorted(schedule.update_ends, done, "right"))
        start = int(bundles.bounds[edges[count]])
        backlog = self._backlog.after_updates(count, start, self.rules) if count else self._backlog
        if is_last and done == len(schedule.sizes):
            return replace(backlog, queue=NO_BUNDLES, grouped=0, begun=0)
        if done > np.append(0, schedule.update_ends)[count]:
            return backlog.after_steps(
                schedule.assignment.step[start : bundles.bounds[edges[count + 1]]] < done, self.rules
            )
        return backlog

    def _settle(self, done: int) -> Backlog:
        """Enters the rows that those steps complete in the ledgers, and gives the backlog after them."""
        backlog = self._after(done)
        if self._round is None:
            return backlog
        schedule = self._round.schedule
        is_whole, steps = done == len(schedule.sizes), schedule.assignment.step
        trained = schedule.items
        if self._settled or not is_whole:
            trained = trained.compress((steps >= self._settled) & (steps < done))
        if is_whole and self._settled <= done and len(schedule.dropped):
            trained = joined([trained, schedule.dropped])
        self._settled, planned = done + is_whole, backlog.planned_items()
        for number, (source, arrivals) in enumerate(zip(self.sources, self._arrivals, strict=True)):
            own = trained.compress(trained["source"] == number) if len(self.sources) > 1 else trained
            live = np.append(planned["row"][planned["source"] == number], backlog.waiting[number]["row"])
            self._latest_pass[number] = own["pass"].max(initial=self._latest_pass[number])
            source.finish(arrivals.finished_rows(own, live), self._first_open_pass(backlog, number))
        return backlog

    def _first_open_pass(self, backlog: Backlog, number: int) -> int:
        """The first pass over a source that has rows left. A resume reads it again, since it may have new ones."""
        first = self._arrivals[number].frontier.of_pass
        for items in (
            backlog.queue.items,
            backlog.carry.items,
            backlog.waiting[number],
            self._arrivals[number].unsettled,
        ):
            is_own = items["source"] == number
            first = int(items["pass"][is_own].min(initial=first))
        return first

    def _close_round(self, done: int) -> None:
        self._backlog = self._settle(done)
        self._longest *= self._round is None
        self._round, self._settled = None, 0

    def position(self, meeting: Meeting, done: int) -> Position:
        backlog = self._settle(done)
        served, sources = backlog.served_before(backlog.planned_items(), self.rules), {}
        for number, source in enumerate(self.sources):
            sources[source.name] = replace(
                source.position(meeting),
                reading=self._first_open_pass(backlog, number),
                pieces=store_numbers(self._arrivals[number].trained_pieces),
                goal=int(backlog.goals[number]),
                taken=int(self._latest_pass[number]),
                served=int(served[number]),
                weight=int(backlog.weights[number]),
            )
        longest = self._longest_of_update(done) if backlog.begun else 0
        kept = stored_plan.worth_keeping(backlog, self.rules, self._in_order)
        plan = stored_plan.store(backlog, self._signature, kept, longest)
        return Position(counter=backlog.counter, by=self.rules.mixing.by, sources=sources, plan=plan)

    def _longest_of_update(self, done: int) -> int:
        assert self._round is not None
        (bundles, edges, *_), count = self._round.updates, np.searchsorted(self._round.schedule.update_ends, done)
        return int(
            bundles.slice(edges[count], edges[count + 1]).items["length"].max(initial=self._longest * (not count))
        )

    def end(self, done: int) -> Position:
        is_whole = self._round is None or (self._round.schedule.is_last and done == len(self._round.schedule.sizes))
        self._close_round(done)
        backlog = self._backlog.unplanned(self.rules)
        self._backlog = backlog = replace(
            backlog,
            goals=np.full(len(self.sources), -1),
            counter=backlog.counter + self.rules.counts_per_update * bool(backlog.begun),
            has_steps=False,
            taken=0,
            begun=0,
        )
        plan = stored_plan.store(backlog, self._signature, None, 0) if is_whole else None
        return Position(
            counter=backlog.counter, sources={each.name: each.outline() for each in self.sources}, plan=plan
        )

    def begin_epoch(self, epoch: int) -> None:
        self._backlog = replace(self._backlog, epoch=epoch)

    def forecast(self, done: int, sizes: Sequence[int | None], epochs: int) -> list[float] | None:
        backlog = self._after(done)
        # A source's true size counts only once it has been trained past: how early it is read must not show.
        is_known = (backlog.tally["pass"] > 0) | (not self._in_order)
        trained = (backlog.tally["reach"] // ROW).tolist()
        rows = [
            (known and each.rows) or each.estimated_rows(so_far) or size
            for each, known, so_far, size in zip(self.sources, is_known, trained, sizes, strict=True)
        ]
        return forecast(backlog, self.rules, rows, epochs, self._in_order)


def _arrivals(source: Source, at: SourcePosition) -> Arrivals:
    size, seed = source.options.local_shuffle_buffer_size, source.options.shuffle_seed
    shuffle = order.Shuffle(size, (seed, zlib.crc32(source.name.encode()))) if size and source.has_positions else None
    pieces = read_numbers(at.pieces, ITEM)
    return Arrivals(at.reading, pieces.compress(~source.are_excluded(pieces)), shuffle)
