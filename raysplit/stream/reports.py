"""What the ranks tell each other about a source, each time that they meet to read it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raysplit.plan.order import Frontier


class Report(NamedTuple):
    """One rank's report. Each field is a whole number, so that it can be gathered."""

    is_ready: int = 0  # the rows that were asked for have been prepared
    has_prepared_all: int = 0
    has_pulled_all: int = 0
    pulled: int = 0  # rows from its shard, in this read
    used: int = 0  # how many of those have been prepared
    row_bytes: int = 1
    lacking: int = 0  # rows that its shuffle buffer is short of
    set_aside: int = 0  # tables with rows that may have been trained before a resume
    read_pass: int = 0  # where its next row will stand
    read_place: int = 0
    prepared_pass: int = 0  # where its first row stands that has not been prepared
    prepared_place: int = 0
    has_moved: int = 0  # after a resume, a row that was not trained stands at a position that was
    is_irregular: int = 0  # a block did not have the size that it should
    notes: int = 0  # on the rows that it has just prepared
    pool_units: int = 0  # what batches count of the rows that it holds
    pool_rows: int = 0
    pool_bytes: int = 0


_FIELDS = np.dtype([(name, np.int64) for name in Report._fields])


class Reports:
    """All ranks' reports on one source."""

    def __init__(self, values: np.ndarray | Sequence[Report]) -> None:
        """`values` has a row for each rank."""
        self.by_rank = np.array(values, np.int64, order="C").view(_FIELDS)[:, 0].view(np.recarray)

    @property
    def pulled(self) -> int:
        return int(self.by_rank.pulled.sum())

    @property
    def used(self) -> int:
        return int(self.by_rank.used.sum())

    @property
    def is_over(self) -> bool:
        """Whether every rank has prepared the last of its rows."""
        return bool(self.by_rank.has_prepared_all.all())

    @property
    def has_first_block(self) -> bool:
        """Whether the read has given its first block, which goes to rank 0, or has none."""
        return bool(self.by_rank.pulled[0] or self.by_rank.has_pulled_all[0])

    @property
    def read_to(self) -> Frontier:
        """The point up to which every row has been pulled."""
        return _earliest(self.by_rank.read_pass, self.by_rank.read_place)

    @property
    def prepared_to(self) -> Frontier:
        """The point up to which every row has been prepared."""
        return _earliest(self.by_rank.prepared_pass, self.by_rank.prepared_place)


def _earliest(passes: np.ndarray, places: np.ndarray) -> Frontier:
    of_pass = passes.min()
    return Frontier(int(of_pass), int(places[passes == of_pass].min()))
