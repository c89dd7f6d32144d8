"""Carrying a plan out: every rank tells the others a few numbers of its units, and then sends each to its place."""

from dataclasses import dataclass

import numpy as np

from raysplit.core.balance import Places
from raysplit.core.units import NO_UNITS, Units
from raysplit.stream.comm import Comm


@dataclass(frozen=True)
class Round:
    units: Units  # this rank's, in the order of the steps
    sizes: np.ndarray  # [step, rank]
    filler: Units
    is_last: bool
    dropped: Units = NO_UNITS  # in the last round, what `drop_last` leaves on this rank


def gather_numbers(comm: Comm, label: str, timeout: float, mine: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Collective. All ranks' entries end to end, and how many each brought. An entry is a number or a row of them."""
    parts = comm.gather_bytes(label, timeout, mine.astype(np.int64).tobytes())
    everyone = np.frombuffer(b"".join(parts), np.int64).reshape(-1, *mine.shape[1:])
    return everyone, np.array(list(map(len, parts))) // (8 * int(np.prod(mine.shape[1:])))


def carry_out(
    comm: Comm, label: str, timeout: float, units: Units, places: Places, counts: np.ndarray
) -> tuple[Units, Units, int]:
    """Collective. This rank's units in the order of their steps, those of its own that wait, and how many it sent."""
    owners = np.repeat(np.arange(comm.world), counts)
    steps, ranks = places.step[owners == comm.rank], places.rank[owners == comm.rank]
    leaving, moving = (steps >= 0) & (ranks != comm.rank), (places.step >= 0) & (places.rank != owners)
    arrivals = []
    if moving.any():
        payloads = [b""] * comm.world
        for target in np.unique(ranks[leaving]).tolist():
            payloads[target] = units.take(np.flatnonzero(leaving & (ranks == target)), may_share=True).to_bytes()
        arrivals = comm.exchange(label, timeout, payloads)
    with comm.fail_together(label, timeout):
        # The units that came follow this rank's own, in the order in which the plan lists them.
        held = Units.concat([units, *(Units.from_bytes(payload) for payload in arrivals if payload)])
        when = np.concatenate([np.where(leaving, -1, steps), places.step[moving & (places.rank == comm.rank)]])
        mine = held.take(np.argsort(when, kind="stable")[(when < 0).sum() :], may_share=True)
    return mine, units.take(np.flatnonzero(steps < 0), may_share=True).copy(), int(leaving.sum())
