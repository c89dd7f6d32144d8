"""Recording which rows of a source are done, and putting that into a state. It never looks a row up.

Where the rows come from files, a state also gets a point from which to read on, so that a resume can *seek*.
"""

from bisect import bisect_left
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from raysplit.arrow.columns import EMPTY
from raysplit.arrow.units import to_bytes
from raysplit.cluster.facts import ShardFacts
from raysplit.errors import InputError
from raysplit.plan.items import UNTRACED, positions_of
from raysplit.ranks.meeting import Meeting
from raysplit.stream.options import SMALL_BYTES
from raysplit.stream.position import BlockStart, Buffer, PassRecord, SeekPoint, SourcePosition
from raysplit.stream.resume import state
from raysplit.stream.resume.functions import Functions
from raysplit.stream.resume.keys import RowKeys
from raysplit.stream.resume.ledger import IdLedger, Ledger, as_bitmap, joined, open_ledger, read_bitmap
from raysplit.stream.resume.ledger_parts import LedgerParts
from raysplit.stream.transform import Made

AddKeys = Callable[[pa.Table], pa.Table]


class MarkedRead(Protocol):
    """This rank's read of one pass, whose rows `read_files` can find again."""

    first: int  # the position at which it starts

    @property
    def bytes_read(self) -> int:
        """It need not count past `SMALL_BYTES`."""

    def last_block_before(self, position: int) -> BlockStart | None: ...


def _signature_of(facts: ShardFacts) -> str | None:
    """Returns None if the source cannot seek. Its steps count, since others may let through rows before any point."""
    return facts.signature and f"{facts.signature} {facts.followed_steps}".rstrip()


def points_that_hold(at: SourcePosition, facts: ShardFacts) -> dict[int, SeekPoint]:
    """Returns the stored point of each pass that has one, unless the files or the steps have changed."""
    points = {of_pass: each.seek_point for of_pass, each in at.records.items() if each.seek_point and each.positions}
    return {of_pass: each for of_pass, each in points.items() if each.signature == _signature_of(facts)}


def _last_done_block(meeting: Meeting, read: MarkedRead, record: PassRecord, only_if_large: bool) -> BlockStart | None:
    """Collective. Returns the last block of any rank's whose first row, and all before it, are done."""
    done = read_bitmap(record.positions or b"")
    first_left = bisect_left(range(len(done)), True, key=lambda index: done[index] != index)
    own = read.last_block_before(first_left) or BlockStart(position=-1)
    everyone = meeting.gather([*own, read.bytes_read])
    last = BlockStart(*max(everyone[:, :3].tolist()))
    is_small = everyone[:, 3].sum() <= SMALL_BYTES
    return None if last.position < 0 or (only_if_large and is_small) else last


class _Share(NamedTuple):
    """What one rank has recorded of one pass."""

    rows: int
    keys: Buffer
    positions: Buffer


class _Pass:
    """The rows of one pass that are done: those of a stored record, and this rank's since."""

    def __init__(self, id_column: str | None, record: PassRecord) -> None:
        self._id_column = id_column
        self._record = record
        self.has_positions = record.positions is not None
        self.read: MarkedRead | None = None  # of the shard, once it has begun
        self.new_keys = open_ledger(id_column)
        self._new_rows = 0  # in `new_keys`
        self._new_positions = BitMap64()

    def add(self, items: np.ndarray) -> None:
        self.new_keys.commit(items["key"].view(np.uint64))
        self._new_rows += len(items)
        if self.has_positions:
            self._new_positions.update(as_bitmap(positions_of(items)))

    def share(self) -> _Share:
        return _Share(self._new_rows, self.new_keys.share(), self._new_positions.serialize())

    def merged(self, shares: Sequence[_Share]) -> PassRecord:
        """Returns the stored record with every rank's share in it, and with no point to start from."""
        keys = joined(self._id_column, [self._record.keys, *(each.keys for each in shares)])
        rows = self._record.rows + sum(each.rows for each in shares)
        record = replace(self._record, keys=keys, rows=rows, positions=None, seek_point=None)
        if not self.has_positions:
            return record
        stored = read_bitmap(self._record.positions or b"")
        positions = BitMap64.union(stored, *(read_bitmap(each.positions) for each in shares))
        positions.run_optimize()
        return replace(record, positions=positions.serialize())

    def with_keys_in_a_part(self, meeting: Meeting, record: PassRecord, parts: LedgerParts) -> PassRecord:
        """Collective. Takes what `merged` has given."""
        self._record = replace(record, keys=b"", ledger_parts=[*record.ledger_parts, parts.put(meeting, record.keys)])
        self.new_keys.forget_share()
        self._new_rows = 0
        return self._record


class Trained:
    """One source's rows that are done, in each pass that has rows left. Each rank records those that it has read.

    The training thread calls every method. `with_keys` also runs on the thread that prepares rows.
    """

    def __init__(
        self,
        facts: ShardFacts,
        keys: RowKeys,
        functions: Functions,
        at: SourcePosition,
        parts: LedgerParts | None,
        meeting: Meeting,
    ) -> None:
        """Without `parts`, a state holds every key."""
        self.keys = keys
        self.functions = functions
        self.held = state.own_part(at.held, meeting)  # the rows inside this rank's transform that cannot be read again
        self._why_not_held: InputError | None = None
        self._facts = facts
        self._parts = parts
        self._points = points_that_hold(at, facts)
        self._passes = {of_pass: _Pass(keys.id_column, record) for of_pass, record in at.records.items()}
        self._first_open_pass = 0
        self._has_lost_order = False

    def _of_pass(self, of_pass: int) -> _Pass:
        if of_pass not in self._passes:
            record = PassRecord(positions=None if self._has_lost_order else b"")
            self._passes[of_pass] = _Pass(self.keys.id_column, record)
        return self._passes[of_pass]

    def begin_read(self, of_pass: int, read: MarkedRead, has_positions: bool) -> None:
        own = self._of_pass(of_pass)
        if has_positions:
            own.read = read
        else:
            own.has_positions = False

    def with_keys(self, rows: pa.Table, seen: Ledger | None = None) -> pa.Table:
        self.functions.note_rows(rows)
        return self.keys.added_to(rows, seen)

    def key_adder(self, of_pass: int) -> AddKeys:
        """Returns `with_keys` for the rows of this pass, in which no id may come twice."""
        return partial(self.with_keys, seen=self._of_pass(of_pass).new_keys)

    def end_read(self, meeting: Meeting, of_pass: int) -> None:
        """Collective. Raises if two ranks have read one id."""
        keys = self._of_pass(of_pass).new_keys
        if isinstance(keys, IdLedger):
            with meeting.fail_together():
                seen = keys.seen()
            keys.merge(meeting.gather_bytes(seen))

    def forget_positions(self) -> None:
        """A pass whose read began in its middle keeps them, since it has gone by nothing else."""
        self._has_lost_order = True
        for each in self._passes.values():
            if not (each.read and each.read.first):
                each.has_positions = False

    def record(self, items: np.ndarray) -> None:
        """Records these rows of this rank's as done. Untraced ones are left out: their source rows are in already."""
        is_wanted = (items["flags"] & UNTRACED == 0) & (items["pass"] >= self._first_open_pass)
        if not is_wanted.all():
            items = items.compress(is_wanted)
        counts = np.bincount(items["pass"] - self._first_open_pass)
        passes = (np.flatnonzero(counts) + self._first_open_pass).tolist()
        for of_pass in passes:
            self._of_pass(of_pass).add(items if len(passes) == 1 else items.compress(items["pass"] == of_pass))

    def note_held(self, rows: pa.Table, why_not: InputError | None) -> None:
        """Takes what the transform is holding back, or why that cannot be stored."""
        self.held = rows
        self._why_not_held = why_not

    def close_before(self, first_open_pass: int) -> None:
        """Forgets the passes that have no rows left."""
        self._first_open_pass = first_open_pass
        self._passes = {number: each for number, each in self._passes.items() if number >= first_open_pass}

    def position(
        self, meeting: Meeting, waiting: Made, unconfirmed: Container[int], may_be_kept: bool
    ) -> SourcePosition:
        """Collective. Returns which rows are done, and the content of the `waiting` ones that cannot be read again.

        The `unconfirmed` passes get no new point to start from. Nor does a small source that `may_be_kept` in memory,
        since a resume has to read it whole.
        """
        with meeting.fail_together():
            if self._why_not_held:
                raise self._why_not_held
            rows = np.flatnonzero(waiting.items["flags"] & UNTRACED)
            untraced = state.with_items(waiting.table.take(rows), waiting.items.take(rows)) if len(rows) else EMPTY
            own_untraced = to_bytes(untraced, "zstd")
            own_held = to_bytes(self.held, "zstd")
        return SourcePosition(
            untraced=[each for each in meeting.gather_bytes(own_untraced) if each],
            held=[each for each in meeting.gather_bytes(own_held) if each],
            records=self._records(meeting, unconfirmed, may_be_kept),
            key_kind=self.keys.kind,
            filters=self.functions.filters,
            files=self._facts.files,
            content=self._facts.content,
            is_tied=self.functions.is_tied(meeting),
        )

    def _records(self, meeting: Meeting, unconfirmed: Container[int], may_be_kept: bool) -> dict[int, PassRecord]:
        with meeting.fail_together():
            mine = {of_pass: each.share() for of_pass, each in self._passes.items()}
        by_pass = _gather_shares(meeting, mine)
        records = {of_pass: self._of_pass(of_pass).merged(by_pass[of_pass]) for of_pass in sorted(by_pass)}
        signature = _signature_of(self._facts)
        for of_pass, record in records.items():
            point = self._points.get(of_pass) if record.positions else None
            read = self._passes[of_pass].read
            if signature and read and of_pass not in unconfirmed:
                block = _last_done_block(meeting, read, record, may_be_kept and of_pass not in self._points)
                point = SeekPoint(*block, signature) if block else point
            records[of_pass] = replace(record, seek_point=point)
        return {of_pass: self._with_a_new_part(meeting, of_pass, record) for of_pass, record in records.items()}

    def _with_a_new_part(self, meeting: Meeting, of_pass: int, record: PassRecord) -> PassRecord:
        """Collective. Moves the record's keys to a file if they are many."""
        has_a_point = record.seek_point is not None and record.seek_point.position > 0
        is_read_by_key = self._facts.signature is not None and record.positions is not None and not has_a_point
        if self._parts is None or not self._parts.is_due(record.keys, is_read_by_key):
            return record
        return self._passes[of_pass].with_keys_in_a_part(meeting, record, self._parts)


def _gather_shares(meeting: Meeting, mine: Mapping[int, _Share]) -> dict[int, list[_Share]]:
    sizes = [[of_pass, each.rows, len(each.keys), len(each.positions)] for of_pass, each in mine.items()]
    payload = b"".join(part for each in mine.values() for part in (each.keys, each.positions))
    by_pass: dict[int, list[_Share]] = {}
    for listed, data in zip(meeting.gather_json(sizes), meeting.gather_bytes(payload), strict=True):
        rest = memoryview(data)
        for of_pass, rows, key_bytes, position_bytes in listed:
            end = key_bytes + position_bytes
            by_pass.setdefault(of_pass, []).append(_Share(rows, rest[:key_bytes], rest[key_bytes:end]))
            rest = rest[end:]
    return by_pass
