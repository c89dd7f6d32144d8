"""The background half of a round: pull rows, set aside those that may be done, transform them and measure them."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysplit.arrow import columns, fingerprint, join, tokens
from raysplit.arrow.columns import EMPTY, KEY, SPOT
from raysplit.errors import InputError
from raysplit.files.rows import expanded
from raysplit.plan.items import ITEM, LOOSE, NO_ITEMS, ROW, STARTS_BLOCK, joined
from raysplit.record.exclusion import Matcher
from raysplit.record.notes import DROPPED, EXCLUDED
from raysplit.stream.accounts import Accounts, Doubtful
from raysplit.stream.ledger import Ledger
from raysplit.stream.numbering import PASS_SPOTS, KeptRows, NumberedRows
from raysplit.stream.options import Options
from raysplit.stream.shuffle import RowQueue, ShuffleBuffer
from raysplit.stream.stats import Stats
from raysplit.stream.transform import Made, Transform, loosened

_CHUNK_ROWS = 128  # a tokenizer holds the GIL while it converts its output: for 30 ms of a step with 1,024 rows


class Request(NamedTuple):
    target: int  # the rows that this rank is to have pulled in all
    rows: int  # to use now, where they have no positions. Rows with positions are used as they come
    size: int  # bytes
    returned: Sequence[pa.Table] = ()  # doubtful rows that turned out not to be done
    more_may_return: bool = False


@dataclass(frozen=True)
class PreparedRows:
    made: Made
    doubtful: list[Doubtful]
    held: pa.Table | InputError  # what the transform is holding back, or why that cannot be stored
    stats: Stats
    used: int  # source rows
    row_bytes: float  # the more of a source row's size and what is made of it
    lacking: int  # rows that the shuffle buffer is short of; below 0 if some are waiting
    has_stranger: bool  # the ledger lacks a row whose position is done
    exhausted: bool


class RowPreparer:
    """The preparer of one read of one source. It runs on the reader's thread."""

    def __init__(
        self,
        rows: NumberedRows | KeptRows,
        options: Options,
        transform: Transform | None,
        accounts: Accounts,
        ledger: Ledger | None,
        rng: np.random.Generator,
        matcher: Matcher,
    ) -> None:
        """`ledger` gives the rows their keys, and is None if they have them or need none."""
        self._rows, self._options, self._transform = rows, options, transform
        self._accounts, self._ledger, self._matcher = accounts, ledger, matcher
        self.pulled_at = 0.0  # when Ray had given it the rows of its latest request
        size = None if rows.block_rows else options.local_shuffle_buffer_size  # the planner shuffles by position
        self._waiting = RowQueue(options.whole_blocks) if size is None else ShuffleBuffer(size, rng)
        self._holding = 0

    def prepare(self, request: Request) -> PreparedRows:
        self.pulled_at = math.inf
        pulled = self._rows.pull(request.target - self._rows.pulled, request.size, self._options.whole_blocks)
        self.pulled_at = time.monotonic()
        left = [table for table in map(self._accounts.without_done, pulled) if len(table)]
        fresh, doubtful, has_stranger = self._sort_out(left)
        stats, parts, used, size = Stats(skipped=sum(map(len, pulled)) - sum(map(len, left))), [], 0, 0
        for chunk in self._chunks([*request.returned, *fresh], request.rows):
            parts.append(self._transformed(chunk, stats))
            used, size = used + len(chunk), size + parts[-1].table.nbytes
            if size > request.size and not self._rows.block_rows:
                break
        exhausted = self._rows.exhausted and not (len(self._waiting) or doubtful or request.more_may_return)
        if exhausted and self._transform:
            parts.append(self._tried(self._transform.apply(EMPTY, NO_ITEMS, stats, flush=True)))
        made = measured(_as_one(parts, self._options.whole_blocks), self._options, stats)
        stats.truncated += int(made.spent["cut"].sum())
        holding, self._holding = self._holding, self._transform.holding if self._transform else 0
        read_bytes = sum(table.nbytes for table in pulled) / max(1, sum(map(len, pulled)))
        return PreparedRows(
            made=made,
            doubtful=doubtful,
            held=self._held(),
            stats=stats,
            used=used + holding - self._holding,
            row_bytes=max(read_bytes, size / max(1, used)),
            lacking=self._waiting.size - len(self._waiting),
            has_stranger=has_stranger,
            exhausted=exhausted,
        )

    def _sort_out(self, tables: list[pa.Table]) -> tuple[list[pa.Table], list[Doubtful], bool]:
        fresh, doubtful, has_stranger = [], [], False
        for table in tables:
            table = self._accounts.keys.added_to(table, self._ledger) if self._ledger else table
            known, is_strange = self._accounts.look_up(table, (self._transform or Transform()).version_1_rows)
            has_stranger |= is_strange
            if known:  # a line of `exclude` also matches a row that is done
                self._matcher.matches(table)
            fresh += [table] * (known is None)
            doubtful += [known] if known else []
        return fresh, doubtful, has_stranger

    def _chunks(self, tables: list[pa.Table], rows: int) -> Iterator[pa.Table]:
        """What the transform gets at a time. Rows with positions are cut by those, so that no rank count shows."""
        if self._rows.block_rows:
            for table in tables:
                edges = [*self._chunk_starts(table, self._rows.block_rows).tolist(), len(table)]
                yield from map(table.slice, edges[:-1], np.diff(edges).tolist())
            return
        for table in tables:
            self._waiting.add(table)
        while rows > 0:
            table = self._waiting.take(min(rows, _CHUNK_ROWS) if self._transform else rows, self._rows.exhausted)
            if not table.num_rows:
                return
            rows -= table.num_rows
            yield table

    def _chunk_starts(self, table: pa.Table, block_rows: int) -> np.ndarray:
        if self._transform is None or self._transform.is_row_wise:
            return np.arange(0, len(table), _CHUNK_ROWS if self._transform else len(table))
        spots, most = table[SPOT].to_numpy(), block_rows if self._transform.batch_rows else _CHUNK_ROWS
        return np.flatnonzero(np.diff(spots - spots % PASS_SPOTS % block_rows % most, prepend=-1))

    def _transformed(self, chunk: pa.Table, stats: Stats) -> Made:
        items = np.zeros(len(chunk), ITEM)
        items["pass"], positions = np.divmod(chunk[SPOT].to_numpy(), PASS_SPOTS)
        items["place"] = (positions + 1) * ROW
        if KEY in chunk.column_names:
            items["key"] = chunk[KEY].to_numpy().view(np.int64)
        given = Made(chunk.drop_columns(SPOT), items)
        if self._matcher.lines:
            excluded = np.flatnonzero(self._matcher.matches(chunk)).tolist()
            given = given.without(dict.fromkeys(excluded, (EXCLUDED, "It is in exclude.")))
        if len(given.items) and not (self._transform and self._transform.takes_records):
            table, given = given.sifted(expanded)
            given = given._replace(table=EMPTY if table is None else table)
        if self._transform is None:
            return self._tried(given)
        made = self._transform.apply(given.table, given.items, stats, flush=bool(self._rows.block_rows))
        is_loose = made.items["flags"] & LOOSE > 0
        if is_loose.any():
            made = made._replace(table=_known_by_ids(made.table, given.table, self._options.id_column))
        if self._rows.block_rows and is_loose.any() and not is_loose.all():
            # A resume must not run the transform on a part of the chunk, which could give other rows.
            made = made._replace(items=loosened(made.items), spent=joined([made.spent, _uncut(made.items[~is_loose])]))
        return self._tried(given.then(made))

    def _tried(self, made: Made) -> Made:
        """A row that is to be passed over must be found now. Once it is in a batch, the ranks have counted on it."""
        is_wanted = self._options.screening.max_bad_rows and len(made.items)
        return made.sifted(self._options.trial)[1] if is_wanted and self._options.trial else made

    def _held(self) -> pa.Table | InputError:
        try:
            return self._transform.held() if self._transform and self._options.resumable else EMPTY
        except InputError as error:  # it matters only to a run that saves its state
            return error


def _known_by_ids(products: pa.Table, given: pa.Table, id_column: str | None) -> pa.Table:
    """What an opaque transform has made is known exactly, if it has kept its rows' ids."""
    if id_column not in products.column_names or KEY not in given.column_names:
        return products
    rows = pc.index_in(pa.array(fingerprint.codes(columns.whole(products[id_column]))), given[KEY])
    return products if rows.null_count else columns.with_origins_of(products, given.take(rows))


def _uncut(items: np.ndarray) -> np.ndarray:
    items["cut"] = 0
    return items


def _as_one(parts: list[Made], marks_blocks: bool) -> Made:
    for part in parts if marks_blocks else ():
        part.items["flags"][:1] |= STARTS_BLOCK
    if len(parts) == 1:
        return parts[0]
    notes = [note for part in parts for note in part.notes]
    items, spent = joined(part.items for part in parts), joined(part.spent for part in parts)
    return Made(join.concat([part.table for part in parts]), items, spent, notes)


def measured(made: Made, options: Options, stats: Stats) -> Made:
    """The rows with their lengths in their items. For packing only the per-token columns are kept."""
    table, items = made.table, made.items
    if not table.num_rows or not options.needs_lengths:
        return made
    if not (packing := options.packing):
        items["length"] = items["total"] = options.lengths(table)
        fix = "Raise max_tokens, or truncate the rows in `transform`."
        return made.without(_too_long(items["length"], options.max_tokens, "max_tokens", fix))
    table = columns.with_origins_of(tokens.token_columns(columns.visible(table), packing.columns), table)
    lengths = tokens.token_counts(table)
    kept = lengths.clip(max=packing.max_length) if packing.overflow == "truncate" else lengths
    # A stored row is measured again, and its cut has been counted already.
    items["cut"] += np.where(items["total"] > 0, 0, lengths - kept)
    items["length"] = items["total"] = kept
    stats.dropped += len(empty := np.flatnonzero(lengths == 0).tolist())
    most, fix = (
        packing.max_length * (packing.overflow == "error"),
        'Raise max_length, or set overflow to "split" or "truncate".',
    )
    why = dict.fromkeys(empty, (DROPPED, "It has no tokens.")) | _too_long(lengths, most, "max_length", fix)
    return made._replace(table=table).without(why)


def _too_long(lengths: np.ndarray, most: int | None, setting: str, fix: str) -> dict[int, Any]:
    over = np.flatnonzero(lengths > most).tolist() if most else []
    return {index: InputError(f"has {lengths[index]} tokens, more than {setting}={most}. {fix}") for index in over}
