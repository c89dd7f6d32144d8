"""The background half of a round: pull rows, set aside those already trained, shuffle, transform and pack."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raysplit.core import columns, join, version1
from raysplit.core.columns import EMPTY, KEY
from raysplit.core.errors import InputError
from raysplit.core.ledger import Ledger
from raysplit.core.packing import Packer, token_counts
from raysplit.core.shuffle import RowQueue, ShuffleBuffer
from raysplit.core.stats import Stats
from raysplit.core.units import NO_UNITS, Units
from raysplit.files.rows import expanded
from raysplit.stream.options import Options
from raysplit.stream.reader import ROUND_BYTES, Cursor

_FIRST_ROWS = 8  # rounds start small and grow, so that the first step comes early
_MOST_ROWS = 8192
_MOST_DERIVED_ROWS = 1024  # units that are not yet trained are stored in checkpoints
_SKIP_FACTOR = 8  # how many rounds' worth of rows are pulled at once while most of them are being skipped
_NO_KEYS = np.empty(0, np.uint64)


@dataclass(frozen=True)
class Unfinished:
    """Rows that the ledger has recorded and that are not yet part of a unit."""

    carry: Units  # the packs still being filled
    held: pa.Table | InputError  # what the transform is holding back, or why that cannot be stored


@dataclass(frozen=True)
class FeedResult:
    units: Units
    unfinished: Unfinished  # as it stood when `units` were made
    carried: float  # how many full packs the carry comes to
    keys: np.ndarray  # of the source rows behind derived units
    rows: int  # source rows used
    maybe_trained: pa.Table  # rows that the ledger knows; whether this copy was trained is settled among the ranks
    tickets: np.ndarray  # to claim each of those by
    stats: Stats
    exhausted: bool
    pull_limit: int  # the count of rows pulled that this rank can go up to in the next round


def round_rows(options: Options) -> int:
    """The most rows that a rank uses in a round."""
    return _MOST_DERIVED_ROWS if options.transform or options.packing else _MOST_ROWS


def shuffling(options: Options, epoch: int, rank: int, *source: int) -> np.random.Generator:
    """A shuffle buffer with no seed differs from run to run, as Ray's does. The order of packs alone never does."""
    is_free = options.local_shuffle_buffer_size is not None and options.local_shuffle_seed is None
    return np.random.default_rng(None if is_free else [options.local_shuffle_seed or 0, epoch, rank, *source])


class Feed:
    """Pulling and using are sized apart. Rows that are skipped, or that fill the shuffle buffer, are cheap to pull in
    bulk, and say nothing of how large the transform will make the others.
    """

    def __init__(
        self,
        reader: Cursor,
        options: Options,
        ledger: Ledger | None,
        unfinished: Unfinished,
        rng: np.random.Generator,
        version_1_keys: bool,
    ) -> None:
        self._reader, self._options, self._ledger, self._rng = reader, options, ledger, rng
        self._version_1_keys = version_1_keys
        self._packer = Packer(options.packing, unfinished.carry) if options.packing else None
        self._transform = options.transform and options.transform.start(unfinished.held)
        self._whole_blocks, size = options.batch_size is None, options.local_shuffle_buffer_size
        self._waiting = RowQueue(self._whole_blocks) if size is None else ShuffleBuffer(size, rng)
        group = 1 if options.packing else (options.batch_size or 1) * options.steps_multiple_of
        self._most = max(group, round_rows(options))
        # A slow transform must keep up with the steps of the round before.
        self._growth = 2 if options.transform or options.packing else 8
        self._to_use = self._last_pull = self.first_pull_limit = max(group, _FIRST_ROWS)
        self._pulled = self._holding = 0
        self._row_bytes, self._fresh_share = 1.0, 1.0  # of the latest rows pulled

    def produce(self, target: int, returned: pa.Table = EMPTY, most_rows: int | None = None) -> FeedResult:
        """Pulls until this rank has pulled `target` rows in all. `returned` rows turned out not to be trained.

        `most_rows` limits the rounds from here on, for a source that is only a part of a mix.
        """
        self._most = most_rows or self._most
        self._waiting.add(returned)
        maybe_trained, tickets = self._pull(target)
        stats = Stats()
        used, made = self._use(stats)
        exhausted = self._reader.exhausted and not len(self._waiting) and not maybe_trained.num_rows
        if exhausted and self._transform:
            made.append(self._transform.flush(stats))
        units = self._units(made, stats, flush=exhausted)
        rows = sum(table.num_rows for table in used)
        if rows:
            row_bytes = max(self._row_bytes, units.table.nbytes / rows)
            self._to_use = max(1, min(self._to_use * self._growth, self._most, int(ROUND_BYTES / row_bytes)))
        holding, self._holding = self._holding, self._transform.holding if self._transform else 0
        keyed = self._ledger is not None and self._options.derived
        carry = self._packer.carry if self._packer else NO_UNITS
        return FeedResult(
            units=units,
            unfinished=Unfinished(carry, self._held()),
            carried=token_counts(carry.table).sum() / self._packer.packing.max_length if self._packer else 0,
            keys=np.concatenate([_NO_KEYS, *(table[KEY].to_numpy() for table in used if keyed)]),
            rows=rows + holding - self._holding,
            maybe_trained=maybe_trained,
            tickets=tickets,
            stats=stats,
            exhausted=exhausted,
            pull_limit=self._pulled + self._next_pull(),
        )

    def _pull(self, target: int) -> tuple[pa.Table, np.ndarray]:
        """Puts fresh rows in the queue, and returns those that the ledger knows."""
        parts = self._reader.take(target - self._pulled, ROUND_BYTES, self._whole_blocks)
        if not (pulled := sum(part.num_rows for part in parts)):
            return EMPTY, _NO_KEYS
        if not self._whole_blocks and all(part.schema == parts[0].schema for part in parts):
            parts = [join.concat(parts)]  # blocks of other types are hashed first: joining may change their form
        fresh, known, tickets = zip(*map(self._sort_out, parts), strict=True)
        for table in fresh:
            self._waiting.add(table)
        self._pulled, self._last_pull = self._pulled + pulled, pulled
        self._row_bytes = max(1, sum(part.nbytes for part in parts) / pulled)
        self._fresh_share = max(1, sum(table.num_rows for table in fresh)) / pulled
        return join.concat(known), np.concatenate(tickets)

    def _next_pull(self) -> int:
        lacking = self._to_use + self._waiting.size - len(self._waiting)
        if lacking <= 0:
            return 0
        wanted = lacking / self._fresh_share
        most = min(_SKIP_FACTOR * self._most, max(self._to_use, 8 * self._last_pull), ROUND_BYTES / self._row_bytes)
        return max(1, int(min(wanted, most)))

    def _sort_out(self, table: pa.Table) -> tuple[pa.Table, pa.Table, np.ndarray]:
        if self._ledger is None:
            return table, EMPTY, _NO_KEYS
        id_column = self._ledger.id_column
        own = columns.without_places(table if id_column is None else expanded(table, only=id_column))
        if id_column is not None and id_column not in own.column_names:
            own = columns.visible(expanded(table))  # for the error, which lists the columns
        keys = self._ledger.keys(own)
        if not self._ledger.earlier:
            return table.append_column(KEY, pa.array(keys)), EMPTY, _NO_KEYS
        if self._version_1_keys:
            recorded_as = self._transform.version_1_rows(table) if self._transform else None
            keys = version1.recorded_keys(own, keys, self._ledger, recorded_as)
        recorded, tickets = self._ledger.find(keys)
        table = table.append_column(KEY, pa.array(keys))
        if len(tickets) in (0, table.num_rows):
            return (EMPTY, table, tickets) if len(tickets) else (table, EMPTY, tickets)
        return table.filter(~recorded), table.filter(recorded), tickets

    def _use(self, stats: Stats) -> tuple[list[pa.Table], list[pa.Table]]:
        """The rows that this round uses, and what the transform makes of them."""
        used, made = [], []
        rows, size = self._to_use, ROUND_BYTES
        while rows > 0 and size > 0:
            table = self._waiting.take(
                min(rows, self._transform.chunk_rows) if self._transform else rows, self._reader.exhausted
            )
            if not table.num_rows:
                break
            used.append(table)
            table = table if self._transform and self._transform.takes_records else expanded(table)
            table = columns.visible(table) if self._packer and not self._transform else table
            made.append(self._transform.apply(table, stats) if self._transform else table)
            rows, size = rows - table.num_rows, size - made[-1].nbytes
        return used, made

    def _held(self) -> pa.Table | InputError:
        try:
            return self._transform.held() if self._transform and self._ledger is not None else EMPTY
        except InputError as error:  # it matters only to a run that saves its state
            return error

    def _units(self, tables: list[pa.Table], stats: Stats, flush: bool) -> Units:
        if self._whole_blocks:
            return Units.concat([Units.of_block(table) for table in tables])
        table = join.concat(tables)
        if self._packer is None:
            return Units.of_rows(table)
        if self._options.mixed:  # it is packed with the other sources' rows
            return Units.of_rows(self._packer.documents(table, stats))
        packs = self._packer.pack(table, stats, flush)
        # The packer puts the longest documents first, and an order by length would bias training.
        return packs.take(self._rng.permutation(len(packs)))
