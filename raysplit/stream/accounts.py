"""Which of a source's rows are done, in each of its passes that is still open.

The ledger of keys is the truth. Where rows have positions, those of the done rows are kept too. They show after a
resume whether the order is still the same, and which of two equal rows was the one that was trained. While a
source's files are known to be unchanged, the positions alone are enough, and the ledger is not even opened.
"""

import array
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from raysplit.arrow import columns
from raysplit.arrow.columns import KEY, SPOT
from raysplit.dist.meeting import Meeting
from raysplit.errors import InputError
from raysplit.legacy import row_keys
from raysplit.plan.items import LOOSE, ROW
from raysplit.stream import shelf as shelves
from raysplit.stream.keys import RowKeys
from raysplit.stream.ledger import IdLedger, Ledger, joined, open_ledger
from raysplit.stream.numbering import PASS_SPOTS
from raysplit.stream.state import PassRecord

FRESH, KNOWN, EXPECTED = range(3)  # a row that the ledger lacks; that it has; that it has, at a position that is done
_CLAIM = np.dtype([("pass", np.int64), ("status", np.int64), ("ticket", np.uint64)])


class Doubtful(NamedTuple):
    """Rows of which the ledger knows some. Whether those very copies were trained is settled among the ranks."""

    table: pa.Table
    claims: np.ndarray  # one for each row

    @property
    def is_settled(self) -> bool:
        return not self.claims["status"].any()


@dataclass
class _Account:
    stored: PassRecord  # from before the resume, and what has been shelved since
    ledger: Ledger  # once it `is_open` it has the stored keys. It takes the new ones in any case
    is_open: bool
    earlier: int  # rows that were done before the resume
    done_earlier: BitMap64 | None  # their positions. None if positions say nothing of this pass
    done: BitMap64 = field(default_factory=BitMap64)
    is_trusted: bool = False  # the positions are, so the ledger stays closed
    unshelved: int = 0  # rows that this rank has committed


class Accounts:
    """Each rank records the rows that it has read. `look_up` may run on another thread."""

    def __init__(
        self,
        id_column: str | None,
        records: Mapping[int, PassRecord],
        shelf: shelves.Shelf | None = None,
        keys_by_text: bool = False,
    ) -> None:
        self.keys = RowKeys(id_column, keys_by_text)
        self._id_column, self._first_open, self._shelf = id_column, 0, shelf
        self._passes = {number: self._opened(record) for number, record in records.items()}
        self._earlier = {number: each for number, each in self._passes.items() if each.earlier}
        self.has_changed = False  # the rows do not come in the order that they had before the resume
        if shelf is None and any(each.shelved for each in records.values()):
            raise InputError(f"This state is a trainer's, and most of it lies in its checkpoint's {shelves.FOLDER}.")

    def _opened(self, record: PassRecord) -> _Account:
        done = None if record.done is None else BitMap64.deserialize(bytes(record.done)) if record.done else BitMap64()
        ledger = open_ledger(self._id_column, b"" if record.rows else record.keys)
        earlier = record.rows or ledger.earlier
        return _Account(replace(record, rows=earlier), ledger, not record.rows, earlier, done)

    def trust(self, number: int) -> None:
        """The pass comes as it did before the resume. So the rows that are done are those at the done positions."""
        account = self._passes[number]  # its ledger is open if the read of an earlier pass came first
        account.ledger, account.is_open, account.is_trusted = open_ledger(self._id_column), False, True

    def open_ledgers(self, meeting: Meeting) -> None:
        """Collective, before a read. Those of the passes that are not trusted are needed now."""
        for account in self._earlier.values():
            if self._shelf and account.stored.shelved:
                with meeting.fail_together():
                    self._shelf.check(meeting, account.stored.shelved)
            if not (account.is_open or account.is_trusted):
                keys, names = account.stored.keys, account.stored.shelved
                if self._shelf and names:
                    keys = joined(self._id_column, [keys, *(self._shelf.get(meeting, name) for name in names)])
                account.ledger, account.is_open = open_ledger(self._id_column, keys), True

    def without_done(self, table: pa.Table) -> pa.Table:
        """Of rows of one pass. Only a trusted one loses any here."""
        account = self._earlier.get(table[SPOT][0].as_py() // PASS_SPOTS) if self._earlier and len(table) else None
        if not (account and account.is_trusted):
            return table
        is_done = _are_in(account.done_earlier, table[SPOT].to_numpy() % PASS_SPOTS)
        return table.filter(~is_done) if is_done.any() else table

    def _of_pass(self, number: int) -> _Account:
        if number not in self._passes:
            self._passes[number] = self._opened(PassRecord())
        return self._passes[number]

    def begin(self, number: int, has_positions: bool) -> Ledger:
        """A read of this pass starts."""
        if not has_positions:
            self._of_pass(number).done_earlier = None
        return self._of_pass(number).ledger

    def earlier(self, number: int) -> int:
        """The rows of this pass that were done before the resume."""
        return self._earlier[number].earlier if number in self._earlier else 0

    def found(self, number: int) -> int:
        """How many of those have turned up again. In a trusted pass, all count."""
        account = self._earlier.get(number)
        return 0 if account is None else account.earlier if account.is_trusted else account.ledger.claimed

    @property
    def unclaimed(self) -> int:
        return sum(each.ledger.earlier - each.ledger.claimed for each in self._earlier.values())

    @property
    def can_check_order(self) -> bool:
        return not self.has_changed and all(each.done_earlier is not None for each in self._earlier.values())

    def note_change(self) -> None:
        self.has_changed = True
        for account in (each for each in self._passes.values() if not each.is_trusted):
            account.done_earlier = None

    def look_up(
        self, table: pa.Table, recorded_as: Callable[[pa.Table], pa.Table | None]
    ) -> tuple[Doubtful | None, bool]:
        """The rows, if the ledger knows any. And whether it lacks one whose position is done."""
        # A further copy of a row is fresh once all have been claimed. A further id is an error, which claims find.
        if not self._earlier or (not self.unclaimed and self._id_column is None):
            return None, False
        passes, positions = np.divmod(table[SPOT].to_numpy(), PASS_SPOTS)
        claims, keys, has_stranger = np.zeros(len(table), _CLAIM), table[KEY].to_numpy(), False
        claims["pass"] = passes
        for number in self._earlier.keys() & np.unique(passes).tolist():
            account, own = self._earlier[number], np.flatnonzero(passes == number)
            if account.is_trusted:
                continue
            if account.stored.version_1_keys:
                keys = row_keys.recorded_keys(self.keys.identities(table), keys, account.ledger, recorded_as(table))
                table = table.set_column(table.column_names.index(KEY), KEY, pa.array(keys))
            elif self.keys.by_text and account.done_earlier is None and self._id_column is None:
                keys = row_keys.with_old_line_breaks(table, keys, account.ledger)
                table = table.set_column(table.column_names.index(KEY), KEY, pa.array(keys))
            is_known, tickets = account.ledger.find(keys[own])
            is_done = _are_in(account.done_earlier, positions[own])
            claims["status"][own[is_known]] = np.where(is_done[is_known], EXPECTED, KNOWN)
            claims["ticket"][own[is_known]] = tickets
            has_stranger |= bool((is_done & ~is_known).any())
        return Doubtful(table, claims) if claims["status"].any() else None, has_stranger

    def settle(self, meeting: Meeting, doubtful: list[Doubtful], read_to: int) -> tuple[list[Doubtful], np.ndarray]:
        """Collective. The rows without those that were trained, and how many those were on each rank.

        All ranks apply all claims in one order, so a row recorded twice is skipped twice and no more. Rows at done
        positions claim first, and the others wait until all ranks have read past the last of those.
        """
        unread = [
            number
            for number, each in self._earlier.items()
            if each.done_earlier and not each.is_trusted and number * PASS_SPOTS + each.done_earlier.max() >= read_to
        ]
        ripe = [
            np.flatnonzero(each.claims["status"] > np.where(np.isin(each.claims["pass"], unread), KNOWN, FRESH))
            for each in doubtful
        ]
        mine = np.concatenate(
            [np.zeros(0, _CLAIM), *(each.claims[own] for each, own in zip(doubtful, ripe, strict=True))]
        )
        claims, counts = meeting.gather_records(mine)
        granted = np.zeros(len(claims), bool)
        for number in np.unique(claims["pass"]).tolist():
            account = self._earlier[number]
            for status in (EXPECTED, KNOWN):
                these = np.flatnonzero((claims["pass"] == number) & (claims["status"] == status))
                granted[these] = account.ledger.claim(claims["ticket"][these])
                if account.done_earlier is not None and (granted[these] != (status == EXPECTED)).any():
                    self.note_change()
        left, start = [], int(counts[: meeting.rank].sum())
        for (table, own), asked in zip(doubtful, ripe, strict=True):
            is_kept = np.ones(len(own), bool)
            is_kept[asked], own["status"][asked] = ~granted[start : start + len(asked)], FRESH
            start += len(asked)
            if is_kept.any():
                left.append(Doubtful(table if is_kept.all() else table.filter(is_kept), own[is_kept]))
        return left, np.diff(columns.offsets_of(granted)[columns.offsets_of(counts)])

    def finish_read(self, meeting: Meeting, number: int) -> int:
        """Collective. Once all ranks have read the pass, ids can be compared. Gives the done rows that never came."""
        ledger = self._of_pass(number).ledger
        if isinstance(ledger, IdLedger):
            with meeting.fail_together():
                seen = ledger.seen()
            ledger.merge(meeting.gather_bytes(seen))
        self._earlier = {each: account for each, account in self._earlier.items() if each != number}
        return ledger.earlier - ledger.claimed  # 0 if it is closed

    def close_before(self, number: int) -> None:
        """No row of an earlier pass is left."""
        self._first_open = number
        self._passes = {each: account for each, account in self._passes.items() if each >= number}
        self._earlier = {each: account for each, account in self._earlier.items() if each >= number}

    def record(self, items: np.ndarray) -> None:
        """These rows of this rank's are done. What an opaque transform made is in no ledger."""
        is_wanted = (items["flags"] & LOOSE == 0) & (items["pass"] >= self._first_open)
        items = items if is_wanted.all() else items.compress(is_wanted)
        numbers = np.flatnonzero(np.bincount(items["pass"] - self._first_open)) + self._first_open
        for number in numbers.tolist():
            account, own = (
                self._of_pass(number),
                items if len(numbers) == 1 else items.compress(items["pass"] == number),
            )
            account.ledger.commit(own["key"].view(np.uint64))
            account.unshelved += len(own)
            if account.done_earlier is not None:
                account.done.update(_bitmap(own["place"] // ROW - 1))

    def stored(self, meeting: Meeting) -> dict[int, PassRecord]:
        """Collective. All ranks' accounts as one."""
        with meeting.fail_together():
            mine = {number: (each.ledger.share(), each.done.serialize()) for number, each in self._passes.items()}
        sizes = meeting.gather_json([[n, self._passes[n].unshelved, *map(len, parts)] for n, parts in mine.items()])
        by_pass: dict[int, list[tuple[int, memoryview, memoryview]]] = {}
        for listed, data in zip(sizes, meeting.gather_bytes(b"".join(sum(mine.values(), ()))), strict=True):
            rest = memoryview(data)
            for number, rows, keys, done in listed:
                by_pass.setdefault(number, []).append((rows, rest[:keys], rest[keys : keys + done]))
                rest = rest[keys + done :]
        return {number: self._merged(meeting, self._of_pass(number), by_pass[number]) for number in sorted(by_pass)}

    def _merged(
        self, meeting: Meeting, account: _Account, shares: list[tuple[int, memoryview, memoryview]]
    ) -> PassRecord:
        rows, keys, positions = zip(*shares, strict=True)
        before = account.stored
        record = replace(before, keys=joined(self._id_column, [before.keys, *keys]), rows=sum(rows, before.rows or 0))
        if self._shelf and len(record.keys) >= shelves.PART_BYTES:
            account.stored = record = replace(
                record, keys=b"", shelved=[*before.shelved, self._shelf.put(meeting, record.keys)]
            )
            account.ledger.forget_share()
            account.unshelved = 0
        if account.done_earlier is None:
            return replace(record, done=None, jump=())
        done = BitMap64.union(account.done_earlier, *(BitMap64.deserialize(bytes(own)) for own in positions))
        done.run_optimize()
        return replace(record, done=done.serialize())


def done_at_the_start(record: PassRecord) -> int:
    """The first position that is not done."""
    done = BitMap64.deserialize(bytes(record.done)) if record.done else BitMap64()
    return bisect_left(range(len(done)), True, key=lambda index: done[index] != index)


def _bitmap(positions: np.ndarray) -> BitMap64:
    return BitMap64(array.array("Q", positions.tobytes()))


def _are_in(done: BitMap64 | None, positions: np.ndarray) -> np.ndarray:
    return np.isin(positions, np.array((_bitmap(positions) & done).to_array(), np.int64) if done else [])
