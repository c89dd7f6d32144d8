"""Finding the rows from which a resume can start to read, so that it need not go through all that were trained."""

from bisect import bisect_left
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import NamedTuple, Protocol

from raysplit.dist.meeting import Meeting
from raysplit.stream.options import SMALL_BYTES
from raysplit.stream.position import PassRecord, SeekPoint
from raysplit.stream.resume.ledger import read_bitmap


class BlockStart(NamedTuple):
    """The first row of a block. The fields are those of a `SeekPoint`."""

    position: int
    mark: int
    line: int


class MarkedRead(Protocol):
    """This rank's read of one pass, whose rows `read_files` can find again."""

    @property
    def bytes_read(self) -> int:
        """It need not count past `SMALL_BYTES`."""

    def last_block_before(self, position: int) -> BlockStart | None: ...


class SeekPoints:
    """Those of one source: the stored ones that still hold, and new ones from the reads that it follows."""

    def __init__(self, signature: str | None, records: Mapping[int, PassRecord], is_in_a_mix: bool) -> None:
        """`signature` is that of the source's files, or None if it cannot seek."""
        self._signature = signature
        self._is_in_a_mix = is_in_a_mix
        stored = {of_pass: each.seek_point for of_pass, each in records.items() if each.seek_point and each.positions}
        self._stored = {of_pass: each for of_pass, each in stored.items() if each.signature == signature}
        self.files_have_changed = signature is not None and len(self._stored) < len(stored)
        self._reads: dict[int, MarkedRead] = {}

    def into(self, of_pass: int, block_rows: int) -> SeekPoint | None:
        """Returns where a read of this pass can start, if it is to have blocks of this size."""
        point = self._stored.get(of_pass)
        if point is None or point.position == 0 or point.position % block_rows:
            return None
        return point

    def follow(self, of_pass: int, read: MarkedRead) -> None:
        if self._signature:
            self._reads[of_pass] = read

    def close_before(self, first_open_pass: int) -> None:
        self._reads = {of_pass: read for of_pass, read in self._reads.items() if of_pass >= first_open_pass}

    def added_to(
        self, meeting: Meeting, records: Mapping[int, PassRecord], unconfirmed: Container[int]
    ) -> dict[int, PassRecord]:
        """Collective. Returns the records, each with its best point. The `unconfirmed` passes get no new one."""
        found = {}
        for of_pass, record in sorted(records.items()):
            point = self._stored.get(of_pass) if record.positions else None
            if of_pass in self._reads and of_pass not in unconfirmed:
                point = self._new_point(meeting, of_pass, record) or point
            found[of_pass] = replace(record, seek_point=point)
        return found

    def _new_point(self, meeting: Meeting, of_pass: int, record: PassRecord) -> SeekPoint | None:
        """Collective. Returns the last block of any rank's whose first row, and all before it, are done."""
        assert self._signature is not None
        read = self._reads[of_pass]
        own = read.last_block_before(_first_position_left(record)) or BlockStart(position=-1, mark=0, line=0)
        everyone = meeting.gather([*own, read.bytes_read])
        last = BlockStart(*max(everyone[:, :3].tolist()))
        is_large = everyone[:, 3].sum() > SMALL_BYTES or of_pass in self._stored
        # A small source of a mix has to be read whole, since its later passes come from memory.
        if last.position < 0 or (self._is_in_a_mix and not is_large):
            return None
        return SeekPoint(last.position, last.mark, last.line, self._signature)


def _first_position_left(record: PassRecord) -> int:
    done = read_bitmap(record.positions or b"")
    return bisect_left(range(len(done)), True, key=lambda index: done[index] != index)
