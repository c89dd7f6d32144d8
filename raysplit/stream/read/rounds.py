"""Reading from sources with all ranks together: each prepares some rows, and then they meet and report."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from raysplit.dist.meeting import POLL_S, Meeting
from raysplit.errors import RaysplitError, name_ranks
from raysplit.stream.read.reports import Report, Reports
from raysplit.stream.read.source import Source

_PATIENCE_MS = 2000
_MOST_IDLE_READS = 1000
_ROWS_AHEAD = 1024  # on a rank at a time, while a resume looks for its recorded rows


class Wanted(NamedTuple):
    """What each rank is to prepare."""

    rows: Mapping[Source, int]
    size: int  # the most bytes of each source


class JointReads:
    """The reads that it takes until there are rows for the next round. It stops a run that gets none."""

    def __init__(self, meeting: Meeting) -> None:
        self._meeting = meeting
        self._last_data = time.monotonic()  # when all ranks last had their rows
        self._progress = b""
        self._idle_reads = 0

    def read(self, wanted: Wanted) -> None:
        """Collective. A source that is in doubt after a resume is read on until it no longer is."""
        self._read_once(wanted)
        while doubted := [source for source in wanted.rows if source.passes.is_in_doubt]:
            self._read_once(Wanted(dict.fromkeys(doubted, _ROWS_AHEAD), wanted.size))

    def _read_once(self, wanted: Wanted) -> None:
        for source, rows in wanted.rows.items():
            source.open(self._meeting)
            source.request(rows, wanted.size)
        by_source = self._meet(list(wanted.rows))
        are_all_ready = all(reports.by_rank.is_ready.all() for reports in by_source)
        if are_all_ready:
            self._last_data = time.monotonic()
        for source, reports in zip(wanted.rows, by_source, strict=True):
            source.take_reports(self._meeting, reports)

        progress = repr([(each.pulled, each.used, each.prepared_to) for each in by_source]).encode()
        self._idle_reads = self._idle_reads + 1 if are_all_ready and progress == self._progress else 0
        self._progress = progress
        if self._idle_reads > _MOST_IDLE_READS:
            raise RaysplitError(f"In {self._meeting.label}, reading gets no further. This is a bug in raysplit.")

    def _meet(self, sources: Sequence[Source]) -> list[Reports]:
        """Collective. Returns the reports on each source, once all ranks have their rows or some are not waited for."""
        began = time.monotonic()
        pulse = self._meeting.comm.pulse
        # Going on without a late rank makes the batches depend on timing, which `preserve_order` rules out.
        may_go_on = not all(source.setup.shard.facts.ordered for source in sources)
        while True:
            by_source, waited_ms, is_overdue = self._poll(sources, began)
            is_ready = np.array([reports.by_rank.is_ready for reports in by_source], bool)  # by source and rank
            is_late = ~is_ready.all(axis=0)
            if (is_late & is_overdue).any():
                raise RaysplitError(no_data(np.flatnonzero(is_late).tolist(), self._meeting.timeout))
            if not is_late.any():
                pulse.note_progress()
            # A late rank may be waiting for memory that only the others' progress can free.
            goes_on = may_go_on and is_ready.any(axis=1).all() and waited_ms > _PATIENCE_MS
            if goes_on or not is_late.any():
                pulse.helper = None
                return by_source

    def _poll(self, sources: Sequence[Source], began: float) -> tuple[list[Reports], int, np.ndarray]:
        """Collective. Returns the reports, the longest wait since `began`, and which ranks are past the timeout."""
        error = None
        until = time.monotonic() + POLL_S
        try:
            mine = [source.receive(until) for source in sources]
        except Exception as caught:
            error = caught
            mine = [Report()] * len(sources)
        now = time.monotonic()
        clock = [int((now - began) * 1000), now - self._last_data > self._meeting.timeout]
        gathered = self._meeting.gather([*clock, *(value for report in mine for value in report)], error)
        by_source = [Reports(values) for values in np.split(gathered[:, len(clock) :], len(sources), axis=1)]
        return by_source, int(gathered[:, 0].max()), gathered[:, 1] > 0


def no_data(late: list[int], timeout: float) -> str:
    return (
        f"No data reached {name_ranks(late)} in {timeout:g} s. If the workers hold every CPU, Ray Data has none to "
        "read with: add CPUs or use fewer workers. If the source or the transform is only slow, raise the timeout."
    )
