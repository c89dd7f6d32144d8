"""Turning pulled rows into those that are trained, on a background thread: they are transformed and measured."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysplit.arrow import columns, fingerprint, join, tokens
from raysplit.arrow.columns import EMPTY, KEY, PASS, POSITION
from raysplit.errors import InputError
from raysplit.files import parcels
from raysplit.files.rows import expanded
from raysplit.plan.items import ITEM, NO_ITEMS, STARTS_BLOCK, UNTRACED, joined, places_at
from raysplit.plan.pack import Packing
from raysplit.record.exclusion import Matcher
from raysplit.record.notes import DROPPED, EXCLUDED
from raysplit.stream.options import Options, SourceOptions
from raysplit.stream.prepare import envelopes
from raysplit.stream.prepare.chunks import Chunker
from raysplit.stream.resume.functions import Functions
from raysplit.stream.stats import Stats
from raysplit.stream.transform import Made, Transform

_MAKE_ROOM = "Raise max_tokens, or truncate the rows: with a trainer's max_length, in a map or in `transform`."


@dataclass(frozen=True)
class PreparedRows:
    made: Made
    stats: Stats
    used: int  # the source rows that `made` came from
    row_bytes: float  # of what is made of a source row
    lacking: int  # rows that the shuffle buffer is short of
    is_last: bool
    held: pa.Table  # what the transform is holding back
    why_not_held: InputError | None  # if that cannot be stored. It matters only to a run that saves its state


def without_excluded(made: Made, matcher: Matcher) -> Made:
    if not matcher.lines:
        return made
    excluded = np.flatnonzero(matcher.matches(made.table)).tolist()
    return made.without(dict.fromkeys(excluded, (EXCLUDED, "It is in exclude.")))


class RowPreparer:
    """Prepares the rows of one read of one source."""

    def __init__(
        self,
        chunker: Chunker,
        transform: Transform | None,
        own: SourceOptions,
        options: Options,
        functions: Functions,
        excluded: Matcher,
    ) -> None:
        """`transform` has been started for this read."""
        self._chunker = chunker
        self._transform = transform
        self._own = own
        self._options = options
        self._functions = functions
        self._excluded = excluded
        self._holding = 0  # rows, inside the transform

    def prepare(
        self, tables: list[pa.Table], rows: int, size: int, is_all_pulled: bool, are_last: bool
    ) -> PreparedRows:
        """Takes these tables in, and prepares about so many `rows` of all that wait, or `size` bytes."""
        stats = Stats()
        parts = []
        used = 0
        made_bytes = 0

        def is_full() -> bool:
            return made_bytes > size

        for chunk in self._chunker.chunks(tables, rows, is_all_pulled, is_full):
            parts.append(self._tried(self._transformed(chunk, stats)))
            used += len(chunk)
            made_bytes += parts[-1].table.nbytes
        is_last = are_last and not self._chunker.waiting
        if is_last and self._transform:
            last = self._transform.apply(EMPTY, NO_ITEMS, stats, flush=True)
            parts.append(self._tried(self._functions.with_keys_of_dropped(last)))
        made = measured(self._as_one(parts), self._options, stats)
        stats.truncated += int(made.spent["cut"].sum())

        held_before = self._holding
        self._holding = self._transform.holding if self._transform else 0
        held, why_not_held = self._held()
        return PreparedRows(
            made=made,
            stats=stats,
            used=used + held_before - self._holding,
            row_bytes=made_bytes / max(1, used),
            lacking=self._chunker.lacking,
            is_last=is_last,
            held=held,
            why_not_held=why_not_held,
        )

    def _transformed(self, chunk: pa.Table, stats: Stats) -> Made:
        given = without_excluded(Made(chunk.drop_columns([PASS, POSITION]), _items_of(chunk)), self._excluded)
        if parcels.are_envelopes(chunk):
            opened = envelopes.opened(given, self._own.id_column, self._functions.keys_of_empty, stats)
            given = without_excluded(opened, self._excluded)
        if len(given.items) and not (self._transform and self._transform.takes_records):
            in_columns, given = given.sifted(expanded)
            given = given._replace(table=EMPTY if in_columns is None else in_columns)
        if self._transform is None:
            return given
        made = self._chunker.transformed(self._transform, given, stats)
        if (made.items["flags"] & UNTRACED).any():
            made = made._replace(table=_named_by_ids(made.table, given.table, self._own.id_column))
        return given.then(self._functions.with_keys_of_dropped(made))

    def _tried(self, made: Made) -> Made:
        """Leaves out the rows that the collator would fail on. Once a row is in a batch, the ranks count on it."""
        if not (self._own.trial and self._own.skip_rules.max_bad_rows and len(made.items)):
            return made
        _, sound = made.sifted(self._own.trial)
        return sound

    def _as_one(self, parts: list[Made]) -> Made:
        if self._options.batches.whole_blocks:
            for part in parts:
                part.items["flags"][:1] |= STARTS_BLOCK
        if len(parts) == 1:
            return parts[0]
        return Made(
            table=join.concat([part.table for part in parts]),
            items=joined(part.items for part in parts),
            spent=joined(part.spent for part in parts),
            notes=[note for part in parts for note in part.notes],
        )

    def _held(self) -> tuple[pa.Table, InputError | None]:
        if self._transform is None or not self._options.resumable:
            return EMPTY, None
        try:
            return self._transform.held(), None
        except InputError as error:
            return EMPTY, error


def _items_of(chunk: pa.Table) -> np.ndarray:
    items = np.zeros(len(chunk), ITEM)
    items["pass"] = chunk[PASS].to_numpy()
    items["place"] = places_at(chunk[POSITION].to_numpy())
    if KEY in chunk.column_names:
        items["key"] = chunk[KEY].to_numpy().view(np.int64)
    return items


def _named_by_ids(made: pa.Table, given: pa.Table, id_column: str | None) -> pa.Table:
    """Returns untraced rows with the origins of the `given` rows whose ids they have kept, if all have one."""
    if id_column not in made.column_names or KEY not in given.column_names:
        return made
    keys = pa.array(fingerprint.codes(columns.whole(made[id_column])))
    rows = pc.index_in(keys, given[KEY])
    return made if rows.null_count else columns.with_origins_of(made, given.take(rows))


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
