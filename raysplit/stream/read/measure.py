"""Writing rows' lengths into their items, and leaving out the rows that no batch or pack can take."""

from typing import Any

import numpy as np

from raysplit.arrow import columns, tokens
from raysplit.errors import InputError
from raysplit.plan.pack import Packing
from raysplit.record.notes import DROPPED
from raysplit.stream.options import Options
from raysplit.stream.stats import Stats
from raysplit.stream.transform import Made

_MAKE_ROOM = "Raise max_tokens, or truncate the rows: with a trainer's max_length, in a map or in `transform`."


def measured(made: Made, options: Options, stats: Stats) -> Made:
    """Returns the rows with their lengths. Rows that are to be packed keep only their per-token columns."""
    batches = options.batches
    if not made.table.num_rows:
        return made
    if batches.packing:
        return _as_documents(made, batches.packing, stats)
    items = made.items
    if batches.needs_lengths:
        items["length"] = items["total"] = options.lengths(made.table)
    if options.footprints:
        items["computed"], items["padded"] = options.footprints(made.table)
    if batches.max_tokens:
        return made.without(_too_long(items["length"], batches.max_tokens, "max_tokens", _MAKE_ROOM))
    if batches.step_room and batches.step_room.max_tokens:
        needed = np.maximum(items["computed"], -(-items["padded"] // batches.step_room.padded_factor))
        return made.without(_too_long(needed, batches.step_room.max_tokens, "max_tokens", _MAKE_ROOM))
    return made


def _as_documents(made: Made, packing: Packing, stats: Stats) -> Made:
    table = tokens.token_columns(columns.visible(made.table), packing.columns)
    table = columns.with_origins_of(table, made.table)
    lengths = tokens.token_counts(table)
    kept = lengths.clip(max=packing.max_length) if packing.overflow == "truncate" else lengths

    items = made.items
    was_measured = items["total"] > 0  # before the resume, so its cut has been counted
    items["cut"] += np.where(was_measured, 0, lengths - kept)
    items["length"] = items["total"] = kept

    empty = np.flatnonzero(lengths == 0).tolist()
    stats.dropped += len(empty)
    left_out: dict[int, Any] = dict.fromkeys(empty, (DROPPED, "It has no tokens."))
    if packing.overflow == "error":
        fix = 'Raise max_length, or set overflow to "split" or "truncate".'
        left_out |= _too_long(lengths, packing.max_length, "max_length", fix)
    return made._replace(table=table).without(left_out)


def _too_long(lengths: np.ndarray, most: int, setting: str, fix: str) -> dict[int, InputError]:
    over = np.flatnonzero(lengths > most).tolist()
    return {index: InputError(f"has {lengths[index]} tokens, more than {setting}={most}. {fix}") for index in over}
