"""What the scheduler asks of a way to plan. There are three, and a stream chooses one when it opens its sources.

`by_items.py` has the two in which the ranks gather a few numbers for every row. In `by_count.py` they gather only
how many rows each has, which is nearly twice as fast where rows need no other work.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from raysplit.plan.backlog import Backlog
from raysplit.plan.order import Frontier
from raysplit.plan.schedule import Schedule
from raysplit.ranks.meeting import Meeting
from raysplit.stream.position import StoredPlan
from raysplit.stream.schedule.reading import Wanted
from raysplit.stream.source.source import Source

ReadMore = Callable[[Backlog, Sequence[int]], Backlog]  # collective. Reads the sources with these numbers


class Round(Protocol):
    """Some whole updates that have been planned together."""

    @property
    def schedule(self) -> Schedule: ...

    def after(self, backlog: Backlog, steps: int) -> Backlog:
        """Returns the backlog as it is once so many of the round's steps have been trained."""

    def longest_in_update(self, steps: int) -> int:
        """Returns the length of the longest row of the update that is under way after so many steps."""


class Attempt(NamedTuple):
    backlog: Backlog
    round: Round | None  # None if more must be read first
    short: int = 0  # the source that must


class Planning(Protocol):
    is_repeatable: bool  # a plan is the same whenever it is made, and on any number of ranks

    def wanted(self, backlog: Backlog, short: Sequence[int]) -> Wanted:
        """Returns what to read next. The sources that are `short` must be among it."""

    def take_in(self, backlog: Backlog, meeting: Meeting, before: Mapping[Source, Frontier]) -> Backlog:
        """Collective. Adds the rows that have come from these sources since they stood at these points."""

    def plan(self, backlog: Backlog, meeting: Meeting, step: int) -> Attempt:
        """Collective. Plans the round that starts at this step, if enough has been read."""

    def worth_storing(self, backlog: Backlog) -> Backlog | None:
        """Returns the backlog with the bundles that a resume could go on with, or None if there are none."""

    def take_up(self, backlog: Backlog, stored: StoredPlan, read_more: ReadMore) -> Backlog:
        """Collective. Goes on with the stored bundles, if their rows are found as they were."""

    def size_of(self, source: Source, backlog: Backlog, expected: int | None) -> int | None:
        """Returns the number of the source's rows that the forecast is to go by."""
