"""Rows as Ray Data's own steps take them, with a column for each key. And the way back, for what a step has made."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raysplit.arrow import canonical, columns, convert, join, json_values, objects, tensors
from raysplit.arrow.columns import RECORD
from raysplit.arrow.convert import Row
from raysplit.cluster import compat
from raysplit.files.rows import expanded, records_of

Types = Mapping[str, pa.DataType | None]  # None for a column whose type does not show


def in_columns(table: pa.Table, usual: Types | None = None) -> pa.Table:
    """Returns the rows with their own columns alone, and every value as it was. Raises if a row is bad.

    Ray joins blocks whose types differ by changing their values. So where it will, give the `usual` types.
    """
    own = _own_columns(table)
    for name in usual or ():
        own.setdefault(name, [None] * len(table))
    arrays = {name: _for_ray(values, (usual or {}).get(name)) for name, values in own.items()}
    return pa.table(arrays, metadata=table.schema.metadata)


def in_rows(table: pa.Table, usual: Iterable[str] = ()) -> list[Row]:
    """Returns the rows as dicts. As in Ray, a key that only some rows have, or a `usual` one, is None in the others."""
    if RECORD not in table.column_names:
        return in_columns(table).to_pylist()
    rows = _records(table)
    absent = dict.fromkeys([*columns.names_of_all(rows), *usual])
    return [row if len(row) == len(absent) else absent | row for row in rows]


def types_of(sample: pa.Table) -> Types:
    """Returns the types of the columns of some rows from JSON or CSV."""
    if RECORD not in sample.column_names:
        return {}
    schema = in_columns(sample).schema
    return {field.name: None if columns.holds(field.type, pa.types.is_null) else field.type for field in schema}


def _records(table: pa.Table) -> list[Row]:
    return [record or {} for record in records_of(table)]


def _own_columns(table: pa.Table) -> dict[str, Any]:
    if RECORD in table.column_names:
        return _by_name(_records(table))
    table = columns.visible(expanded(table))
    return dict(zip(table.column_names, table.columns, strict=True))


def _by_name(rows: Sequence[Row]) -> dict[str, list[Any]]:
    return {name: [row.get(name) for row in rows] for name in columns.names_of_all(rows)}


def _for_ray(values: Any, usual: pa.DataType | None) -> pa.Array | pa.ChunkedArray:
    if not isinstance(values, list):
        if values.type == tensors.TYPE:
            return compat.to_arrow(convert.to_numpy(values))
        if not columns.holds(values.type, lambda kind: kind in (tensors.TYPE, objects.TYPE)):
            return values
        values = convert.to_values(values)
    if usual != json_values.TYPE and (typed := _exactly(values, usual)) is not None:
        return typed
    if usual in (None, json_values.TYPE):
        with contextlib.suppress(TypeError):
            return json_values.from_values(values)
    return compat.as_python_objects(values)  # the one type that Ray joins with any other, and changes no value


def _exactly(values: list[Any], kind: pa.DataType | None) -> pa.Array | None:
    """Returns the values as a plain Arrow array, if that changes none of them, nor the order of any dict's keys."""
    try:
        array = pa.array(values, kind)
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        return None
    if columns.holds(array.type, lambda each: pa.types.is_struct(each) and not each.num_fields):
        return None  # Parquet cannot store it
    return array if pa.types.is_string(array.type) or repr(array.to_pylist()) == repr(values) else None


def computed(compute: Callable[[pa.Table], pa.Table], table: pa.Table) -> pa.Table:
    """Returns what one of Ray's expressions makes of a table from `in_columns`.

    Arrow cannot compute on a column that has 2 beside 0.5, so it gets floats. Those that come out are changed back.
    """
    floats = {name: own for name in table.column_names if (own := _as_floats(table[name])) is not None}
    made = compute(pa.table({name: floats.get(name, table[name]) for name in table.column_names}))
    for index, column in enumerate(made.columns):
        if name := next((name for name, own in floats.items() if column.equals(own)), None):
            made = made.set_column(index, made.column_names[index], table[name])
    return made


def rows_where(expression: Any, table: pa.Table) -> np.ndarray:
    """Returns the indices of the rows of a table from `in_columns` for which one of Ray's expressions holds."""
    numbered = table.append_column(columns.ORDER, pa.array(np.arange(len(table))))
    return computed(lambda rows: compat.filtered(rows, expression), numbered)[columns.ORDER].to_numpy()


def _holds_python_values(column: Any) -> bool:
    return column.type == json_values.TYPE or canonical.is_pickled(column.type)


def _as_floats(column: pa.ChunkedArray) -> pa.ChunkedArray | None:
    if not _holds_python_values(column):
        return None
    values = column.to_pylist()
    if not set(map(type, values)) <= {int, float, type(None)}:
        return None
    return pa.chunked_array([[None if value is None else float(value) for value in values]], pa.float64())


def table_of_rows(rows: Sequence[Row]) -> pa.Table:
    """Returns the rows that a function has made, in a form that a stream takes."""
    if any(row.keys() != rows[0].keys() for row in rows):
        return _as_records(rows)
    return table_of_batch(_by_name(rows))


def table_of_batch(batch: Any) -> pa.Table:
    """Returns what a step has made as a table. It takes a dict of columns, an Arrow table or a pandas frame."""
    own = _columns_of(batch)
    table = convert.to_table(own)
    changed = [name for name in own if _has_become_float(own[name], table[name])]
    if not changed:
        return table
    exact = {name: list(own[name]) if name in changed else convert.to_values(table[name]) for name in own}
    return _as_records([dict(zip(exact, values, strict=True)) for values in zip(*exact.values(), strict=True)])


def joined(tables: Sequence[pa.Table]) -> pa.Table:
    """Joins what a function has made. A plain join would turn the 2 of one table into the 2.0 of another."""
    tables = [table for table in tables if len(table)]
    if all(table.schema == tables[0].schema for table in tables):
        return join.concat(tables)
    return table_of_rows([row for table in tables for row in in_rows(table)])


def _columns_of(batch: Any) -> Mapping[str, Any]:
    if isinstance(batch, pa.Table):
        pairs = zip(batch.column_names, batch.columns, strict=True)
        return {name: column.to_pylist() if _holds_python_values(column) else column for name, column in pairs}
    if hasattr(batch, "iloc"):
        return {name: _of_series(batch[[name]]) for name in batch.columns}
    if not isinstance(batch, Mapping):
        raise TypeError(f"map_batches got a {type(batch).__name__}. Return a dict of columns, a table or a frame.")
    return batch


def _of_series(frame: Any) -> Any:
    """Arrow would pad the dicts of a column of objects."""
    series = frame.iloc[:, 0]
    if series.dtype == object and any(isinstance(value, dict | list) for value in series):
        return list(series)
    (column,) = _columns_of(compat.from_pandas(frame)).values()
    return column


def _has_become_float(given: Any, column: pa.ChunkedArray) -> bool:
    is_python = isinstance(given, list | tuple) or getattr(given, "dtype", None) == np.dtype(object)
    return is_python and columns.holds(column.type, pa.types.is_float64) and _has_an_int(given)


def _has_an_int(values: Iterable[Any]) -> bool:
    return any(_has_an_int(each) if isinstance(each, list) else type(each) is int for each in values)


def _as_records(rows: Sequence[Row]) -> pa.Table:
    return pa.table({RECORD: objects.from_values(rows)})
