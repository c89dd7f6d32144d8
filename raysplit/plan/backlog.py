"""What the planner goes by, and what it remembers. Both are the same on every rank, and neither knows their number."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from raysplit.plan.balance import CostModel
from raysplit.plan.items import NO_BUNDLES, Bundles, joined
from raysplit.plan.mix import Mixing, row_parts
from raysplit.plan.order import put_back
from raysplit.plan.pack import Packing, Wrapping
from raysplit.plan.updates import UpdateShape

# What has been trained of a source, and from where to where in it, for the forecast.
TALLY = np.dtype(
    [(name, np.int64) for name in ("rows", "amount", "length", "pass", "shuffled_place", "from_pass", "from_place")]
)


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The settings that decide an epoch's updates."""

    mixing: Mixing
    shape: UpdateShape
    counts_per_update: int = 1  # stages count updates under a trainer, and steps in a torch loop
    packing: Packing | None = None
    max_tokens: int | None = None
    max_rows: int | None = None  # in a batch of `max_tokens`
    groups_by_length: bool = False
    cost: CostModel = CostModel()
    seed: int = 0

    @property
    def bundles_rows(self) -> bool:
        return bool(self.packing or self.max_tokens)

    def updates_to_next_stage(self, counter: int) -> int | None:
        first = self.mixing.next_stage(counter)
        return None if first is None else -(-(first - counter) // self.counts_per_update)


@dataclass(frozen=True, kw_only=True)
class Backlog:
    """All that has been read and not yet trained, as numbers. Arrays are by source."""

    waiting: tuple[np.ndarray, ...]  # items in their order, not yet taken into the mix
    reading: np.ndarray  # the first pass that has rows still to come
    goals: np.ndarray  # the pass whose end matters to the end of this epoch
    weights: np.ndarray
    served: np.ndarray  # the amounts taken since the weights last changed
    tally: np.ndarray
    tallied_bundles: int = 0
    counter: int = 0  # updates or steps since the start of the run
    epoch: int = 0
    has_steps: bool = False  # the epoch has yielded a batch
    taken: int = 0  # items, in this epoch. Windows grow with it
    carry: Bundles = NO_BUNDLES  # taken, and waiting to be bundled with the next window
    queue: Bundles = NO_BUNDLES  # in the order in which they will be trained
    grouped: int = 0  # how many at the front of the queue have been grouped by length
    begun: int = 0  # how many at the front are the rest of an update
    counted: int = 0  # more bundles, of which only the number is known
    widest: int = 0  # the most that a row has taken up so far, padded. It decides only how updates are cut into steps
    ended: bool = False  # these and the queue are all that is left of the epoch

    def with_arrivals(self, source: int, items: np.ndarray, reading: int) -> Backlog:
        waiting = list(self.waiting)
        passes = self.reading.copy()
        waiting[source] = joined([waiting[source], items])
        passes[source] = reading
        return replace(self, waiting=tuple(waiting), reading=passes)

    def planned_items(self) -> np.ndarray:
        return joined([self.queue.items, self.carry.items])

    def served_before(self, items: np.ndarray, rules: Rules) -> np.ndarray:
        """`served`, had these items not been taken."""
        return self.served - sum_by_source(items, rules.mixing.amounts(items), len(self.waiting))

    def served_after(self, items: np.ndarray, rules: Rules) -> np.ndarray:
        """`served`, once these items have been taken."""
        return self.served + sum_by_source(items, rules.mixing.amounts(items), len(self.waiting))

    def unplanned(self, rules: Rules) -> Backlog:
        """The backlog with all that was taken and not trained waiting again, as when the weights change."""
        items = self.planned_items()
        rejoin = isinstance(rules.packing, Wrapping)
        waiting = (put_back(own, items.compress(items["source"] == n), rejoin) for n, own in enumerate(self.waiting))
        return replace(
            self,
            waiting=tuple(waiting),
            served=self.served_before(items, rules),
            carry=NO_BUNDLES,
            queue=NO_BUNDLES,
            grouped=0,
            ended=False,
        )

    def after_updates(self, count: int, items: int, rules: Rules) -> Backlog:
        """The backlog once `count` updates have trained the first `items` of the queue."""
        bundles = int(np.searchsorted(self.queue.bounds, items))
        return replace(
            self._having_trained(self.queue.items[:items], bundles, rules),
            queue=self.queue.slice(bundles),
            counter=self.counter + count * rules.counts_per_update,
            begun=0,
        )

    def after_steps(self, is_trained: np.ndarray, rules: Rules) -> Backlog:
        """The backlog in mid-update. `is_trained` marks those of that update's items that have been trained."""
        bundles = int(np.searchsorted(self.queue.bounds, len(is_trained)))
        rest = self.queue.slice(0, bundles).keeping(~is_trained)
        trained = self.queue.items[: len(is_trained)].compress(is_trained)
        backlog = self._having_trained(trained, bundles - len(rest), rules)
        return replace(backlog, queue=rest + self.queue.slice(bundles), begun=len(rest))

    def _having_trained(self, items: np.ndarray, bundles: int, rules: Rules) -> Backlog:
        return replace(
            self,
            tally=tallied(self.tally, items, rules.mixing),
            tallied_bundles=self.tallied_bundles + bundles,
            grouped=max(0, self.grouped - bundles),
            has_steps=True,
            widest=int(items["padded"].max(initial=self.widest)),
        )


def sum_by_source(items: np.ndarray, values: np.ndarray, sources: int) -> np.ndarray:
    return np.bincount(items["source"], values, sources).astype(np.int64)


def tallied(tally: np.ndarray, items: np.ndarray, mixing: Mixing) -> np.ndarray:
    """The tally with these items in it."""
    tally = tally.copy()
    for name, values in (("rows", row_parts(items)), ("amount", mixing.amounts(items)), ("length", items["length"])):
        tally[name] += sum_by_source(items, values, len(tally))
    passes = tally["pass"].copy()
    np.maximum.at(passes, items["source"], items["pass"])
    reaches = np.where(passes > tally["pass"], 0, tally["shuffled_place"])
    is_latest = items["pass"] == passes[items["source"]]
    np.maximum.at(reaches, items["source"][is_latest], items["shuffled_place"][is_latest])
    tally["pass"] = passes
    tally["shuffled_place"] = reaches
    return tally
