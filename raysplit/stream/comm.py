"""raysplit's collectives: one private gloo group, a deadline on every wait, and errors that reach every rank."""

import contextlib
import json
import time
import traceback
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from raysplit.core.background import in_background
from raysplit.core.errors import InputError, RaysplitError, name_ranks
from raysplit.health import meeting
from raysplit.health.pulse import BytesMoved, Pulse, process_pulse
from raysplit.stream.connect import open_group

T = TypeVar("T")

_WIDTH = 16  # every header has one size, so that ranks in different places still complete the call and find out
_SLOW_S = 0.5


class Comm:
    """Call from the training thread only, so that these collectives never interleave with NCCL's."""

    def __init__(
        self, store: Any = None, rank: int = 0, world: int = 1, timeout: float = 1800, pulse: Pulse | None = None
    ) -> None:
        self.pulse = pulse or Pulse()  # where this rank's training thread tells the watchdog what it is doing
        self.rank, self.world = rank, world
        self._store = store
        self._calls = 0
        self._broken: str | None = None
        if world > 1:
            self._group = open_group(store, rank, world, timeout, self.pulse)

    def gather(
        self, label: str, timeout: float, values: Sequence[int] = (), error: BaseException | None = None
    ) -> np.ndarray:
        """Every rank's `values`, a row each. If any rank brings an `error`, all raise it."""
        if self.world == 1:
            if error is not None:
                raise error
            return np.array([values], np.int64)
        if len(values) > _WIDTH - 2:  # the first call finds out whether all ranks are here, and bring as many
            self.gather(f"{label} ({len(values)} values)", timeout, error=error)
            return self._all_gather(label, timeout, np.array(values, np.int64))
        mine = np.zeros(_WIDTH, np.int64)
        mine[: 2 + len(values)] = zlib.crc32(label.encode()), error is not None, *values
        headers = self._all_gather(label, timeout, mine)
        if headers[:, 1].any() or (headers[:, 0] != headers[0, 0]).any():
            account = json.dumps({"label": label, **_describe(error)}).encode()
            raise _shared_error(list(map(json.loads, self._swap(label, timeout, [account] * self.world)))) from error
        return headers[:, 2 : 2 + len(values)]

    @contextlib.contextmanager
    def fail_together(self, label: str, timeout: float) -> Iterator[None]:
        """Runs local work. If it fails on any rank, it fails on all."""
        try:
            yield
        except Exception as error:
            self.gather(label, timeout, error=error)
        else:
            self.gather(label, timeout)

    def transfer(self, label: str, timeout: float, work: Callable[[], T]) -> T:
        """Runs a download or an upload on each rank. It may take any time, as long as some rank is moving bytes."""
        with self.pulse.during(label, patient=True):
            return self._follow(label, timeout, in_background("raysplit-transfer", work))

    @contextlib.contextmanager
    def working(self, label: str, timeout: float) -> Iterator[None]:
        """As `transfer`, for work that must stay on this thread. Inside, it may use any group but this one."""
        job: Future[None] = Future()
        with self.pulse.during(label, patient=True):
            following = in_background("raysplit-following", lambda: self._follow(label, timeout, job))
            try:
                yield
            except Exception as error:
                job.set_exception(error)
            else:
                job.set_result(None)
            following.result()

    def _follow(self, label: str, timeout: float, job: Future[T]) -> T:
        moved, since = BytesMoved(), time.monotonic()
        while True:
            done = bool(wait([job], _SLOW_S).done)
            mine = [done, not done and moved.grew(), time.monotonic() - since > timeout]
            ended, moving, overdue = self.gather(label, timeout, mine, job.exception() if done else None).T
            if ended.all():
                return job.result()
            if moving.any():
                since = time.monotonic()
                self.pulse.stir()
            elif overdue.any():
                raise RaysplitError(
                    f"While {label}, {name_ranks(np.flatnonzero(ended == 0).tolist())} moved no data for "
                    f"{timeout:g} s. Check the storage and the way to it."
                )

    def exchange(self, label: str, timeout: float, payloads: Sequence[bytes]) -> list[bytes]:
        """Sends `payloads[r]` to rank r, and returns what each rank sent here."""
        if self.world == 1:
            return list(payloads)
        self.gather(label, timeout)
        return self._swap(label, timeout, payloads)

    def gather_bytes(self, label: str, timeout: float, payload: bytes) -> list[bytes]:
        if self.world == 1:
            return [payload]
        sizes = self.gather(label, timeout, [len(payload)])[:, 0]
        if not sizes.any():
            return [b""] * self.world
        mine = np.zeros(sizes.max(), np.uint8)
        mine[: len(payload)] = np.frombuffer(payload, np.uint8)
        return [row[:size].tobytes() for row, size in zip(self._all_gather(label, timeout, mine), sizes, strict=True)]

    def _all_gather(self, label: str, timeout: float, mine: np.ndarray) -> np.ndarray:
        everyone = np.empty((self.world, len(mine)), mine.dtype)
        self._wait(label, timeout, self._group.allgather, list(torch.from_numpy(everyone)), torch.from_numpy(mine))
        return everyone

    def gather_json(self, label: str, timeout: float, value: Any) -> list[Any]:
        return list(map(json.loads, self.gather_bytes(label, timeout, json.dumps(value).encode())))

    def _swap(self, label: str, timeout: float, payloads: Sequence[bytes]) -> list[bytes]:
        sending = torch.tensor([len(payload) for payload in payloads])
        coming = torch.empty_like(sending)
        self._wait(label, timeout, self._group.alltoall_base, coming, sending, [], [])
        sent = torch.from_numpy(np.frombuffer(bytearray().join(payloads), np.uint8))
        received = torch.empty(int(coming.sum()), dtype=torch.uint8)
        self._wait(label, timeout, self._group.alltoall_base, received, sent, coming.tolist(), sending.tolist())
        return [part.numpy().tobytes() for part in received.split(coming.tolist())]

    def _wait(self, label: str, timeout: float, collective: Any, *arguments: Any) -> None:
        if self._broken:
            raise RaysplitError(f"The ranks can no longer talk, after an earlier failure: {self._broken}")
        self._calls += 1
        # gloo's own deadline comes later, so that there is time to find out who is missing.
        work = collective(*arguments, timeout=timedelta(seconds=timeout + 10))
        deadline = time.monotonic() + timeout
        self.pulse.meeting = True
        try:
            while not _completes(work):
                self._store.set(f"arrived/{self.rank}", str(self._calls))
                if time.monotonic() > deadline + _SLOW_S:
                    self._broken = self._absentees(label, timeout)
                    break
            else:
                work.wait()
        except RuntimeError as error:
            self._broken = (
                f"Another rank left or died while rank {self.rank} was at {label}. Look for its error above. "
                f"If none is there, it was killed, perhaps for memory. ({error})"
            )
        finally:
            self.pulse.meeting = False
        if self._broken:
            raise RaysplitError(self._broken)

    def _absentees(self, label: str, timeout: float) -> str:
        keys = {rank: f"arrived/{rank}" for rank in range(self.world)}
        absent = [
            r for r, key in keys.items() if not self._store.check([key]) or int(self._store.get(key)) < self._calls
        ]
        return meeting.absence(absent, label, timeout)


def _completes(work: Any) -> bool:
    """Waits a short while, so that signals are handled and a long wait can be recorded."""
    try:
        return work.wait(timedelta(seconds=_SLOW_S))
    except RuntimeError:
        return work.is_completed()


def _describe(error: BaseException | None) -> dict[str, Any]:
    if error is None:
        return {}
    if isinstance(error, RaysplitError):
        return {"error": str(error), "input": isinstance(error, InputError)}
    trace = "".join(traceback.format_exception(error))
    return {"error": f"{type(error).__name__}: {error}\n\n{trace}", "input": False}


def _shared_error(accounts: list[dict[str, Any]]) -> RaysplitError:
    if failed := [rank for rank, account in enumerate(accounts) if "error" in account]:
        first = accounts[failed[0]]
        kind = InputError if first["input"] else RaysplitError
        others = f" Other failures: {name_ranks(failed[1:])}." if 1 < len(failed) < len(accounts) else ""
        if len(failed) == len(accounts) and all(account["error"] == first["error"] for account in accounts):
            return kind(first["error"])
        return kind(f"On rank {failed[0]}, at {first['label']}: {first['error']}{others}")
    places: dict[str, list[int]] = {}
    for rank, account in enumerate(accounts):
        places.setdefault(account["label"], []).append(rank)
    where = "; ".join(f"{name_ranks(ranks)} at {label}" for label, ranks in places.items())
    return RaysplitError(
        f"The ranks are in different places: {where}. Every rank must iterate, break and call state_dict() at the "
        "same steps. Look for one of these under `if rank == 0`."
    )


_shared: tuple[Any, Comm] | None = None


def shared_comm(timeout: float) -> Comm:
    """This process's group, made at its first use. With no process group it is a world of one."""
    global _shared
    if not dist.is_initialized():
        return Comm(pulse=process_pulse())
    if _shared is None or _shared[0] is not dist.group.WORLD:
        comm = Comm(meeting.job_store("comm"), dist.get_rank(), dist.get_world_size(), timeout, process_pulse())
        _shared = dist.group.WORLD, comm
    return _shared[1]
