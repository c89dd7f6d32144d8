"""Collators, which turn rows into the batches that a loop gets. A batch counts *units*: rows, packs or whole blocks."""

import sys
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from raysplit.arrow import columns, convert, objects, tensors
from raysplit.arrow.tokens import LENGTH_ARGUMENTS, flatten_packs, pad_packs
from raysplit.arrow.units import Units
from raysplit.cluster import compat
from raysplit.errors import InputError, missing_column
from raysplit.plan.pack import Packing
from raysplit.turns import users_code

Cut = Callable[[int, int], Any]
# Goes with every packed batch. With a cache, transformers ignores where `position_ids` says that documents start.
NO_CACHE = {"use_cache": False}


class Collator:
    """`prepare` does what can be done once for a round, and returns a function from a range of units to a batch."""

    window: int | None = None  # batches made at a time; None for a whole round
    threads: int = 0  # that make the next window while this one is in use

    def prepare(self, units: Units) -> Cut:
        raise NotImplementedError


class TensorCollator(Collator):
    """Numbers become tensors. Ragged rows become lists of tensors, and everything else lists of Python values."""

    def __init__(self, dtypes: Any, packing: Packing | None) -> None:
        kinds = dtypes.values() if isinstance(dtypes, Mapping) else [dtypes]
        if not all(kind is None or isinstance(kind, torch.dtype) for kind in kinds):
            raise InputError(f"dtypes must be a torch.dtype or a dict of them by column, not {dtypes!r}.")
        self._dtypes = dtypes
        self._packing = packing

    def prepare(self, units: Units) -> Cut:
        if self._packing and self._packing.flatten:
            return lambda start, stop: self._flattened(units.slice(start, stop))
        if self._packing:
            padded = {
                name: _tensor(values, self._dtype(name)) for name, values in _padded(units, self._packing).items()
            }
            self._check_names(list(padded))
            return lambda start, stop: {name: values[start:stop] for name, values in padded.items()} | NO_CACHE
        table = columns.visible(units.table)
        bounds = units.bounds.tolist()
        self._check_names(table.column_names)
        cuts = {name: self._column(name, columns.whole(table[name])) for name in table.column_names}
        return lambda start, stop: {name: cut(bounds[start], bounds[stop]) for name, cut in cuts.items()}

    def _flattened(self, packs: Units) -> dict[str, Any]:
        batch = flatten_packs(packs)
        self._check_names(list(batch))
        for name in batch.keys() - LENGTH_ARGUMENTS:
            is_index = name.startswith(("cu_seq_lens", "seq_idx")) and not isinstance(self._dtypes, Mapping)
            batch[name] = _tensor(batch[name], None if is_index else self._dtype(name))  # the kernels need int32
        return batch | NO_CACHE

    def _dtype(self, name: str) -> Any:
        return self._dtypes.get(name) if isinstance(self._dtypes, Mapping) else self._dtypes

    def _check_names(self, found: list[str]) -> None:
        if isinstance(self._dtypes, Mapping):
            for name in self._dtypes:
                if name not in found:
                    raise missing_column(name, found, "Correct it in dtypes.")

    def _column(self, name: str, array: pa.Array) -> Cut:
        dtype = self._dtype(name)
        if array.type == tensors.TYPE:
            numeric = all(layout.dtype.kind in "biufc" for layout in tensors.layouts_of(array))
        else:
            numeric = _holds_numbers(array.type)
        if not numeric:
            if isinstance(self._dtypes, Mapping) and dtype is not None and not pa.types.is_null(array.type):
                raise InputError(
                    f"Column {name!r} holds {convert.describe(array.type)}, which cannot become {dtype}. "
                    "Take it out of dtypes."
                )
            return lambda start, stop: convert.to_values(array[start:stop])
        lists = array if columns.is_list(array.type) and columns.is_number(array.type.value_type) else None
        if lists is not None and not lists.null_count and not (flat := lists.flatten()).null_count:
            return _list_cut(_tensor(convert.to_numpy(flat), dtype), columns.list_lengths(lists))
        plain = columns.is_number(array.type) and not array.null_count
        if (values := convert.to_numpy(array) if plain else _dense(array)) is not None:
            tensor = _tensor(values, dtype)
            return lambda start, stop: tensor[start:stop]
        return lambda start, stop: _nested(convert.to_numpy(array[start:stop]), dtype)


def _padded(packs: Units, packing: Packing) -> dict[str, np.ndarray]:
    return pad_packs(packs, packing.max_length, packing.pad_token_id)


def _dense(array: pa.Array) -> np.ndarray | None:
    return tensors.to_dense(array) if array.type == tensors.TYPE else None


def _holds_numbers(kind: pa.DataType) -> bool:
    return _holds_numbers(kind.value_type) if columns.is_list(kind) else columns.is_number(kind) or kind == tensors.TYPE


def _tensor(values: np.ndarray, dtype: Any) -> torch.Tensor:
    return torch.as_tensor(np.require(values, requirements="W"), dtype=dtype)


def _list_cut(flat: torch.Tensor, lengths: np.ndarray) -> Cut:
    if (lengths == lengths[0]).all():
        rows = flat.view(len(lengths), int(lengths[0]))
        return lambda start, stop: rows[start:stop]
    sizes = lengths.tolist()
    offsets = columns.offsets_of(lengths).tolist()

    def cut(start: int, stop: int) -> Any:
        values = flat[offsets[start] : offsets[stop]]
        parts = sizes[start:stop]
        return values.view(len(parts), parts[0]) if len(set(parts)) == 1 else list(values.split(parts))

    return cut


def _nested(values: Any, dtype: Any) -> Any:
    """One tensor where the rows have one shape, as Ray gives; otherwise a list."""
    if not isinstance(values, np.ndarray | list):
        return values
    if isinstance(values, np.ndarray) and values.dtype != object:
        return _tensor(values, dtype) if values.dtype.kind in "biufc" else values
    rows = [_nested(row, dtype) for row in values]
    stackable = rows and all(
        isinstance(row, torch.Tensor) and (row.shape, row.dtype) == (rows[0].shape, rows[0].dtype) for row in rows
    )
    return torch.stack(rows) if stackable else rows


class UserCollator(Collator):
    """Calls a `collate_fn` with the format that Ray would give it."""

    def __init__(self, collate_fn: Any, packing: Packing | None, prefetch_batches: int) -> None:
        if not callable(collate_fn):
            raise InputError(f"collate_fn must be callable, not {collate_fn!r}.")
        self._collate_fn = collate_fn
        self._packing = packing
        self.window = max(1, prefetch_batches)
        self.threads = 1 if prefetch_batches else 0
        self._format: Callable[[pa.Table], Any] = convert.to_columns
        if classes := sys.modules.get("ray.data.collate_fn"):
            if isinstance(collate_fn, classes.ArrowBatchCollateFn):
                self._format = _as_ray_block
            elif isinstance(collate_fn, classes.PandasBatchCollateFn):
                self._format = lambda table: compat.to_pandas(_as_ray_block(table))
        if packing and packing.flatten and self._format is not convert.to_columns:
            raise InputError("A flattened batch is no table. Give flatten=True a collate_fn that takes numpy columns.")

    def prepare(self, units: Units) -> Cut:
        def cut(start: int, stop: int) -> Any:
            part = units.slice(start, stop)
            if self._packing and self._packing.flatten:
                return self._collated(flatten_packs(part))
            table = convert.to_table(_padded(part, self._packing)) if self._packing else columns.visible(part.table)
            return self._collated(self._format(table))

        return cut

    def _collated(self, given: Any) -> Any:
        with users_code:
            batch = _join_chunks(self._collate_fn(given))
        if self._packing and isinstance(batch, MutableMapping) and "position_ids" in batch:
            batch.update(NO_CACHE)
        return batch


def _as_ray_block(table: pa.Table) -> pa.Table:
    """Gives tensors and Python objects the Arrow types that Ray has for them."""
    for index, field in enumerate(table.schema):
        if columns.holds(field.type, lambda kind: kind in (tensors.TYPE, objects.TYPE)):
            values = convert.to_numpy(table[index]) if field.type == tensors.TYPE else convert.to_values(table[index])
            table = table.set_column(index, field.name, compat.to_arrow(values))
    return table


def _join_chunks(batch: Any) -> Any:
    """Ray takes a dict or sequence in which every value is a list of tensors for columns in chunks, and joins them."""
    values = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    if not values or not all(
        isinstance(value, list | tuple) and value and all(isinstance(chunk, torch.Tensor) for chunk in value)
        for value in values
    ):
        return batch
    if isinstance(batch, Mapping):
        return {name: torch.cat(list(chunks)) for name, chunks in batch.items()}
    return type(batch)(torch.cat(list(chunks)) for chunks in batch)
