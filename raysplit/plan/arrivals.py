"""One source's items before the planner gets them, and its rows of which only some pieces have been trained."""

import numpy as np

from raysplit.plan import order
from raysplit.plan.items import NO_ITEMS, joined
from raysplit.plan.order import Frontier, Shuffle


class Arrivals:
    """The order of one source's items. Every rank keeps the same."""

    def __init__(self, first_pass: int, stored_pieces: np.ndarray, shuffle: Shuffle | None) -> None:
        """`stored_pieces` were trained before a resume, and the rest of their rows was not."""
        self.frontier = Frontier(first_pass, 0)  # all items up to here have been given out
        self.unsettled = NO_ITEMS
        self._shuffle = shuffle
        self._trained = NO_ITEMS  # pieces of rows that have others left
        self._unmatched = stored_pieces.copy()  # whose rows have not been read again yet
        self._unmatched["slot"] = -1 - np.unique(stored_pieces["slot"], return_inverse=True)[1]

    @property
    def trained_pieces(self) -> np.ndarray:
        return joined([self._trained, self._unmatched])

    def settle(
        self, arrived: np.ndarray, frontier: Frontier, rows: int, kept_from: int | None, is_unchanged: bool
    ) -> tuple[np.ndarray, bool]:
        """The items whose order is now certain, in that order, and whether a stored piece was not in its place.

        A pass has `rows` rows. `is_unchanged` says that rows come in the order that they had before the resume.
        """
        self.unsettled = joined([self.unsettled, arrived])
        has_moved = False
        if len(self._unmatched):
            # Of two equal rows only the place says which was begun, so nothing goes on before that has come.
            if is_unchanged and not frontier.covers(self._unmatched).all():
                return NO_ITEMS, False
            self._match(("pass", "place", "key"))
            has_moved = is_unchanged and len(self._unmatched) > 0
            self._match(("pass", "key"))
            self._unmatched = self._unmatched.compress(self._unmatched["pass"] >= frontier.of_pass)
        shuffle = self._shuffle and self._shuffle._replace(until_pass=kept_from)
        settled, self.unsettled, self.frontier = order.by_position(self.unsettled, frontier, shuffle, rows)
        return order.without_pieces(settled, self._trained), has_moved

    def _match(self, fields: tuple[str, ...]) -> None:
        candidates = self.unsettled.compress(~np.isin(self.unsettled["slot"], self._trained["slot"]))
        rows = order.find_slots(candidates, self._unmatched, fields)
        found = self._unmatched.compress(rows >= 0)
        self._unmatched = self._unmatched.compress(rows < 0)
        found["slot"] = rows[rows >= 0]
        self._trained = joined([self._trained, found])

    def finished_slots(self, trained: np.ndarray, live: np.ndarray) -> np.ndarray:
        """The rows that these items complete. The planner still has pieces of the `live` rows."""
        is_piece = trained["length"] < trained["total"]
        if not is_piece.any() and not len(self._trained):
            return trained["slot"]
        pieces = joined([self._trained, trained.compress(is_piece)])
        has_more = np.isin(pieces["slot"], np.append(live, self.unsettled["slot"]))
        self._trained = pieces.compress(has_more)
        return np.append(trained["slot"][~is_piece], np.unique(pieces["slot"][~has_more]))
