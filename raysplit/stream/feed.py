"""The background half of a round: pull rows, set aside those already trained, shuffle, transform and pack."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raysplit.core import columns
from raysplit.core.columns import EMPTY, KEY
from raysplit.core.ledger import Ledger
from raysplit.core.packing import Packer, token_counts
from raysplit.core.shuffle import ShuffleBuffer
from raysplit.core.stats import Stats
from raysplit.core.units import NO_UNITS, Units
from raysplit.stream.options import Options
from raysplit.stream.reader import Reader

ROUND_BYTES = 8 << 20
_FIRST_ROWS = 8  # rounds start small and grow, so that the first step comes early
_MOST_ROWS = 8192
_MOST_DERIVED_ROWS = 1024  # products that are not yet trained are stored in checkpoints
_TRANSFORM_ROWS = 128  # a tokenizer holds the GIL while it converts its output: for 30 ms of a step with 1,024 rows


@dataclass(frozen=True)
class Product:
    units: Units
    carry: Units  # the packs still being filled, as they stood when `units` were made
    carried: float  # how many full packs they come to
    keys: np.ndarray  # of the source rows behind derived units
    rows: int  # source rows used
    suspects: pa.Table  # rows that the ledger knows; whether this copy was trained is settled among the ranks
    stats: Stats
    exhausted: bool
    reach: int  # the count of rows pulled that this rank can go up to in the next round


class Feed:
    def __init__(
        self, reader: Reader, options: Options, ledger: Ledger | None, carry: Units, rng: np.random.Generator
    ) -> None:
        self._reader, self._options, self._ledger, self._rng = reader, options, ledger, rng
        self._packer = Packer(options.packing, carry) if options.packing else None
        size = options.local_shuffle_buffer_size
        self._shuffle = ShuffleBuffer(size, rng) if size is not None else None
        self._pulled = 0
        group = 1 if options.packing else (options.batch_size or 1) * options.steps_multiple_of
        self._most = max(group, _MOST_DERIVED_ROWS if options.derived else _MOST_ROWS)
        self._growth = 2 if options.derived else 8  # a slow transform must keep up with the steps of the round before
        self._want = self.first_reach = max(group, _FIRST_ROWS)

    def produce(self, target: int, returned: pa.Table = EMPTY) -> Product:
        """Pulls until this rank has pulled `target` rows in all. `returned` are suspects that were not trained."""
        whole_blocks = self._options.batch_size is None
        parts = self._reader.take(target - self._pulled, ROUND_BYTES, whole_blocks)
        pulled = sum(part.num_rows for part in parts)
        self._pulled += pulled
        sorted_out = [self._sort_out(table) for table in (parts if whole_blocks else [columns.concat(parts)])]
        fresh = [returned, *(table for table, _ in sorted_out)]
        suspects = columns.concat([table for _, table in sorted_out])
        if not whole_blocks:
            fresh = [self._shuffled(columns.concat(fresh))]
        fresh = [table for table in fresh if table.num_rows]
        exhausted = self._reader.exhausted and not self._shuffle
        stats = Stats()
        units = self._units(fresh, stats, flush=exhausted and not suspects.num_rows)
        rows = sum(table.num_rows for table in fresh)
        row_bytes = max(sum(part.nbytes for part in parts) / max(1, pulled), units.table.nbytes / max(1, rows), 1)
        if pulled or rows:
            self._want = max(1, min(self._want * self._growth, self._most, int(ROUND_BYTES / row_bytes)))
        keyed = self._ledger is not None and self._options.derived
        carry = self._packer.carry if self._packer else NO_UNITS
        return Product(
            units=units,
            carry=carry,
            carried=token_counts(carry.table).sum() / self._packer.packing.max_length if self._packer else 0,
            keys=np.concatenate([np.empty(0, np.uint64), *(table[KEY].to_numpy() for table in fresh if keyed)]),
            rows=rows,
            suspects=suspects,
            stats=stats,
            exhausted=exhausted and not suspects.num_rows,
            reach=self._pulled + self._want,
        )

    def _sort_out(self, table: pa.Table) -> tuple[pa.Table, pa.Table]:
        if self._ledger is None or not table.num_rows:
            return table, EMPTY
        keys = self._ledger.keys(table)
        table = table.append_column(KEY, pa.array(keys))
        if not self._ledger.earlier:
            return table, EMPTY
        recorded = self._ledger.is_recorded(keys)
        return table.filter(~recorded), table.filter(recorded)

    def _shuffled(self, table: pa.Table) -> pa.Table:
        if self._shuffle is None:
            return table
        self._shuffle.add(table)
        return self._shuffle.take(max(table.num_rows, self._want), drain=self._reader.exhausted)

    def _units(self, tables: list[pa.Table], stats: Stats, flush: bool) -> Units:
        if self._options.derived:
            tables = [columns.visible(table) for table in tables]
        if self._options.transform:
            if self._options.batch_size is not None:
                tables = [t.slice(i, _TRANSFORM_ROWS) for t in tables for i in range(0, t.num_rows, _TRANSFORM_ROWS)]
            tables = [self._options.transform(table, stats) for table in tables]
        if self._options.batch_size is None:
            return Units.concat([Units.of_block(table) for table in tables])
        table = columns.concat(tables)
        if self._packer is None:
            return Units.of_rows(table)
        packs = self._packer.pack(table, stats, flush)
        # The packer puts the longest documents first, and an order by length would bias training.
        return packs.take(self._rng.permutation(len(packs)))
