"""The first epoch of a run, from the run's own planner. One process plans for all ranks, and no row moves."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from raysplit.arrow.tokens import token_counts
from raysplit.cli.data.corpus import Corpus
from raysplit.cli.plan.measure import Measured
from raysplit.dist.comm import Comm
from raysplit.plan import deal
from raysplit.plan.items import are_firsts
from raysplit.plan.schedule import Schedule
from raysplit.stream import counting
from raysplit.stream.inputs import Inputs, Part, ShardInput
from raysplit.stream.options import Balance, Options
from raysplit.stream.planned import PlannedRounds
from raysplit.stream.stats import SourceStats, Stats
from raysplit.stream.stream import Stream


@dataclass(frozen=True)
class Rehearsal:
    stream: Stream  # as the trainer would open it
    corpora: Mapping[str, Corpus]
    measured: Mapping[str, Measured]
    options: Options
    width: int  # the data-parallel size

    def rounds(self, balance: Balance) -> Iterator[tuple[PlannedRounds, Schedule]]:
        """The epoch's rounds. Under "update" the updates are also those of a run with no balancing."""
        parts = {
            name: Part(
                ShardInput(self.corpora[name].shard()), replace(part.options, transform=self.measured[name], trial=None)
            )
            for name, part in self.stream.inputs.parts.items()
        }
        options, comm = (
            replace(self.options, balance=balance, lengths=token_counts, tokens=token_counts, leader=None),
            Comm(),
        )
        stream = Stream(
            Inputs(parts, self.stream.inputs.mix), options, self.stream.collator, self.stream.placement, comm=comm
        )
        meeting, step = comm.at("the plan", options.timeout), 0
        rounds = stream.open_rounds(meeting, *stream.agree(meeting), self.width)
        assert isinstance(rounds, PlannedRounds)
        try:
            while True:
                yield rounds, (schedule := rounds.next(meeting, step))
                step += len(schedule.sizes)
                if schedule.is_last:
                    return
        finally:
            for source in rounds.sources:
                source.close()

    def outcome(self) -> tuple[Stats, int, dict[str, float]]:
        """The stats over all ranks but for `steps`; the updates; and the useful share under each way of balancing."""
        stats, updates = Stats(sources={name: SourceStats() for name in self.corpora if name}), 0
        work: dict[str, np.ndarray] = {}
        for balance, ways in _WAYS.items():
            for rounds, schedule in self.rounds(balance):
                for name, is_balanced in ways.items():
                    work[name] = work.get(name, 0) + self._work(rounds, schedule, is_balanced)
                if (balance == "window") == (self.options.balance == "window"):
                    stats.add(self._counts(rounds, schedule))
                    updates += len(schedule.update_ends)
        return stats, updates, {name: real / max(1, paid) for name, (real, paid) in work.items()}

    def _work(self, rounds: PlannedRounds, schedule: Schedule, is_balanced: bool) -> np.ndarray:
        """The real tokens or the packs' own cost, and what the ranks would compute or wait for."""
        options, lengths, assignment = self.options, schedule.items["length"], schedule.assignment
        adds_up = bool(options.packing or options.padding_free)
        if not is_balanced:
            batching = replace(options.batching(self.width), by_cost=False, resizes=False)
            assignment = deal.deal(rounds.updates, rounds.rules, batching, 0).items
        costs = options.cost_model.of_documents(lengths) if adds_up else lengths
        return np.array([costs.sum(), deal.paid(costs, assignment, self.width, not adds_up)])

    def _counts(self, rounds: PlannedRounds, schedule: Schedule) -> Stats:
        options, items, meeting = self.options, schedule.items, Comm().at("the plan", 1)
        everything, pools = np.ones(len(items), bool), [each.pool for each in rounds.sources]
        own = Stats(
            steps=len(schedule.sizes),
            rows=int(are_firsts(items).sum()),
            tokens=int(items["length"].sum()),
            filler=int((schedule.sizes == 0).sum()),
            capacity=int(schedule.sizes.sum()) * options.packing.max_length if options.packing else 0,
            sources=counting.by_source(items, everything, list(self.corpora)) if options.is_mixed else {},
        )
        cut, dropped = (
            counting.cuts(items, everything, options, meeting),
            counting.dropped(schedule.dropped, pools, options, meeting)[0],
        )
        return Stats.total([own, cut, dropped])


_WAYS: dict[Balance, dict[str, bool]] = {
    "update": {"unbalanced": False, "batch_rebalance": True},
    "window": {"group_by_length": True},
}
