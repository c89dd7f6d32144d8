"""What the training thread is doing. It writes here, and the watchdog's thread reads."""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psutil

_BURST_S = 10


@dataclass
class Pulse:
    last: float = field(default_factory=time.monotonic)
    started: bool = False  # the first step, in which a model may compile, has ended
    first_update: bool = False  # a trainer is in its first update, which may have several steps
    step: int = 0
    phase: str = "starting"
    patient: bool = False  # the phase may be as slow as start-up
    helper: int | None = None  # the thread that the training thread is waiting for
    loops: int = 0  # epochs of streams that are under way
    meeting: bool = False  # inside one of raysplit's own collectives
    news: threading.Event = field(default_factory=threading.Event)  # wakes the watchdog, before a crash can hide it

    def beat(self, step: int | None = None, begins: bool = False) -> None:
        """Progress. With `begins`, a step begins here, and the one before it has ended if there was one."""
        self.last = time.monotonic()
        if not (self.started or self.first_update or (begins and self.phase == "starting")):
            self.started = True
            self.news.set()  # the other ranks must learn of the shorter limit
        if step is not None:
            self.step = step
        if self.phase == "starting":
            self.enter("training", self.patient)

    def enter(self, phase: str, patient: bool) -> None:
        if (phase, patient) != (self.phase, self.patient):
            self.phase = phase
            self.patient = patient
            self.news.set()

    def note_progress(self) -> None:
        """Progress that is not a batch, such as passing over trained rows after a resume."""
        self.last = time.monotonic()

    @contextlib.contextmanager
    def during(self, phase: str, patient: bool = False) -> Iterator[None]:
        before = self.phase, self.patient
        self.note_progress()
        self.enter(phase, patient)
        try:
            yield
        finally:
            self.note_progress()
            self.enter(*before)

    @contextlib.contextmanager
    def in_meeting(self) -> Iterator[None]:
        self.meeting = True
        try:
            yield
        finally:
            self.meeting = False

    def restart(self) -> None:
        vars(self).update(vars(Pulse(loops=self.loops)))


@functools.cache
def process_pulse() -> Pulse:
    """The one that this process's watchdog reads. Only entry points ask for it, and they pass it on."""
    return Pulse()


class BytesMoved:
    """Tells a large download, upload or load from a stall, by what this process and its children read and write."""

    def __init__(self) -> None:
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

    @staticmethod
    def _total() -> int:
        if not hasattr(process := psutil.Process(), "io_counters"):  # macOS
            return 0
        total = 0
        for each in (process, *process.children(recursive=True)):  # one that has ended counts in its parent
            with contextlib.suppress(psutil.Error):
                total += sum(each.io_counters()[2:])
        # On rank 0 a thread of torch's serves the job's store, and so moves every rank's heartbeats.
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):  # it has just ended
                if (thread / "comm").read_bytes().startswith(b"pt_tcpstore"):
                    total -= sum(int(line.split()[1]) for line in (thread / "io").read_bytes().splitlines()[:2])
        return total
