"""64-bit fingerprints of rows, a column at a time.

Fingerprints are stored in checkpoints, so a change to their values needs a new state version.
They depend on values alone, not on how a block happens to type them: 1 and 1.0 agree, as do `string` and
`large_string`, and a null and an absent column or field.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from raysplit.core import columns
from raysplit.core.errors import InputError

_NULL = np.uint64(0x9E3779B97F4A7C15)
_SLICE_BYTES = 4 << 20  # every value is widened to 8 bytes, so big tables go a slice at a time


def fingerprints(table: pa.Table) -> np.ndarray:
    rows = max(1, _SLICE_BYTES * table.num_rows // max(1, table.nbytes))
    parts = [
        _record_codes(table.column_names, batch.columns, batch.num_rows)
        for batch in table.to_batches(max_chunksize=rows)
    ]
    return np.concatenate([np.empty(0, np.uint64), *parts])


def codes(array: pa.Array) -> np.ndarray:
    """One uint64 for each value. An integer is its own code."""
    kind = array.type
    if pa.types.is_null(kind):
        return np.full(len(array), _NULL)
    if pa.types.is_dictionary(kind):
        return codes(array.dictionary_decode())
    if array.null_count:
        result = np.full(len(array), _NULL)
        valid = array.is_valid()
        result[valid.to_numpy(zero_copy_only=False)] = codes(array.filter(valid))
        return result
    if isinstance(array, pa.ExtensionArray):
        return codes(columns.tensor_values(array))
    if pa.types.is_struct(kind):
        return _record_codes([field.name for field in kind], array.flatten(), len(array))
    if pa.types.is_map(kind):
        return codes(array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    if columns.is_list(kind):
        return _list_codes(codes(array.flatten()), columns.list_lengths(array))
    if pa.types.is_floating(kind):
        values = array.to_numpy().astype(np.float64)
        integral = (values == np.floor(values)) & (np.abs(values) < 2.0**63)
        return np.where(integral, np.where(integral, values, 0).astype(np.int64), values.view(np.int64)).view(np.uint64)
    if columns.is_number(kind):
        return array.to_numpy(zero_copy_only=False).astype(np.int64, copy=False).view(np.uint64)
    try:
        text = array.cast(pa.large_string()) if pa.types.is_temporal(kind) or pa.types.is_decimal(kind) else array
        return _hashes(text.cast(pa.large_binary()).to_numpy(zero_copy_only=False))
    except pa.ArrowNotImplementedError as error:
        raise InputError(f"Rows holding {kind} cannot be fingerprinted. Pass id_column or resumable=False.") from error


def _list_codes(items: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Each list is hashed where it lies, with no copy."""
    if len(items) and (lengths == lengths[0]).all():
        return _hashes(items.reshape(len(lengths), -1))
    offsets = columns.offsets_of(lengths).tolist()
    return _hashes(map(items.__getitem__, map(slice, offsets, offsets[1:])))


def _hashes(buffers: Iterable[Any]) -> np.ndarray:
    return np.fromiter(map(xxh3_64_intdigest, buffers), np.uint64)


def _record_codes(names: list[str], fields: list[pa.Array], length: int) -> np.ndarray:
    total = np.zeros(length, np.uint64)
    for name, field in zip(names, fields, strict=True):
        values = codes(field)
        total += np.where(
            values == _NULL, np.uint64(0), _mix(_mix(values) + np.uint64(xxh3_64_intdigest(name.encode())))
        )
    return total


def _mix(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser: a bijection, so sums over fields do not cancel."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
