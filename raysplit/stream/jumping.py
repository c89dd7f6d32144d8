"""Starting a resumed pass in the middle, while its files are unchanged. And saying how far a full read has got."""

import time
from collections.abc import Container, Mapping
from dataclasses import replace

import numpy as np

from raysplit.dist.meeting import Meeting
from raysplit.errors import RaysplitError
from raysplit.health.logs import logger
from raysplit.stream.accounts import done_at_the_start
from raysplit.stream.numbering import NumberedRows
from raysplit.stream.reader import SMALL_BYTES, Reader
from raysplit.stream.state import Jump, PassRecord

NO_JUMP = Jump(0, 0, 0, "")
TELLING_S = 15.0
NOT_AS_BEFORE = (
    "The files look as they did at the checkpoint, and yet their rows come in another order. Put the old files back. "
    "Or shuffle them with another seed, and the resume will go by the rows themselves."
)


class Jumps:
    """Finds the rows of one source from which its passes could be read again."""

    def __init__(self, signature: str | None, records: Mapping[int, PassRecord], may_be_kept: bool) -> None:
        """A source that `may_be_kept` in memory if it is small has to be read whole for that."""
        self._signature, self._may_be_kept = signature, may_be_kept
        stored = {number: Jump(*each.jump) for number, each in records.items() if each.jump and each.done}
        self._stored = {number: each for number, each in stored.items() if each.signature == signature}
        self.files_have_changed = bool(signature) and len(self._stored) < len(stored)
        self._reads: dict[int, tuple[Reader, NumberedRows]] = {}

    def into(self, number: int, block_rows: int | None) -> Jump:
        jump = self._stored.get(number, NO_JUMP)
        return jump if block_rows and jump.position and jump.position % block_rows == 0 else NO_JUMP

    def follow(self, number: int, reader: Reader, rows: NumberedRows) -> None:
        if self._signature and rows.block_rows:
            self._reads[number] = reader, rows

    def close_before(self, number: int) -> None:
        self._reads = {each: read for each, read in self._reads.items() if each >= number}

    def check(self, meeting: Meeting, jump: Jump, reader: Reader) -> None:
        """Collective, once rank 0 has the first block after a jump."""
        with meeting.fail_together():
            if meeting.rank == 0 and reader.marks[:1] != [(0, jump.mark, jump.line)]:
                raise RaysplitError(NOT_AS_BEFORE)

    def added_to(
        self, meeting: Meeting, records: Mapping[int, PassRecord], unconfirmed: Container[int]
    ) -> dict[int, PassRecord]:
        """Collective. The records, each with the last block of its pass whose first row, and all before, are done.

        The `unconfirmed` passes get no new one.
        """
        found = {
            number: replace(each, jump=self._stored.get(number, ()) if each.done else ())
            for number, each in records.items()
        }
        for number in sorted(self._reads.keys() & records.keys()):
            if number in unconfirmed:
                continue
            reader, rows = self._reads[number]
            marks = np.array(reader.marks[:], np.int64).reshape(-1, 3)
            marks[:, 0] = rows.positions(marks[:, 0])
            last = [[-1, 0, 0], *marks[marks[:, 0] < done_at_the_start(records[number])][-1:].tolist()][-1]
            everyone = meeting.gather([*last, reader.size])
            position, mark, line, _ = everyone[everyone[:, 0].argmax()].tolist()
            is_large = everyone[:, 3].sum() > SMALL_BYTES or number in self._stored
            if position >= 0 and (is_large or not self._may_be_kept):
                found[number] = replace(found[number], jump=Jump(position, mark, line, self._signature or ""))
        return found


class Telling:
    """For the user who waits while a resume passes over the trained rows."""

    def __init__(self, name: str, files_have_changed: bool) -> None:
        self._which = f"source {name!r}" if name else "the data set"
        self._why = (
            "its files have changed" if files_have_changed else "only rows straight from read_files can be skipped"
        )
        self._since: float | None = None

    def note(self, passed: int, total: int) -> None:
        self._since = self._since or time.monotonic()
        if time.monotonic() - self._since > TELLING_S and passed < total:
            self._since, counts = time.monotonic(), f"{passed:,} of the {total:,}"
            logger.warning("The resume reads %s again, since %s: past %s trained rows.", self._which, self._why, counts)
