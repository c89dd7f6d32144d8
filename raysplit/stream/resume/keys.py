"""Giving rows their keys. A row's key says what it is: it is its id, or else a hash of its values."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysplit.arrow import columns
from raysplit.arrow.columns import FILE, FILE_KEY, ID, ID_TEXT, KEY, PASS, POSITION, RECORD
from raysplit.files.rows import expanded
from raysplit.files.spelling import keys_by_value
from raysplit.legacy import row_keys
from raysplit.record import origins
from raysplit.record.exclusion import Line, Matcher, RowsAt
from raysplit.record.notes import sift
from raysplit.stream.resume.added_keys import refuse_rows_that_gained_keys
from raysplit.stream.resume.ledger import Ledger, are_of_bad_rows, as_of_bad_rows, open_ledger

_ADDED_BY_THE_STREAM = (KEY, PASS, POSITION, ID, ID_TEXT)


@dataclass(frozen=True)
class RowKeys:
    id_column: str | None = None
    # A resumed epoch goes on with the kind of keys that it began with. `legacy/row_keys.py` explains these two.
    kind: str = ""
    legacy_rows: Callable[[pa.Table], pa.Table] | None = None

    def added_to(self, table: pa.Table, ledger: Ledger | None = None) -> pa.Table:
        """Returns the rows with a column of keys. A pass's `ledger` checks that no id comes twice in it."""
        if FILE_KEY in table.column_names:
            return table.append_column(KEY, table[FILE_KEY])
        if self.id_column is None:
            return table.append_column(KEY, pa.array(self._hashes(self._known_by(table))))
        with_ids, unreadable = sift(len(table), lambda rows: self._known_by(columns.select(table, np.array(rows))))
        has_id = ~np.isin(np.arange(len(table)), list(unreadable))
        keys = np.zeros(len(table), np.uint64)
        if with_ids is not None:
            keys[has_id] = (ledger or open_ledger(self.id_column)).keys(with_ids)
            table = origins.with_ids(table, columns.spread(columns.whole(with_ids[self.id_column]), has_id))
        if unreadable:  # they go on to be found bad
            rows = columns.without(table, _ADDED_BY_THE_STREAM).filter(~has_id)
            keys[~has_id] = (
                self._hashes(rows) if self.kind else as_of_bad_rows(keys_by_value(columns.without_places(rows)))
            )
        return table.append_column(KEY, pa.array(keys))

    def as_recorded(self, table: pa.Table, stored: Ledger, kind: str, has_positions: bool) -> np.ndarray:
        """Returns the keys by which a `stored` ledger with this `kind` of keys would know these rows."""
        if not (kind or self.kind):
            return self._with_lines_of_bad_rows(table, stored)
        known_by = self._known_by(table)
        return row_keys.as_recorded(table, known_by, stored, kind, has_positions, self.legacy_rows)

    def _with_lines_of_bad_rows(self, table: pa.Table, stored: Ledger) -> np.ndarray:
        """Up to state version 4, a row whose id could not be read was known by its file and its line too."""
        keys = table[KEY].to_numpy().copy()
        if self.id_column is not None and len(bad := np.flatnonzero(are_of_bad_rows(keys))):
            old = keys_by_value(_without_folders(columns.without(table, _ADDED_BY_THE_STREAM).take(bad)))
            keys[bad] = np.where(stored.find(old)[0], old, keys[bad])
        return keys

    def check_are_new(self, table: pa.Table, stored: Ledger) -> None:
        """Raises if rows whose keys the ledger lacks are trained ones with a column more."""
        if len(table) and self.id_column is None and FILE_KEY not in table.column_names:
            refuse_rows_that_gained_keys(self._known_by(table), table[KEY].to_numpy(), stored)

    def matcher(self, lines: Sequence[Line], rows_at: RowsAt | None) -> Matcher:
        """Returns what finds the rows of these lines of `exclude`, whichever kind of key the lines have."""
        if self.id_column is not None:
            return Matcher(lines)

        def other_keys(table: pa.Table) -> np.ndarray | None:
            if RECORD not in table.column_names or FILE_KEY in table.column_names:
                return None
            rows = self._known_by(table)
            return keys_by_value(rows) if self.kind else row_keys.by_text(rows)

        def keyed_rows_at(file: str, numbers: Sequence[int]) -> Iterator[pa.Table]:
            return map(self.added_to, rows_at(file, numbers) if rows_at else ())

        return Matcher(lines, other_keys, keyed_rows_at)

    def _known_by(self, table: pa.Table) -> pa.Table:
        """Returns the columns that the keys are made of."""
        table = columns.without(table, _ADDED_BY_THE_STREAM)
        if self.id_column is None:
            return columns.without_places(table)
        with_id = columns.without_places(expanded(table, only=self.id_column))
        if self.id_column not in with_id.column_names:
            return columns.visible(expanded(table))  # for the error, which lists the columns
        return with_id

    def _hashes(self, rows: pa.Table) -> np.ndarray:
        return row_keys.by_text(rows) if self.kind else keys_by_value(rows)


def _without_folders(rows: pa.Table) -> pa.Table:
    """Returns the rows with only the names of their files, so that data that has moved keeps its keys."""
    if FILE not in rows.column_names:
        return rows
    names = pc.replace_substring_regex(rows[FILE], "^.*/", "")
    return rows.set_column(rows.column_names.index(FILE), FILE, names)
