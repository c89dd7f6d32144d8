"""Telling which rows of a pass were trained before the resume, by their keys or by their positions.

Equal rows have one key, and may turn up on any rank. A rank that reads a row whose key was recorded *claims* it. All
ranks apply all claims in one order, so a key that was recorded twice is skipped twice, and no more.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from raysplit.arrow.columns import offsets_of
from raysplit.plan.items import ROW
from raysplit.plan.order import Frontier
from raysplit.ranks.meeting import Meeting
from raysplit.stream.resume.ledger import Ledger, are_in

# What the stored keys say of a row that is read again.
FRESH = 0  # no row with its key was trained
KNOWN = 1  # one was, though it may have been another copy
EXPECTED = 2  # one was, at this very position

KeysFor = Callable[[Ledger], np.ndarray]  # gives the keys by which that ledger would know some rows
CLAIM = np.dtype([("pass", np.int64), ("status", np.int64), ("entry", np.uint64)])  # a row's entry in the ledger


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

    def look_up(self, positions: np.ndarray, keys_for: KeysFor) -> tuple[np.ndarray, bool]:
        """Returns a claim for each other row, and whether one that was not trained stands at a position that was."""

    def claim(self, entries: np.ndarray) -> np.ndarray:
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

    def look_up(self, positions: np.ndarray, keys_for: KeysFor) -> tuple[np.ndarray, bool]:
        is_known, entries = self._ledger.find(keys_for(self._ledger))
        is_at_done_position = are_in(self.positions or BitMap64(), positions)
        claims = np.zeros(len(positions), CLAIM)
        claims["status"] = np.where(is_known, np.where(is_at_done_position, EXPECTED, KNOWN), FRESH)
        claims["entry"][is_known] = entries
        return claims, bool((is_at_done_position & ~is_known).any())

    def claim(self, entries: np.ndarray) -> np.ndarray:
        return self._ledger.claim(entries)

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

    def look_up(self, positions: np.ndarray, keys_for: KeysFor) -> tuple[np.ndarray, bool]:
        return np.zeros(len(positions), CLAIM), False

    def claim(self, entries: np.ndarray) -> np.ndarray:
        return np.zeros(len(entries), bool)

    def expects_from(self, position: int) -> bool:
        return False

    def doubt_positions(self) -> None:
        """There is nothing else to go by. The read stops the run if it finds the positions wrong."""


class MaybeDone(NamedTuple):
    """Rows of which some have a recorded key."""

    table: pa.Table
    claims: np.ndarray  # one for each row

    @property
    def is_settled(self) -> bool:
        """Whether all the rows that are left are to be trained."""
        return bool((self.claims["status"] == FRESH).all())


def settle(
    meeting: Meeting, passes: Mapping[int, Done], tables: Sequence[MaybeDone], read_to: Frontier
) -> tuple[list[MaybeDone], np.ndarray, bool]:
    """Collective. Makes every claim that need not wait. All ranks have read up to `read_to`.

    Returns the tables without the rows that were trained, how many those were on each rank, and whether the rows came
    in another order than before the resume.
    """
    # Rows at the positions that were trained claim first. The others wait until all of those have been read.
    waiting = [of_pass for of_pass, done in passes.items() if _expects_more(done, of_pass, read_to)]
    claiming = [_may_claim(each.claims, waiting) for each in tables]
    own = [each.claims[rows] for each, rows in zip(tables, claiming, strict=True)]
    claims, counts = meeting.gather_records(np.concatenate([np.zeros(0, CLAIM), *own]))
    is_granted, has_moved = _apply(claims, passes)

    left = []
    start = int(counts[: meeting.rank].sum())
    for each, rows in zip(tables, claiming, strict=True):
        rest = _without_granted(each, rows, is_granted[start : start + len(rows)])
        start += len(rows)
        if len(rest.claims):
            left.append(rest)
    skipped = np.diff(offsets_of(is_granted)[offsets_of(counts)])
    return left, skipped, has_moved


def _expects_more(done: Done, of_pass: int, read_to: Frontier) -> bool:
    if of_pass < read_to.of_pass:
        return False
    return done.expects_from(read_to.place // ROW if of_pass == read_to.of_pass else 0)


def _may_claim(claims: np.ndarray, waiting_passes: Sequence[int]) -> np.ndarray:
    must_wait = (claims["status"] == KNOWN) & np.isin(claims["pass"], waiting_passes)
    return np.flatnonzero((claims["status"] != FRESH) & ~must_wait)


def _apply(claims: np.ndarray, passes: Mapping[int, Done]) -> tuple[np.ndarray, bool]:
    """Returns a mask of the claims that are granted, and whether the positions had foretold others."""
    is_granted = np.zeros(len(claims), bool)
    has_moved = False
    for of_pass in np.unique(claims["pass"]).tolist():
        done = passes[of_pass]
        for status in (EXPECTED, KNOWN):
            these = np.flatnonzero((claims["pass"] == of_pass) & (claims["status"] == status))
            is_granted[these] = done.claim(claims["entry"][these])
            is_as_foretold = (is_granted[these] == (status == EXPECTED)).all()
            if done.positions is not None and not is_as_foretold:
                has_moved = True
    return is_granted, has_moved


def _without_granted(rows: MaybeDone, claiming: np.ndarray, is_granted: np.ndarray) -> MaybeDone:
    claims = rows.claims.copy()
    claims["status"][claiming] = FRESH
    is_kept = np.ones(len(claims), bool)
    is_kept[claiming[is_granted]] = False
    return MaybeDone(rows.table if is_kept.all() else rows.table.filter(is_kept), claims[is_kept])
