"""Making a round's batches a window at a time.

No rank uses a batch until all have made theirs, so a `collate_fn` that fails on one rank stops them all, instead
of leaving the others in the model's collectives.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, convert
from raysplit.arrow.units import Units
from raysplit.background import BackgroundThread
from raysplit.errors import BadRowError, RaysplitError
from raysplit.ranks.meeting import Meeting
from raysplit.record.notes import BAD, Note, is_of_the_job, reason_and_trace
from raysplit.record.origins import glimpse, origins_of
from raysplit.stream.batch.collate import Collator, Cut
from raysplit.stream.batch.device import Placement
from raysplit.stream.batch.move import Delivery

_IN_A_BATCH = "No batch can be made of it. Correct it, or put it in exclude."


class BatchMaker:
    """Collates one epoch's batches, on other threads if the collator has some."""

    def __init__(
        self,
        collator: Collator,
        placement: Placement,
        meeting: Meeting,
        together: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """An error inside `together()` is raised on all ranks."""
        self._collator = collator
        self._placement = placement
        self._meeting = meeting
        self._together = together
        self._worker = BackgroundThread("raysplit-collate", collator.threads) if collator.threads else None

    def batches(self, delivery: Delivery, bounds: Sequence[int]) -> Iterator[Any]:
        """Collective. Gives a round's batches. Step `i` gets units `bounds[i]` to `bounds[i + 1]`, or the filler."""
        spans = list(pairwise(bounds))
        size = self._collator.window or len(spans)
        windows = [spans[first : first + size] for first in range(0, len(spans), size)]
        cut: Cut | None = None
        ahead: list[Future[Any]] = []
        for window, next_window in pairwise([*windows, []]):
            with self._together():
                if cut is None and len(delivery.units):
                    cut = self._collator.prepare(delivery.units)
                made = self._results(ahead) if ahead else [self._make(delivery, cut, *span) for span in window]
            if self._worker:
                ahead = [self._worker.submit(self._make, delivery, cut, *span) for span in next_window]
            yield from made

    def _make(self, delivery: Delivery, cut: Cut | None, start: int, stop: int) -> Any:
        is_filler = start == stop
        try:
            if is_filler or cut is None:
                return self._placement.pin(self._collator.prepare(delivery.filler)(0, 1))
            return self._placement.pin(cut(start, stop))
        except Exception as error:
            if is_of_the_job(error):
                raise
            units, span = (delivery.filler, (0, 1)) if is_filler else (delivery.units, (start, stop))
            if (note := _culprit(self._collator, units, *span)) is None:
                raise
            raise BadRowError(f"{str(note).rstrip('.')}. {_IN_A_BATCH}\n\n{note.trace}".rstrip()) from error

    def _results(self, jobs: list[Future[Any]]) -> list[Any]:
        assert self._worker is not None
        pulse = self._meeting.comm.pulse
        pulse.helper = self._worker.threads[0].ident
        if wait(jobs, self._meeting.timeout).not_done:
            raise RaysplitError(
                f"The collator did not return in {self._meeting.timeout:g} s. Look for what it waits on. "
                "If it is only slow, raise the timeout."
            )
        pulse.helper = None
        return [job.result() for job in jobs]

    def close(self) -> None:
        if self._worker:
            self._worker.stop()


def _culprit(collator: Collator, units: Units, start: int, stop: int) -> Note | None:
    """Returns a note on the first row of this batch that fails by itself. None if the fault is not a row's."""
    suspects = units.slice(start, stop).table
    # If the round's first and last rows fail too, the collator is at fault.
    others = [units.table.slice(0, 1), units.table.slice(len(units.table) - 1)]
    rows = pa.concat_tables([suspects, *others])
    failures = {}
    for index in range(len(rows)):
        try:
            collator.prepare(Units(rows.slice(index, 1), np.arange(2)))(0, 1)
        except Exception as error:
            failures[index] = error
    first = min(failures, default=len(rows))
    have_all_failed = len(failures) == len(rows) and len(units.table) > 1
    if first >= len(suspects) or have_all_failed:
        return None
    row = rows.slice(first, 1)
    reason, trace = reason_and_trace(failures[first])
    values = glimpse(convert.to_rows(columns.visible(row))[0])
    return Note(BAD, reason, origins_of(row)[0], values=values, trace=trace)
