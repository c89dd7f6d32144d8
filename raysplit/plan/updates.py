"""Cutting bundles into updates, and grouping them by length first if that is asked for."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raysplit.plan import mix
from raysplit.plan.items import NO_BUNDLES, Bundles

_GROUPED_AT_ONCE = 1 << 14  # bundles, so that what a rank holds and gathers does not grow with the number of ranks
_WINDOW_UPDATES = 32, 128  # at least and at most


@dataclass(frozen=True)
class UpdateShape:
    """How many bundles an update has, and what becomes of an epoch's last ones."""

    size: int  # the global batch
    grain: int  # `drop_last` keeps a multiple of this
    least: int  # a last update has this many for each grain begun, so that no rank needs a filler
    drop_last: bool = False
    opens_fully: bool = False  # the last update's packs are opened until it is full

    @staticmethod
    def for_any_ranks(size: int, drop_last: bool) -> "UpdateShape":
        """Half an update gives every batch of two or more a bundle, however many ranks share it."""
        return UpdateShape(size, size, -(-size // 2), drop_last, opens_fully=True)

    @property
    def kept_back(self) -> int:
        """The bundles that must be known to follow an update, for it to be full and not the last."""
        return self.grain if self.drop_last else self.least

    @property
    def window(self) -> int:
        """The bundles that are grouped by length at once."""
        fewest = min(_WINDOW_UPDATES[0], max(4, 8 * _GROUPED_AT_ONCE // self.size))
        return int(np.clip(_GROUPED_AT_ONCE // self.size, fewest, _WINDOW_UPDATES[1])) * self.size

    def least_of(self, count: int) -> int:
        return -(-count // self.grain) * self.least


class Updates(NamedTuple):
    """The next updates. They take the items at the front of the queue, in their order."""

    bundles: Bundles
    edges: np.ndarray  # update `i` is bundles `edges[i]` to `edges[i + 1]`
    is_last: bool = False
    dropped: Bundles = NO_BUNDLES  # by `drop_last`, after the epoch's last update
    drops_the_next_stage: bool = False  # those are what the weights after it take, and not in the queue yet

    @property
    def number(self) -> int:
        return len(self.edges) - 1


def cut_updates(queue: Bundles, shape: UpdateShape, begun: int, ended: bool, must_go_on: bool) -> Updates:
    """All updates that are certain. The first `begun` bundles are the rest of an update that a resume interrupted.

    With `ended`, the queue is all that is left of the epoch. `must_go_on` says that the last batch was not yet seen.
    """
    first = min(begun, len(queue))
    if not ended:
        if (free := len(queue) - first - shape.kept_back) < 0:
            return Updates(NO_BUNDLES, np.zeros(1, np.int64))
        edges = np.unique([0, *range(first, first + free + 1, shape.size)])
        return Updates(queue.slice(0, edges[-1]), edges)
    if shape.drop_last:
        if must_go_on and not first and len(queue) < shape.grain:  # packed anew, the same documents took fewer packs
            queue = queue.opened(shape.grain)
        kept = len(queue) - (len(queue) - first) % shape.grain
        edges = np.unique([0, *range(first, kept, shape.size), kept])
        return Updates(queue.slice(0, kept), edges, True, queue.slice(kept))
    return _with_the_tail(queue, np.unique([0, *range(first, len(queue), shape.size), len(queue)]), shape, first)


def _with_the_tail(queue: Bundles, edges: np.ndarray, shape: UpdateShape, first: int) -> Updates:
    """A last update that is too short takes bundles from the one before it, or opens its packs."""
    if len(edges) < 2:
        return Updates(queue, edges, True)
    tail = queue.slice(edges[-2])
    least = shape.least_of(len(tail))
    lacking = least - (len(tail.items) if shape.opens_fully else len(tail))
    follows_a_whole_one = len(edges) > 2 and edges[-3] >= first
    if lacking > 0 and follows_a_whole_one and shape.size - (least - len(tail)) >= shape.least_of(shape.size):
        edges[-2] -= least - len(tail)
    is_rest = first == len(queue)  # of an update that was begun, which has only some of its steps left
    tail = queue.slice(edges[-2])
    if not is_rest:
        tail = tail.opened(shape.size if shape.opens_fully else least)
    edges[-1] = edges[-2] + len(tail)
    return Updates(queue.slice(0, edges[-2]) + tail, edges, True)


def before_a_new_pass(bundles: Bundles) -> int:
    """How many of the first bundles have each source's rows from one pass. Those may come in any order."""
    items = bundles.items
    if not np.ptp(items["pass"]):
        return len(bundles)
    sources, firsts = np.unique(items["source"], return_index=True)
    is_later = items["pass"] != items["pass"][firsts][np.searchsorted(sources, items["source"])]
    return int(bundles.numbers()[is_later.argmax()]) if is_later.any() else len(bundles)


def group_by_length(
    window: Bundles, costs: np.ndarray, size: int, mixing: mix.Mixing, rng: np.random.Generator
) -> Bundles:
    """The window in an order that gives each update of `size` bundles like costs. What fills no update comes last."""
    window = window.take(np.argsort(-costs, kind="stable"))
    order = rng.permutation(len(window) // size)
    sources = len(mixing.stages[0])
    if sources > 1 and len(order):  # a source may have rows of its own length, and so updates, which must not run on
        whole = window.slice(0, len(order) * size)
        amounts = mix.amounts_by_source(
            whole.items["source"], mixing.amounts(whole.items), whole.numbers() // size, sources
        )
        totals = amounts.sum(axis=0)
        order = order[mix.even_order(amounts[order], 0 * totals, totals / totals.sum())[0]]
    in_updates = (order[:, None] * size + np.arange(size)).ravel()
    return window.take(np.append(in_updates, np.arange(len(in_updates), len(window))))
