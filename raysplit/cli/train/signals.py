"""SIGTERM and Ctrl-C during `raysplit train`."""

import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

from raysplit.background import BackgroundThread

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.status = 128 + number


def run_until_signalled(work: Callable[[], None], ask_to_stop: Callable[[], bool]) -> int | None:
    """Runs `work`, and returns the signal that came, if one did.

    The first signal calls `ask_to_stop`, which says whether there is anything to save. A second ends the wait.
    """
    received: list[int] = []

    def on_signal(number: int, _: Any) -> None:
        received.append(number)

    # Off the main thread, Ray Train leaves the signals alone. Its own answer is to abort the workers.
    thread = BackgroundThread("raysplit-fit")
    asked = False
    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        job = thread.submit(work)
        while not wait([job], 0.1).done:
            if len(received) > 1 or (received and not asked and not ask_to_stop()):
                print("\nStopped at once. Nothing more was saved.", file=sys.stderr)
                raise Interrupted(received[-1])
            if received and not asked:
                print("\nSaving at the end of the next update. Press Ctrl-C again to stop at once.", file=sys.stderr)
                asked = True
        job.result()
    finally:
        thread.stop()
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
    return received[0] if received else None
