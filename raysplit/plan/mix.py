"""The order in which a mix takes its sources' rows. A single data set is a mix of one.

Picture a clock, against which each source is used up at the rate of its weight. A row is due when the clock reaches
its middle. Taking rows as they fall due keeps every source within about one row of its share.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raysplit.plan.items import ROW

WHOLE = 10**9  # weights are whole numbers, as parts of this, so that stored ones compare exactly


@dataclass(frozen=True)
class Mixing:
    """The sources' weights, what they count, and when an epoch ends."""

    stages: dict[int, tuple[int, ...]]  # by first update or step, in order: each source's weight, in parts of `WHOLE`
    by: str = "rows"
    stop: str = "first"  # or "all"; or for evaluation "once", under which no source is repeated

    def weights_at(self, counter: int) -> np.ndarray:
        return np.array(self.stages[max(first for first in self.stages if first <= counter)])

    def next_stage(self, counter: int) -> int | None:
        return next((first for first in self.stages if first > counter), None)

    def come_later(self, counter: int) -> np.ndarray:
        """Which sources have no weight now, and have one in a later stage."""
        later = [weights for first, weights in self.stages.items() if first > counter]
        return (self.weights_at(counter) == 0) & np.any(np.array(later or 0, ndmin=2), axis=0)

    def amounts(self, items: np.ndarray) -> np.ndarray:
        """What each item counts for. By rows, a piece counts as its part of the row."""
        return np.maximum(1, items["length"] if self.by == "tokens" else row_parts(items))


ONE_SOURCE = Mixing({0: (WHOLE,)})


def row_parts(items: np.ndarray) -> np.ndarray:
    """Each item's part of its row, where a whole one is `ROW`."""
    parts = np.full(len(items), ROW)
    pieces = items["length"] < items["total"]
    if pieces.any():
        parts[pieces] = ROW * items["length"][pieces] // items["total"][pieces]
    return parts


class Waiting(NamedTuple):
    """One source's rows that have been read, over all ranks, in the order in which they are to be taken."""

    amounts: np.ndarray
    to_goal: int | None  # how many of them finish the source for this epoch; None if that is not yet known


class Choice(NamedTuple):
    order: np.ndarray  # the source of each next row, for as long as no row that is unread could come first
    ends: bool  # the epoch ends with these
    short: int  # the source that must be read for the order to go further


def choose(
    waiting: Sequence[Waiting],
    served: np.ndarray,
    weights: np.ndarray,
    stop: str,
    may_end: bool = True,
    fewest: int = 0,
) -> Choice:
    """The next rows. `served` is what each source has given so far, and all weights are above 0.

    An epoch that ends within `fewest` rows goes on to that many, if the sources have them.
    """
    times = []  # by source: when each of its rows falls due
    horizons = []  # up to when its rows are known
    goals = []  # when it is finished for this epoch
    for (amounts, to_goal), before, weight in zip(waiting, served, weights, strict=True):
        is_over = to_goal is not None and stop != "all"
        ends = before + np.cumsum(amounts[:to_goal] if is_over else amounts)
        due = (ends - amounts[: len(ends)] / 2) / weight
        times.append(due)
        goals.append(_time_of_goal(due, to_goal))
        if is_over:
            horizons.append(np.inf)
        elif not len(ends):
            horizons.append(before / weight)
        elif to_goal == len(ends):
            horizons.append(ends[-1] / weight)
        else:  # until a pass is known to have ended, its last known row may be its last, and so waits
            horizons.append(due[-1])
    end = np.inf
    if may_end:
        end = np.min(goals) if stop == "first" else np.max(goals)
    horizon = np.min(horizons)
    due = np.concatenate(times)
    known = int((due < horizon).sum())
    wanted = max(fewest, int((due <= end).sum()))
    order = np.argsort(due, kind="stable")[: min(known, wanted)]
    ends_epoch = horizon == np.inf or (end < horizon and wanted <= known)
    sources = np.repeat(np.arange(len(times)), list(map(len, times)))
    return Choice(sources[order], bool(ends_epoch), int(np.argmin(horizons)))


def _time_of_goal(due: np.ndarray, to_goal: int | None) -> float:
    if to_goal is None:
        return np.inf
    return due[to_goal - 1] if to_goal else -np.inf


def amounts_by_source(sources: np.ndarray, amounts: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """[group, source]: the sum of the amounts. The groups are numbered in order, and there are `count` sources."""
    size = int(groups[-1]) + 1 if len(groups) else 0
    return np.bincount(groups * count + sources, amounts, size * count).reshape(size, count)


def even_order(amounts: np.ndarray, served: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An order for packs or updates that hold `amounts[i, source]`, and how far the shares are off after each.

    Each source has a queue of those that are richest in it. The next is the head that leaves the shares least off.
    """
    excess = amounts - amounts.sum(axis=1, keepdims=True) * shares
    richest = excess.argmax(axis=1)
    queues = [np.flatnonzero(richest == source)[::-1].tolist() for source in range(len(shares))]
    ahead = served - served.sum() * shares
    barred = np.array([0.0 if queue else np.inf for queue in queues])
    order = np.empty(len(amounts), np.int64)
    errors = np.empty(len(amounts))
    heads = np.array([excess[queue[-1]] if queue else 0 * shares for queue in queues])
    for place in range(len(amounts)):
        source = (np.square(ahead + heads).sum(axis=1) + barred).argmin()
        order[place] = queues[source].pop()
        ahead = ahead + heads[source]
        if queues[source]:
            heads[source] = excess[queues[source][-1]]
        else:
            barred[source] = np.inf
        errors[place] = np.abs(ahead).max()
    return order, errors
