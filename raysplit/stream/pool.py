"""The rows of one source that a rank has prepared. They stay until they have been trained, wherever that is."""

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, join, tokens
from raysplit.arrow.columns import EMPTY
from raysplit.plan.items import NO_ITEMS, joined


class Pool:
    def __init__(self, source: int, rank: int, world: int) -> None:
        self.table, self.items = EMPTY, NO_ITEMS  # in the order in which they were added
        self.source, self._next_row, self._world = source, rank, world

    def add(self, table: pa.Table, items: np.ndarray) -> np.ndarray:
        """Gives the items back with the numbers that all ranks will know their rows by."""
        items["source"], items["row"] = self.source, self._next_row + self._world * np.arange(len(items))
        self.table = join.concat([self.table, table])
        self.items = joined([self.items, items]) if len(self.items) else items
        self._next_row += self._world * len(items)
        return items

    def take(self, items: np.ndarray, are_documents: bool) -> pa.Table:
        """The rows of these items, or for documents the pieces that they stand for."""
        indices = self._indices(items["row"])
        if are_documents:
            return tokens.pieces_of(self.table, indices, items["offset"], items["length"])
        return columns.select(self.table, indices)

    def remove(self, rows: np.ndarray) -> np.ndarray:
        """Frees these rows, and gives their items."""
        if not len(rows):
            return NO_ITEMS
        if len(rows) == len(self.items):
            gone, self.table, self.items = self.items, EMPTY, NO_ITEMS
            return gone
        is_gone = np.zeros(len(self.items), bool)
        is_gone[self._indices(rows)] = True
        gone, self.items = self.items.compress(is_gone), self.items.compress(~is_gone)
        self.table = columns.select(self.table, np.flatnonzero(~is_gone))
        return gone

    def _indices(self, rows: np.ndarray) -> np.ndarray:
        own = self.items["row"]
        has_no_gap = own[-1] - own[0] == (len(own) - 1) * self._world
        return (rows - own[0]) // self._world if has_no_gap else np.searchsorted(own, rows)
