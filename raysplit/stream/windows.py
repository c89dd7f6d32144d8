"""Making a round's batches a window at a time.

No rank uses a batch until all have made theirs, so a `collate_fn` that fails on one rank stops them all, instead
of leaving the others in the model's collectives.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from typing import Any

from raysplit.background import BackgroundThread
from raysplit.dist.meeting import Meeting
from raysplit.errors import RaysplitError
from raysplit.stream.collate import Collator
from raysplit.stream.device import Placement
from raysplit.stream.executor import Delivery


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
        return placement.pin(cut(start, stop) if stop > start else collator.prepare(this.filler)(0, 1))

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
