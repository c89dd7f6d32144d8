"""What a source asks about the rows that were trained before it was opened. In a fresh run there are none.

`resumed.py` has the answers after a resume. Nothing else in the way of a row needs to know which kind of run it is in.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

import pyarrow as pa

from raysplit.arrow.columns import EMPTY
from raysplit.cluster.facts import ShardFacts
from raysplit.errors import name_source
from raysplit.health.logs import logger
from raysplit.plan.items import NO_ITEMS
from raysplit.ranks.meeting import Meeting
from raysplit.stream.position import BlockStart
from raysplit.stream.reports import Report, Reports
from raysplit.stream.resume.done import MaybeDone
from raysplit.stream.resume.trained import AddKeys, MarkedRead, Trained
from raysplit.stream.transform import Made


class Sorted(NamedTuple):
    """Rows that a rank has just pulled."""

    fresh: list[pa.Table]  # to be prepared, with their keys
    set_aside: Sequence[MaybeDone] = ()  # until the ranks have settled whether they were trained
    skipped: int = 0  # rows that are done for certain
    has_moved: bool = False  # a row that was not trained stands at a position that was


class CatchUp:
    """That of a fresh run, which lets every row through.

    For each read, every rank calls these on the training thread: `begin_read`; then `check` and `settle`, each time
    that the ranks' reports have been gathered; and `end_read`. The thread that prepares rows calls only `sort_out`,
    which changes nothing. Its result comes back to the training thread, which hands it to `take_in`.
    """

    stored_rows = Made(EMPTY, NO_ITEMS)  # this rank's of those that had been prepared, and cannot be read again
    begun_keys: Container[int] = ()  # of the rows that were trained in part
    has_given_rows = False  # the source, before it was opened
    has_other_rows = False  # than it had then
    is_in_doubt = False  # the trained rows may have come back changed, so no row may be trained yet
    rows_to_skip = 0  # that each rank should pull next, on top of those that it is to prepare

    def __init__(self, name: str, facts: ShardFacts, trained: Trained, has_positions: bool, rank: int) -> None:
        self._source = name_source(name)
        self._trained = trained
        self._warns = rank == 0 and facts.is_repeatable
        self.is_in_order = has_positions  # its rows have positions, and as far as can be seen the same ones as before

    def lose_order(self, why: str | None = None) -> None:
        """From now on only keys say which rows are done."""
        if self.is_in_order and self._warns:
            why = why or "does not come in the order that it had before the resume"
            said = "%s %s, so this epoch's updates cannot be repeated. No row is lost or trained twice."
            logger.warning(said, self._source[0].upper() + self._source[1:], why)
        self.is_in_order = False
        self._trained.forget_positions()

    def begin_read(self, meeting: Meeting, of_pass: int, block_rows: int | None) -> tuple[BlockStart, int]:
        """Collective. Returns where a read of the shard is to start, and how many rows of this pass are done."""
        return BlockStart(), 0

    def begin_all_passes(self, meeting: Meeting) -> None:
        """Collective, in place of `begin_read`, for a read that goes through pass after pass."""

    def sort_out(self, pulled: Sequence[pa.Table], add_keys: AddKeys) -> Sorted:
        return Sorted([add_keys(table) for table in pulled if len(table)])

    def take_in(self, rows: Sorted, report: Report) -> Report:
        """Keeps the rows that were set aside. Returns this rank's report with what they hold up."""
        return report

    def check(self, meeting: Meeting, reports: Reports, read: MarkedRead, is_regular: bool) -> None:
        """Collective. Checks that a shard's rows come as they should."""
        if not is_regular:
            self.lose_order("does not come in equal blocks, dealt to the ranks in turn")

    def settle(self, meeting: Meeting, reports: Reports, rows_in_a_pass: int | None) -> int:
        """Collective. Decides which rows that were set aside had been trained, and returns this rank's number.

        It raises on all ranks if most trained rows have not turned up.
        """
        return 0

    @property
    def unsettled(self) -> int:
        """This rank's tables that are set aside and still in question."""
        return 0

    def take_back(self) -> list[pa.Table]:
        """Returns the rows that were set aside and have turned out not to be done."""
        return []

    def end_read(self, of_pass: int) -> int:
        """Returns how many trained rows have never turned up."""
        return 0

    def close_before(self, first_open_pass: int) -> None:
        """Forgets the passes that have no rows left."""

    def unconfirmed_passes(self) -> Container[int]:
        """Until all their trained rows have turned up, their stored positions may be those of other files."""
        return ()
