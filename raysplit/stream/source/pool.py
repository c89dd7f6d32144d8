"""The prepared rows of one source that one rank holds. They stay until they have been trained, on whichever rank."""

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, join, tokens
from raysplit.arrow.columns import EMPTY
from raysplit.plan.items import NO_ITEMS, ROW, joined
from raysplit.plan.order import Frontier

GATHERED_ROWS = 1 << 15  # at a time over all ranks, so that what a rank gathers does not grow with their number


class Pool:
    """Each row gets a *slot*, by which all ranks know where it is. Rank r gives out r, r + world, and so on."""

    def __init__(self, source: int, rank: int, world: int) -> None:
        self.table = EMPTY
        self.items = NO_ITEMS  # one for each row, in the order of their slots
        self._source = source
        self._rank = rank
        self._world = world
        self._next_slot = rank

    def add(self, table: pa.Table, items: np.ndarray) -> np.ndarray:
        """Takes these rows in, and returns their items with their source and their slots."""
        items["source"] = self._source
        items["slot"] = self._next_slot + self._world * np.arange(len(items))
        self._next_slot += self._world * len(items)
        self.table = join.concat([self.table, table])
        self.items = joined([self.items, items]) if len(self.items) else items
        return items

    def take(self, items: np.ndarray, are_documents: bool) -> pa.Table:
        """Returns the rows of these items. For documents that are packed, it returns the pieces that they stand for."""
        indices = self._indices(items["slot"])
        if are_documents:
            return tokens.pieces_of(self.table, indices, items["offset"], items["length"])
        return columns.select(self.table, indices)

    def remove(self, slots: np.ndarray) -> np.ndarray:
        """Frees those of these slots that are this rank's, and returns their items."""
        slots = slots[slots % self._world == self._rank]
        if not len(slots):
            return NO_ITEMS
        if len(slots) == len(self.items):
            removed = self.items
            self.table = EMPTY
            self.items = NO_ITEMS
            return removed
        is_removed = np.zeros(len(self.items), bool)
        is_removed[self._indices(slots)] = True
        removed = self.items.compress(is_removed)
        self.items = self.items.compress(~is_removed)
        self.table = columns.select(self.table, np.flatnonzero(~is_removed))
        return removed

    def _indices(self, slots: np.ndarray) -> np.ndarray:
        held = self.items["slot"]
        has_no_gap = held[-1] - held[0] == (len(held) - 1) * self._world
        return (slots - held[0]) // self._world if has_no_gap else np.searchsorted(held, slots)


class NewItems:
    """The items of the rows that this rank has prepared, until the ranks gather them.

    Each rank prepares a whole block of a repeatable source at a time. On a thousand ranks that is millions of rows, so
    their items are gathered a stretch of positions at a time.
    """

    def __init__(self, start: Frontier) -> None:
        self.gathered_to = start  # the same on every rank
        self._items = NO_ITEMS

    def add(self, items: np.ndarray) -> None:
        self._items = joined([self._items, items]) if len(self._items) else items

    def skip_to(self, start: Frontier) -> None:
        """Says that a read begins here."""
        self.gathered_to = max(self.gathered_to, start)

    def take_all(self, prepared_to: Frontier) -> np.ndarray:
        items = self._items
        self._items = NO_ITEMS
        self.gathered_to = prepared_to
        return items

    def take_next(self, prepared_to: Frontier, rows_in_a_pass: int | None) -> np.ndarray:
        """Returns this rank's items of the next `GATHERED_ROWS` positions."""
        of_pass, place = self.gathered_to
        limit = Frontier(of_pass, place + GATHERED_ROWS * ROW)
        if of_pass < prepared_to.of_pass:
            passes, place = divmod(limit.place, (rows_in_a_pass or 1) * ROW)
            limit = Frontier(of_pass + passes, place)
        if limit >= prepared_to:
            return self.take_all(prepared_to)
        self.gathered_to = limit
        is_taken = limit.covers(self._items)
        items = self._items.compress(is_taken)
        self._items = self._items.compress(~is_taken)
        return items
