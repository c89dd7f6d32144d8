"""The rows of one pass over a source that are done: those from before the resume, and this rank's since."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from pyroaring import BitMap64

from raysplit.dist.meeting import Meeting
from raysplit.plan.items import positions_of
from raysplit.stream.position import Buffer, PassRecord
from raysplit.stream.resume.done import ByKey, BySeek, Done
from raysplit.stream.resume.ledger import as_bitmap, joined, open_ledger, read_bitmap
from raysplit.stream.resume.ledger_parts import LedgerParts


class Share(NamedTuple):
    """What one rank has recorded."""

    rows: int
    keys: Buffer
    positions: Buffer


class PassLedger:
    """It starts from a stored record. `done` knows that record's rows once a way to find them has been chosen."""

    def __init__(self, id_column: str | None, record: PassRecord, parts: LedgerParts | None) -> None:
        self._id_column = id_column
        self._record = record
        self._parts = parts
        self.earlier_rows = record.rows  # that were done before the resume
        self.key_kind = record.key_kind
        positions = None if record.positions is None else read_bitmap(record.positions)
        self.done: Done = ByKey(open_ledger(id_column), positions)
        self.new_keys = open_ledger(id_column)
        self._new_rows = 0  # in `new_keys`
        self._new_positions = BitMap64()

    def find_by_key(self, meeting: Meeting) -> None:
        """Collective. Loads the stored keys."""
        if not self.earlier_rows:
            return
        keys = self._record.keys
        if self._parts and self._record.ledger_parts:
            older = [self._parts.get(meeting, name) for name in self._record.ledger_parts]
            keys = joined(self._id_column, [keys, *older])
        self.done = ByKey(open_ledger(self._id_column, keys), self.done.positions)

    def find_by_seek(self) -> None:
        assert self.done.positions is not None
        self.done = BySeek(self.done.positions, self.earlier_rows)

    def add(self, items: np.ndarray) -> None:
        """Records these rows of this rank's as done."""
        self.new_keys.commit(items["key"].view(np.uint64))
        self._new_rows += len(items)
        if self.done.positions is not None:
            self._new_positions.update(as_bitmap(positions_of(items)))

    def share(self) -> Share:
        return Share(self._new_rows, self.new_keys.share(), self._new_positions.serialize())

    def merged(self, shares: Sequence[Share]) -> PassRecord:
        """Returns the stored record with every rank's share in it."""
        keys = joined(self._id_column, [self._record.keys, *(each.keys for each in shares)])
        rows = self._record.rows + sum(each.rows for each in shares)
        record = replace(self._record, keys=keys, rows=rows)
        if self.done.positions is None:
            return replace(record, positions=None, seek_point=None)
        positions = BitMap64.union(self.done.positions, *(read_bitmap(each.positions) for each in shares))
        positions.run_optimize()
        return replace(record, positions=positions.serialize())

    def with_a_new_part(self, meeting: Meeting, record: PassRecord, can_seek: bool) -> PassRecord:
        """Collective. Takes what `merged` has given, and moves its keys to a file if they are many."""
        has_a_point = record.seek_point is not None and record.seek_point.position > 0
        is_read_by_key = can_seek and record.positions is not None and not has_a_point
        if self._parts is None or not self._parts.is_due(record.keys, is_read_by_key):
            return record
        name = self._parts.put(meeting, record.keys)
        self._record = replace(record, keys=b"", ledger_parts=[*record.ledger_parts, name])
        self.new_keys.forget_share()
        self._new_rows = 0
        return self._record
