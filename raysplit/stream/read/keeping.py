"""Keeping a small source of a mix in memory, so that its later passes need no read from Ray."""

import numpy as np
import pyarrow as pa

from raysplit.arrow import join
from raysplit.arrow.units import from_bytes, to_bytes
from raysplit.dist.meeting import Meeting
from raysplit.stream.options import SMALL_BYTES
from raysplit.stream.read.reader import Reader
from raysplit.stream.resume.keys import RowKeys


def all_rows_if_small(meeting: Meeting, reader: Reader, keys: RowKeys) -> pa.Table | None:
    """Collective. Returns all ranks' rows of a read that has ended, with their keys. None if they are too many."""
    own_bytes = reader.size if reader.exhausted else SMALL_BYTES + 1
    if meeting.gather([own_bytes]).sum() > SMALL_BYTES:
        return None
    with meeting.fail_together():
        blocks = [keys.added_to(block) for block in reader.first_blocks]
        payload = to_bytes(join.concat(blocks))
    block_sizes = meeting.gather_json([len(block) for block in blocks])
    table = join.concat([from_bytes(each) for each in meeting.gather_bytes(payload)])
    if not len(table):
        return None
    # The ranks got their blocks in turn.
    turns = np.concatenate([np.arange(len(sizes)).repeat(sizes) for sizes in block_sizes])
    return table.take(np.argsort(turns, kind="stable"))


def read_whole_if_small(meeting: Meeting, reader: Reader, keys: RowKeys) -> pa.Table | None:
    """Collective. The same for a read that has only begun, which it closes."""
    try:
        meeting.transfer(lambda: reader.take(SMALL_BYTES, SMALL_BYTES + 1, whole_blocks=True))
        return all_rows_if_small(meeting, reader, keys)
    finally:
        reader.close()
