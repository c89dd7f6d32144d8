"""The order of one source's rows: by their positions where it has them, and otherwise as they arrive."""

import zlib
from typing import Any, NamedTuple

import numpy as np

from raysplit.arrow.columns import ranges
from raysplit.plan.items import ROW, in_order, joined, positions_of


class Frontier(NamedTuple):
    """A point in a source. Every row up to it has arrived."""

    of_pass: int
    place: int

    def covers(self, items: np.ndarray, field: str = "place") -> np.ndarray:
        return (items["pass"] < self.of_pass) | ((items["pass"] == self.of_pass) & (items[field] <= self.place))


class Shuffle(NamedTuple):
    """A shuffle buffer that needs no state: it permutes each `size` positions among themselves."""

    size: int
    seed: tuple[int, ...]
    until_pass: int | None = None  # from this one on, the source's passes come shuffled

    def applies_to(self, passes: Any) -> Any:
        return passes < (np.inf if self.until_pass is None else self.until_pass)


def generator(purpose: str, *numbers: int) -> np.random.Generator:
    """Random numbers for one purpose. With the seed alone, a buffer could draw the files' own shuffle, and undo it."""
    return np.random.default_rng([zlib.crc32(purpose.encode()), *numbers])


def in_turns(arrived: np.ndarray, counts: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Rows with no position, of which rank r brought `counts[r]`. The ranks take turns, so that few rows move.

    They were made of the source's rows between the places `start` and `stop`, and are spread evenly over those.
    """
    items = arrived.take(np.argsort(ranges(0 * counts, counts), kind="stable"))
    items["place"] = start + np.arange(1, len(items) + 1) * (stop - start) // max(1, len(items))
    return items


def by_position(
    arrived: np.ndarray, frontier: Frontier, shuffle: Shuffle | None, rows: int
) -> tuple[np.ndarray, np.ndarray, Frontier]:
    """The rows whose order is settled, in that order; those that must wait for others; and the point between them.

    A pass that has been read to its end has `rows` rows.
    """
    if shuffle and shuffle.applies_to(frontier.of_pass):
        frontier = frontier._replace(place=frontier.place - frontier.place % (shuffle.size * ROW))
    is_settled = frontier.covers(arrived)
    settled = arrived.compress(is_settled)
    settled["shuffled_place"] = settled["place"]
    if shuffle:
        these = shuffle.applies_to(settled["pass"])
        settled["shuffled_place"][these] = _shuffled(settled.compress(these), frontier, shuffle, rows)
    return in_order(settled), arrived.compress(~is_settled), frontier


def _shuffled(items: np.ndarray, frontier: Frontier, shuffle: Shuffle, rows: int) -> np.ndarray:
    """Each item's place once its window is permuted. What a transform made of one row stays together."""
    positions = positions_of(items)
    moved = positions.copy()
    windows = np.column_stack([items["pass"], positions // shuffle.size])
    by_window = np.lexsort(windows.T)
    edges = np.flatnonzero(np.diff(windows[by_window], axis=0).any(axis=1)) + 1
    if len(items):
        for members in np.split(by_window, edges):
            of_pass, window = windows[members[0]].tolist()
            start = window * shuffle.size
            size = shuffle.size if of_pass == frontier.of_pass else min(shuffle.size, rows - start)
            if start >= 0 and positions[members].max() < start + size:  # a stored row may lie outside today's data
                permutation = generator("buffer", *shuffle.seed, of_pass, window).permutation(size)
                moved[members] = start + permutation[positions[members] - start]
    return items["place"] + (moved - positions) * ROW


def find_slots(items: np.ndarray, pieces: np.ndarray, fields: tuple[str, ...]) -> np.ndarray:
    """For each of the stored `pieces`, returns the slot of the item that equals it in these fields, or -1.

    Pieces that were of one row get one row, and those of true duplicates get different ones.
    """
    free: dict[tuple[int, ...], dict[int, None]] = {}
    candidates = items.compress(np.isin(items["key"], pieces["key"]))
    for identity, row in zip(candidates[list(fields)].tolist(), candidates["slot"].tolist(), strict=True):
        free.setdefault(identity, {})[row] = None
    found: dict[int, int] = {}
    for identity, stored_slot in zip(pieces[list(fields)].tolist(), pieces["slot"].tolist(), strict=True):
        if stored_slot not in found and (rows := free.get(identity)):
            found[stored_slot] = next(iter(rows))
            del rows[found[stored_slot]]
    return np.array([found.get(stored_slot, -1) for stored_slot in pieces["slot"].tolist()], np.int64)


def without_pieces(items: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    """The items, in their order, less the tokens that `pieces` of the same rows cover."""
    if not len(pieces):
        return items
    touched = np.flatnonzero(np.isin(items["slot"], pieces["slot"]))
    if not len(touched):
        return items
    covered: dict[int, list[tuple[int, int]]] = {}
    for row, offset, length in sorted(pieces[["slot", "offset", "length"]].tolist()):
        covered.setdefault(row, []).append((offset, offset + length))
    counts = np.ones(len(items), np.int64)
    spans = []
    for index, (row, offset, length) in zip(
        touched, items[["slot", "offset", "length"]][touched].tolist(), strict=True
    ):
        gaps = _gaps(offset, offset + length, covered[row])
        counts[index] = len(gaps)
        spans += gaps
    left = items.repeat(counts)
    if spans:
        remade = np.isin(np.arange(len(items)), touched).repeat(counts)
        left["offset"][remade], left["length"][remade] = np.array(spans).T
    return left


def _gaps(start: int, stop: int, covered: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The offset and the length of each stretch from `start` to `stop` that the sorted spans leave free."""
    gaps = []
    for first, last in [*covered, (stop, stop)]:
        if start < min(first, stop):
            gaps.append((start, min(first, stop) - start))
        start = max(start, last)
    return gaps


def put_back(waiting: np.ndarray, returned: np.ndarray, rejoin: bool) -> np.ndarray:
    """The waiting items with those that were taken and not trained. `rejoin` makes neighbouring pieces one again."""
    items = in_order(joined([returned, waiting]))
    if not rejoin or not len(items):
        return items
    ends = items["offset"] + items["length"]
    starts = np.flatnonzero(np.append(True, (np.diff(items["slot"]) != 0) | (items["offset"][1:] != ends[:-1])))
    whole = items.take(starts)
    whole["length"] = np.add.reduceat(items["length"], starts)
    return whole
