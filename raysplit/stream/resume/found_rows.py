"""Whether the rows that were trained before a resume turn up again.

If most do not, their values have changed, as with a random step in Ray Data. They would then pass for new rows, and be
trained twice. So a resumed source reads ahead, and trains nothing, until it has seen enough of them.
"""

from typing import NamedTuple

from raysplit.errors import InputError

_FEW = 8  # missing rows, which are taken for edits however few have been trained
_ENOUGH = 32  # rows, for a share of them to mean something
MOST_HELD_BYTES = 16 << 20  # on a rank, while it reads ahead


class FoundRows(NamedTuple):
    """The counts of one pass, over all ranks."""

    recorded: int  # before the resume
    found: int  # of those
    read: int
    rows: int | None  # in the pass, if that is known
    is_shuffled: bool

    @property
    def _by_chance(self) -> float:
        """The recorded rows that a random order would have given by now."""
        return self.read * self.recorded / max(self.rows, self.read, 1) if self.rows else 0

    @property
    def is_short(self) -> bool:
        """Whether most have not come."""
        return 2 * self.found < self.recorded and self.recorded - self.found >= _FEW

    @property
    def is_convincing(self) -> bool:
        """Whether most have come, or are coming at the rate that they should."""
        expected = self._by_chance if self.is_shuffled else min(self.read, self.recorded)
        is_on_course = self.found >= _ENOUGH and self.found > 0.75 * expected
        return is_on_course or not self.is_short

    @property
    def is_far_behind(self) -> bool:
        """Whether too few have come for any order of the rows that is to be expected."""
        if not self.is_shuffled and not self.found:
            return True
        return self._by_chance >= _ENOUGH and self.found < self._by_chance / 2

    def error(self, source: str, id_column: str | None) -> InputError:
        if id_column:
            fix = f"The values of id_column {id_column!r} must be the same on every read."
        else:
            fix = (
                "If a step in Ray Data changes the rows at random, move it to a transform or the collator, or start "
                "the run again with id_column. If a filter has changed, change it back."
            )
        return InputError(
            f"Only {self.found:,} of the {self.recorded:,} rows that were trained before the resume are among the "
            f"{self.read:,} that {source} has given, so they would be trained twice. {fix} If the data "
            "is meant to be new, start its epoch again with ignore_data_skip=True, or in a torch loop load no state."
        )
