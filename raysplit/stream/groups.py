"""Groups of ranks that work on one batch together, as under tensor or sequence parallelism.

Every rank reads its own part of the data. Batches are planned for each group's leader, who then shares them.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from raysplit.core.units import Units
from raysplit.stream.comm import Comm
from raysplit.stream.transport import Round


@dataclass(frozen=True)
class Groups:
    leader_of: np.ndarray  # by rank; without groups each rank leads itself

    @cached_property
    def leaders(self) -> np.ndarray:
        """There are as many as the data-parallel size."""
        return np.unique(self.leader_of)

    def share(self, this: Round, comm: Comm, label: str, timeout: float) -> Round:
        """Collective. The round with the units that this rank's leader was dealt."""
        if len(self.leaders) == comm.world:
            return this
        leader, followers = self.leader_of[comm.rank], self.leader_of == comm.rank
        followers[comm.rank] = False
        shared = {}
        for name in ("units", "filler"):
            payload = getattr(this, name).to_bytes() if leader == comm.rank else b""
            received = comm.exchange(label, timeout, [payload if follows else b"" for follows in followers])
            shared[name] = getattr(this, name) if leader == comm.rank else Units.from_bytes(received[leader])
        return replace(this, units=shared["units"], filler=shared["filler"])
