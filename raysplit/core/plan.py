"""The plan for a round: how many steps it holds, and who sends how many units to whom."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Holding(NamedTuple):
    """What one rank brings to a round."""

    units: int
    rows: int  # more than `units` where units are packs or blocks, which the last round may open
    exhausted: bool


class Move(NamedTuple):
    source: int
    target: int
    units: int


@dataclass(frozen=True)
class RoundPlan:
    sizes: np.ndarray  # [step, rank]: the units in each batch, 0 for a filler
    opens: np.ndarray  # [rank]: how many more units to make, before any move, by opening packs
    moves: list[Move]
    loans: list[Move]  # a copy of one unit for each rank that has nothing to make its fillers from
    is_last: bool

    @property
    def steps(self) -> int:
        return len(self.sizes)


def plan_round(
    holdings: Sequence[Holding],
    batch_size: int,
    multiple: int = 1,
    drop_last: bool = False,
    takers: np.ndarray | None = None,
) -> RoundPlan:
    """Every rank calls this with the same holdings, so all agree without another message.

    `takers` are the ranks that get batches, where not all do. The others pass on what they hold.
    """
    units, rows, exhausted = np.array(holdings, np.int64).T
    takers = np.arange(len(holdings)) if takers is None else takers
    width, total, is_last = len(takers), int(units.sum()), bool(exhausted.all())
    group = width * batch_size * multiple
    opens = np.zeros(len(holdings), np.int64)
    if is_last and not drop_last:
        steps = -(-total // group) * multiple
        opens = _take_in_order(rows - units, max(0, steps * width - total))
        units = units + opens
        taken = _spread(int(units.sum()), steps, width, batch_size)
    else:
        # Something is always kept back, so that the epoch's last batch is known to be last when it is yielded,
        # and so that the tail has a real unit for every rank.
        kept = 0 if is_last else group if drop_last else width * multiple
        taken = np.broadcast_to(np.int64(batch_size), (max(0, total - kept) // group * multiple, width))
    sizes = taken
    if width < len(holdings):
        sizes = np.zeros((len(taken), len(holdings)), np.int64)
        sizes[:, takers] = taken
    needs = sizes.sum(axis=0)
    idle = takers[needs[takers] == 0].tolist() if len(sizes) else []
    loans = [Move(int(units.argmax()), rank, 1) for rank in idle]
    return RoundPlan(sizes, opens, _match(units - needs), loans, is_last)


def steps_for(units: int, world: int, batch_size: int, multiple: int = 1, drop_last: bool = False) -> int:
    """The steps in an epoch of `units` units, however they fall on ranks and rounds."""
    groups, rest = divmod(units, world * batch_size * multiple)
    return (groups + bool(rest and not drop_last)) * multiple


def _take_in_order(available: np.ndarray, wanted: int) -> np.ndarray:
    return np.clip(wanted - (np.cumsum(available) - available), 0, available)


def _spread(total: int, steps: int, world: int, batch_size: int) -> np.ndarray:
    """Full batches for as long as every later batch still gets a unit, and then the rest evenly."""
    slots = steps * world
    full = 0 if batch_size == 1 or total < slots else min(steps, (total - slots) // (world * (batch_size - 1)))
    sizes = np.full(slots, batch_size, np.int64)
    tail = sizes[full * world :]
    if len(tail):
        each, extra = divmod(total - full * world * batch_size, len(tail))
        tail[:] = each
        tail[:extra] += 1
    return sizes.reshape(steps, world)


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
