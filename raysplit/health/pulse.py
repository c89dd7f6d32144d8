"""What the training thread is doing. It writes here, and the watchdog's thread reads."""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field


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
