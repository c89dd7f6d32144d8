"""Groups of ranks that work on one batch together, as under tensor or sequence parallelism.

Every rank reads its own part of the data. A batch is planned for a group, and its rows are sent to every member.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Groups:
    leader_of: np.ndarray  # by rank: the first of its group. Without groups each rank leads itself

    @cached_property
    def leaders(self) -> np.ndarray:
        """There are as many as the data-parallel size."""
        return np.unique(self.leader_of)

    @cached_property
    def dp_rank_of(self) -> np.ndarray:
        """By rank: the number of its group."""
        return np.searchsorted(self.leaders, self.leader_of)

    @property
    def world(self) -> int:
        return len(self.leader_of)

    @property
    def width(self) -> int:
        return len(self.leaders)
