"""Tells a large download, upload or load from a stall, by what this process and its children read and write."""

import contextlib
import threading
import time
from pathlib import Path

import psutil

_BURST_S = 10
_lock = threading.Lock()
_by_watchers = 0  # all that are in this process, since each would take the others' bytes for progress


class BytesMoved:
    """A thread that asks does nothing but watch, so what it moves between two questions is no progress.

    That is not little: finding the children reads a line for each process on the machine.
    """

    def __init__(self) -> None:
        self._at_last_question: dict[int, int] = {}  # by thread, all that it had moved
        self._mark = self._total()
        self._since = time.monotonic()

    def grew(self) -> bool:
        """By a megabyte within ten seconds. A trickle, as of logs, never adds up to that."""
        total = self._total()
        now = time.monotonic()
        grew = total - self._mark >= 1 << 20
        if grew or now - self._since > _BURST_S:
            self._mark = total
            self._since = now
        return grew

    def _total(self) -> int:
        global _by_watchers
        if not hasattr(process := psutil.Process(), "io_counters"):  # macOS
            return 0
        thread = threading.get_native_id()
        with _lock:
            before = self._at_last_question.get(thread) or _by_thread(thread)
            # A child that has ended counts in its parent.
            by_children = sum(map(_by_process, process.children(recursive=True)))
            by_store = sum(map(_by_thread, _threads_of_store()))
            self._at_last_question[thread] = _by_thread(thread)
            _by_watchers += self._at_last_question[thread] - before
            return _by_process(process) + by_children - by_store - _by_watchers


def _by_process(process: psutil.Process) -> int:
    try:
        return sum(process.io_counters()[2:])
    except psutil.Error:
        return 0


def _by_thread(thread: int) -> int:
    try:
        lines = Path(f"/proc/self/task/{thread}/io").read_text().splitlines()
    except OSError:  # it has just ended
        return 0
    counts = dict(line.split(": ") for line in lines)
    return sum(int(counts.get(name, 0)) for name in ("rchar", "wchar", "read_bytes", "write_bytes"))


def _threads_of_store() -> list[int]:
    """On rank 0 a thread of torch's serves the job's store, and so moves every rank's heartbeats."""
    found = []
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            if (thread / "comm").read_bytes().startswith(b"pt_tcpstore"):
                found.append(int(thread.name))
    return found
