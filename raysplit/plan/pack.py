"""Bundling items: into packs of one length, or into batches of so many padded tokens."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

import numpy as np

from raysplit.arrow.columns import offsets_of, ranges
from raysplit.errors import InputError
from raysplit.plan import binpack
from raysplit.plan.items import NO_BUNDLES, Bundles

Overflow = Literal["split", "truncate", "error"]

# Packs that are less full than this wait for the next window's documents, up to this many of them.
_FULL_ENOUGH = 0.998
_MOST_CARRIED = 32
_MOST_CARRIED_IN_ORDER = 4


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


def cut_to_fit(rows: np.ndarray, packing: Packing) -> np.ndarray:
    """The rows, with each that is longer than a pack in pieces. Wrapping cuts them later, where its packs end."""
    counts = -(-rows["length"] // packing.max_length)
    if isinstance(packing, Wrapping) or (counts == 1).all():
        return rows
    pieces = rows.repeat(counts)
    starts = packing.max_length * ranges(0 * counts, counts)
    pieces["offset"] += starts
    pieces["length"] = np.minimum(pieces["length"] - starts, packing.max_length)
    return pieces


def pack(documents: np.ndarray, packing: Packing, in_order: bool, is_last: bool) -> tuple[Bundles, Bundles]:
    """The packs of one window, and those that wait to be filled up from the next.

    `in_order` keeps documents near their neighbours, as a mix needs.
    """
    if not len(documents):
        return NO_BUNDLES, NO_BUNDLES
    if isinstance(packing, Wrapping):
        packs = _wrap(documents, packing.max_length)
    elif len(set(passes := documents[["source", "pass"]].tolist())) > len(np.unique(documents["source"])):
        groups = binpack.assign_in_order(documents["length"].tolist(), packing.max_length, passes)
        packs = Bundles.of_groups(documents, list(map(sorted, groups)))
    else:
        packs = Bundles.of_groups(documents, _assign(documents["length"].tolist(), packing.max_length, in_order))
    filled = packs.sums(packs.items["length"])
    if not isinstance(packing, Wrapping):
        filled[: run_bounds(packs)[-2]] = packing.max_length  # none of these may wait until after a later pass
    emptiest_first = np.argsort(filled, kind="stable")
    unfinished = int((filled < packing.max_length * (1 if isinstance(packing, Wrapping) else _FULL_ENOUGH)).sum())
    # At most half are carried, so that the first steps never wait for a long read.
    most = min(_MOST_CARRIED_IN_ORDER if in_order else _MOST_CARRIED, (len(packs) + 1) // 2)
    carried = 0 if is_last else min(unfinished, most)
    return packs.take(np.sort(emptiest_first[carried:])), packs.take(np.sort(emptiest_first[:carried]))


def run_bounds(packs: Bundles) -> np.ndarray:
    """Returns the bounds of the runs of packs that may come in any order, since no source starts a new pass in them.

    A pack in which one does is a run by itself.
    """
    items = packs.items
    starts_a_pass = np.zeros(len(packs), bool)
    for source in np.unique(items["source"]):
        is_own = items["source"] == source
        _, firsts = np.unique(items["pass"][is_own], return_index=True)
        starts_a_pass[packs.numbers()[is_own][firsts[1:]]] = True
    places = np.flatnonzero(starts_a_pass)
    return np.unique([0, *places, *(places + 1), len(packs)])


def _assign(lengths: list[int], capacity: int, in_order: bool) -> list[list[int]]:
    """Longest first is tighter on lengths that vary much, and in order on those that are alike, as GSM8K's are."""
    if in_order:
        return binpack.assign_in_order(lengths, capacity)
    groups = binpack.assign(lengths, capacity)
    if sum(lengths) >= _FULL_ENOUGH * capacity * (len(groups) - 1):
        return groups
    return min(groups, binpack.assign_in_order(lengths, capacity), key=len)


def _wrap(documents: np.ndarray, limit: int) -> Bundles:
    offsets = offsets_of(documents["length"])
    edges = np.append(np.arange(0, offsets[-1], limit), offsets[-1])
    cuts = np.union1d(offsets, edges)
    parents = np.searchsorted(offsets, cuts[:-1], "right") - 1
    pieces = documents.take(parents)
    pieces["offset"] += cuts[:-1] - offsets[parents]
    pieces["length"] = np.diff(cuts)
    return Bundles(pieces, np.searchsorted(cuts, edges))


def fill_batches(lengths: np.ndarray, max_tokens: int, max_rows: int | None) -> np.ndarray:
    """The bounds of batches that take the rows in their order, each until one more would pass `max_tokens` padded."""
    bounds = [0]
    longest = 0
    for index, length in enumerate(lengths.tolist()):
        longest = max(longest, length)
        rows = index - bounds[-1]
        if rows and (longest * (rows + 1) > max_tokens or rows == max_rows):
            bounds.append(index)
            longest = length
    return np.unique([*bounds, len(lengths)])
