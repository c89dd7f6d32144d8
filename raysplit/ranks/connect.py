"""Opening raysplit's private gloo group, on the addresses by which the ranks really reach each other.

By itself gloo binds to whatever the host's name resolves to, which on Debian and Ubuntu is a loopback address.
"""

import ipaddress
import json
import os
import socket
import time
from concurrent.futures import wait
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from raysplit.background import in_background
from raysplit.errors import RaysplitError, name_ranks
from raysplit.health import rendezvous
from raysplit.health.pulse import Pulse

_LABEL = "opening a stream"
_CONNECT_S = 120  # once every rank has arrived, connecting takes seconds


class Route(NamedTuple):
    """A rank's way to the job's store, which every rank is known to reach."""

    own: str
    store: str


def open_group(store: Any, rank: int, world: int, timeout: float, pulse: Pulse) -> Any:
    """Collective. If any rank cannot connect, all say why."""
    mine = json.dumps(_route(store))
    posts = map(json.loads, rendezvous.meet(dist.PrefixStore("open", store), rank, world, _LABEL, timeout, mine, pulse))
    routes = [post and Route(*post) for post in posts]
    interface = os.environ.get("GLOO_SOCKET_IFNAME")
    address = None if interface else own_address(routes, rank)
    # On a thread, because gloo would wait five times its timeout for a rank that has already failed.
    own_store = dist.PrefixStore("gloo", store.clone())
    limit = min(timeout / 2, _CONNECT_S)
    group = in_background("raysplit-connect", lambda: _group(own_store, rank, world, timeout, address))
    deadline = time.monotonic() + limit
    with pulse.in_meeting():
        while not wait([group], 0.1).done and not store.check(["failed"]) and time.monotonic() < deadline:
            pass
    problem = str(group.exception() or "") if group.done() else f"no connection after {limit:g} s"
    first = bool(problem) and store.add("failed", 1) == 1
    bound = f"interface {interface}" if interface else address or socket.gethostname()
    said = json.dumps([bound, problem if first else ""])
    posts = map(
        json.loads, rendezvous.meet(dist.PrefixStore("opened", store), rank, world, _LABEL, timeout, said, pulse)
    )
    places, problems = zip(*posts, strict=True)
    if any(problems):
        raise RaysplitError(_explain(places, problems))
    return group.result()


def own_address(routes: list[Route | None], rank: int) -> str | None:
    """A rank that reaches the store over loopback is on the store's host, which the others know by its real address."""
    mine = routes[rank]
    if mine is None or not _is_loopback(mine.own):
        return mine and mine.own
    return next((route.store for route in routes if route and not _is_loopback(route.store)), mine.own)


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:").partition("%")[0]).is_loopback


def _route(store: Any) -> Route | None:
    """None for a store that is not on the network, such as a file."""
    try:
        if address := rendezvous.store_address(store):
            with socket.create_connection(address, _CONNECT_S) as connection:
                return Route(connection.getsockname()[0], connection.getpeername()[0])
    except OSError:  # the meeting that follows says what has become of the store
        pass
    return None


def _group(store: Any, rank: int, world: int, timeout: float, address: str | None) -> Any:
    if address is None:
        return dist.ProcessGroupGloo(store, rank, world, timedelta(seconds=timeout))
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
    options._timeout = timedelta(seconds=timeout)
    return dist.ProcessGroupGloo(store, rank, world, options)


def _explain(places: tuple[str, ...], problems: tuple[str, ...]) -> str:
    listed = "; ".join(
        f"{name_ranks(rank for rank, other in enumerate(places) if other == place)} on {place}"
        for place in list(dict.fromkeys(places))[:8]
    )
    rank = next(rank for rank, problem in enumerate(problems) if problem)
    return (
        f"Every rank arrived, but they could not connect to each other ({listed}). "
        "Let the nodes reach each other on all ports, or set GLOO_SOCKET_IFNAME to the interface that joins them. "
        f"Rank {rank} found: {problems[rank]}"
    )
