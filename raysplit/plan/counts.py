"""The shortcut for plain rows from one source that has no order to keep: a plan from each rank's count alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raysplit.plan.deal import Assignment, Batching, spread


class Holding(NamedTuple):
    """What one rank brings to a round."""

    units: int
    rows: int  # more than `units` where units are blocks, which the last round may open
    exhausted: bool


class Move(NamedTuple):
    source: int
    target: int
    units: int


@dataclass(frozen=True)
class RoundPlan:
    sizes: np.ndarray  # [step, data-parallel rank]: the units in each batch, 0 for a filler
    opens: np.ndarray  # [rank]: how many more units to make, before any move, by opening blocks
    moves: list[Move]
    kept: np.ndarray  # [rank]: how many units of its own it trains
    is_last: bool

    def route(self, rank: int, dp_ranks: np.ndarray) -> tuple[Assignment, np.ndarray]:
        """Where this rank's first units go, and each one's place among all that its target gets."""
        filled = self.kept.copy()
        spans = []
        for move in self.moves:
            if move.source == rank:
                spans.append((move.target, filled[move.target], move.units))
            filled[move.target] += move.units
        steps = []
        ranks = []
        places = []
        for target, start, count in [*spans, (rank, 0, self.kept[rank])]:
            column = int(np.searchsorted(dp_ranks, target)) if count else 0
            places.append(np.arange(start, start + count))
            steps.append(np.arange(len(self.sizes)).repeat(self.sizes[:, column])[start : start + count])
            ranks.append(np.full(count, column))
        return Assignment(np.concatenate(steps), np.concatenate(ranks)), np.concatenate(places)


def plan_round(
    holdings: Sequence[Holding], batching: Batching, dp_ranks: np.ndarray, drop_last: bool = False, step: int = 0
) -> RoundPlan:
    """Every rank calls this with the same holdings, so all agree without another message.

    `dp_ranks` are the ranks that get batches of their own, and `step` is the round's first.
    """
    units, rows, exhausted = np.array(holdings, np.int64).T
    total = int(units.sum())
    is_last = bool(exhausted.all())
    step_units = batching.width * batching.batch_size
    opens = np.zeros(len(holdings), np.int64)
    if is_last and not drop_last:
        steps = batching.steps_for(-(-total // batching.batch_size), step) if total else 0
        opens = _take_in_order(rows - units, max(0, steps * batching.width - total))
        sizes = spread(total + int(opens.sum()), steps, batching.width, batching.batch_size)
    else:
        # Something is always kept back, so that the epoch's last batch is known to be last when it is yielded,
        # and so that the tail has a real unit for every rank.
        kept_back = 0 if is_last else batching.shape(drop_last, False).kept_back
        lead = -step % batching.multiple
        stride = batching.multiple if is_last else batching.update_steps
        most = (total - kept_back) // step_units
        steps = 0 if most < lead else most - (most - lead) % stride
        sizes = np.broadcast_to(np.int64(batching.batch_size), (steps, batching.width))
    needs = np.zeros(len(holdings), np.int64)
    needs[dp_ranks] = sizes.sum(axis=0)
    return RoundPlan(sizes, opens, _match(units + opens - needs), np.minimum(units + opens, needs), is_last)


def _take_in_order(available: np.ndarray, wanted: int) -> np.ndarray:
    return np.clip(wanted - (np.cumsum(available) - available), 0, available)


def _match(surplus: np.ndarray) -> list[Move]:
    """Covers each deficit from the ranks with most to spare. What is not needed stays where it is."""
    spare = surplus.tolist()
    givers = np.argsort(surplus, kind="stable").tolist()
    moves = []
    for target in np.flatnonzero(surplus < 0).tolist():
        while spare[target] < 0:
            source = givers[-1]
            count = min(spare[source], -spare[target])
            moves.append(Move(source, target, count))
            spare[source] -= count
            spare[target] += count
            if not spare[source]:
                givers.pop()
    return moves
