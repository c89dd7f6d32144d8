"""The one Arrow form that rows take as they are read, before they are hashed, joined or sliced.

Text, bytes and lists get 64-bit offsets, so that a batch may pass 2 GB. Views, dictionaries and run-end encodings are
written out, and tensors of every kind become `tensors.TYPE`.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysplit.arrow import columns, json_values, objects, tensors
from raysplit.errors import InputError

_RAY_TENSORS = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_RAY_RAGGED_TENSOR = "ray.data.arrow_variable_shaped_tensor"


def canonical(table: pa.Table) -> pa.Table:
    """The schema's metadata is kept: `datasets` describes its images and its audio there."""
    if len(set(table.column_names)) < table.num_columns:
        ((name, _),) = Counter(table.column_names).most_common(1)
        raise InputError(f"There are two columns named {name!r}. Rename one.")
    if not table.num_rows:
        return columns.EMPTY
    made = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        with columns.naming(name, "Give it another type in Ray Data, or drop it."):
            made[name] = canonical_column(column)
    return pa.table(made, metadata=table.schema.metadata)


def canonical_column(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    if not isinstance(column, pa.ChunkedArray):
        return _array(column)
    if len(chunks := [_array(chunk) for chunk in column.chunks if len(chunk)]) == 1:
        return chunks[0]
    if len({chunk.type for chunk in chunks}) == 1:
        return pa.chunked_array(chunks)
    return _array(column.combine_chunks())  # nested lists make a tensor only in a chunk with no null inside


def row_bytes(table: pa.Table) -> float:
    """About what a row will take. A slice of a dictionary column holds the whole dictionary, and uses little of it."""
    total = 0.0
    for chunk in (chunk for column in table.columns for chunk in column.chunks):
        total += _bytes(chunk)
    return total / max(1, table.num_rows)


def _bytes(array: pa.Array) -> float:
    kind = array.type
    if pa.types.is_dictionary(kind):
        return len(array) * _bytes(array.dictionary) / max(1, len(array.dictionary))
    if columns.holds(kind, pa.types.is_dictionary) and (columns.is_list(kind) or pa.types.is_struct(kind)):
        return _bytes(array.flatten()) if columns.is_list(kind) else sum(map(_bytes, array.flatten()))
    try:
        return array.nbytes
    except pa.ArrowException:  # pyarrow cannot measure a slice of a view
        return array.get_total_buffer_size()


def is_pickled(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "ray.data.arrow_pickled_object"


def map_children(array: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """A list, a struct or a map with its children changed. Any other array comes back as it is."""
    kind = array.type
    mask = columns.nulls_of(array)
    if pa.types.is_map(kind):
        entries = map_entries(array)
        keys, items = map(change, entries.flatten().flatten())
        offsets = pa.array(columns.offsets_of(columns.list_lengths(entries)), pa.int32())
        return pa.MapArray.from_arrays(offsets, keys, items, mask=mask)
    if pa.types.is_struct(kind) and kind.num_fields:
        return pa.StructArray.from_arrays(list(map(change, array.flatten())), [each.name for each in kind], mask=mask)
    if columns.is_list(kind) or pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind):
        return columns.lists_like(array, change(array.flatten()))
    return array


def map_entries(array: pa.Array) -> pa.Array:
    """A map as lists of key and value."""
    return array.view(pa.list_(pa.struct([array.type.key_field, array.type.item_field])))


def _array(array: pa.Array) -> pa.Array:
    kind, types = array.type, pa.types
    if columns.is_number(kind) or kind in (tensors.TYPE, objects.TYPE):
        return array
    if types.is_string(kind) or types.is_string_view(kind):
        return array.cast(pa.large_string())
    if types.is_binary(kind) or types.is_binary_view(kind):
        return array.cast(pa.large_binary())
    if types.is_dictionary(kind):
        return _decoded(array)
    if types.is_run_end_encoded(kind):
        runs = np.searchsorted(array.run_ends.to_numpy(), np.arange(len(array)) + array.offset, "right")
        return _array(array.values).take(runs)
    if isinstance(kind, pa.BaseExtensionType):
        return _extension(array)
    if types.is_fixed_size_list(kind):
        return _fixed_size_list(array)
    return map_children(array, _array)


def _decoded(array: pa.Array) -> pa.Array:
    values, indices = array.dictionary, array.indices
    if len(values) > len(array) and not columns.holds(values.type, _take_fails):
        used = pc.unique(indices).drop_null()  # only these entries are converted, however large the dictionary
        values = values.take(used)
        indices = pc.index_in(indices, used)
    return _array(values).take(indices)


def _take_fails(kind: pa.DataType) -> bool:
    return pa.types.is_string_view(kind) or pa.types.is_binary_view(kind) or pa.types.is_fixed_size_list(kind)


def _fixed_size_list(array: pa.Array) -> pa.Array:
    kind = array.type
    shape: list[int] = []
    while pa.types.is_fixed_size_list(kind):
        kind, shape = kind.value_type, [*shape, kind.list_size]
    if len(shape) > 1 and (tensor := _from_nested(array, shape)) is not None:
        return tensor
    if len(shape) > 1 or not shape[0]:
        return map_children(array, _array)
    if columns.is_number(kind):
        return array
    values = _array(array.values.slice(array.offset * shape[0], len(array) * shape[0]))
    return pa.FixedSizeListArray.from_arrays(values, shape[0], mask=columns.nulls_of(array))


def _from_nested(array: pa.Array, shape: list[int | None] | list[int]) -> pa.Array | None:
    """Nested lists of numbers as tensors, unless a null lies inside. Only their first axis may vary."""
    present = values = array.drop_null() if array.null_count and not _take_fails(array.type) else array
    for _ in shape:
        values = values.flatten()
        if values.null_count:
            return None
    if not columns.is_number(values.type):
        return None
    flat = values.to_numpy(zero_copy_only=False)
    lengths = columns.list_lengths(present)[columns.present_in(present)]
    rest = [size or 0 for size in shape[1:]]
    if shape[0] is None:
        rows = np.split(flat.reshape(lengths.sum(), *rest), np.cumsum(lengths)[:-1])[: len(lengths)]
        made = tensors.from_rows(rows, as_lists=True)
    else:
        made = tensors.from_dense(flat.reshape(len(lengths), shape[0], *rest), as_lists=True)
    return columns.spread(made, columns.present_in(array))


def _extension(array: pa.Array) -> pa.Array:
    kind = array.type
    storage = array.storage
    name = array.type.extension_name
    present = columns.present_in(storage)
    if name == json_values.NAME:
        return columns.spread(objects.from_json(storage.drop_null()), present)
    if name == _RAY_RAGGED_TENSOR:
        data, shapes = storage.flatten()
        values = _numbers(data.flatten())
        sizes = columns.list_lengths(data)
        pairs = zip(np.split(values, np.cumsum(sizes)[:-1]), shapes.to_pylist(), strict=False)
        return tensors.from_rows([None if shape is None else row.reshape(shape) for row, shape in pairs])
    if name in _RAY_TENSORS or isinstance(kind, pa.FixedShapeTensorType):
        rows = _numbers(storage.flatten()).reshape(present.sum(), *kind.shape)
        if order := getattr(kind, "permutation", None):
            rows = rows.transpose(0, *(axis + 1 for axis in order))
        return columns.spread(tensors.from_dense(rows), present)
    if name.startswith("datasets.") and (tensor := _from_nested(storage, list(kind.shape))) is not None:
        return tensor  # Array2D and its kin
    changed = _array(storage)
    if isinstance(kind, pa.JsonType):
        return pa.ExtensionArray.from_storage(pa.json_(changed.type), changed)
    return array if changed.type == storage.type else changed


def _numbers(values: pa.Array) -> np.ndarray:
    if values.null_count:
        raise ValueError("a tensor has a null inside it")
    if pa.types.is_fixed_size_binary(values.type):  # how Ray stores a tensor of text
        width = values.type.byte_width
        return np.frombuffer(values.buffers()[1], f"U{width // 4}", len(values), values.offset * width)
    if not tensors.can_hold(array := values.to_numpy(zero_copy_only=False)):
        raise ValueError(f"it is a tensor of {values.type}")
    return array
