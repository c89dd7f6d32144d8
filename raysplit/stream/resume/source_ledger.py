"""Which of one source's rows are done, in each of its passes that still has rows left."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raysplit.arrow.columns import KEY, PASS, POSITION
from raysplit.dist.meeting import Meeting
from raysplit.errors import InputError
from raysplit.plan.items import UNTRACED
from raysplit.plan.order import Frontier
from raysplit.stream.position import PassRecord
from raysplit.stream.resume import claims, ledger_parts
from raysplit.stream.resume.claims import CLAIM, MaybeDone
from raysplit.stream.resume.done import Done
from raysplit.stream.resume.filters import Filters
from raysplit.stream.resume.keys import RowKeys
from raysplit.stream.resume.ledger import IdLedger, Ledger
from raysplit.stream.resume.ledger_parts import LedgerParts
from raysplit.stream.resume.pass_ledger import PassLedger, Share
from raysplit.stream.resume.ray_steps import RaySteps

_NOT_AS_BEFORE = "does not come in the order that it had before the resume"


class LookedUp(NamedTuple):
    maybe_done: MaybeDone | None  # None if no row has a recorded key
    has_stranger: bool = False  # a row that was not trained stands at a position that was


class SourceLedger:
    """Each rank records the rows that it has read. `without_done` and `look_up` run on the preparing thread."""

    def __init__(
        self,
        keys: RowKeys,
        ray_steps: RaySteps,
        filters: Filters,
        records: Mapping[int, PassRecord],
        parts: LedgerParts | None,
        has_positions: bool,
        tell_of_lost_order: Callable[[str], None],
    ) -> None:
        """`records` are from before the resume. A source that `has_positions` should come in one order."""
        if parts is None and any(each.ledger_parts for each in records.values()):
            raise InputError(
                f"This state is a trainer's, and most of it lies in its checkpoint's {ledger_parts.FOLDER}."
            )
        self.keys = keys
        self.ray_steps = ray_steps
        self.filters = filters
        # Rows that other functions took out do not turn up under those keys, and that is no sign of changed rows.
        self.misses_no_row = ray_steps.has_same_files and (ray_steps.has_envelopes or filters.have_changed)
        self._parts = parts
        self._has_positions = has_positions
        self._tell_of_lost_order = tell_of_lost_order
        self._first_open_pass = 0
        self._passes = {of_pass: PassLedger(keys.id_column, record, parts) for of_pass, record in records.items()}
        # The passes whose rows from before the resume may still be read.
        self._resumed = {of_pass: each for of_pass, each in self._passes.items() if each.earlier_rows}
        self._has_lost_order = False
        # Whether every row is at the position that it had before the resume, as far as can be seen.
        self.is_in_order = has_positions and all(each.done.positions is not None for each in self._resumed.values())

    def begin_read(self, meeting: Meeting, of_pass: int, seeks: bool) -> Ledger:
        """Collective. Chooses how this pass's trained rows are found, and returns the ledger for its new keys."""
        ledger = self._of_pass(of_pass)
        if seeks:
            ledger.find_by_seek()
        else:
            ledger.find_by_key(meeting)
        if not self._has_positions:
            ledger.done.doubt_positions()
        return ledger.new_keys

    def begin_all_passes(self, meeting: Meeting) -> None:
        """Collective. The same for a read that goes through pass after pass."""
        for each in self._resumed.values():
            each.find_by_key(meeting)

    def _of_pass(self, of_pass: int) -> PassLedger:
        if of_pass not in self._passes:
            record = PassRecord(positions=None if self._has_lost_order else b"")
            self._passes[of_pass] = PassLedger(self.keys.id_column, record, self._parts)
        return self._passes[of_pass]

    def earlier_rows(self, of_pass: int) -> int:
        """Returns how many rows of this pass were done before the resume."""
        return self._resumed[of_pass].earlier_rows if of_pass in self._resumed else 0

    def found(self, of_pass: int) -> int:
        """Returns how many of those have turned up again."""
        return self._resumed[of_pass].done.found if of_pass in self._resumed else 0

    @property
    def unclaimed(self) -> int:
        """The rows from before the resume that are still being looked for."""
        return sum(each.done.unclaimed for each in self._resumed.values())

    def lose_order(self, why: str = _NOT_AS_BEFORE) -> None:
        """From now on only keys say which rows are done."""
        if self.is_in_order:
            self._tell_of_lost_order(why)
        self.is_in_order = False
        self._has_lost_order = True
        for each in self._passes.values():
            each.done.doubt_positions()

    def without_done(self, table: pa.Table) -> pa.Table:
        """Returns the rows without those that are done by their positions alone."""
        resumed = self._resumed.get(table[PASS][0].as_py()) if self._resumed and len(table) else None
        if resumed is None:
            return table
        is_done = resumed.done.certain(table[POSITION].to_numpy())
        return table.filter(~is_done) if is_done.any() else table

    def look_up(self, table: pa.Table) -> LookedUp:
        """Looks the keys of these rows up among those from before the resume."""
        resumed = self._resumed
        # Once all have been claimed, a further copy of a row is new. A further copy of an id is an error to be found.
        if not resumed or (not self.unclaimed and self.keys.id_column is None):
            return LookedUp(None)
        found = np.zeros(len(table), CLAIM)
        found["pass"] = table[PASS].to_numpy()
        positions = table[POSITION].to_numpy()
        keys = table[KEY].to_numpy().copy()

        def keys_for(of_pass: PassLedger, rows: np.ndarray, stored: Ledger) -> np.ndarray:
            has_positions = of_pass.done.positions is not None
            if self.ray_steps.has_envelopes:
                keys[rows] = self.ray_steps.as_recorded(table, stored)[rows]
            else:
                keys[rows] = self.keys.as_recorded(table, stored, of_pass.key_kind, has_positions)[rows]
            recorded = self.filters.as_recorded(keys[rows], stored)
            if self.ray_steps.has_other_rows and not of_pass.key_kind:
                self.keys.check_are_new(table.take(rows[~stored.find(recorded)[0]]), stored)
            return recorded

        has_stranger = False
        for number in resumed.keys() & np.unique(found["pass"]).tolist():
            rows = np.flatnonzero(found["pass"] == number)
            lookup = resumed[number].done.look_up(positions[rows], partial(keys_for, resumed[number], rows))
            found["status"][rows] = lookup.statuses
            found["ticket"][rows] = lookup.tickets
            has_stranger |= lookup.has_stranger
        with_recorded_keys = MaybeDone(table.set_column(table.column_names.index(KEY), KEY, pa.array(keys)), found)
        return LookedUp(None if with_recorded_keys.is_settled else with_recorded_keys, has_stranger)

    def settle(self, meeting: Meeting, tables: Sequence[MaybeDone], read_to: Frontier) -> claims.Settled:
        """Collective. Takes the rows that were trained out of these. All ranks have read up to `read_to`."""
        passes: dict[int, Done] = {of_pass: each.done for of_pass, each in self._resumed.items()}
        settled = claims.settle(meeting, passes, tables, read_to)
        if settled.has_moved:
            self.lose_order()
        return settled

    def end_read(self, meeting: Meeting, of_pass: int) -> int:
        """Collective, once a pass is read. Checks that no id came twice, and returns the rows that never turned up."""
        ledger = self._of_pass(of_pass)
        if isinstance(ledger.new_keys, IdLedger):
            with meeting.fail_together():
                seen = ledger.new_keys.seen()
            ledger.new_keys.merge(meeting.gather_bytes(seen))
        # A new dict, since the other thread may be going through the old one.
        self._resumed = {number: each for number, each in self._resumed.items() if number != of_pass}
        return ledger.done.unclaimed

    def close_before(self, first_open_pass: int) -> None:
        """Forgets the passes that have no rows left."""
        self._first_open_pass = first_open_pass
        self._passes = {number: each for number, each in self._passes.items() if number >= first_open_pass}
        self._resumed = {number: each for number, each in self._resumed.items() if number >= first_open_pass}

    def record(self, items: np.ndarray) -> None:
        """Records these rows of this rank's as done. Untraced ones are left out: their source rows are in already."""
        is_wanted = (items["flags"] & UNTRACED == 0) & (items["pass"] >= self._first_open_pass)
        if not is_wanted.all():
            items = items.compress(is_wanted)
        counts = np.bincount(items["pass"] - self._first_open_pass)
        passes = (np.flatnonzero(counts) + self._first_open_pass).tolist()
        for of_pass in passes:
            self._of_pass(of_pass).add(items if len(passes) == 1 else items.compress(items["pass"] == of_pass))

    def stored(self, meeting: Meeting) -> dict[int, PassRecord]:
        """Collective. Returns what all ranks have recorded, by pass."""
        with meeting.fail_together():
            mine = {of_pass: each.share() for of_pass, each in self._passes.items()}
        by_pass = _gather_shares(meeting, mine)
        return {of_pass: self._of_pass(of_pass).merged(by_pass[of_pass]) for of_pass in sorted(by_pass)}

    def with_new_parts(
        self, meeting: Meeting, records: Mapping[int, PassRecord], can_seek: bool
    ) -> dict[int, PassRecord]:
        """Collective. Takes what `stored` has given."""
        return {
            number: self._of_pass(number).with_a_new_part(meeting, each, can_seek) for number, each in records.items()
        }


def _gather_shares(meeting: Meeting, mine: Mapping[int, Share]) -> dict[int, list[Share]]:
    sizes = [[of_pass, each.rows, len(each.keys), len(each.positions)] for of_pass, each in mine.items()]
    payload = b"".join(part for each in mine.values() for part in (each.keys, each.positions))
    by_pass: dict[int, list[Share]] = {}
    for listed, data in zip(meeting.gather_json(sizes), meeting.gather_bytes(payload), strict=True):
        rest = memoryview(data)
        for of_pass, rows, key_bytes, position_bytes in listed:
            end = key_bytes + position_bytes
            by_pass.setdefault(of_pass, []).append(Share(rows, rest[:key_bytes], rest[key_bytes:end]))
            rest = rest[end:]
    return by_pass
