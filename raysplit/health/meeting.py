"""Meeting through the job's key-value store, which can name the ranks that did not come. A collective cannot."""

import time
from typing import Any

import torch.distributed as dist

from raysplit.core.errors import RaysplitError, name_ranks
from raysplit.health.pulse import pulse


def job_store(prefix: str) -> Any:
    """A connection of its own to the default group's store: calls on one connection wait for each other."""
    return dist.PrefixStore(f"raysplit/{prefix}", dist.group.WORLD.get_group_store().clone())


def meet(store: Any, rank: int, world: int, label: str, timeout: float, message: str = "") -> list[str]:
    """Waits for every rank, and returns their messages. Use each store prefix once."""
    keys = [str(other) for other in range(world)]
    deadline, pause = time.monotonic() + timeout, 0.001
    pulse.meeting = True
    try:
        store.set(keys[rank], message)
        while not store.check(keys):
            if time.monotonic() > deadline or store.check(["overdue"]):
                store.set("overdue", "")
                absent = [int(key) for key in keys if not store.check([key])]
                _part(store, rank, world - len(absent))
                raise RaysplitError(absence(absent, label, timeout))
            time.sleep(pause)
            pause = min(0.2, pause * 1.5)
        messages = [value.decode() for value in store.multi_get(keys)]
        _part(store, rank, world)
        return messages
    finally:
        pulse.meeting = False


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
