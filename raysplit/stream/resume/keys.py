"""Giving rows their keys. A row's key says what it is: it is its id, or else a hash of its values."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, fingerprint
from raysplit.arrow.columns import FILE_KEY, ID, ID_TEXT, KEY, PASS, POSITION, RECORD
from raysplit.errors import InputError
from raysplit.files.rows import expanded
from raysplit.files.spelling import keys_by_value, with_texts
from raysplit.legacy import row_keys
from raysplit.record import origins
from raysplit.record.exclusion import Line, Matcher, RowsAt
from raysplit.record.notes import sift
from raysplit.stream.resume.ledger import Ledger, are_of_bad_rows, as_of_bad_rows, open_ledger

_ADDED_BY_THE_STREAM = (KEY, PASS, POSITION, ID, ID_TEXT)
Without = Iterator[tuple[list[str], np.ndarray]]  # some names, and the keys that the rows would have without them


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
        if kind or self.kind:
            return row_keys.as_recorded(table, self._known_by(table), stored, kind, has_positions, self.legacy_rows)
        keys = table[KEY].to_numpy().copy()
        if self.id_column is not None and len(bad := np.flatnonzero(are_of_bad_rows(keys))):
            old = row_keys.of_rows_with_no_id(columns.without(table, _ADDED_BY_THE_STREAM).take(bad))
            keys[bad] = stored.first_known([(old, True)], keys[bad])
        return keys

    def check_are_new(self, table: pa.Table, stored: Ledger) -> None:
        """Raises if rows whose keys the ledger lacks are trained ones with a column more."""
        if len(table) and self.id_column is None and FILE_KEY not in table.column_names:
            _refuse_rows_that_gained_keys(self._known_by(table), table[KEY].to_numpy(), stored)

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


def _refuse_rows_that_gained_keys(rows: pa.Table, keys: np.ndarray, stored: Ledger) -> None:
    """By their values alone they would pass for new. `rows` have only the columns that their `keys` are made of."""
    for names, smaller in _of_records(rows) if RECORD in rows.column_names else _of_columns(rows, keys):
        if (stored.find(smaller)[0] & (smaller != keys)).any():
            raise InputError(
                f"Rows that were trained before the resume have gained {' and '.join(map(repr, names))}, and would "
                "be trained twice. Take that out until this epoch is over, or start the epoch again with "
                "ignore_data_skip=True. A run with id_column can follow its rows through such edits."
            )


def _suspects(has: dict[str, np.ndarray]) -> list[list[str]]:
    """Returns each name by itself, and together those that some rows lack."""
    rare = [name for name, by_row in has.items() if not by_row.all()]
    return [[name] for name in has] + ([rare] if len(rare) > 1 else [])


def _of_columns(rows: pa.Table, keys: np.ndarray) -> Without:
    parts = {name: fingerprint.field_codes(name, columns.whole(rows[name])) for name in rows.column_names}
    for names in _suspects({name: part != 0 for name, part in parts.items()}):
        yield names, keys - np.sum([parts[name] for name in names], axis=0, dtype=np.uint64)


def _of_records(rows: pa.Table) -> Without:
    records = list(map(_parsed, columns.whole(rows[RECORD]).field(0).to_pylist()))
    has = {name: np.array([name in each for each in records]) for name in columns.names_of_all(records)}
    for names in _suspects(has):
        texts = [json.dumps({name: value for name, value in each.items() if name not in names}) for each in records]
        yield names, keys_by_value(with_texts(rows, texts))


def _parsed(text: str | None) -> dict:
    try:
        record = json.loads(text or "")
    except (ValueError, RecursionError):  # it will be found bad
        return {}
    return record if isinstance(record, dict) else {}
