"""The background half of a round: pull rows, set aside those that may be done, transform them and measure them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, join, tokens
from raysplit.arrow.columns import EMPTY, KEY, SPOT
from raysplit.errors import InputError
from raysplit.files.rows import expanded
from raysplit.plan.items import ITEM, LOOSE, NO_ITEMS, ROW, STARTS_BLOCK, joined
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
    ) -> None:
        """`ledger` gives the rows their keys, and is None if they have them or need none."""
        self._rows, self._options, self._transform = rows, options, transform
        self._accounts, self._ledger = accounts, ledger
        size = None if rows.block_rows else options.local_shuffle_buffer_size  # the planner shuffles by position
        self._waiting = RowQueue(options.whole_blocks) if size is None else ShuffleBuffer(size, rng)
        self._holding = 0

    def prepare(self, request: Request) -> PreparedRows:
        pulled = self._rows.pull(request.target - self._rows.pulled, request.size, self._options.whole_blocks)
        fresh, doubtful, has_stranger = self._sort_out(pulled)
        stats, parts, used, size = Stats(), [], 0, 0
        for chunk in self._chunks([*request.returned, *fresh], request.rows):
            parts.append(self._transformed(chunk, stats))
            used, size = used + len(chunk), size + parts[-1].table.nbytes
            if size > request.size and not self._rows.block_rows:
                break
        exhausted = self._rows.exhausted and not (len(self._waiting) or doubtful or request.more_may_return)
        if exhausted and self._transform:
            parts.append(self._transform.apply(EMPTY, NO_ITEMS, stats, flush=True))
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
            table = self._accounts.with_keys(table, self._ledger) if self._ledger else table
            known, is_strange = self._accounts.look_up(table, (self._transform or Transform()).version_1_rows)
            has_stranger |= is_strange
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
        chunk = chunk.drop_columns([name for name in (KEY, SPOT) if name in chunk.column_names])
        chunk = chunk if self._transform and self._transform.takes_records else expanded(chunk)
        if self._transform is None:
            return Made(chunk, items)
        made = self._transform.apply(chunk, items, stats, flush=bool(self._rows.block_rows))
        is_loose = made.items["flags"] & LOOSE > 0
        if self._rows.block_rows and is_loose.any() and not is_loose.all():
            # A resume must not run the transform on a part of the chunk, which could give other rows.
            return Made(made.table, loosened(made.items), joined([made.spent, _uncut(made.items[~is_loose])]))
        return made

    def _held(self) -> pa.Table | InputError:
        try:
            return self._transform.held() if self._transform and self._options.resumable else EMPTY
        except InputError as error:  # it matters only to a run that saves its state
            return error


def _uncut(items: np.ndarray) -> np.ndarray:
    items["cut"] = 0
    return items


def _as_one(parts: list[Made], marks_blocks: bool) -> Made:
    for part in parts if marks_blocks else ():
        part.items["flags"][:1] |= STARTS_BLOCK
    if len(parts) == 1:
        return parts[0]
    tables, items, spent = ([part[field] for part in parts] for field in range(3))
    return Made(join.concat(tables), joined(items), joined(spent))


def measured(made: Made, options: Options, stats: Stats) -> Made:
    """The rows with their lengths in their items. For packing only the per-token columns are kept."""
    table, items, spent = made
    if not table.num_rows or not options.needs_lengths:
        return made
    if not (packing := options.packing):
        items["length"] = items["total"] = options.lengths(table)
        if options.max_tokens and (longest := items["length"].max()) > options.max_tokens:
            raise InputError(
                f"A row has {longest} tokens, more than max_tokens={options.max_tokens}. "
                "Raise max_tokens, or truncate the rows in `transform`."
            )
        return made
    table = tokens.token_columns(columns.visible(table), packing.columns)
    lengths = tokens.token_counts(table)
    if packing.overflow == "error" and lengths.max() > packing.max_length:
        raise InputError(
            f"A row has {lengths.max()} tokens, more than max_length={packing.max_length}. "
            'Raise max_length, or set overflow to "split" or "truncate".'
        )
    kept = lengths.clip(max=packing.max_length) if packing.overflow == "truncate" else lengths
    # A stored row is measured again, and its cut has been counted already.
    items["cut"] += np.where(items["total"] > 0, 0, lengths - kept)
    items["length"] = items["total"] = kept
    if lengths.all():
        return Made(table, items, spent)
    stats.dropped += int((lengths == 0).sum())
    return Made(table.filter(lengths > 0), items.compress(lengths > 0), joined([spent, items.compress(lengths == 0)]))
