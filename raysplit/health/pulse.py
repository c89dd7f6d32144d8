"""What the training thread is doing. It writes here, and the watchdog's thread reads."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class Pulse:
    last: float = field(default_factory=time.monotonic)
    started: bool = False  # the first batch has been seen
    step: int = 0
    phase: str = "starting"
    patient: bool = False  # the phase may be as slow as start-up
    helper: int | None = None  # the thread that the training thread is waiting for
    loops: int = 0  # epochs of streams that are under way
    meeting: bool = False  # inside one of raysplit's own collectives
    news: threading.Event = field(default_factory=threading.Event)  # wakes the watchdog, before a crash can hide it

    def beat(self, step: int | None = None) -> None:
        self.last = time.monotonic()
        self.started = True
        if step is not None:
            self.step = step
        if self.phase == "starting":
            self.enter("training", self.patient)

    def enter(self, phase: str, patient: bool) -> None:
        if (phase, patient) != (self.phase, self.patient):
            self.phase, self.patient = phase, patient
            self.news.set()

    def stir(self) -> None:
        """Progress that is not a batch, such as passing over trained rows after a resume."""
        self.last = time.monotonic()

    @contextlib.contextmanager
    def during(self, phase: str, patient: bool = False) -> Iterator[None]:
        before = self.phase, self.patient
        self.stir()
        self.enter(phase, patient)
        try:
            yield
        finally:
            self.stir()
            self.enter(*before)

    def restart(self) -> None:
        vars(self).update(vars(Pulse(loops=self.loops)))


pulse = Pulse()
