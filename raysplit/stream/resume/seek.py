"""The rows from which a resume can start to read, so that it need not go through all that were trained."""

from bisect import bisect_left
from typing import Protocol

from raysplit.cluster.facts import ShardFacts
from raysplit.dist.meeting import Meeting
from raysplit.stream.options import SMALL_BYTES
from raysplit.stream.position import BlockStart, PassRecord, SeekPoint, SourcePosition
from raysplit.stream.resume.ledger import read_bitmap


class MarkedRead(Protocol):
    """This rank's read of one pass, whose rows `read_files` can find again."""

    first: int  # the position at which it starts

    @property
    def bytes_read(self) -> int:
        """It need not count past `SMALL_BYTES`."""

    def last_block_before(self, position: int) -> BlockStart | None: ...


def signature_of(facts: ShardFacts) -> str | None:
    """Returns None if the source cannot seek. Its steps count, since others may let through rows before any point."""
    return facts.signature and f"{facts.signature} {facts.followed_steps}".rstrip()


def points_that_hold(at: SourcePosition, facts: ShardFacts) -> dict[int, SeekPoint]:
    """Returns the stored point of each pass that has one, unless the files or the steps have changed."""
    points = {of_pass: each.seek_point for of_pass, each in at.records.items() if each.seek_point and each.positions}
    return {of_pass: each for of_pass, each in points.items() if each.signature == signature_of(facts)}


def last_done_block(meeting: Meeting, read: MarkedRead, record: PassRecord, only_if_large: bool) -> BlockStart | None:
    """Collective. Returns the last block of any rank's whose first row, and all before it, are done."""
    done = read_bitmap(record.positions or b"")
    first_left = bisect_left(range(len(done)), True, key=lambda index: done[index] != index)
    own = read.last_block_before(first_left) or BlockStart(position=-1)
    everyone = meeting.gather([*own, read.bytes_read])
    last = BlockStart(*max(everyone[:, :3].tolist()))
    is_small = everyone[:, 3].sum() <= SMALL_BYTES
    return None if last.position < 0 or (only_if_large and is_small) else last
