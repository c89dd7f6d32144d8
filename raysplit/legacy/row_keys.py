"""The keys that a ledger of an earlier state version may hold for a row.

Up to version 3, a row that travels as JSON text was hashed as it was spelled in its file.

Version 1 hashed times and decimals as text, and tensors without their shapes. It hashed a row after joining it
with its neighbours, which could give it a finer unit or a larger scale, or turn its tensor into nested lists. The
neighbours are not stored, so each of those forms is tried.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysplit.arrow import canonical, columns, fingerprint, objects, tensors
from raysplit.files.spelling import keys_by_value

BY_TEXT, OF_VERSION_1 = "by text", "of version 1"  # the kinds of key that a state may name

_UNITS = ("s", "ms", "us", "ns")
_MOST_SCALE_ADDED = 18
_MOST_FORMS = 512  # of a row, which has a form for each choice in each of its columns


def by_text(rows: pa.Table) -> np.ndarray:
    """The keys up to version 3. A row that lacks its id came here with its file's full name, and its line."""
    return fingerprint.fingerprints(rows)


def of_rows_with_no_id(rows: pa.Table) -> np.ndarray:
    """In version 4, a row whose id could not be read was known by its line too, and by its file without the folder."""
    if columns.FILE in rows.column_names:
        names = pc.replace_substring_regex(rows[columns.FILE], "^.*/", "")
        rows = rows.set_column(rows.column_names.index(columns.FILE), columns.FILE, names)
    return keys_by_value(rows)


def as_recorded(
    table: pa.Table,
    known_by: pa.Table,
    ledger: Any,
    kind: str,
    has_positions: bool,
    legacy_rows: Callable[[pa.Table], pa.Table] | None,
) -> np.ndarray:
    """Returns the keys by which a stored `ledger` of this `kind` knows the rows of `table`.

    `known_by` are the columns that keys are made of. `legacy_rows` is the command line's: see `command_rows.py`.
    """
    keys = table[columns.KEY].to_numpy()
    if kind == OF_VERSION_1:
        return _of_version_1(known_by, keys, ledger, legacy_rows(table) if legacy_rows else None)
    if not has_positions and ledger.id_column is None:
        return _with_old_line_breaks(table, keys, ledger)
    return keys


def _of_version_1(table: pa.Table, keys: np.ndarray, ledger: Any, recorded_as: pa.Table | None) -> np.ndarray:
    """`keys`, but with its old key for each row that the ledger knows by one.

    `recorded_as` are the rows that were hashed in their place, where the reader has changed its form of a row since.
    """
    keys, settled = keys.copy(), np.zeros(len(keys), bool)
    for old in _old_keys(table, ledger.id_column) if recorded_as is None else [fingerprint.fingerprints(recorded_as)]:
        found = ledger.find(old)[0] & ~settled
        keys[found] = old[found]
        settled = settled | found
        if settled.all():
            break
    return keys


def _with_old_line_breaks(table: pa.Table, keys: np.ndarray, ledger: Any) -> np.ndarray:
    """The same for state version 2, under which a CR or a CRLF inside a cell of a CSV file was read as LF."""
    if table.column_names[:2] != [columns.RECORD, columns.FILE]:
        return keys
    texts = columns.whole(table[columns.RECORD]).field(0)
    rows = np.flatnonzero(pc.match_substring(texts, "\\r").to_numpy(zero_copy_only=False) & ~ledger.find(keys)[0])
    old_texts = [with_plain_breaks(text) for text in texts.take(rows).to_pylist()]
    old = fingerprint.fingerprints(pa.table({columns.RECORD: objects.from_json(old_texts)}))
    keys = keys.copy()
    found = ledger.find(old)[0]
    keys[rows[found]] = old[found]
    return keys


def with_plain_breaks(text: str, breaks: str = r"\\r(?:\\n)?") -> str:
    """JSON text in whose strings these `breaks` have become LF."""
    return re.sub(rf"(\\\\)|{breaks}", lambda found: found[1] or "\\n", text)


def _old_keys(table: pa.Table, id_column: str | None) -> Iterator[np.ndarray]:
    """A key for every row, once for each form. Nothing if the keys are still what they were."""
    names = table.column_names if id_column is None else [id_column]
    if not any(columns.holds(table[name].type, _has_changed) for name in names):
        return
    if id_column is not None:
        yield from map(fingerprint.codes, _forms(columns.whole(table[id_column])))
        return
    choices = [[fingerprint.field_codes(name, form) for form in _forms(columns.whole(table[name]))] for name in names]
    for chosen in itertools.islice(itertools.product(*choices), _MOST_FORMS):
        yield functools.reduce(np.add, chosen)


def _has_changed(kind: pa.DataType) -> bool:
    return kind == tensors.TYPE or hasattr(kind, "unit") or pa.types.is_decimal(kind)


def _forms(array: pa.Array) -> Iterator[pa.Array]:
    """The column's own form comes first."""
    has_decimals, has_times = (
        columns.holds(array.type, test) for test in (pa.types.is_decimal, lambda kind: hasattr(kind, "unit"))
    )
    most = _MOST_SCALE_ADDED if has_decimals else 3 if has_times else columns.holds(array.type, _has_changed)
    for wider in range(most + 1):
        with contextlib.suppress(pa.ArrowException, ValueError):  # no block can have had that type
            yield _form(wider, array)


def _form(wider: int, array: pa.Array) -> pa.Array:
    kind = array.type
    if kind == tensors.TYPE:
        return tensors.to_lists(array, nested=bool(wider))
    if pa.types.is_decimal(kind):
        return (array.cast(pa.decimal256(76, kind.scale + wider)) if wider else array).cast(pa.large_string())
    if hasattr(kind, "unit"):
        unit = _UNITS[min(3, _UNITS.index(kind.unit) + wider)]
        if pa.types.is_timestamp(kind):
            kind = pa.timestamp(unit, kind.tz)
        else:
            kind = (pa.duration if pa.types.is_duration(kind) else pa.time32 if unit in _UNITS[:2] else pa.time64)(unit)
        return array.cast(kind).cast(pa.large_string())
    return canonical.map_children(array, functools.partial(_form, wider))
