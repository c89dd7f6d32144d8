"""Columns of tokens: measuring them, cutting pieces from them, and laying packs out as a model takes them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, convert, tensors
from raysplit.arrow.units import Units
from raysplit.errors import InputError, missing_column

IGNORE_INDEX = -100
LENGTH_ARGUMENTS = ("max_length_q", "max_length_k")  # of a flattened batch; they are plain numbers

# An attention mask would let documents see each other, and positions are made anew for each pack.
_NEVER_PACKED = {"attention_mask", "position_ids"}


def token_counts(table: pa.Table) -> np.ndarray:
    """Tokens in each row; zeros where the table has no `input_ids`."""
    tokens = tensors.number_lists(table["input_ids"]) if "input_ids" in table.column_names else None
    return np.zeros(table.num_rows, np.int64) if tokens is None else columns.list_lengths(tokens)


def column_lengths(name: str, table: pa.Table) -> np.ndarray:
    """A column of whole numbers, or the lengths of a column of lists or arrays."""
    if name not in table.column_names:
        fix = "Name the one that holds each row's tokens or its length with length_column, or tokenise in `transform`."
        raise missing_column(name, columns.visible(table).column_names, fix)
    array = columns.whole(table[name])
    if array.type == tensors.TYPE and all(layout.shape for layout in tensors.layouts_of(array)):
        return np.array(
            [tensors.TensorForm.read(text).shape[0] if text else 0 for text in array.flatten()[1].to_pylist()]
        )
    if columns.is_list(array.type):
        return columns.list_lengths(array)
    if not pa.types.is_integer(array.type) or array.null_count or (lengths := array.to_numpy()).min() < 0:
        raise InputError(f"Column {name!r} gives no length. It must hold lists, arrays or whole numbers from 0 up.")
    return lengths.astype(np.int64)


def token_columns(table: pa.Table, named: Sequence[str] | None) -> pa.Table:
    """`input_ids` and the per-token columns beside it, as plain lists. By default those are all lists of numbers."""
    required = ["input_ids", *(named or ())]
    for name in required:
        if name not in table.column_names:
            raise missing_column(name, table.column_names, "Packing needs tokens: tokenise in `transform`.")
    names = [name for name in (table.column_names if named is None else required) if name not in _NEVER_PACKED]
    lists = {name: array for name in names if (array := tensors.number_lists(table[name])) is not None}
    if "input_ids" not in lists and all(map(_is_empty, convert.to_values(table["input_ids"]))):
        # Arrow gives no number type to a column whose rows are all empty.
        return pa.table({"input_ids": pa.nulls(table.num_rows, pa.large_list(pa.int64()))})
    for name in set(required) - set(lists) - _NEVER_PACKED:
        raise InputError(
            f"Column {name!r} holds {convert.describe(table[name].type)}. Packing needs a list of numbers in each row."
        )
    lengths = columns.list_lengths(lists["input_ids"])
    for name, array in lists.items():
        if (columns.list_lengths(array) != lengths).any() or array.flatten().null_count:
            raise InputError(
                f"Column {name!r} does not have one number for each token of input_ids. "
                "Fix it, or leave it out with Packing(columns=[...])."
            )
    offsets = columns.offsets_of(lengths)
    values = {name: array.flatten() for name, array in lists.items()}
    if (is_real := _real_tokens(table, lengths)) is not None:
        offsets = columns.offsets_of(is_real)[offsets]
        values = {name: array.filter(is_real) for name, array in values.items()}
    return pa.table({name: pa.LargeListArray.from_arrays(offsets, array) for name, array in values.items()})


def _real_tokens(table: pa.Table, lengths: np.ndarray) -> np.ndarray | None:
    """Returns a mask of the tokens, end to end, that `attention_mask` does not call padding. None if that is all."""
    masks = tensors.number_lists(table["attention_mask"]) if "attention_mask" in table.column_names else None
    if masks is None or (flat := masks.flatten().to_numpy(zero_copy_only=False) != 0).all():
        return None
    has_mask = columns.present_in(masks)
    if (columns.list_lengths(masks) != lengths * has_mask).any():
        raise InputError("Column 'attention_mask' does not have one number for each token of input_ids. Fix it.")
    is_real = np.ones(lengths.sum(), bool)
    is_real[has_mask.repeat(lengths)] = flat
    return is_real


def _is_empty(row: object) -> bool:
    return row is None or (isinstance(row, list | str) and not row)


def pieces_of(tokens: pa.Table, rows: np.ndarray, offsets: np.ndarray, lengths: np.ndarray) -> pa.Table:
    """From each of these rows of `token_columns`, so many tokens from that offset on."""
    names = columns.visible(tokens).column_names
    arrays = [columns.whole(tokens[name]) for name in names]
    if (columns.list_lengths(arrays[0])[rows] == lengths).all():
        return columns.select(tokens, rows)
    bounds = columns.offsets_of(lengths)
    values = (array.values.take(columns.ranges(array.offsets.to_numpy()[rows] + offsets, lengths)) for array in arrays)
    pieces = pa.table([pa.LargeListArray.from_arrays(bounds, each) for each in values], names)
    return columns.with_origins_of(pieces, tokens.drop_columns(names).take(rows))


def token_values(documents: pa.Table) -> dict[str, pa.Array]:
    """Each per-token column, end to end. A document with no `labels` has loss on all its tokens."""
    values = {}
    for name in columns.visible(documents).column_names:
        array = columns.whole(documents[name])
        if array.null_count and name != "labels":
            raise InputError(
                f"Some rows have the per-token column {name!r} and others do not. "
                "Give it to all, or leave it out with Packing(columns=[...])."
            )
        if array.null_count:
            choices = [columns.whole(documents[each]).cast(pa.large_list(pa.int64())) for each in (name, "input_ids")]
            array = pa.concat_arrays(choices).take(np.arange(len(array)) + len(array) * ~columns.present_in(array))
        values[name] = array.flatten()
    return values


def pad_packs(packs: Units, max_length: int, pad_token_id: int = 0) -> dict[str, np.ndarray]:
    """One row of `max_length` for each pack, with `position_ids` and `labels` that keep its documents apart."""
    lengths = token_counts(packs.table)
    filled = np.add.reduceat(lengths, packs.bounds[:-1])
    positions = np.arange(max_length) - filled[:, None]  # the padding counts as one more document
    real = positions < 0
    positions[real] = columns.ranges(np.zeros_like(lengths), lengths)

    def padded(name: str, padding: int) -> np.ndarray:
        values = convert.to_numpy(flat[name])
        result = np.full(real.shape, padding, np.int64 if name in ("input_ids", "labels") else values.dtype)
        result[real] = values
        return result

    flat = token_values(packs.table)
    batch = {name: padded(name, pad_token_id if name == "input_ids" else 0) for name in flat}
    batch["labels"] = np.where(real & (positions > 0), batch.get("labels", batch["input_ids"]), IGNORE_INDEX)
    return {**batch, "position_ids": positions}


def flatten_packs(packs: Units) -> dict[str, Any]:
    """All documents in one row, with what transformers' `DataCollatorWithFlattening` would give beside it."""
    lengths = token_counts(packs.table)
    one = Units(packs.table, np.array([0, len(lengths)]))
    batch: dict[str, Any] = pad_packs(one, int(lengths.sum()))
    batch["seq_idx"] = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)[None]
    batch |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), columns.offsets_of(lengths).astype(np.int32))
    return batch | dict.fromkeys(LENGTH_ARGUMENTS, int(lengths.max()))
