"""Preparing rows on a background thread: pull them, set aside those that may be done, transform and measure them."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysplit.arrow import columns, fingerprint, join
from raysplit.arrow.columns import EMPTY, KEY, PASS, POSITION
from raysplit.errors import InputError
from raysplit.files import parcels
from raysplit.files.rows import expanded
from raysplit.plan.items import ITEM, NO_ITEMS, STARTS_BLOCK, UNTRACED, joined, places_at
from raysplit.record.exclusion import Matcher
from raysplit.record.notes import EXCLUDED
from raysplit.stream.options import Options, SourceOptions
from raysplit.stream.read import envelopes
from raysplit.stream.read.chunks import Chunker
from raysplit.stream.read.measure import measured
from raysplit.stream.read.rows import Rows
from raysplit.stream.resume.claims import MaybeDone
from raysplit.stream.resume.source_ledger import SourceLedger
from raysplit.stream.stats import Stats
from raysplit.stream.transform import Made, Transform


class Request(NamedTuple):
    pull_to: int  # the rows that this rank is to have pulled in all
    rows: int  # to prepare, where some may be left waiting
    size: int  # the bytes to pull and to make, at most
    returned: Sequence[pa.Table] = ()  # rows that were set aside, and have turned out not to be done
    more_may_return: bool = False


@dataclass(frozen=True)
class PreparedRows:
    """The answer to a `Request`."""

    made: Made
    maybe_done: list[MaybeDone]  # set aside until the ranks have settled whether they were trained
    held: pa.Table | InputError  # what the transform is holding back, or why that cannot be stored
    stats: Stats
    used: int  # the source rows that `made` came from
    row_bytes: float  # of a source row, or of what is made of it if that is more
    lacking: int  # rows that the shuffle buffer is short of
    has_stranger: bool  # a row that was not trained stands at a position that was
    is_last: bool


class Supply(NamedTuple):
    """Where the rows of one read come from."""

    rows: Rows
    chunker: Chunker
    add_keys: Callable[[pa.Table], pa.Table]


def without_excluded(made: Made, matcher: Matcher) -> Made:
    if not matcher.lines:
        return made
    excluded = np.flatnonzero(matcher.matches(made.table)).tolist()
    return made.without(dict.fromkeys(excluded, (EXCLUDED, "It is in exclude.")))


class RowPreparer:
    """Prepares the rows of one read of one source."""

    def __init__(
        self,
        supply: Supply,
        transform: Transform | None,
        own: SourceOptions,
        options: Options,
        ledger: SourceLedger,
        excluded: Matcher,
    ) -> None:
        """`transform` has been started for this read."""
        self._rows, self._chunker, self._add_keys = supply
        self._transform = transform
        self._own = own
        self._options = options
        self._ledger = ledger
        self._excluded = excluded
        self._holding = 0  # rows, inside the transform
        self.pulled_at = 0.0  # when the shard had given the rows of the latest request

    def prepare(self, request: Request) -> PreparedRows:
        self.pulled_at = math.inf
        pulled = self._rows.pull(request.pull_to - self._rows.pulled, request.size)
        self.pulled_at = time.monotonic()
        left = [table for table in map(self._without_done, pulled) if len(table)]
        stats = Stats(skipped=_count(pulled) - _count(left))
        fresh, maybe_done, has_stranger = self._sort_out(left)

        parts, used, made_bytes = self._transform_chunks([*request.returned, *fresh], request, stats)
        is_last = self._rows.exhausted and not (self._chunker.waiting or maybe_done or request.more_may_return)
        if is_last and self._transform:
            last = self._transform.apply(EMPTY, NO_ITEMS, stats, flush=True)
            parts.append(self._tried(self._ledger.filters.with_keys_to_record(last)))
        made = measured(self._as_one(parts), self._options, stats)
        stats.truncated += int(made.spent["cut"].sum())

        held_before = self._holding
        self._holding = self._transform.holding if self._transform else 0
        pulled_bytes = sum(table.nbytes for table in pulled)
        return PreparedRows(
            made=made,
            maybe_done=maybe_done,
            held=self._held(),
            stats=stats,
            used=used + held_before - self._holding,
            row_bytes=max(pulled_bytes / max(1, _count(pulled)), made_bytes / max(1, used)),
            lacking=self._chunker.lacking,
            has_stranger=has_stranger,
            is_last=is_last,
        )

    def _without_done(self, table: pa.Table) -> pa.Table:
        left = self._ledger.without_done(table)
        self._ledger.ray_steps.check(table, False, envelopes.is_a_block_cut(table, left))
        return left

    def _sort_out(self, tables: list[pa.Table]) -> tuple[list[pa.Table], list[MaybeDone], bool]:
        """Returns the tables in which no row can be done, the others, and whether any had a stranger."""
        fresh = []
        maybe_done = []
        has_stranger = False
        for table in map(self._add_keys, tables):
            found = self._ledger.look_up(table)
            self._ledger.ray_steps.check(table, found.has_stranger, False)
            has_stranger |= found.has_stranger
            if found.maybe_done is None:
                fresh.append(table)
            else:
                self._excluded.matches(table)  # a line of `exclude` has found its row, even if that is done
                maybe_done.append(found.maybe_done)
        return fresh, maybe_done, has_stranger

    def _transform_chunks(self, tables: list[pa.Table], request: Request, stats: Stats) -> tuple[list[Made], int, int]:
        """Returns what is made of each chunk, the rows that went in, and the bytes that came out."""
        parts = []
        used = 0
        size = 0

        def is_full() -> bool:
            return size > request.size

        for chunk in self._chunker.chunks(tables, request.rows, self._rows.exhausted, is_full):
            parts.append(self._tried(self._transformed(chunk, stats)))
            used += len(chunk)
            size += parts[-1].table.nbytes
        return parts, used, size

    def _transformed(self, chunk: pa.Table, stats: Stats) -> Made:
        given = without_excluded(Made(chunk.drop_columns([PASS, POSITION]), _items_of(chunk)), self._excluded)
        if parcels.are_envelopes(chunk):
            opened = envelopes.opened(given, self._own.id_column, self._ledger.ray_steps.taken_out, stats)
            given = without_excluded(opened, self._excluded)
        if len(given.items) and not (self._transform and self._transform.takes_records):
            in_columns, given = given.sifted(expanded)
            given = given._replace(table=EMPTY if in_columns is None else in_columns)
        if self._transform is None:
            return given
        made = self._chunker.transformed(self._transform, given, stats)
        if (made.items["flags"] & UNTRACED).any():
            made = made._replace(table=_named_by_ids(made.table, given.table, self._own.id_column))
        return given.then(self._ledger.filters.with_keys_to_record(made))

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

    def _held(self) -> pa.Table | InputError:
        if self._transform is None or not self._options.resumable:
            return EMPTY
        try:
            return self._transform.held()
        except InputError as error:  # it matters only to a run that saves its state
            return error


def _count(tables: Sequence[pa.Table]) -> int:
    return sum(map(len, tables))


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
