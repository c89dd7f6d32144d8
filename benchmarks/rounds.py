"""What it costs to agree on a round: on real processes, and the planner alone for 1,024 ranks."""

import statistics

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.data import token_rows
from benchmarks.harness import Figure, on_workers, ratio, seconds, take_turns
from raysplit.plan.counts import Holding, plan_round
from raysplit.plan.deal import Batching
from raysplit.ranks.comm import shared_comm
from raysplit.stream.batch.move import move_units
from raysplit.stream.findings import Findings
from raysplit.stream.inputs import Inputs
from raysplit.stream.opening import Opening, agree
from raysplit.stream.options import BatchOptions, Options, SourceOptions
from raysplit.stream.position import Position
from raysplit.stream.transform import Made, Transform

ROUNDS, TURNS = 50, 5


class Thinning(Transform):
    def __init__(self, one_in):
        self._one_in = one_in

    def apply(self, rows, items, stats, flush):
        return Made(rows.slice(0, len(rows) // self._one_in), items[: len(rows) // self._one_in])


def race():
    """Odd ranks keep half as many rows as even ones, so that every round moves some."""
    options = Options(batches=BatchOptions(batch_size=8), resumable=False)
    own = SourceOptions(transform=Thinning(32 if dist.get_rank() % 2 else 16))
    inputs = Inputs.of([token_rows([128] * 1024)] * (ROUNDS + 10), own)

    def rounds():
        meeting = shared_comm(300).at("a benchmark", 300)
        agreed = agree(meeting, inputs, options, {})
        groups = agreed.groups
        opening = Opening(inputs, options, Findings([""], is_evaluation=False))
        planned = opening.scheduler(meeting, agreed, inputs.fitted(Position())[0], groups.width)
        (source,) = planned.sources

        def one():
            move_units(meeting, planned.next_round(meeting, 0).schedule, [source.pool], groups, False)

        taken = seconds(lambda: [one() for _ in range(ROUNDS)])
        source.close()
        return taken / ROUNDS

    def reductions():
        return seconds(lambda: [dist.all_reduce(torch.zeros(1)) for _ in range(ROUNDS)]) / ROUNDS

    return take_turns({"round": rounds, "all_reduce": reductions}, TURNS)


def plan_seconds(world):
    units = np.random.default_rng(0).integers(0, 200, world).tolist()
    holdings = [Holding(count, count, False) for count in units]
    batching = Batching(width=world, batch_size=1)
    return seconds(lambda: [plan_round(holdings, batching, np.arange(world)) for _ in range(ROUNDS)]) / ROUNDS


def measure():
    for world in (2, 4, 8):
        times = on_workers(race, world)[0]
        result = f"{statistics.median(times['round']) * 1000:.1f} ms, {ratio(times, 'round', 'all_reduce'):.1f}x"
        yield Figure(f"a round on {world} processes, against one small all_reduce", result)
    times = take_turns({world: lambda world=world: plan_seconds(world) for world in (8, 1024)}, TURNS)
    result = f"{statistics.median(times[1024]) * 1000:.1f} ms, {ratio(times, 1024, 8):.0f}x"
    yield Figure("the planner for 1,024 ranks, against 8", result)
