"""The first epoch of a run, from the run's own planner. One process plans for all ranks, and no row moves."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from raysplit.arrow.tokens import token_counts
from raysplit.cli.data.corpus import Corpus
from raysplit.cli.plan.measure import Measured, measured_footprints
from raysplit.plan import deal
from raysplit.stream.inputs import Inputs, Part
from raysplit.stream.mix import Mix
from raysplit.stream.options import Balance, Options, SourceOptions
from raysplit.stream.rehearsal import RehearsedRound, rehearse
from raysplit.stream.source.shard import ShardInput
from raysplit.stream.stats import SourceStats, Stats

# For each way to plan: the strategies that it stands for, and whether each deals by cost.
_WAYS: dict[Balance, dict[str, bool]] = {
    "update": {"unbalanced": False, "batch_rebalance": True},
    "window": {"group_by_length": True},
}


@dataclass(frozen=True)
class Rehearsal:
    sources: Mapping[str, SourceOptions]  # as the trainer would set them
    mix: Mix | None
    corpora: Mapping[str, Corpus]
    measured: Mapping[str, Measured]
    options: Options
    width: int  # the data-parallel size
    is_folded: bool

    def rounds(self, balance: Balance) -> Iterator[RehearsedRound]:
        """Gives the epoch's rounds. Under "update" the updates are also those of a run with no balancing."""
        parts = {
            name: Part(ShardInput(self.corpora[name].shard()), replace(own, transform=self.measured[name], trial=None))
            for name, own in self.sources.items()
        }
        batches = replace(self.options.batches, balance=balance)
        options = replace(self.options, batches=batches, lengths=token_counts, tokens=token_counts)
        if options.footprints:
            options = replace(options, footprints=measured_footprints)
        return rehearse(Inputs(parts, self.mix), options, self.width)

    def outcome(self) -> tuple[Stats, int, dict[str, float]]:
        """Returns the stats over all ranks but for `steps`; the updates; and the useful share under each strategy."""
        stats = Stats(sources={name: SourceStats() for name in self.corpora if name})
        updates = 0
        work: dict[str, np.ndarray] = {}
        own_balance = self.options.batches.balance or "update"
        for balance, strategies in _WAYS.items():
            for planned in self.rounds(balance):
                for name, is_balanced in strategies.items():
                    work[name] = work.get(name, 0) + self._work(planned, is_balanced)
                if balance == own_balance:
                    stats.add(planned.stats)
                    updates += len(planned.schedule.update_ends)
        return stats, updates, {name: real / max(1, paid) for name, (real, paid) in work.items()}

    def _work(self, planned: RehearsedRound, is_balanced: bool) -> np.ndarray:
        """Returns the tokens that need computing or the packs' own cost, and what the ranks compute or wait for."""
        batches = self.options.batches
        items = planned.schedule.items
        assignment = planned.schedule.assignment
        if not (is_balanced or batches.step_room):
            batching = replace(batches.batching(self.width), by_cost=False, resizes=False)
            assignment = deal.deal(planned.updates, planned.rules, batching, 0).items
        costs = items["length"]
        if batches.packing:
            costs = batches.cost_model.of_documents(costs)
        elif self.is_folded and self.options.footprints:
            costs = items["computed"]
        adds_up = bool(batches.packing or batches.padding_free or self.is_folded)
        return np.array([costs.sum(), deal.paid(costs, assignment, self.width, not adds_up)])
