"""raysplit's private gloo group, with a deadline on every wait."""

import atexit
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from raysplit.errors import RaysplitError
from raysplit.health import rendezvous
from raysplit.health.pulse import Pulse, process_pulse
from raysplit.ranks.connect import open_group
from raysplit.ranks.meeting import POLL_S, Meeting

DEFAULT_TIMEOUT_S = 1800.0


class Comm:
    """Call from the training thread only, so that these collectives never interleave with NCCL's."""

    def __init__(
        self,
        store: Any = None,
        rank: int = 0,
        world: int = 1,
        timeout: float = DEFAULT_TIMEOUT_S,
        pulse: Pulse | None = None,
    ) -> None:
        self.pulse = pulse or Pulse()  # where this rank's training thread tells the watchdog what it is doing
        self.rank = rank
        self.world = world
        self.waited_s = 0.0  # for the other ranks, in all
        self._store = store
        self._calls = 0
        self._broken: str | None = None
        self._is_idle = True  # every collective has completed
        self._group: Any = open_group(store, rank, world, timeout, self.pulse) if world > 1 else None

    def at(self, label: str, timeout: float) -> Meeting:
        return Meeting(self, label, timeout)

    def all_gather(self, meeting: Meeting, mine: np.ndarray) -> np.ndarray:
        everyone = np.empty((self.world, len(mine)), mine.dtype)
        self._wait(meeting, "allgather", list(torch.from_numpy(everyone)), torch.from_numpy(mine))
        return everyone

    def all_to_all(self, meeting: Meeting, payloads: Sequence[bytes]) -> list[bytes]:
        sending = torch.tensor([len(payload) for payload in payloads])
        coming = torch.empty_like(sending)
        self._wait(meeting, "alltoall_base", coming, sending, [], [])
        sent = torch.from_numpy(np.frombuffer(bytearray().join(payloads), np.uint8))
        received = torch.empty(int(coming.sum()), dtype=torch.uint8)
        self._wait(meeting, "alltoall_base", received, sent, coming.tolist(), sending.tolist())
        return [part.numpy().tobytes() for part in received.split(coming.tolist())]

    def _wait(self, meeting: Meeting, collective: str, *arguments: Any) -> None:
        if self._broken:
            raise RaysplitError(f"The ranks can no longer talk, after an earlier failure: {self._broken}")
        self._calls += 1
        self._is_idle = False
        # gloo's own deadline comes later, so that there is time to find out who is missing.
        work = getattr(self._group, collective)(*arguments, timeout=timedelta(seconds=meeting.timeout + 10))
        began = time.monotonic()
        self.pulse.meeting = True
        try:
            while not _completes(work):
                self._store.set(f"arrived/{self.rank}", str(self._calls))
                if time.monotonic() > began + meeting.timeout + POLL_S:
                    self._broken = rendezvous.absence(self._absentees(), meeting.label, meeting.timeout)
                    break
            else:
                work.wait()
                self._is_idle = True
        except RuntimeError as error:
            self._broken = (
                f"Another rank left or died while rank {self.rank} was at {meeting.label}. Look for its error above. "
                f"If none is there, it was killed, perhaps for memory. ({error})"
            )
        finally:
            self.pulse.meeting = False
            self.waited_s += time.monotonic() - began
        if self._broken:
            raise RaysplitError(self._broken)

    def close(self) -> None:
        """Ends gloo's threads, unless that would wait for another rank. They free tensors, and need Python for it."""
        if self._is_idle:
            self._broken = "the process is ending"
            self._group = None

    def _absentees(self) -> list[int]:
        keys = {rank: f"arrived/{rank}" for rank in range(self.world)}
        return [r for r, key in keys.items() if not self._store.check([key]) or int(self._store.get(key)) < self._calls]


def _completes(work: Any) -> bool:
    """Waits a short while, so that signals are handled and a long wait can be recorded."""
    try:
        return work.wait(timedelta(seconds=POLL_S))
    except RuntimeError:
        return work.is_completed()


_shared: tuple[Any, Comm] | None = None


@atexit.register
def _close_shared() -> None:
    if _shared:
        _shared[1].close()


def shared_comm(timeout: float) -> Comm:
    """This process's group, made at its first use. With no process group it is a world of one."""
    global _shared
    if not dist.is_initialized():
        return Comm(pulse=process_pulse())
    if _shared is None or _shared[0] is not dist.group.WORLD:
        comm = Comm(rendezvous.job_store("comm"), dist.get_rank(), dist.get_world_size(), timeout, process_pulse())
        _shared = dist.group.WORLD, comm
    return _shared[1]
