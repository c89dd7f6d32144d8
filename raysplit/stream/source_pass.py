"""One read of one source, as the training thread sees it: asking for rows, and settling which were done."""

import time
from concurrent.futures import Future, wait
from typing import NamedTuple

import numpy as np

from raysplit.arrow.columns import SPOT
from raysplit.background import BackgroundThread
from raysplit.dist.meeting import Meeting
from raysplit.health.pulse import Pulse
from raysplit.stream.accounts import Accounts, Doubtful
from raysplit.stream.numbering import KeptRows, NumberedRows
from raysplit.stream.preparer import PreparedRows, Request, RowPreparer
from raysplit.stream.stats import Stats

FIRST_ROWS = 8  # rounds start small and grow, so that the first step comes early
_MOST_SKIPPED = 1 << 16  # rows in a round on a rank


class Header(NamedTuple):
    """What a rank tells the others of one source."""

    ready: int = 0  # its preparer has delivered
    exhausted: int = 0  # it has delivered all
    pulled_all: int = 0
    pulled: int = 0  # source rows, so far
    used: int = 0  # of those
    row_bytes: int = 1
    lacking: int = 0  # of the shuffle buffer's rows
    doubtful: int = 0  # tables that wait for the ranks to settle their claims
    read_to: int = 0  # the spot of its next row
    prepared_to: int = 0  # the spot of its first row that has not been delivered
    has_stranger: int = 0
    is_irregular: int = 0
    units: int = 0  # in its pool
    rows: int = 0
    pool_bytes: int = 0
    notes: int = 0  # on the rows that it has just delivered


GATHERED = np.dtype([(name, np.int64) for name in (*Header._fields, "waited_ms", "overdue")])


class SourcePass:
    def __init__(
        self,
        rows: NumberedRows | KeptRows,
        preparer: RowPreparer,
        worker: BackgroundThread,
        accounts: Accounts,
        first_rows: int,
        growth: int,
    ) -> None:
        """The first round uses `first_rows` rows, and each one after may use `growth` times as many."""
        self.rows, self._preparer, self._worker, self._accounts = rows, preparer, worker, accounts
        self._most, self._growth, self._skipped = first_rows, growth, 0
        self._mine = Header(read_to=rows.next_spot, prepared_to=rows.next_spot)
        self._all = np.array([(*Header(ready=1), 0, 0)], GATHERED).view(np.recarray)
        self._job: Future[PreparedRows] | None = None
        self._doubtful: list[Doubtful] = []

    def request(self, rows: int, size: int) -> None:
        """Starts preparing about so many rows, or so many bytes, unless that is under way."""
        if self._job is not None or self._mine.exhausted:
            return
        reading = self._all[(self._all.ready == 1) & (self._all.pulled_all == 0)]
        rows = max(1, min(rows, self._most, size // int(reading.row_bytes.max(initial=1))))
        # Rows that are being skipped are cheap, and are pulled in bulk.
        bulk = min(4 * self._skipped, self._accounts.unclaimed // len(self._all), _MOST_SKIPPED)
        # Every rank pulls to the same row count: Ray's splitter stalls if one rank outruns the others.
        targets = reading.pulled + (rows + reading.lacking).clip(0) + bulk
        returned = [each.table for each in self._doubtful if each.is_settled]
        self._doubtful = [each for each in self._doubtful if not each.is_settled]
        request = Request(int(targets.min()) if len(targets) else 0, rows, size, returned, bool(self._doubtful))
        self._job = self._worker.submit(self._preparer.prepare, request)

    def receive(self, until: float, pulse: Pulse, stats: Stats) -> PreparedRows | None:
        """What the preparer has made, if it is done by then."""
        if self._job is None:
            return None
        pulse.helper = self._worker.threads[0].ident
        began = time.monotonic()
        is_done = wait([self._job], timeout=max(0, until - began)).done
        stats.waited_for_ray_s += max(0, min(time.monotonic(), self._preparer.pulled_at) - began)
        if not is_done:
            return None
        job, self._job, pulse.helper = self._job, None, None
        prepared, before = job.result(), self._mine
        self._doubtful += prepared.doubtful
        self._mine = Header(
            exhausted=prepared.exhausted,
            pulled_all=self.rows.exhausted,
            pulled=self.rows.pulled,
            used=before.used + prepared.used,
            row_bytes=int(prepared.row_bytes) or before.row_bytes,
            lacking=prepared.lacking,
            read_to=self.rows.next_spot,
            prepared_to=min([self.rows.next_spot, *(each.table[SPOT][0].as_py() for each in self._doubtful)]),
            has_stranger=prepared.has_stranger,
            is_irregular=self.rows.is_irregular,
        )
        return prepared

    def header(self) -> Header:
        return self._mine._replace(
            ready=self._job is None, doubtful=sum(not each.is_settled for each in self._doubtful)
        )

    def agree(self, meeting: Meeting, headers: np.recarray) -> int:
        """Collective. Acts on all ranks' headers, and gives the rows that this rank has skipped."""
        if headers.used.sum() > self._all.used.sum():
            self._most = min(self._most * self._growth, 1 << 30)
        self._all, self._skipped = headers, 0
        if headers.has_stranger.any():
            self._accounts.note_change()
        if not headers.doubtful.any():
            return 0
        self._doubtful, skipped = self._accounts.settle(meeting, self._doubtful, int(headers.read_to.min()))
        self._skipped = int(skipped.max())
        return int(skipped[meeting.rank])
