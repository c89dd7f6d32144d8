"""Ledgers: sets of the keys of rows that are done. There is one kind for hashes, and one for ids.

A ledger is opened on a stored record, whose rows can then be found and claimed. Or it starts empty, and takes the keys
that a rank commits.
"""

import array
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from raysplit.arrow import columns, fingerprint
from raysplit.errors import InputError, missing_column
from raysplit.stream.position import Buffer

_OF_BAD_ROWS = 0xBAD0BAD0
_KEYS_IN_A_BUCKET = 4


class Ledger(ABC):
    id_column: str | None = None
    earlier: int  # rows recorded before the resume
    claimed: int = 0  # of those, how many have turned up again

    @abstractmethod
    def keys(self, table: pa.Table) -> np.ndarray:
        """One uint64 for each row."""

    @abstractmethod
    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which keys the earlier record holds, and for each of those the uint64 to `claim` it by.

        Claims do not change the answer, so any thread may ask.
        """

    @abstractmethod
    def claim(self, entries: np.ndarray) -> np.ndarray:
        """Which of these recorded rows to skip. The rest are copies beyond the recorded count."""

    @abstractmethod
    def commit(self, keys: np.ndarray) -> None: ...

    @abstractmethod
    def share(self) -> bytes:
        """What this rank has committed."""

    @abstractmethod
    def forget_share(self) -> None:
        """It is kept elsewhere from now on."""

    @abstractmethod
    def merge(self, shares: Sequence[Buffer]) -> Buffer:
        """The earlier record and every rank's share, as the next resume's earlier record."""

    def first_known(self, choices: Sequence[tuple[np.ndarray, Any]], otherwise: np.ndarray) -> np.ndarray:
        """Each choice has a key for every row, and a mask of the rows that may have it. Returns the first recorded."""
        are_known = [self.find(keys)[0] & may_be for keys, may_be in choices]
        return np.select(are_known, [keys for keys, _ in choices], otherwise)


class FingerprintLedger(Ledger):
    """A multiset of content fingerprints, 8 bytes a row, so that true duplicates keep their count."""

    def __init__(self, record: Buffer = b"") -> None:
        self._record = np.require(np.frombuffer(record, "<u8"), requirements="A")  # sorted
        self.earlier = len(self._record)
        self._claims = np.zeros(self.earlier, np.uint32)  # kept at the first of each run of equal keys
        self._committed = bytearray()
        # Fingerprints are uniform, so their top bits say nearly where they lie. That spares most of a binary
        # search, whose every step would miss the cache.
        bits = max(1, (self.earlier // _KEYS_IN_A_BUCKET).bit_length() - 1)
        self._shift = np.uint64(64 - bits)
        self._buckets = np.append(
            self._record.searchsorted(np.arange(1 << bits, dtype=np.uint64) << self._shift), self.earlier
        )

    def keys(self, table: pa.Table) -> np.ndarray:
        return fingerprint.fingerprints(table)

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places = self._buckets[(keys >> self._shift).view(np.int64)]
        behind = np.flatnonzero(self._at(places) < keys)
        for _ in range(4 * _KEYS_IN_A_BUCKET):
            places[behind] += 1
            behind = behind[self._at(places[behind]) < keys[behind]]
        places[behind] = self._record.searchsorted(keys[behind])  # past a long run of duplicates
        recorded = self._at(places) == keys
        return recorded, places[recorded].view(np.uint64)

    def _at(self, places: np.ndarray) -> np.ndarray:
        return self._record.take(places, mode="clip")

    def claim(self, entries: np.ndarray) -> np.ndarray:
        first = entries.view(np.int64)
        copies = self._claims[first].astype(np.int64)
        if len(repeats := np.flatnonzero(np.diff(ordered := np.sort(first)) == 0)):
            among = np.flatnonzero(np.isin(first, ordered[repeats]))
            among = among[np.argsort(first[among], kind="stable")]
            copies[among] += np.arange(len(among)) - first[among].searchsorted(first[among])
        granted = copies == 0
        later = np.flatnonzero(copies)
        place = first[later] + copies[later]
        granted[later] = (place < self.earlier) & (self._at(place) == self._record[first[later]])
        np.add.at(self._claims, first[granted], np.uint32(1))
        self.claimed += int(granted.sum())
        return granted

    def commit(self, keys: np.ndarray) -> None:
        self._committed += keys.astype("<u8").tobytes()

    def share(self) -> bytes:
        return bytes(self._committed)

    def forget_share(self) -> None:
        self._committed = bytearray()

    def merge(self, shares: Sequence[Buffer]) -> Buffer:
        merged = np.concatenate([self._record, *(np.frombuffer(share, "<u8") for share in shares)])
        merged.sort()
        return merged.view(np.uint8).data


class IdSet:
    """A roaring bitmap of ids, in which a repeat is an error.

    Joining two bitmaps costs the size of both, which for scattered ids is their number. So new ids wait until there
    are as many as the bitmap has parts, and a repeat among scattered ids is found that much later.
    """

    def __init__(self, repeated: Callable[[str], Exception], strict: bool = True) -> None:
        """A set that is not `strict` raises only when it is asked for its bitmap."""
        self._repeated = repeated
        self._strict = strict
        self._bitmap = BitMap64()
        self._repeat: int | None = None
        self._waiting = bytearray()
        self._parts = 0  # at most this many

    def add(self, keys: np.ndarray) -> None:
        self._waiting += keys.tobytes()
        if len(self._waiting) // 8 >= self._parts:
            self.bitmap() if self._strict else self._join()

    def bitmap(self) -> BitMap64:
        self._join()
        if self._repeat is not None:
            raise self._repeated(_describe(self._repeat))
        return self._bitmap

    def _join(self) -> None:
        keys = np.sort(np.frombuffer(self._waiting, np.uint64))
        fresh = as_bitmap(keys)
        repeats = np.append(keys[1:][np.diff(keys) == 0], _common(self._bitmap, fresh))
        if len(repeats := repeats[~are_of_bad_rows(repeats)]):
            self._repeat = int(repeats[0])
        self._bitmap |= fresh
        self._waiting = bytearray()
        self._parts += int(np.count_nonzero(np.diff(keys >> np.uint64(16))))


class IdLedger(Ledger):
    """A roaring bitmap of ids. Ids that are not integers are hashed to 64 bits."""

    def __init__(self, id_column: str, record: Buffer = b"") -> None:
        self.id_column: str = id_column
        self._record = read_bitmap(record)
        self._claims = IdSet(self._repeated)
        self._claimed_bad_rows: set[int] = set()
        self._seen = IdSet(self._repeated)
        self._committed = IdSet(self._repeated, strict=False)  # it is filled where an error would reach one rank only
        self.earlier = len(self._record)

    def keys(self, table: pa.Table) -> np.ndarray:
        if self.id_column not in table.column_names:
            raise missing_column(self.id_column, table.column_names, "Set id_column to one of them.")
        ids = columns.whole(table[self.id_column])
        if ids.is_null(nan_is_null=True).true_count:
            raise InputError(f"id_column {self.id_column!r} holds a null. Give every row an id, or drop id_column.")
        with columns.naming(self.id_column, "Use numbers or text as ids."):
            keys = fingerprint.codes(ids)
        if len(repeats := np.flatnonzero(np.diff(ordered := np.sort(keys)) == 0)):
            raise self._repeated(repr(ids[int(np.argmax(keys == ordered[repeats[0]]))].as_py()))
        self._seen.add(keys)
        return keys

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        recorded = are_in(self._record, keys)
        return recorded, keys[recorded]

    def claim(self, entries: np.ndarray) -> np.ndarray:
        is_bad = are_of_bad_rows(entries)
        self._claims.add(entries[~is_bad])
        newly_bad = set(entries[is_bad].tolist()) - self._claimed_bad_rows
        self._claimed_bad_rows |= newly_bad
        self.claimed += int(np.count_nonzero(~is_bad)) + len(newly_bad)
        return np.ones(len(entries), bool)

    def commit(self, keys: np.ndarray) -> None:
        self._committed.add(keys)

    def share(self) -> bytes:
        return self._committed.bitmap().serialize()

    def forget_share(self) -> None:
        self._committed = IdSet(self._repeated, strict=False)

    def seen(self) -> bytes:
        """Returns the ids that this rank has read. `merge` finds those that two ranks have in common."""
        return self._seen.bitmap().serialize()

    def merge(self, shares: Sequence[Buffer]) -> Buffer:
        parts = [self._record, *(BitMap64.deserialize(bytes(share)) for share in shares)]
        while len(parts) > 1:  # in pairs, so that no id is copied once for every rank
            one, other, *parts = parts
            common = _common(one, other)
            if len(repeated := common[~are_of_bad_rows(common)]):
                raise self._repeated(_describe(int(repeated[0])))
            parts.append(one | other)
        parts[0].run_optimize()
        return parts[0].serialize()

    def _repeated(self, which: str) -> InputError:
        return InputError(
            f"id_column {self.id_column!r} repeats an id ({which}), so a resume would lose a row. "
            "Make the ids unique, or drop id_column."
        )


def _common(one: BitMap64, other: BitMap64) -> np.ndarray:
    return np.array((one & other).to_array(), np.uint64)


def as_of_bad_rows(hashes: np.ndarray) -> np.ndarray:
    """Returns keys for rows whose ids cannot be read. They have a range of their own, in which two may be equal."""
    return hashes >> np.uint64(32) | np.uint64(_OF_BAD_ROWS << 32)


def are_of_bad_rows(keys: np.ndarray) -> np.ndarray:
    return keys >> np.uint64(32) == _OF_BAD_ROWS


def open_ledger(id_column: str | None, record: Buffer = b"") -> Ledger:
    return FingerprintLedger(record) if id_column is None else IdLedger(id_column, record)


def joined(id_column: str | None, records: Sequence[Buffer]) -> Buffer:
    return open_ledger(id_column).merge([each for each in records if len(each)])


def as_bitmap(keys: np.ndarray) -> BitMap64:
    return BitMap64(array.array("Q", keys.tobytes()))


def read_bitmap(stored: Buffer) -> BitMap64:
    return BitMap64.deserialize(bytes(stored)) if len(stored) else BitMap64()


def are_in(bitmap: BitMap64, numbers: np.ndarray) -> np.ndarray:
    """Returns a mask of the numbers that the bitmap holds."""
    return np.isin(numbers, _common(as_bitmap(numbers), bitmap).view(numbers.dtype))


def _describe(key: int) -> str:
    return str(key) if key < 1 << 48 else f"one that hashes to {key:#x}"
