"""The ledger: which rows of an epoch are done.

Each rank records the keys that it commits. After a resume every rank also holds the whole of the earlier record,
and all of them apply the same claims to it, so that a row recorded twice is skipped exactly twice.
"""

import array
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from raysplit.core import columns, fingerprint
from raysplit.core.errors import InputError, missing_column


class Ledger(ABC):
    earlier: int  # rows recorded before the resume
    claimed: int = 0  # of those, how many have turned up again

    @abstractmethod
    def keys(self, table: pa.Table) -> np.ndarray:
        """One uint64 for each row."""

    @abstractmethod
    def is_recorded(self, keys: np.ndarray) -> np.ndarray:
        """Which keys the earlier record holds. Claims do not change the answer, so any thread may ask."""

    @abstractmethod
    def claim(self, keys: np.ndarray) -> np.ndarray:
        """Which of these recorded keys to skip. The rest are copies beyond the recorded count."""

    @abstractmethod
    def commit(self, keys: np.ndarray) -> None: ...

    @abstractmethod
    def share(self) -> bytes:
        """What this rank has committed."""

    @abstractmethod
    def merge(self, shares: Sequence[bytes]) -> bytes:
        """The earlier record and every rank's share, as the next resume's earlier record."""


class FingerprintLedger(Ledger):
    """A multiset of content fingerprints, 8 bytes a row, so that true duplicates keep their count."""

    def __init__(self, record: bytes = b"") -> None:
        self._record = np.frombuffer(record, "<u8")  # sorted
        self._claims = np.zeros(len(self._record), np.uint32)  # kept at the first of each run of equal keys
        self._committed = bytearray()
        self.earlier = len(self._record)

    def keys(self, table: pa.Table) -> np.ndarray:
        return fingerprint.fingerprints(table)

    def is_recorded(self, keys: np.ndarray) -> np.ndarray:
        return self._record.searchsorted(keys, "right") > self._record.searchsorted(keys)

    def claim(self, keys: np.ndarray) -> np.ndarray:
        order = np.argsort(keys, kind="stable")
        ordered = keys[order]
        first = self._record.searchsorted(ordered)
        copy_number = self._claims[first] + np.arange(len(keys)) - ordered.searchsorted(ordered)
        granted = copy_number < self._record.searchsorted(ordered, "right") - first
        np.add.at(self._claims, first[granted], 1)
        self.claimed += int(granted.sum())
        result = np.empty(len(keys), bool)
        result[order] = granted
        return result

    def commit(self, keys: np.ndarray) -> None:
        self._committed += keys.astype("<u8").tobytes()

    def share(self) -> bytes:
        return bytes(self._committed)

    def merge(self, shares: Sequence[bytes]) -> bytes:
        merged = np.concatenate([self._record, *(np.frombuffer(share, "<u8") for share in shares)])
        merged.sort()
        return merged.tobytes()


class IdLedger(Ledger):
    """A roaring bitmap of ids. Ids that are not integers are hashed to 64 bits."""

    def __init__(self, id_column: str, record: bytes = b"") -> None:
        self.id_column = id_column
        self._record = BitMap64.deserialize(record) if record else BitMap64()
        self._claims = BitMap64()
        self._committed = BitMap64()
        self._seen = BitMap64()
        self.earlier = len(self._record)

    def keys(self, table: pa.Table) -> np.ndarray:
        if self.id_column not in table.column_names:
            raise missing_column(self.id_column, table.column_names, "Set id_column to one of them.")
        ids = columns.whole(table[self.id_column])
        if ids.is_null(nan_is_null=True).true_count:
            raise InputError(f"id_column {self.id_column!r} holds a null. Give every row an id, or drop id_column.")
        keys = fingerprint.codes(ids)
        if (repeat := _add_new(self._seen, keys)) is not None:
            raise self._repeated(repr(ids[int(np.argmax(keys == repeat))].as_py()))
        return keys

    def is_recorded(self, keys: np.ndarray) -> np.ndarray:
        return np.isin(keys, np.array((_bitmap(keys) & self._record).to_array(), np.uint64))

    def claim(self, keys: np.ndarray) -> np.ndarray:
        if (repeat := _add_new(self._claims, keys)) is not None:
            raise self._repeated(_describe(repeat))
        self.claimed += len(keys)
        return np.ones(len(keys), bool)

    def commit(self, keys: np.ndarray) -> None:
        self._committed |= _bitmap(keys)

    def share(self) -> bytes:
        return self._committed.serialize()

    def seen(self) -> bytes:
        """The ids that this rank has read and not skipped. `merge` finds those that two ranks have in common."""
        return (self._seen - self._record).serialize()

    def merge(self, shares: Sequence[bytes]) -> bytes:
        merged = self._record.copy()
        for share in map(BitMap64.deserialize, shares):
            if merged.intersect(share):
                raise self._repeated(_describe((merged & share).min()))
            merged |= share
        merged.run_optimize()
        return merged.serialize()

    def _repeated(self, which: str) -> InputError:
        return InputError(
            f"id_column {self.id_column!r} repeats an id ({which}), so a resume would lose a row. "
            "Make the ids unique, or drop id_column."
        )


def open_ledger(id_column: str | None, record: bytes = b"") -> Ledger:
    return FingerprintLedger(record) if id_column is None else IdLedger(id_column, record)


def _bitmap(keys: np.ndarray) -> BitMap64:
    return BitMap64(array.array("Q", keys.tobytes()))


def _add_new(known: BitMap64, keys: np.ndarray) -> int | None:
    """Adds the keys, unless one of them is known already or given twice: that one is returned."""
    fresh = _bitmap(keys)
    if len(fresh) < len(keys):
        values, counts = np.unique(keys, return_counts=True)
        return int(values[counts.argmax()])
    if known.intersect(fresh):
        return (known & fresh).min()
    known |= fresh
    return None


def _describe(key: int) -> str:
    return str(key) if key < 1 << 48 else f"one that hashes to {key:#x}"
