"""Meeting through the job's key-value store, which can name the ranks that did not come. A collective cannot."""

import contextlib
import itertools
import socket
import time
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from raysplit.errors import RaysplitError, name_ranks
from raysplit.health.pulse import Pulse

_watchdogs = itertools.count()


def job_store(prefix: str) -> Any:
    """The default group's store, over the group's own connection. For the training thread."""
    return dist.PrefixStore(f"raysplit/{prefix}", dist.group.WORLD.get_group_store())


def store_address(store: Any) -> tuple[str, int] | None:
    """The host and the port that a store lives at, as this rank was told them."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return (store.host, store.port) if isinstance(store, dist.TCPStore) else None


def watchdog_store() -> Any:
    """A new prefix for each watchdog, over a second connection, because calls on one connection wait for each other."""
    store = job_store("watchdog")
    if address := store_address(store):
        with _needing_rank_0(dist.get_rank(), "the watchdog"):  # clone() would silently redial a store that has gone
            socket.create_connection(address).close()
    return dist.PrefixStore(str(next(_watchdogs)), store.clone())


def meet(
    store: Any, rank: int, world: int, label: str, timeout: float, message: str = "", pulse: Pulse | None = None
) -> list[str]:
    """Waits for every rank, and returns their messages. Use each store prefix once."""
    keys = [str(other) for other in range(world)]
    deadline = time.monotonic() + timeout
    pause = 0.001
    with (pulse or Pulse()).in_meeting(), _needing_rank_0(rank, label):
        store.set(keys[rank], message)
        while not ((met := store.check(keys)) or store.check(["outcome"]) or time.monotonic() > deadline):
            time.sleep(pause)
            pause = min(0.2, pause * 1.5)
        absent = [] if met else [int(key) for key in keys if not store.check([key])]
        # The first rank to stop waiting decides for all, so that one that comes late does not go on alone.
        outcome = store.compare_set("outcome", "", absence(absent, label, timeout) if absent else "met").decode()
        messages = [value.decode() for value in store.multi_get(keys)] if outcome == "met" else None
        _part(store, rank, world - len(absent))
    if messages is None:
        raise RaysplitError(outcome)
    return messages


@contextlib.contextmanager
def _needing_rank_0(rank: int, label: str) -> Iterator[None]:
    try:
        yield
    except (dist.DistNetworkError, OSError) as error:
        raise RaysplitError(
            f"At {label}, rank {rank} found that rank 0 had ended or could not be reached. Read rank 0's log: it "
            "failed, returned early, or gave up waiting."
        ) from error


def _part(store: Any, rank: int, present: int) -> None:
    """The store lives in rank 0, which must not raise and end before the others have read why."""
    store.add("parted", 1)
    deadline = time.monotonic() + 5
    while rank == 0 and store.add("parted", 0) < present and time.monotonic() < deadline:
        time.sleep(0.005)


def absence(absent: list[int], label: str, timeout: float) -> str:
    if not absent:
        return (
            f"Every rank reached {label}, but their messages did not get through in {timeout:g} s. Check the network."
        )
    return (
        f"Waited {timeout:g} s at {label} for {name_ranks(absent)}, which never came. Every rank must get there: "
        "look for an early return, a break, or work that only some ranks do. If it is only slow, raise the timeout."
    )
