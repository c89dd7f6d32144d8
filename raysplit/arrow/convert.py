"""Between canonical columns and what users' code takes and gives: numpy arrays and Python values."""

import datetime
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysplit.arrow import canonical, columns, objects, tensors
from raysplit.errors import InputError

Row = dict[str, Any]

_CARRIED = "Use numbers, text, bytes, times, decimals, arrays or images, or lists and dicts of those."
_FINE_TIME = pa.time64("ns")


def is_special(kind: pa.DataType) -> bool:
    """Arrow's own conversions get these wrong, or do not know them."""
    return kind in (tensors.TYPE, objects.TYPE, _FINE_TIME)


def describe(kind: pa.DataType) -> str:
    return "tensors" if kind == tensors.TYPE else "Python objects" if kind == objects.TYPE else str(kind)


def to_values(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """A Python value for each row."""
    if canonical.is_pickled(column.type):
        return list(map(_with_lists, column.to_pylist()))
    if not columns.holds(column.type, is_special):
        return column.to_pylist()
    array = columns.whole(column)
    if array.type == tensors.TYPE:
        return tensors.to_rows(array, python=True)
    if array.type == objects.TYPE:
        return objects.to_values(array)
    if array.type == _FINE_TIME:
        # `datetime.time` stops at microseconds, so a finer time of day is given as the time since midnight.
        pairs = zip(array.to_pylist(), array.view(pa.int64()).to_pylist(), strict=True)
        return [np.timedelta64(count, "ns") if count and count % 1000 else time for time, count in pairs]
    values: list[Any]
    if pa.types.is_struct(array.type):
        names = [each.name for each in array.type]
        fields = map(to_values, array.flatten())
        values = [dict(zip(names, row, strict=True)) for row in zip(*fields, strict=True)]
    else:
        lists = canonical.map_entries(array) if pa.types.is_map(array.type) else array
        items = to_values(lists.flatten())
        edges = columns.offsets_of(columns.list_lengths(lists)).tolist()
        items = items if lists is array else [tuple(entry.values()) for entry in items]
        values = [items[start:stop] for start, stop in zip(edges, edges[1:], strict=False)]
    return [value if present else None for value, present in zip(values, columns.present_in(array), strict=True)]


def _with_lists(value: Any) -> Any:
    """Ray's numpy format turns a list of dicts, such as a chat, into an array of objects. This turns it back."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        return list(map(_with_lists, value))
    return {name: _with_lists(each) for name, each in value.items()} if type(value) is dict else value


def to_rows(table: pa.Table) -> list[Row]:
    names = table.column_names
    return [dict(zip(names, row, strict=True)) for row in zip(*map(to_values, table.columns), strict=True)]


def to_numpy(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """A column as Ray's numpy format has it: tensors keep their shape, and ragged rows are objects."""
    array = columns.whole(column)
    if pa.types.is_fixed_size_list(array.type) and array.null_count:
        array = columns.lists_like(array, array.flatten())  # the values under a null row would count as nulls
    if array.type == tensors.TYPE:
        dense = tensors.to_dense(array)
        return _objects(tensors.to_rows(array)) if dense is None else dense
    if pa.types.is_null(array.type) or columns.holds(array.type, is_special) or _numpy_would_round(array):
        return _objects(to_values(array))
    if pa.types.is_fixed_size_list(array.type) and not array.null_count:
        values = to_numpy(array.flatten())
        return values.reshape(len(array), array.type.list_size, *values.shape[1:])
    if columns.holds(array.type, lambda kind: isinstance(kind, pa.BaseExtensionType) or pa.types.is_union(kind)):
        return _objects(to_values(array))
    return array.to_numpy(zero_copy_only=False)


def _numpy_would_round(array: pa.Array) -> bool:
    """Integers beside a null become floats. In a struct or a map even small ones would, and times lose their type."""
    kind = array.type
    if columns.is_list(kind):
        return (pa.types.is_fixed_size_list(kind) and array.null_count > 0) or _numpy_would_round(array.flatten())
    if pa.types.is_integer(kind) and array.null_count:
        values = array.drop_null().to_numpy()
        return bool((values > 2**53).any() or (values < -(2**53)).any())
    return pa.types.is_struct(kind) or pa.types.is_map(kind)


def _objects(values: list[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def to_columns(table: pa.Table) -> dict[str, np.ndarray]:
    """Writable numpy columns: Arrow's memory may be Ray's object store, which is read-only."""
    return {name: np.require(to_numpy(table[name]), requirements="W") for name in table.column_names}


def to_table(given: Any, as_lists: bool = False) -> pa.Table:
    """What a `transform` returned, as a canonical table. With `as_lists`, its arrays will be read back as lists."""
    if not isinstance(given, Mapping):
        raise InputError(f"transform returned {type(given).__name__}. Return a dict of columns.")
    arrays = {}
    for name, values in given.items():
        if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__") or _ndim(values) == 0:
            raise InputError(f"Column {name!r} is a single {type(values).__name__}. Give it one value a row.")
        with columns.naming(name, _CARRIED):
            arrays[name] = to_array(values, as_lists)
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"transform returned columns of different lengths: {lengths}. Give each one value a row.")
    return pa.table(arrays)


def to_array(values: Any, as_lists: bool = False) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        if not canonical.is_pickled(values.type):
            return canonical.canonical_column(values)
        values = to_values(values)
    elif hasattr(values, "__array__"):
        # The copy is for a transform that fills the same buffer on every call.
        array = np.array(values if isinstance(values, np.ndarray) else np.asarray(values))
        if tensors.can_hold(array) and (array.ndim > 1 or array.dtype.kind not in "SU"):
            return _from_dense(array.astype(array.dtype.newbyteorder("="), copy=False), as_lists)
        values = _with_lists(array) if array.dtype == object else array.tolist()
    return _from_values(list(values), as_lists)


def _from_dense(array: np.ndarray, as_lists: bool) -> pa.Array:
    if array.ndim == 2 and array.shape[1] and array.dtype.kind in "biuf":
        return pa.FixedSizeListArray.from_arrays(pa.array(array.reshape(-1)), array.shape[1])
    is_time = array.dtype.kind in "mM" and np.datetime_data(array.dtype)[0] in ("s", "ms", "us", "ns")
    if array.ndim == 1 and (array.dtype.kind in "biuf" or is_time or array.dtype == "datetime64[D]"):
        return pa.array(array)
    return tensors.from_dense(array, as_lists)


def _ndim(value: Any) -> int | None:
    return getattr(value, "ndim", None)


def _from_values(values: list[Any], as_lists: bool) -> pa.Array:
    """An Arrow type where one holds the values exactly, and otherwise a column of objects."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds and all(hasattr(kind, "ndim") and not issubclass(kind, np.generic) for kind in kinds):
        values = [None if value is None else np.asarray(value) for value in values]
        arrays = [value for value in values if value is not None]
        if not any(map(np.ndim, arrays)):
            return _from_values([None if value is None else value[()] for value in values], as_lists)
        if all(map(tensors.can_hold, arrays)):
            dtypes = {each.dtype for each in arrays}
            if len(dtypes) > 1 or arrays[0].dtype.kind not in "biuf" or any(each.ndim != 1 for each in arrays):
                return tensors.from_rows(values, as_lists)
    elif any(issubclass(kind, Mapping) for kind in kinds):
        return objects.from_values(values)
    try:
        array = canonical.canonical_column(objects.typed_array(values))
        if _is_exact(array, values):
            return array
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        pass
    return objects.from_values(values)


def _is_exact(array: pa.Array, values: list[Any]) -> bool:
    leaves = array
    while columns.is_list(leaves.type):
        leaves = columns.whole(leaves).flatten()
    kind = leaves.type
    if pa.types.is_float64(kind) and leaves is not array and (pc.max(pc.abs(leaves)).as_py() or 0) >= 2**53:
        return False  # an array of large integers may have been rounded to join one of floats
    if columns.is_number(kind) or pa.types.is_large_string(kind) or pa.types.is_null(kind):
        return True
    if pa.types.is_struct(kind):
        return False
    back = to_values(array)
    # Arrow moves every time into the zone of the first, where it compares equal.
    zones = {value.utcoffset() for value in values if isinstance(value, datetime.datetime)}
    return len(zones) <= 1 and back == values
