"""Asking a read's thread to pull and prepare rows, and taking its answers."""

import math
import time
from concurrent.futures import Future, wait
from dataclasses import replace

import pyarrow as pa

from raysplit.health.pulse import Pulse
from raysplit.stream.prepare.preparer import PreparedRows, RowPreparer
from raysplit.stream.reports import Report, Reports
from raysplit.stream.resume.catch_up import CatchUp, Sorted
from raysplit.stream.resume.trained import AddKeys
from raysplit.stream.source.reads import Read


class Requests:
    """Those of one read. Only one is under way at a time. `_work` runs on the read's thread, and nothing else does."""

    def __init__(
        self, read: Read, add_keys: AddKeys, catch_up: CatchUp, preparer: RowPreparer, first_rows: int, growth: int
    ) -> None:
        """Requests start at `first_rows`, so that the first step comes early, and grow by the factor `growth`."""
        self.read = read
        self._add_keys = add_keys
        self._catch_up = catch_up
        self._preparer = preparer
        self._most_rows = first_rows
        self._growth = growth
        self._job: Future[tuple[Sorted, PreparedRows]] | None = None
        self._pulled_at = 0.0  # when the read had given the rows of the latest request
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
        # Every rank pulls to the same count: Ray's splitter stalls if one rank outruns the others.
        targets = pulling.pulled + (rows + pulling.lacking).clip(0) + self._catch_up.rows_to_skip
        pull_to = int(targets.min()) if len(targets) else 0
        returned = self._catch_up.take_back()
        self._job = self.read.worker.submit(self._work, pull_to, rows, size, returned, self._catch_up.unsettled > 0)

    def _work(
        self, pull_to: int, rows: int, size: int, returned: list[pa.Table], more_may_return: bool
    ) -> tuple[Sorted, PreparedRows]:
        self._pulled_at = math.inf
        pulled = self.read.pull(pull_to - self.read.pulled, size)
        self._pulled_at = time.monotonic()
        found = self._catch_up.sort_out(pulled, self._add_keys)
        are_last = self.read.is_exhausted and not (found.set_aside or more_may_return)
        prepared = self._preparer.prepare([*returned, *found.fresh], rows, size, self.read.is_exhausted, are_last)
        prepared.stats.skipped += found.skipped
        pulled_row_bytes = sum(table.nbytes for table in pulled) / max(1, sum(map(len, pulled)))
        return found, replace(prepared, row_bytes=max(pulled_row_bytes, prepared.row_bytes))

    def receive(self, until: float, pulse: Pulse) -> tuple[PreparedRows | None, float]:
        """Returns the rows, if they are ready by the time `until`, and the seconds that it waited for the shard."""
        if self._job is None:
            return None, 0.0
        pulse.helper = self.read.worker.threads[0].ident
        began = time.monotonic()
        is_done = wait([self._job], timeout=max(0, until - began)).done
        waited_for_shard = max(0, min(time.monotonic(), self._pulled_at) - began)
        if not is_done:
            return None, waited_for_shard
        pulse.helper = None
        job = self._job
        self._job = None
        found, prepared = job.result()
        report = Report(
            has_prepared_all=prepared.is_last,
            has_pulled_all=self.read.is_exhausted,
            pulled=self.read.pulled,
            used=self._own_report.used + prepared.used,
            row_bytes=int(prepared.row_bytes) or self._own_report.row_bytes,
            lacking=prepared.lacking,
            is_irregular=self.read.is_irregular,
        )
        self._own_report = self._catch_up.take_in(found, self._with_frontiers(report))
        return prepared, waited_for_shard

    def _with_frontiers(self, report: Report) -> Report:
        of_pass, place = self.read.next_row
        return report._replace(read_pass=of_pass, read_place=place, prepared_pass=of_pass, prepared_place=place)

    def report(self) -> Report:
        return self._own_report._replace(is_ready=self._job is None, set_aside=self._catch_up.unsettled)

    def take_reports(self, reports: Reports) -> int:
        """Returns how many more rows all ranks have prepared since the reports before."""
        newly_used = reports.used - self._reports.used
        if newly_used > 0:
            self._most_rows = min(self._most_rows * self._growth, 1 << 30)
        self._reports = reports
        return newly_used
