"""Packing documents of tokens into rows of one length."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa

from raysplit.core import binpack, columns, convert, join, tensors
from raysplit.core.columns import FIRST, PASS, SOURCE
from raysplit.core.errors import InputError, missing_column
from raysplit.core.stats import Stats
from raysplit.core.units import NO_UNITS, Units

IGNORE_INDEX = -100
LENGTH_ARGUMENTS = ("max_length_q", "max_length_k")  # of a flattened batch; they are plain numbers
Overflow = Literal["split", "truncate", "error"]

# Packs that are less full than this wait for the next round's documents, up to this many of them.
_FULL_ENOUGH = 0.998
_MOST_CARRIED, _MOST_CARRIED_IN_ORDER = 32, 4


@dataclass(frozen=True)
class Packing:
    """How to pack `input_ids` and the per-token columns beside it.

    Args:
        max_length: Tokens in a pack.
        overflow: What becomes of a longer document: "split" into pieces, "truncate" (counted) or "error".
        pad_token_id: What fills the end of a pack.
        columns: The per-token columns to keep. By default, every column that holds lists of numbers.
        flatten: Joins a batch's packs into one row with no padding, and says where its documents start in the forms
            that flash attention and hybrid models read.
    """

    max_length: int
    _: KW_ONLY
    overflow: Overflow = "split"
    pad_token_id: int = 0
    columns: tuple[str, ...] | None = None
    flatten: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.max_length, int) or self.max_length < 1:
            raise InputError(f"max_length must be a whole number of at least 1, not {self.max_length!r}.")
        if self.overflow not in get_args(Overflow):
            raise InputError(f"overflow must be one of {get_args(Overflow)}, not {self.overflow!r}.")
        if not isinstance(self.pad_token_id, int):
            raise InputError(f"pad_token_id must be a token id, not {self.pad_token_id!r}. The EOS token's id will do.")
        if isinstance(self.columns, str):
            raise InputError(f"columns must be a list of names, such as [{self.columns!r}].")


@dataclass(frozen=True)
class Wrapping(Packing):
    """TRL's "wrapped" strategy: documents end to end, cut wherever a pack is full."""


class Packer:
    """Turns rows into packs, one round at a time. `carry` holds the packs that are waiting to be filled up."""

    def __init__(self, packing: Packing, carry: Units = NO_UNITS, in_order: bool = False) -> None:
        """`in_order` keeps documents near their neighbours, as a mix needs."""
        self.packing, self.carry = packing, carry
        self._assign = binpack.assign_in_order if in_order else binpack.assign
        self._most_carried = _MOST_CARRIED_IN_ORDER if in_order else _MOST_CARRIED

    def pack(self, table: pa.Table, stats: Stats, flush: bool = False) -> Units:
        return self.pack_documents(self.documents(table, stats), flush)

    def pack_documents(self, documents: pa.Table, flush: bool) -> Units:
        pieces = join.concat([self.carry.table, documents])
        if not pieces.num_rows:
            return NO_UNITS
        if isinstance(self.packing, Wrapping):
            packs = _wrap(pieces, self.packing.max_length)
        else:
            groups = self._assign(token_counts(pieces).tolist(), self.packing.max_length)
            order = [index for group in groups for index in group]
            packs = Units(pieces.take(order), columns.offsets_of([len(group) for group in groups]))
        filled = np.add.reduceat(token_counts(packs.table), packs.bounds[:-1])
        emptiest_first = np.argsort(filled, kind="stable")
        unfinished = int((filled < _FULL_ENOUGH * self.packing.max_length).sum())
        # At most half are carried, so that the first steps never wait for a long read.
        carried = 0 if flush else min(unfinished, self._most_carried, (len(packs) + 1) // 2)
        self.carry = packs.take(emptiest_first[:carried])
        return packs.take(np.sort(emptiest_first[carried:]))

    def documents(self, table: pa.Table, stats: Stats) -> pa.Table:
        """The per-token columns, with every row cut to fit."""
        if not table.num_rows:
            return table
        lists = self._token_columns(table)
        lengths = columns.list_lengths(lists["input_ids"]) if lists else np.zeros(table.num_rows, np.int64)
        limit = self.packing.max_length
        stats.dropped += int((lengths == 0).sum())
        stats.split += int((lengths > limit).sum()) if self.packing.overflow == "split" else 0
        if not lengths.any():
            return columns.EMPTY
        if self.packing.overflow == "error" and lengths.max() > limit:
            raise InputError(
                f"A row has {lengths.max()} tokens, more than max_length={limit}. "
                'Raise max_length, or set overflow to "split" or "truncate".'
            )
        values = {name: array.flatten() for name, array in lists.items()}
        if self.packing.overflow == "truncate" and lengths.max() > limit:
            kept = np.minimum(lengths, limit)
            stats.truncated += int((lengths - kept).sum())
            positions = columns.ranges(columns.offsets_of(lengths)[:-1], kept)
            values, lengths = {name: flat.take(positions) for name, flat in values.items()}, kept
        offsets = columns.offsets_of(lengths)
        if isinstance(self.packing, Wrapping):
            return _cut(values, np.unique(offsets), offsets)
        counts = -(-lengths // limit)
        starts = np.repeat(offsets[:-1], counts) + limit * columns.ranges(np.zeros_like(counts), counts)
        return _cut(values, np.append(starts, offsets[-1]), offsets)

    def _token_columns(self, table: pa.Table) -> dict[str, pa.Array]:
        named = self.packing.columns
        required = ["input_ids", *(named or ())]
        for name in required:
            if name not in table.column_names:
                raise missing_column(name, table.column_names, "Packing needs tokens: tokenise in `transform`.")
        # An attention mask would let documents see each other, and positions are made anew for each pack.
        names = [n for n in (required if named is not None else table.column_names) if n not in _NEVER_PACKED]
        lists = {name: array for name in names if (array := tensors.number_lists(table[name])) is not None}
        if "input_ids" not in lists and all(map(_is_empty, convert.to_values(table["input_ids"]))):
            return {}  # Arrow gives no number type to a column whose rows are all empty
        for name in set(required) - set(lists) - _NEVER_PACKED:
            raise InputError(
                f"Column {name!r} holds {convert.describe(table[name].type)}. "
                "Packing needs a list of numbers in each row."
            )
        lengths = columns.list_lengths(lists["input_ids"])
        for name, array in lists.items():
            if (columns.list_lengths(array) != lengths).any() or array.flatten().null_count:
                raise InputError(
                    f"Column {name!r} does not have one number for each token of input_ids. "
                    "Fix it, or leave it out with Packing(columns=[...])."
                )
        return lists


_NEVER_PACKED = {"attention_mask", "position_ids"}


def _is_empty(row: object) -> bool:
    return row is None or (isinstance(row, list | str) and not row)


def token_counts(table: pa.Table) -> np.ndarray:
    """Tokens in each row; zeros where the table has no `input_ids`."""
    tokens = tensors.number_lists(table["input_ids"]) if "input_ids" in table.column_names else None
    return np.zeros(table.num_rows, np.int64) if tokens is None else columns.list_lengths(tokens)


def _cut(values: dict[str, pa.Array], cuts: np.ndarray, row_starts: np.ndarray) -> pa.Table:
    pieces = {name: pa.LargeListArray.from_arrays(cuts, flat) for name, flat in values.items()}
    return pa.table({**pieces, FIRST: np.isin(cuts[:-1], row_starts)})


def _wrap(pieces: pa.Table, limit: int) -> Units:
    offsets = columns.offsets_of(token_counts(pieces))
    edges = np.append(np.arange(0, offsets[-1], limit), offsets[-1])
    cuts = np.union1d(offsets, edges)
    table = _cut(token_values(pieces), cuts, offsets[:-1][pieces[FIRST].to_numpy()])
    for name in (name for name in (SOURCE, PASS) if name in pieces.column_names):
        table = table.append_column(name, pieces[name].take(np.searchsorted(offsets, cuts[:-1], "right") - 1))
    return Units(table, np.searchsorted(cuts, edges))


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


def pad_packs(packs: Units, packing: Packing) -> dict[str, np.ndarray]:
    """One row of `max_length` for each pack, with `position_ids` and `labels` that keep its documents apart."""
    lengths = token_counts(packs.table)
    filled = np.add.reduceat(lengths, packs.bounds[:-1])
    positions = np.arange(packing.max_length) - filled[:, None]  # the padding counts as one more document
    real = positions < 0
    positions[real] = columns.ranges(np.zeros_like(lengths), lengths)

    def padded(name: str, padding: int) -> np.ndarray:
        values = convert.to_numpy(flat[name])
        result = np.full(real.shape, padding, np.int64 if name in ("input_ids", "labels") else values.dtype)
        result[real] = values
        return result

    flat = token_values(packs.table)
    batch = {name: padded(name, packing.pad_token_id if name == "input_ids" else 0) for name in flat}
    batch["labels"] = np.where(real & (positions > 0), batch.get("labels", batch["input_ids"]), IGNORE_INDEX)
    return {**batch, "position_ids": positions}


def flatten_packs(packs: Units) -> dict[str, Any]:
    """All documents in one row, with what transformers' `DataCollatorWithFlattening` would give beside it."""
    lengths = token_counts(packs.table)
    one = Units(packs.table, np.array([0, len(lengths)]))
    batch: dict[str, Any] = pad_packs(one, Packing(int(lengths.sum())))
    batch["seq_idx"] = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)[None]
    batch |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), columns.offsets_of(lengths).astype(np.int32))
    return batch | dict.fromkeys(LENGTH_ARGUMENTS, int(lengths.max()))
