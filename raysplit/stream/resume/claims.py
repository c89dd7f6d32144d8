"""Settling among the ranks which copies of a row were trained before the resume.

Equal rows have one key, and may turn up on any rank. A rank that reads a row whose key was recorded *claims* it. All
ranks apply all claims in one order, so a key that was recorded twice is skipped twice, and no more.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raysplit.arrow.columns import offsets_of
from raysplit.dist.meeting import Meeting
from raysplit.plan.items import ROW
from raysplit.plan.order import Frontier
from raysplit.stream.resume.done import EXPECTED, FRESH, KNOWN, Done

CLAIM = np.dtype([("pass", np.int64), ("status", np.int64), ("ticket", np.uint64)])


class MaybeDone(NamedTuple):
    """Rows of which some have a recorded key."""

    table: pa.Table
    claims: np.ndarray  # one for each row

    @property
    def is_settled(self) -> bool:
        """Whether all the rows that are left are to be trained."""
        return bool((self.claims["status"] == FRESH).all())


class Settled(NamedTuple):
    left: list[MaybeDone]  # without the rows that were trained
    skipped: np.ndarray  # how many those were, by rank
    has_moved: bool  # the rows did not come in the order that they had before the resume


def settle(meeting: Meeting, passes: Mapping[int, Done], tables: Sequence[MaybeDone], read_to: Frontier) -> Settled:
    """Collective. Makes every claim that need not wait. All ranks have read up to `read_to`."""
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
    return Settled(left, skipped, has_moved)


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
            is_granted[these] = done.claim(claims["ticket"][these])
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
