"""Moving columns between Arrow and numpy."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raysplit.core.errors import InputError

# Bookkeeping that travels with a row, in columns that users never see.
KEY = "__raysplit_key"  # the row's entry in the ledger
FIRST = "__raysplit_first"  # false on the later pieces of a row that was cut

EMPTY = pa.table({})


def visible(table: pa.Table) -> pa.Table:
    return table.drop_columns([name for name in (KEY, FIRST) if name in table.column_names])


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def list_lengths(array: pa.Array) -> np.ndarray:
    return array.value_lengths().fill_null(0).to_numpy().astype(np.int64)


def offsets_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each pair, end to end."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def number_lists(column: pa.Array | pa.ChunkedArray) -> pa.Array | None:
    """The column as plain lists if each row is a list or a vector of numbers, otherwise None."""
    array = whole(column)
    if isinstance(array, pa.ExtensionArray):
        if len(getattr(array.type, "shape", ())) != 1:
            return None
        array = tensor_values(array)
    return array if is_list(array.type) and is_number(array.type.value_type) else None


def tensor_values(array: pa.ExtensionArray) -> pa.Array:
    """The flat values of each tensor. Ray keeps tensors of varying shape as a struct of values and shape."""
    storage = array.storage
    ragged = pa.types.is_struct(storage.type) and storage.type.get_field_index("data") >= 0
    return storage.field("data") if ragged else storage


def concat(tables: Sequence[pa.Table]) -> pa.Table:
    """Joins blocks, also where they disagree on a type: nulls and strings, integers and floats, tensor shapes."""
    tables = [table for table in tables if table.num_rows]
    if len(tables) <= 1:
        return tables[0] if tables else EMPTY
    if any(table.schema != tables[0].schema for table in tables):
        tables = _agree_on_tensors(tables)
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise InputError(f"Blocks disagree on a column's type: {error}. Give that column one type.") from error


def _agree_on_tensors(tables: list[pa.Table]) -> list[pa.Table]:
    """Arrow cannot promote tensor types, so a column whose tensor type varies becomes nested lists."""
    kinds: dict[str, list[pa.DataType]] = {}
    for table in tables:
        for field in table.schema:
            kinds.setdefault(field.name, []).append(field.type)
    varying = {name for name, seen in kinds.items() if len(seen) < len(tables) or any(k != seen[0] for k in seen)}

    def plain(name: str, column: pa.ChunkedArray) -> Any:
        tensors = name in varying and isinstance(column.type, pa.BaseExtensionType)
        return _to_array(name, list(to_numpy(column))) if tensors else column

    return [pa.table({name: plain(name, table[name]) for name in table.column_names}) for table in tables]


def to_numpy(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """A column as Ray's numpy format has it: tensors keep their shape, and ragged rows are objects."""
    array = whole(column)
    if pa.types.is_null(array.type):
        return np.full(len(array), None)
    if not array.null_count:
        if isinstance(array, pa.FixedShapeTensorArray):
            return to_numpy(array.storage.flatten()).reshape(len(array), *array.type.shape)
        if pa.types.is_fixed_size_list(array.type):
            values = to_numpy(array.flatten())
            return values.reshape(len(array), array.type.list_size, *values.shape[1:])
    return array.to_numpy(zero_copy_only=False)


def to_columns(table: pa.Table) -> dict[str, np.ndarray]:
    """Writable numpy columns: Arrow's memory may be Ray's object store, which is read-only."""
    return {name: np.require(to_numpy(table[name]), requirements="W") for name in table.column_names}


def to_table(columns: Any) -> pa.Table:
    """What a `transform` returned, as a table."""
    if not isinstance(columns, Mapping):
        raise InputError(f"transform returned {type(columns).__name__}. Return a dict of columns.")
    arrays = {name: _to_array(name, values) for name, values in columns.items()}
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"transform returned columns of different lengths: {lengths}. Give each one value a row.")
    return pa.table(arrays)


def _to_array(name: str, values: Any) -> pa.Array:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "__array__"):
        values = np.asarray(values)
        if values.ndim > 1:
            rows, width, *rest = values.shape
            inner = _to_array(name, values.reshape(rows * width, *rest))
            return pa.FixedSizeListArray.from_arrays(inner, width) if width else pa.array([[]] * rows)
    if isinstance(values, str | bytes) or not hasattr(values, "__len__"):
        raise InputError(f"Column {name!r} is a single {type(values).__name__}. Give it one value a row.")
    if len(values) and getattr(values[0], "ndim", 0) and not isinstance(values[0], np.ndarray):
        values = [np.asarray(row) for row in values]
    if len(values) and getattr(values[0], "ndim", 0) > 1:
        inner = _to_array(name, [part for row in values for part in row])
        return pa.LargeListArray.from_arrays(offsets_of([len(row) for row in values]), inner)
    try:
        return pa.array(values)
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise InputError(
            f"Column {name!r} cannot be stored in Arrow: {error}. Use numbers, text, bytes, lists or dicts of one type."
        ) from error
