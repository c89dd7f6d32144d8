"""The numbers that the planner knows a row by. The rows themselves stay on the ranks that read them.

An *item* is a row, or a piece of one that packing has cut. A *bundle* is what a batch counts: one item, or the items
of a pack.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from raysplit.arrow.columns import offsets_of, ranges

ROW = 1 << 16  # a whole row, in the numbers that may count a part of one

ITEM = np.dtype(
    [
        ("source", np.int64),
        ("pass", np.int64),
        ("place", np.int64),  # where the row ends in its pass, in parts of a ROW: its position + 1
        ("shuffled_place", np.int64),  # the same after the shuffle buffer. Rows are taken in this order
        ("key", np.int64),  # the bits of its entry in the ledger
        ("slot", np.int64),  # where it is held: its number on its rank, times the world size, plus that rank
        ("offset", np.int64),  # of the piece, in tokens
        ("length", np.int64),  # of the piece
        ("total", np.int64),  # the length of the row
        ("cut", np.int64),  # tokens that the row has lost to truncation
        ("flags", np.int64),
        # Only where steps are cut to fit. They are measured again at a resume, and not stored.
        ("computed", np.int64),  # the tokens that the layers compute for the row
        ("padded", np.int64),  # its part of a padded batch, if it is the longest. A pair has two lines
    ]
)
UNTRACED = 1  # a transform made it of unknown rows. Those are in the ledger, so a state must hold its content
CONTINUED = 2  # it was stored as a later piece of a row, and does not count as one
STARTS_BLOCK = 4  # with `batch_size=None`, it is the first row of a batch

NO_ITEMS = np.zeros(0, ITEM)


def joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    """The items end to end. numpy would copy them a field at a time."""
    return np.concatenate([np.ascontiguousarray(part).view(np.int64) for part in (NO_ITEMS, *parts)]).view(ITEM)


def places_at(positions: np.ndarray) -> np.ndarray:
    """Returns the places of whole rows at these positions."""
    return (positions + 1) * ROW


def positions_of(items: np.ndarray) -> np.ndarray:
    """Returns the position of the row that each item is, or was made of."""
    return (items["place"] - 1) // ROW


def are_firsts(items: np.ndarray) -> np.ndarray:
    """Which items count as rows: all but the later pieces of one that was cut."""
    return (items["offset"] == 0) & (items["flags"] & CONTINUED == 0)


def in_order(items: np.ndarray) -> np.ndarray:
    """One source's items, in the order in which they are to be taken."""
    return items.take(np.lexsort((items["offset"], items["shuffled_place"], items["pass"])))


@dataclass(frozen=True)
class Bundles:
    """Bundle `i` is `items[bounds[i] : bounds[i + 1]]`. None is empty."""

    items: np.ndarray
    bounds: np.ndarray

    @staticmethod
    def singly(items: np.ndarray) -> Bundles:
        return Bundles(items, np.arange(len(items) + 1))

    @staticmethod
    def of_groups(items: np.ndarray, groups: list[list[int]] | list[np.ndarray]) -> Bundles:
        order = np.array([index for group in groups for index in group], np.int64)
        return Bundles(items.take(order), offsets_of(list(map(len, groups))))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __add__(self, other: Bundles) -> Bundles:
        if not len(self) or not len(other):
            return self if len(self) else other
        return Bundles(joined([self.items, other.items]), np.append(self.bounds, other.bounds[1:] + self.bounds[-1]))

    def slice(self, start: int, stop: int | None = None) -> Bundles:
        bounds = self.bounds[start : None if stop is None else stop + 1]
        return Bundles(self.items[bounds[0] : bounds[-1]], bounds - bounds[0])

    def take(self, indices: np.ndarray) -> Bundles:
        sizes = np.diff(self.bounds)[indices]
        return Bundles(self.items.take(ranges(self.bounds[indices], sizes)), offsets_of(sizes))

    def keeping(self, kept: np.ndarray) -> Bundles:
        """Only the items that `kept` marks."""
        return Bundles(self.items.compress(kept), np.unique(offsets_of(kept)[self.bounds]))

    def numbers(self) -> np.ndarray:
        """For each item, the bundle that it is in."""
        return np.arange(len(self)).repeat(np.diff(self.bounds))

    def sums(self, values: np.ndarray) -> np.ndarray:
        """For each bundle, the sum of its items' values."""
        return np.diff(offsets_of(values)[self.bounds])

    def opened(self, count: int) -> Bundles:
        """`count` bundles, or one for each item if those are fewer, made by halving those with the most items."""
        if (more := min(count, len(self.items)) - len(self)) <= 0:
            return self
        heap = [(start - stop, start) for start, stop in zip(self.bounds[:-1], self.bounds[1:], strict=True)]
        heapq.heapify(heap)
        for _ in range(more):
            negative_size, start = heapq.heappop(heap)
            half = -negative_size // 2
            heapq.heappush(heap, (-half, start))
            heapq.heappush(heap, (negative_size + half, start + half))
        return Bundles(self.items, np.array([*sorted(start for _, start in heap), self.bounds[-1]]))


NO_BUNDLES = Bundles.singly(NO_ITEMS)
