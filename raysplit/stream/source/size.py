"""How many rows a pass over a source has, and whom to trust for that number."""

import bisect

import numpy as np

from raysplit.cluster.facts import ShardFacts
from raysplit.ranks.meeting import Meeting

SAMPLE = np.dtype([("rows", np.int64), ("share", np.float64)])  # so many rows were this share of the files


class SourceSize:
    """It is the same on every rank. A pass that was read comes first, then metadata, the user, and an estimate."""

    def __init__(self, facts: ShardFacts, users_rows: int | None, counted: int | None = None) -> None:
        self.counted = counted  # in the latest pass that was read to its end
        self.pulled = 0  # by all ranks in the latest read of the shard, with those before its start
        self.at_the_start = facts.rows or users_rows or facts.estimate
        self.is_exact = facts.rows is not None  # already at the start
        self.corrects_itself = facts.has_shares and not users_rows  # as its files are read
        self.needs_samples = self.corrects_itself and bool(facts.estimate) and not facts.rows
        self._samples: list[tuple[int, float]] = []  # one for each block of the first pass

    @property
    def expected(self) -> int | None:
        return self.counted or self.at_the_start

    def add_samples(self, meeting: Meeting, mine: np.ndarray) -> None:
        """Collective. Takes in each rank's new ones."""
        for rows, share in meeting.gather_records(mine)[0].tolist():
            if rows > 1 and share > 0:
                bisect.insort(self._samples, (rows, share))

    def estimate(self, trained: int) -> int | None:
        """Returns the rows of the whole pass, going by its first `trained` rows. None before the second block.

        Blocks that have only been read do not count, so that the learning rate does not depend on timing.
        """
        known = bisect.bisect_right(self._samples, (trained, np.inf))
        if not known:
            return None
        rows, share = self._samples[known - 1]
        return max(trained, round(rows / share))
