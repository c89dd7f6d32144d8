"""Telling which rows of one pass over a source were trained before the resume. There are two ways."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from pyroaring import BitMap64

from raysplit.stream.resume.ledger import Ledger, are_in

# What the stored keys say of a row that is read again.
FRESH = 0  # no row with its key was trained
KNOWN = 1  # one was, though it may have been another copy
EXPECTED = 2  # one was, at this very position

KeysFor = Callable[[Ledger], np.ndarray]  # gives the keys by which that ledger would know some rows


class Lookup(NamedTuple):
    """What the stored keys say of some rows."""

    statuses: np.ndarray  # FRESH, KNOWN or EXPECTED
    tickets: np.ndarray  # to `claim` the rows by
    has_stranger: bool  # a row that was not trained stands at a position that was, so the order has changed


class Done(Protocol):
    """The trained rows of one pass. `certain` and `look_up` run on the thread that prepares rows."""

    @property
    def positions(self) -> BitMap64 | None:
        """Their positions, or None if those say nothing of the pass."""

    @property
    def found(self) -> int:
        """How many of them have turned up again."""

    @property
    def unclaimed(self) -> int:
        """How many are still to be looked for."""

    def certain(self, positions: np.ndarray) -> np.ndarray:
        """Returns a mask of the rows that are done whatever they hold, and so need not even be hashed."""

    def look_up(self, positions: np.ndarray, keys_for: KeysFor) -> Lookup:
        """Returns which of the other rows may be done."""

    def claim(self, tickets: np.ndarray) -> np.ndarray:
        """Returns a mask of those that are. Every rank makes all ranks' claims, in one order."""

    def expects_from(self, position: int) -> bool:
        """Whether a row at this position or later is yet to make an EXPECTED claim."""

    def doubt_positions(self) -> None:
        """Takes note that the source's rows may have changed their order."""


class ByKey:
    """A row is done if the ledger has its key. That holds in any order, and after any edit of the data."""

    def __init__(self, ledger: Ledger, positions: BitMap64 | None) -> None:
        """The positions tell which of two equal rows was trained, and whether the order is still the same."""
        self._ledger = ledger
        self.positions = positions

    @property
    def found(self) -> int:
        return self._ledger.claimed

    @property
    def unclaimed(self) -> int:
        return self._ledger.earlier - self._ledger.claimed

    def certain(self, positions: np.ndarray) -> np.ndarray:
        return np.zeros(len(positions), bool)

    def look_up(self, positions: np.ndarray, keys_for: KeysFor) -> Lookup:
        is_known, known_tickets = self._ledger.find(keys_for(self._ledger))
        is_at_done_position = are_in(self.positions or BitMap64(), positions)
        statuses = np.where(is_known, np.where(is_at_done_position, EXPECTED, KNOWN), FRESH)
        tickets = np.zeros(len(positions), np.uint64)
        tickets[is_known] = known_tickets
        return Lookup(statuses, tickets, has_stranger=bool((is_at_done_position & ~is_known).any()))

    def claim(self, tickets: np.ndarray) -> np.ndarray:
        return self._ledger.claim(tickets)

    def expects_from(self, position: int) -> bool:
        return bool(self.positions) and self.positions is not None and self.positions.max() >= position

    def doubt_positions(self) -> None:
        self.positions = None


class BySeek:
    """A row is done if its position is. That holds while the files are unchanged, and needs no ledger in memory."""

    unclaimed = 0

    def __init__(self, positions: BitMap64, rows: int) -> None:
        self.positions = positions
        self.found = rows

    def certain(self, positions: np.ndarray) -> np.ndarray:
        return are_in(self.positions, positions)

    def look_up(self, positions: np.ndarray, keys_for: KeysFor) -> Lookup:
        return Lookup(np.full(len(positions), FRESH), np.zeros(len(positions), np.uint64), has_stranger=False)

    def claim(self, tickets: np.ndarray) -> np.ndarray:
        return np.zeros(len(tickets), bool)

    def expects_from(self, position: int) -> bool:
        return False

    def doubt_positions(self) -> None:
        """There is nothing else to go by. The read stops the run if it finds the positions wrong."""
