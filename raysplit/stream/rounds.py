"""What gives an epoch its rounds."""

from collections.abc import Sequence
from typing import Protocol

from raysplit.dist.meeting import Meeting
from raysplit.plan.schedule import Schedule
from raysplit.stream.source import Source
from raysplit.stream.state import Position


class Rounds(Protocol):
    """`done` is how many steps of the latest round have been yielded. Methods that take a meeting are collective."""

    sources: list[Source]

    def next(self, meeting: Meeting, step: int) -> Schedule:
        """The next round that has steps, or the last. It starts at `step`, and all of the one before was yielded."""

    def prefetch(self) -> None:
        """Starts preparing the next round's rows."""

    def position(self, meeting: Meeting, done: int) -> Position:
        """Where a resume would start, but for the epoch and the step."""

    def end(self, done: int) -> Position:
        """Ends the epoch. For a mix the result is not whole, and `position` has the rest."""

    def forecast(self, done: int, sizes: Sequence[int | None], epochs: int) -> list[float] | None:
        """The bundles left in this epoch, and then those of some of the `epochs` after it. None if that is unknown.

        `sizes` are the sources' rows, or estimates of them.
        """
