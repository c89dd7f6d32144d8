"""The order in which a mix takes its sources' rows, and its packs. Pure.

Picture a clock, against which each source is used up at the rate of its weight. A row is due when the clock reaches
its middle. Taking rows as they fall due keeps every source within about one row of its share.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

WHOLE = 10**9  # weights are whole numbers, as parts of this, so that stored ones compare exactly


class Waiting(NamedTuple):
    """One source's rows that have been read, over all ranks, in the order in which they are to be taken."""

    amounts: np.ndarray  # what each counts for: 1, or its tokens
    to_goal: int | None  # how many of them finish the source for this epoch; None if that is not yet known


def choose(waiting: Sequence[Waiting], served: np.ndarray, weights: np.ndarray, stop: str) -> tuple[np.ndarray, bool]:
    """The source of each next row, for as long as no source's next row is unknown. And whether the epoch ends there.

    `served` is what each source has given so far. All weights are above 0.
    """
    times, known_until, goals = [], [], []
    for (amounts, to_goal), before, weight in zip(waiting, served, weights, strict=True):
        ends = before + np.cumsum(amounts)
        times.append((ends - amounts / 2) / weight)
        known_until.append((ends[-1] if len(ends) else before) / weight)
        goals.append(np.inf if to_goal is None else times[-1][to_goal - 1] if to_goal else -np.inf)
    end, horizon = (min if stop == "first" else max)(goals), min(known_until)
    due = np.concatenate(times)
    order = np.argsort(due, kind="stable")[: np.count_nonzero(due <= min(end, horizon))]
    return np.repeat(np.arange(len(times)), list(map(len, times)))[order], bool(end <= horizon)


def even_order(amounts: np.ndarray, served: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An order for packs or steps that hold `amounts[i, source]`, and how far the shares are off after each.

    The source that is furthest behind gets the next one that is richest in it.
    """
    excess = amounts - amounts.sum(axis=1, keepdims=True) * shares
    richest = excess.argmax(axis=1)
    queues = [np.flatnonzero(richest == source)[::-1].tolist() for source in range(len(shares))]
    ahead, barred = served - served.sum() * shares, np.array([0.0 if queue else np.inf for queue in queues])
    order, errors = np.empty(len(amounts), np.int64), np.empty(len(amounts))
    for place in range(len(amounts)):
        source = (ahead + barred).argmin()
        order[place] = queues[source].pop()
        barred[source] = 0 if queues[source] else np.inf
        ahead = ahead + excess[order[place]]
        errors[place] = np.abs(ahead).max()
    return order, errors


def ranks_in_steps(owners: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The step and the rank of each unit, when they fill `sizes` in their order. They stay where there is room."""
    steps, world = np.arange(len(sizes)).repeat(sizes.sum(axis=1)), sizes.shape[1]
    slots = steps * world + owners
    counts = np.bincount(slots, minlength=sizes.size)
    by_slot = np.argsort(slots, kind="stable")
    place = np.arange(len(slots)) - (np.cumsum(counts) - counts).repeat(counts)
    leaving, ranks = by_slot[place >= sizes.ravel().repeat(counts)], owners.copy()
    ranks[leaving] = np.arange(sizes.size).repeat(np.maximum(0, sizes.ravel() - counts)) % world
    return steps, ranks
