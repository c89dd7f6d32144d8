"""Making a round's batches a window at a time.

No rank uses a batch until all have made theirs, so a `collate_fn` that fails on one rank stops them all, instead
of leaving the others in the model's collectives.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, convert
from raysplit.arrow.units import Units
from raysplit.background import BackgroundThread
from raysplit.dist.meeting import Meeting
from raysplit.errors import BadRowError, RaysplitError
from raysplit.record.notes import BAD, Note, is_of_the_job, reason_and_trace
from raysplit.record.origins import glimpse, origins_of
from raysplit.stream.collate import Collator
from raysplit.stream.device import Placement
from raysplit.stream.executor import Delivery

_IN_A_BATCH = "No batch can be made of it. Correct it, or put it in exclude."


def batches(
    this: Delivery,
    bounds: list[int],
    collator: Collator,
    placement: Placement,
    worker: BackgroundThread | None,
    together: Callable[[], AbstractContextManager[None]],
    meeting: Meeting,
) -> Iterator[Any]:
    """Step `i` gets units `bounds[i]` to `bounds[i + 1]`, or the filler if that is none."""
    steps, pulse, timeout = range(len(bounds) - 1), meeting.comm.pulse, meeting.timeout
    width = collator.window or len(steps)
    ahead: list[Future[Any]] = []

    def make(step: int) -> Any:
        start, stop = bounds[step : step + 2]
        try:
            return placement.pin(cut(start, stop) if stop > start else collator.prepare(this.filler)(0, 1))
        except Exception as error:
            units = (this.units, range(start, stop)) if stop > start else (this.filler, range(1))
            if not is_of_the_job(error) and (note := _culprit(collator, *units)):
                raise BadRowError(f"{str(note).rstrip('.')}. {_IN_A_BATCH}\n\n{note.trace}".rstrip()) from error
            raise

    for first in steps[::width]:
        with together():
            if first == 0 and len(this.units):
                cut = collator.prepare(this.units)
            if ahead and worker:
                pulse.helper = worker.threads[0].ident
                if wait(ahead, timeout).not_done:
                    raise RaysplitError(
                        f"The collator did not return in {timeout:g} s. Look for what it waits on. "
                        "If it is only slow, raise the timeout."
                    )
                window = [future.result() for future in ahead]
                pulse.helper = None
            else:
                window = [make(step) for step in steps[first : first + width]]
        if worker:
            ahead = [worker.submit(make, step) for step in steps[first + width : first + 2 * width]]
        yield from window


def _culprit(collator: Collator, units: Units, batch: range) -> Note | None:
    """A note on the first of a batch's rows that fails by itself, unless all that are tried do."""
    suspects = units.slice(batch.start, batch.stop).table
    rows = pa.concat_tables([suspects, units.table.slice(0, 1), units.table.slice(len(units.table) - 1)])
    failures = {}
    for index in range(len(rows)):
        try:
            collator.prepare(Units(rows.slice(index, 1), np.arange(2)))(0, 1)
        except Exception as error:
            failures[index] = error
    index = min(failures, default=len(rows))
    if index >= len(suspects) or (len(failures) == len(rows) and len(units.table) > 1):
        return None
    row, (reason, trace) = rows.slice(index, 1), reason_and_trace(failures[index])
    return Note(BAD, reason, origins_of(row)[0], values=glimpse(convert.to_rows(columns.visible(row))[0]), trace=trace)
