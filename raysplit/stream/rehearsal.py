"""Planning a first epoch for any number of ranks in one process, with no batches made. `raysplit plan` does this."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from raysplit.plan.backlog import Rules
from raysplit.plan.items import are_firsts
from raysplit.plan.schedule import Schedule
from raysplit.plan.updates import Updates
from raysplit.ranks.comm import Comm
from raysplit.stream.batch.epoch_stats import count_by_source, count_cuts, count_dropped
from raysplit.stream.findings import Findings
from raysplit.stream.inputs import Inputs
from raysplit.stream.opening import Opening, agree
from raysplit.stream.options import Options
from raysplit.stream.position import Position
from raysplit.stream.schedule.by_items import ItemRound
from raysplit.stream.schedule.scheduler import Scheduler
from raysplit.stream.stats import Stats


class RehearsedRound(NamedTuple):
    updates: Updates
    schedule: Schedule
    rules: Rules
    stats: Stats  # over all ranks, but for `steps`


def rehearse(inputs: Inputs, options: Options, width: int) -> Iterator[RehearsedRound]:
    """Gives the rounds that `width` data-parallel ranks would train. The sources must be repeatable."""
    options = replace(options, batches=replace(options.batches, is_mixed=inputs.mix is not None), leader=None)
    meeting = Comm().at("the plan", options.timeout)
    for part in inputs.parts.values():
        part.shard.describe(meeting)
    start, _ = inputs.fitted(Position())
    opening = Opening(inputs, options, Findings(list(inputs.parts), is_evaluation=False))
    scheduler = opening.scheduler(meeting, agree(meeting, inputs, options, {}), start, width)
    step = 0
    try:
        while True:
            planned = scheduler.next_round(meeting, step)
            assert isinstance(planned, ItemRound)
            stats = _stats(planned.schedule, scheduler, options)
            yield RehearsedRound(planned.updates, planned.schedule, planned.rules, stats)
            step += planned.schedule.steps
            if planned.schedule.is_last:
                return
    finally:
        scheduler.close()


def _stats(schedule: Schedule, scheduler: Scheduler, options: Options) -> Stats:
    items, packing = schedule.items, options.batches.packing
    stats = Stats(
        steps=schedule.steps,
        rows=int(are_firsts(items).sum()),
        tokens=int(items["length"].sum()),
        filler=int((schedule.sizes == 0).sum()),
        capacity=int(schedule.sizes.sum()) * packing.max_length if packing else 0,
    )
    if options.batches.is_mixed:
        stats.add(Stats(sources=count_by_source(items, [source.name for source in scheduler.sources])))
    stats.add(count_cuts(items, packing))
    dropped, _ = count_dropped(schedule.dropped, [source.pool for source in scheduler.sources], options)
    stats.add(dropped)
    return stats
