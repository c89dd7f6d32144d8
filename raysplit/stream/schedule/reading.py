"""Reading the sources with all ranks together: how many rows to ask of each, and meeting until those are there."""

import math
import time
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from raysplit.errors import RaysplitError, name_ranks
from raysplit.plan import planner
from raysplit.plan.backlog import Backlog, Rules
from raysplit.ranks.meeting import POLL_S, Meeting
from raysplit.stream.options import ROUND_BYTES
from raysplit.stream.reports import Report, Reports
from raysplit.stream.source.pool import GATHERED_ROWS
from raysplit.stream.source.source import Source

_PATIENCE_MS = 2000
_MOST_IDLE_READS = 1000
_ROWS_AHEAD = 1024  # on a rank at a time, while a resume looks for its recorded rows
_MOST_AHEAD = 4  # rounds that a source with a small share is read for at once, since each read has a cost
_WINDOW_BYTES = 8 * ROUND_BYTES  # on a rank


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
        while doubted := [source for source in wanted.rows if source.catch_up.is_in_doubt]:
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
        may_go_on = not all(source.passes.is_ordered for source in sources)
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


class ReadAhead:
    """Its answers are the same on every rank. They change when rows are read, and never which are trained."""

    def __init__(self, sources: list[Source], rules: Rules, world: int) -> None:
        self._sources = sources
        self._rules = rules
        self._world = world
        self._round_items = min(GATHERED_ROWS, world * min(each.round_rows for each in sources))
        # A window is the items that are packed, or grouped by length, together. It is held whole, so it is read whole.
        self._has_windows = rules.bundles_rows or rules.groups_by_length
        self._window_items = rules.shape.window if rules.groups_by_length else rules.shape.size
        self._round_bytes = _WINDOW_BYTES if self._has_windows else ROUND_BYTES
        self._rows_are_cheap = not self._has_windows and not any(each.own.transform for each in sources)
        self._items = np.zeros(len(sources))  # that have arrived of each source
        self._amounts = np.zeros(len(sources))  # what the mix's weights count of those
        self._rows_for_an_item = np.ones(len(sources))

    @property
    def is_over_memory_limit(self) -> bool:
        return sum(each.pool_bytes for each in self._sources) > _WINDOW_BYTES

    def note_arrivals(self, source: int, items: np.ndarray) -> None:
        self._items[source] += len(items)
        self._amounts[source] += self._rules.mixing.amounts(items).sum()
        if not self._sources[source].has_items_to_gather:
            self._rows_for_an_item[source] = max(1, self._sources[source].rows_used) / max(1, self._items[source])

    def note_round(self, items: int) -> None:
        """The next window will take about as many items as the last round had."""
        if self._has_windows:
            self._window_items = items

    def wanted(self, backlog: Backlog, short: Container[int]) -> Wanted:
        """Returns what to read of the sources that are `short`, and of those that soon will be."""
        rows = {}
        for number, (source, share) in enumerate(zip(self._sources, self._next_items(backlog), strict=True)):
            fitting = self._world * self._round_bytes / source.row_bytes
            needed = min(share, fitting)
            lacking = needed - len(backlog.waiting[number])
            has_more = self._rules.mixing.stop == "all" or source.new_items.gathered_to.of_pass <= backlog.goals[number]
            if number not in short and not (has_more and lacking > needed / 8):
                continue
            items = max(lacking, needed / 4, 1)
            if self._rows_are_cheap:
                items = max(items, min(self._round_items, _MOST_AHEAD * needed, fitting))
            rows[source] = self._rows_for(number, items)
        return Wanted(rows, self._round_bytes)

    def _next_items(self, backlog: Backlog) -> np.ndarray:
        """Returns about how many items of each source the next round will take."""
        window = max(self._window_items, planner.window_size(backlog, self._rules) or 0)
        in_all = max(self._round_items, 1.05 * window + len(self._sources))
        shares = backlog.weights * np.maximum(self._items, 1) / np.maximum(self._amounts, 1)
        return in_all * shares / max(shares.sum(), 1e-9)

    def _rows_for(self, number: int, items: float) -> int:
        """Returns the rows that each rank must prepare for so many items in all, going by the rows so far."""
        source = self._sources[number]
        rows = round(items * self._rows_for_an_item[number], 6)
        if shuffle := source.order.shuffle:  # it gives no row until it has all of its own
            rows = max(rows, shuffle.size)
        return math.ceil(rows / self._world)
