"""Corrects the estimate of a source's rows, as its files turn out to hold more or fewer than was expected."""

import bisect

import numpy as np

from raysplit.dist.meeting import Meeting

SAMPLE = np.dtype([("rows", np.int64), ("share", np.float64)])  # so many rows were this share of the files


class RowEstimate:
    """Holds one sample for each block of a pass that any rank has read. It is the same on every rank."""

    def __init__(self) -> None:
        self._samples: list[tuple[int, float]] = []

    def add(self, meeting: Meeting, mine: np.ndarray) -> None:
        """Collective. Takes in each rank's new samples."""
        for rows, share in meeting.gather_records(mine)[0].tolist():
            if rows > 1 and share > 0:
                bisect.insort(self._samples, (rows, share))

    def at(self, trained: int) -> int | None:
        """Returns the rows of the whole pass, going by its first `trained` rows. None before the second block.

        Blocks that have only been read do not count, so that the learning rate does not depend on timing.
        """
        known = bisect.bisect_right(self._samples, (trained, np.inf))
        if not known:
            return None
        rows, share = self._samples[known - 1]
        return max(trained, round(rows / share))
