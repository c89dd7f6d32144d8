"""64-bit fingerprints of canonical rows, a column at a time.

Fingerprints are stored in checkpoints, so a change to their values needs a new state version.
They depend on a row's values alone, not on how its block happens to type them: 1 and 1.0 agree, as do a time in two
units, a decimal at two scales, and a null and an absent column or field.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from raysplit.arrow import canonical, columns, tensors

_NULL = np.uint64(0x9E3779B97F4A7C15)
_SLICE_BYTES = 4 << 20  # every value is widened to 8 bytes, so big tables go a slice at a time
_SHORT_BYTES = 4096
_IN_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_NO_FINGERPRINT = "Rows that hold it have no fingerprint, so pass id_column or resumable=False."


def fingerprints(table: pa.Table) -> np.ndarray:
    rows = max(1, _SLICE_BYTES * table.num_rows // max(1, table.nbytes))
    parts = [np.empty(0, np.uint64)]
    for batch in table.to_batches(max_chunksize=rows):
        parts.append(np.zeros(batch.num_rows, np.uint64))
        for name, array in zip(table.column_names, batch.columns, strict=True):
            with columns.naming(name, _NO_FINGERPRINT):
                parts[-1] += field_codes(name, array)
    return np.concatenate(parts)


def field_codes(name: str, array: pa.Array) -> np.ndarray:
    """What a column adds to its rows' fingerprints, or a field to its struct's."""
    values = codes(array)
    return np.where(values == _NULL, np.uint64(0), mix(mix(values) + np.uint64(xxh3_64_intdigest(name.encode()))))


def codes(array: pa.Array) -> np.ndarray:
    """One uint64 for each value. An integer is its own code."""
    kind = array.type
    if array.null_count == len(array):
        return np.full(len(array), _NULL)
    if array.null_count:
        result = np.full(len(array), _NULL)
        result[columns.present_in(array)] = codes(array.drop_null())
        return result
    if isinstance(array, pa.ExtensionArray):
        return codes(array.storage)
    if kind == tensors.TYPE:
        return _tensor_codes(array)
    if pa.types.is_struct(kind):
        return sum(map(field_codes, kind.names, array.flatten()), np.zeros(len(array), np.uint64))
    if pa.types.is_map(kind):
        return codes(canonical.map_entries(array))
    if columns.is_list(kind):
        return _list_codes(codes(array.flatten()), columns.list_lengths(array))
    if pa.types.is_floating(kind):
        with np.errstate(invalid="ignore"):
            values = array.to_numpy().astype(np.float64)
            whole = (values == np.floor(values)) & (np.abs(values) < 2.0**63)
        return np.where(whole, np.where(whole, values, 0).astype(np.int64), values.view(np.int64)).view(np.uint64)
    if columns.is_number(kind):
        return array.to_numpy(zero_copy_only=False).astype(np.int64, copy=False).view(np.uint64)
    if hasattr(kind, "unit"):
        counts = array.view(pa.int64() if kind.bit_width == 64 else pa.int32()).to_numpy().astype(np.int64)
        seconds, rest = np.divmod(counts, _IN_A_SECOND[kind.unit])
        return mix(seconds.view(np.uint64)) + (rest * (10**9 // _IN_A_SECOND[kind.unit])).view(np.uint64)
    if pa.types.is_decimal(kind):
        # The digits without the zeros at either end, and the place of the last.
        digits = array.view(_unscaled(kind)).cast(pa.large_string())
        trimmed = pc.utf8_rtrim(digits, "0")
        size, kept = (pc.utf8_length(each).to_numpy() for each in (digits, trimmed))
        return codes(trimmed) + mix(np.where(kept, size - kept - kind.scale, 0).view(np.uint64))
    text = array.cast(pa.large_string()) if pa.types.is_date(kind) else array
    return _hashes(text.cast(pa.large_binary()).to_numpy(zero_copy_only=False))


def _unscaled(kind: pa.DataType) -> pa.DataType:
    return getattr(pa, f"decimal{kind.bit_width}")(kind.precision, 0)


def _tensor_codes(array: pa.Array) -> np.ndarray:
    """A tensor that another block may hold as lists is hashed as those. Any other is hashed where it lies."""
    layouts = tensors.layouts_of(array)
    if len({(layout.dtype, len(layout.shape), layout.as_lists) for layout in layouts}) > 1:
        return np.concatenate([_tensor_codes(array.slice(row, 1)) for row in range(len(array))])
    if layouts[0].as_lists or len(layouts[0].shape) == 1:
        return codes(tensors.to_lists(array, nested=layouts[0].as_lists))
    data, edges = tensors.bytes_of(array)
    return _list_codes(data, np.diff(edges)) + mix(codes(array.field(1)))


def _list_codes(items: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Long lists are hashed where they lie, with no copy."""
    if len(items) and (lengths == lengths[0]).all():
        size = items.nbytes // len(lengths)
        # numpy makes a scalar of a short row's bytes in half the time that it takes to make a view.
        return _hashes(items.view(f"V{size}") if size <= _SHORT_BYTES else items.reshape(len(lengths), -1))
    offsets = columns.offsets_of(lengths).tolist()
    return _hashes(map(items.__getitem__, map(slice, offsets, offsets[1:])))


def _hashes(buffers: Iterable[Any]) -> np.ndarray:
    return np.fromiter(map(xxh3_64_intdigest, buffers), np.uint64)


def mix(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser: a bijection, so sums over fields do not cancel."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
