"""Joining canonical tables, also where they disagree on a column's type."""

import contextlib
from collections.abc import Sequence

import pyarrow as pa

from raysplit.arrow import canonical, columns, convert, objects, tensors
from raysplit.errors import InputError


def concat(tables: Sequence[pa.Table]) -> pa.Table:
    """A column that a table lacks is null there."""
    tables = [table for table in tables if table.num_rows]
    if len(tables) <= 1:
        return tables[0] if tables else columns.EMPTY
    if all(table.schema == tables[0].schema for table in tables):
        return pa.concat_tables(tables)
    joined = {}
    by_table = [dict(zip(table.column_names, table.columns, strict=True)) for table in tables]
    for name in columns.names_of_all(by_table):
        pairs = zip(tables, by_table, strict=True)
        parts = [columns.whole(own[name]) if name in own else pa.nulls(len(table)) for table, own in pairs]
        with columns.naming(name, "Give it one type."):
            joined[name] = _join(name, parts)
    return pa.table(joined)


def _join(name: str, parts: list[pa.Array]) -> pa.Array | pa.ChunkedArray:
    kinds = list(dict.fromkeys(part.type for part in parts if part.null_count < len(part))) or [parts[0].type]
    if len(kinds) == 1:
        return pa.chunked_array([part if part.type == kinds[0] else pa.nulls(len(part), kinds[0]) for part in parts])
    parts = [part if part.null_count < len(part) else pa.nulls(len(part)) for part in parts]
    if tensors.TYPE in kinds:
        lists = [part if pa.types.is_null(part.type) else tensors.number_lists(part) for part in parts]
        if all(each is not None for each in lists):
            return _promoted(name, lists)
    if all(_promotes_exactly(one, other) for index, one in enumerate(kinds) for other in kinds[:index]):
        # A value may be out of the wider type's range, as 2**60 + 1 is for floats.
        with contextlib.suppress(pa.ArrowInvalid):
            return _promoted(name, parts)
    if len(kinds) == 2 and objects.TYPE in kinds:
        # Once the odd rows have gone, those left of their round go back to the usual type, which is faster.
        usual = kinds[1 - kinds.index(objects.TYPE)]
        restored = [_restored(part, usual) if part.type == objects.TYPE else part for part in parts]
        if all(each is not None for each in restored):
            return _join(name, restored)
    return pa.chunked_array(
        [part if part.type == objects.TYPE else objects.from_values(convert.to_values(part)) for part in parts]
    )


def _promotes_exactly(one: pa.DataType, other: pa.DataType, in_struct: bool = False) -> bool:
    """False where Arrow would pad a dict with keys, turn its 2 into 2.0, text into bytes or a decimal into a float."""
    types = pa.types
    pair = (one, other)
    if one == other or any(map(types.is_null, pair)):
        return True
    if any(kind in (tensors.TYPE, objects.TYPE) or canonical.is_pickled(kind) for kind in pair):
        return False
    if all(map(columns.is_list, pair)):
        return _promotes_exactly(one.value_type, other.value_type, in_struct)
    if all(map(types.is_struct, pair)):
        fields = zip(one, other, strict=False)
        return one.names == other.names and all(_promotes_exactly(a.type, b.type, True) for a, b in fields)
    if in_struct or any(map(types.is_nested, pair)):
        return False
    changed = (types.is_large_string, types.is_large_binary), (types.is_decimal, types.is_floating)
    return not any(any(map(before, pair)) and any(map(after, pair)) for before, after in changed)


def _promoted(name: str, parts: list[pa.Array]) -> pa.ChunkedArray:
    if len({part.type for part in parts}) > 1:
        parts = [columns.lists_like(part, part.flatten()) if columns.is_list(part.type) else part for part in parts]
    try:
        return pa.concat_tables([pa.table({name: part}) for part in parts], promote_options="permissive")[name]
    except (pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise InputError(f"Blocks disagree on the type of column {name!r}: {error}. Give it one type.") from error


def _restored(part: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """The objects as `kind`, if that changes none of them."""
    try:
        array = pa.array(objects.to_values(part), kind)
    except (pa.ArrowException, TypeError, ValueError, OverflowError):
        return None
    return array if objects.from_values(convert.to_values(array)).equals(part) else None
