"""The items of the rows that one rank has prepared, until the ranks gather them.

Each rank prepares a whole block of a repeatable source at a time. On a thousand ranks that is millions of rows, so
their items are gathered a stretch of positions at a time.
"""

import numpy as np

from raysplit.plan.items import NO_ITEMS, ROW, joined
from raysplit.plan.order import Frontier

GATHERED_ROWS = 1 << 15  # at a time over all ranks, so that what a rank gathers does not grow with their number


class NewItems:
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
