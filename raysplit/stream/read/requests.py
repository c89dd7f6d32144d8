"""Asking the background thread for prepared rows, and taking its answers. This is the training thread's side."""

import time
from concurrent.futures import Future, wait
from typing import NamedTuple

from raysplit.arrow.columns import PASS, POSITION
from raysplit.background import BackgroundThread
from raysplit.dist.meeting import Meeting
from raysplit.health.pulse import Pulse
from raysplit.plan.items import ROW
from raysplit.plan.order import Frontier
from raysplit.stream.read.prepare import PreparedRows, Request, RowPreparer
from raysplit.stream.read.rows import Rows
from raysplit.stream.reports import Report, Reports
from raysplit.stream.resume.claims import MaybeDone
from raysplit.stream.resume.source_ledger import SourceLedger

_MOST_SKIPPED = 1 << 16  # rows, for one request


class Growth(NamedTuple):
    """Requests start small, so that the first step comes early."""

    first_rows: int
    factor: int


class Answer(NamedTuple):
    rows: PreparedRows | None  # None if none were asked for, or they are not ready
    waited_for_shard_s: float = 0.0


class Requests:
    """Those of one read of one source. Only one is under way at a time."""

    def __init__(
        self, rows: Rows, preparer: RowPreparer, worker: BackgroundThread, ledger: SourceLedger, growth: Growth
    ) -> None:
        self._rows = rows
        self._preparer = preparer
        self._worker = worker
        self._ledger = ledger
        self._most_rows, self._factor = growth
        self._job: Future[PreparedRows] | None = None
        self._maybe_done: list[MaybeDone] = []
        self._skipped = 0  # the most rows that any rank found done when they last met
        self._own_report = self._with_frontiers(Report())
        self._reports = Reports([Report(is_ready=1)])

    def request(self, rows: int, size: int) -> None:
        """Starts preparing about so many rows, or so many bytes, unless a request is under way."""
        if self._job is not None or self._own_report.has_prepared_all:
            return
        everyone = self._reports.by_rank
        pulling = everyone[(everyone.is_ready == 1) & (everyone.has_pulled_all == 0)]
        fitting = size // int(pulling.row_bytes.max(initial=1))
        rows = max(1, min(rows, self._most_rows, fitting))
        # Rows that are being skipped are cheap, and are pulled in bulk.
        bulk = min(4 * self._skipped, self._ledger.unclaimed // len(everyone), _MOST_SKIPPED)
        # Every rank pulls to the same count: Ray's splitter stalls if one rank outruns the others.
        targets = pulling.pulled + (rows + pulling.lacking).clip(0) + bulk
        pull_to = int(targets.min()) if len(targets) else 0

        returned = [each.table for each in self._maybe_done if each.is_settled]
        self._maybe_done = [each for each in self._maybe_done if not each.is_settled]
        request = Request(pull_to, rows, size, returned, more_may_return=bool(self._maybe_done))
        self._job = self._worker.submit(self._preparer.prepare, request)

    def receive(self, until: float, pulse: Pulse) -> Answer:
        """Waits for the answer to the request, up to the time `until`."""
        if self._job is None:
            return Answer(None)
        pulse.helper = self._worker.threads[0].ident
        began = time.monotonic()
        is_done = wait([self._job], timeout=max(0, until - began)).done
        waited_for_shard = max(0, min(time.monotonic(), self._preparer.pulled_at) - began)
        if not is_done:
            return Answer(None, waited_for_shard)
        pulse.helper = None
        job = self._job
        self._job = None
        prepared = job.result()
        self._maybe_done += prepared.maybe_done
        report = Report(
            has_prepared_all=prepared.is_last,
            has_pulled_all=self._rows.exhausted,
            pulled=self._rows.pulled,
            used=self._own_report.used + prepared.used,
            row_bytes=int(prepared.row_bytes) or self._own_report.row_bytes,
            lacking=prepared.lacking,
            has_stranger=prepared.has_stranger,
            is_irregular=self._rows.is_irregular,
        )
        self._own_report = self._with_frontiers(report)
        return Answer(prepared, waited_for_shard)

    def _with_frontiers(self, report: Report) -> Report:
        read = self._rows.next_row
        set_aside = [Frontier(t[PASS][0].as_py(), t[POSITION][0].as_py() * ROW) for t, _ in self._maybe_done]
        prepared = min([read, *set_aside])
        return report._replace(
            read_pass=read.of_pass, read_place=read.place, prepared_pass=prepared.of_pass, prepared_place=prepared.place
        )

    def report(self) -> Report:
        unsettled = sum(not each.is_settled for each in self._maybe_done)
        return self._own_report._replace(is_ready=self._job is None, unsettled=unsettled)

    def take_reports(self, meeting: Meeting, reports: Reports) -> int:
        """Collective. Settles which rows that were set aside are done, and returns this rank's number of them."""
        if reports.used > self._reports.used:
            self._most_rows = min(self._most_rows * self._factor, 1 << 30)
        self._reports = reports
        self._skipped = 0
        if reports.by_rank.has_stranger.any():
            self._ledger.lose_order()
        if not reports.by_rank.unsettled.any():
            return 0
        settled = self._ledger.settle(meeting, self._maybe_done, reports.read_to)
        self._maybe_done = settled.left
        self._skipped = int(settled.skipped.max())
        return int(settled.skipped[meeting.rank])
