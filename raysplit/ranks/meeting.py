"""What the ranks do together at one place in the code."""

from __future__ import annotations

import contextlib
import json
import time
import traceback
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Protocol, TypeVar

import numpy as np

from raysplit.background import in_background
from raysplit.errors import BadRowError, InputError, RaysplitError, name_ranks
from raysplit.health.pulse import Pulse
from raysplit.health.traffic import BytesMoved

T = TypeVar("T")

POLL_S = 0.5  # how often waiting ranks meet, and so how soon they learn that one has failed
_WIDTH = 24  # every header has one size, so that ranks in different places still complete the call and find out
_MOST_PADDING = 4 << 20  # bytes, in one gather
_KINDS = (BadRowError, InputError, RaysplitError)  # of the errors that all ranks raise, the narrowest first


class Group(Protocol):
    """The two collectives that all others are made of. `Comm` has them."""

    rank: int
    world: int
    pulse: Pulse
    waited_s: float

    def all_gather(self, meeting: Meeting, mine: np.ndarray) -> np.ndarray: ...

    def all_to_all(self, meeting: Meeting, payloads: Sequence[bytes]) -> list[bytes]: ...


@dataclass(frozen=True)
class Meeting:
    """Every method is collective. Errors name the place by its `label`, and no wait outlasts `timeout` seconds."""

    comm: Group
    label: str
    timeout: float

    @property
    def rank(self) -> int:
        return self.comm.rank

    @property
    def world(self) -> int:
        return self.comm.world

    def at(self, label: str) -> Meeting:
        return replace(self, label=label)

    def gather(self, values: Sequence[int] = (), error: BaseException | None = None) -> np.ndarray:
        """Every rank's `values`, a row each. If any rank brings an `error`, all raise it."""
        if self.world == 1:
            if error is not None:
                raise error
            return np.array([values], np.int64)
        if len(values) > _WIDTH - 2:  # the first call finds out whether all ranks are here, and bring as many
            self.at(f"{self.label} ({len(values)} values)").gather(error=error)
            return self.comm.all_gather(self, np.array(values, np.int64))
        mine = np.zeros(_WIDTH, np.int64)
        mine[: 2 + len(values)] = zlib.crc32(self.label.encode()), error is not None, *values
        headers = self.comm.all_gather(self, mine)
        if headers[:, 1].any() or (headers[:, 0] != headers[0, 0]).any():
            account = json.dumps({"label": self.label, **_describe(error)}).encode()
            raise _shared_error(list(map(json.loads, self.comm.all_to_all(self, [account] * self.world)))) from error
        return headers[:, 2 : 2 + len(values)]

    def gather_bytes(self, payload: bytes) -> list[bytes]:
        if self.world == 1:
            return [payload]
        sizes = self.gather([len(payload)])[:, 0]
        if not sizes.any():
            return [b""] * self.world
        if sizes.max() * self.world - sizes.sum() > _MOST_PADDING:
            return self._gather_evenly(payload, sizes)
        return self._gather_padded(payload, sizes)

    def _gather_evenly(self, payload: bytes, sizes: np.ndarray) -> list[bytes]:
        """A gather pads every rank's part to the longest. So the few ranks that have much first share it out."""
        starts = np.append(0, np.cumsum(sizes))
        shares = np.arange(self.world + 1) * starts[-1] // self.world
        cuts = (shares - starts[self.rank]).clip(0, len(payload)).tolist()
        share = b"".join(self.comm.all_to_all(self, [payload[start:stop] for start, stop in pairwise(cuts)]))
        whole = b"".join(self._gather_padded(share, np.diff(shares)))
        return [whole[start:stop] for start, stop in pairwise(starts.tolist())]

    def _gather_padded(self, payload: bytes, sizes: np.ndarray) -> list[bytes]:
        mine = np.zeros(sizes.max(), np.uint8)
        mine[: len(payload)] = np.frombuffer(payload, np.uint8)
        return [row[:size].tobytes() for row, size in zip(self.comm.all_gather(self, mine), sizes, strict=True)]

    def gather_json(self, value: Any) -> list[Any]:
        return list(map(json.loads, self.gather_bytes(json.dumps(value).encode())))

    def gather_records(self, mine: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """All ranks' arrays end to end, and how many entries each brought."""
        parts = self.gather_bytes(mine.tobytes())
        return np.frombuffer(bytearray().join(parts), mine.dtype), np.array(list(map(len, parts))) // mine.itemsize

    def exchange(self, payloads: Sequence[bytes]) -> list[bytes]:
        """Sends `payloads[r]` to rank r, and returns what each rank sent here. Call it right after another method."""
        return list(payloads) if self.world == 1 else self.comm.all_to_all(self, payloads)

    @contextlib.contextmanager
    def fail_together(self) -> Iterator[None]:
        """Runs local work. If it fails on any rank, it fails on all."""
        try:
            yield
        except Exception as error:
            self.gather(error=error)
        else:
            self.gather()

    def transfer(self, work: Callable[[], T]) -> T:
        """Runs a download or an upload on each rank. It may take any time, as long as some rank is moving bytes."""
        with self.comm.pulse.during(self.label, patient=True):
            return self._follow(in_background("raysplit-transfer", work))

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """As `transfer`, for work that must stay on this thread. Inside, it may use any group but this one."""
        job: Future[None] = Future()
        with self.comm.pulse.during(self.label, patient=True):
            following = in_background("raysplit-following", lambda: self._follow(job))
            try:
                yield
            except Exception as error:
                job.set_exception(error)
            else:
                job.set_result(None)
            following.result()

    def _follow(self, job: Future[T]) -> T:
        moved = BytesMoved()
        since = time.monotonic()
        while True:
            done = bool(wait([job], POLL_S).done)
            mine = [done, not done and moved.grew(), time.monotonic() - since > self.timeout]
            ended, moving, overdue = self.gather(mine, job.exception() if done else None).T
            if ended.all():
                return job.result()
            if moving.any():
                since = time.monotonic()
                self.comm.pulse.note_progress()
            elif overdue.any():
                raise RaysplitError(
                    f"While {self.label}, {name_ranks(np.flatnonzero(ended == 0).tolist())} moved no data for "
                    f"{self.timeout:g} s. Check the storage and the way to it."
                )


def _describe(error: BaseException | None) -> dict[str, Any]:
    if error is None:
        return {}
    if isinstance(error, RaysplitError):
        return {"error": str(error), "kind": next(n for n, kind in enumerate(_KINDS) if isinstance(error, kind))}
    trace = "".join(traceback.format_exception(error))
    return {"error": f"{type(error).__name__}: {error}\n\n{trace}", "kind": _KINDS.index(RaysplitError)}


def _shared_error(accounts: list[dict[str, Any]]) -> RaysplitError:
    if failed := [rank for rank, account in enumerate(accounts) if "error" in account]:
        first = accounts[failed[0]]
        kind = _KINDS[first["kind"]]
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
