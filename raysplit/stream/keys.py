"""Giving rows their keys: their ids, or else a hash of their values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysplit.arrow import columns
from raysplit.arrow.columns import FILE, ID, ID_TEXT, KEY, RECORD, SPOT
from raysplit.arrow.fingerprint import fingerprints
from raysplit.files.rows import expanded
from raysplit.files.spelling import in_one_spelling
from raysplit.legacy import row_keys
from raysplit.record import origins
from raysplit.record.exclusion import Line, Matcher, RowsAt
from raysplit.record.notes import sift
from raysplit.stream.ledger import Ledger, open_ledger


@dataclass(frozen=True)
class RowKeys:
    id_column: str | None = None
    by_text: bool = False  # as before state version 4

    def added_to(self, table: pa.Table, ledger: Ledger | None = None) -> pa.Table:
        """Returns the rows with their keys. A pass's `ledger` checks that no id comes twice in it."""
        if self.id_column is None:
            return table.append_column(KEY, pa.array(self._hashes(self.identities(table))))
        own, unreadable = sift(len(table), lambda rows: self.identities(columns.select(table, np.array(rows))))
        has_id = ~np.isin(np.arange(len(table)), list(unreadable))
        keys = np.zeros(len(table), np.uint64)
        if own is not None:
            keys[has_id] = (ledger or open_ledger(self.id_column)).keys(own)
            table = origins.with_ids(table, columns.spread(columns.whole(own[self.id_column]), has_id))
        if unreadable:  # they go on to be found bad. Two may be equal, so their places count too
            rows = columns.without(table, (SPOT, ID, ID_TEXT)).filter(~has_id)
            keys[~has_id] = self._hashes(rows if self.by_text else _without_folders(rows))
        return table.append_column(KEY, pa.array(keys))

    def identities(self, table: pa.Table) -> pa.Table:
        """Returns the columns that a row is known by."""
        table = columns.without(table, (KEY, SPOT, ID, ID_TEXT))
        own = columns.without_places(table if self.id_column is None else expanded(table, only=self.id_column))
        if self.id_column is not None and self.id_column not in own.column_names:
            return columns.visible(expanded(table))  # for the error, which lists the columns
        return own

    def matcher(self, lines: Sequence[Line], rows_at: RowsAt | None) -> Matcher:
        """Returns what finds the rows of these lines of `exclude`, whichever version of the record they are from."""
        if self.id_column is not None:
            return Matcher(lines)

        def other_keys(table: pa.Table) -> np.ndarray | None:
            other = replace(self, by_text=not self.by_text)
            return other._hashes(self.identities(table)) if RECORD in table.column_names else None

        def keyed_rows_at(file: str, numbers: Sequence[int]) -> Iterator[pa.Table]:
            return map(self.added_to, rows_at(file, numbers) if rows_at else ())

        return Matcher(lines, other_keys, keyed_rows_at)

    def _hashes(self, rows: pa.Table) -> np.ndarray:
        return row_keys.by_text(rows) if self.by_text else fingerprints(in_one_spelling(rows))


def _without_folders(rows: pa.Table) -> pa.Table:
    """Data that has moved keeps its keys."""
    if FILE not in rows.column_names:
        return rows
    names = pc.replace_substring_regex(rows[FILE], "^.*/", "")
    return rows.set_column(rows.column_names.index(FILE), FILE, names)
