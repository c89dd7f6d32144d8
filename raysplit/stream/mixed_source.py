"""One source of a mix: its passes, one after another, and the rows that have been read and are waiting their turn."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from raysplit.core import columns, join
from raysplit.core.canonical import canonical
from raysplit.core.columns import EMPTY, KEY, PASS, SOURCE
from raysplit.core.errors import InputError
from raysplit.core.stats import Stats
from raysplit.core.units import NO_UNITS, Units
from raysplit.stream.comm import Comm
from raysplit.stream.feed import shuffling
from raysplit.stream.inputs import ShardInput
from raysplit.stream.options import Options
from raysplit.stream.reader import Reader
from raysplit.stream.state import SourcePosition, Usage, share_of
from raysplit.stream.supply import Supply


class MixedSource:
    """Apart from `rows` and `supply`, its fields are the same on every rank."""

    def __init__(
        self, name: str, number: int, shard: ShardInput, options: Options, comm: Comm, at: SourcePosition
    ) -> None:
        self.name, self._number, self._shard, self._options, self._comm = name, number, shard, options, comm
        self.at = replace(at, rows=(), id_column=options.id_column)  # as of the start of this read
        # These may be the rows of several ranks, one after another.
        self.rows = _in_order_of_passes(self._numbered(share_of(at.rows, comm.rank, comm.world).table, at.reading))
        self.supply: Supply | None = None
        self.usage = at.usage
        self.used = 0  # source rows of this pass, those from before a resume among them
        self._kept: list[pa.Table] | None = None  # a small source's blocks: Ray takes long to start a read
        if len(at.record) and at.id_column != options.id_column:
            raise InputError(
                f"Source {name!r} was saved with id_column {at.id_column!r}, and now it is {options.id_column!r}, "
                "so rows would be repeated. Change it back."
            )

    @property
    def is_kept(self) -> bool:
        return self._kept is not None

    def open(self, label: str) -> Supply:
        """Collective. The pass that is being read, or the next."""
        comm, options = self._comm, self._options
        if self.supply is not None and self.supply.reader.closed:  # the stream was closed, and goes on after all
            self.at, self.supply = self._with_ledger(label) if options.resumable else self.at, None
        if self.supply is None:
            rng = shuffling(options, self.at.reading, comm.rank, self._number)
            if self._kept is None:
                reader, first_read = self._shard.read(comm, label, options.timeout, self.at.reading, self.at.first_read)
            else:
                reader, first_read = Reader(self._again(label, rng)), self.at.first_read or 0
            self.at = replace(self.at, first_read=first_read, usage=self.usage)
            with comm.fail_together(label, options.timeout):
                self.supply = Supply(reader, options, comm, self.at, rng)
        return self.supply

    def _again(self, label: str, rng: np.random.Generator) -> Iterator[pa.Table]:
        assert self._kept is not None
        if not self._shard.describe(self._comm, label, self._options.timeout).shuffled:
            return iter(self._kept)
        return (self._kept[n].take(rng.permutation(len(self._kept[n]))) for n in rng.permutation(len(self._kept)))

    def add_arrivals(self) -> None:
        assert self.supply is not None
        arrived, self.supply.pool = self.supply.pool.table, NO_UNITS
        self.rows = join.concat([self.rows, self._numbered(arrived, self.at.reading)])

    def take_in(self, label: str, headers: np.recarray, stats: Stats) -> None:
        """Collective. After the ranks have met: counts the rows that came, and ends the pass if it has been read."""
        supply, comm, timeout = self.supply, self._comm, self._options.timeout
        assert supply is not None
        used, made = int(headers.used.sum()), headers.made.sum() / 1000
        self.usage = Usage(self.at.usage.rows + used, float(self.at.usage.units + made))
        self.used = used + (supply.ledger.earlier if supply.ledger else 0)
        if headers.exhausted.all():
            if not made and self.used == used:
                cause = f"All its {used} rows were dropped" if used else "It has no rows"
                raise InputError(f"Source {self.name!r} of the mix is empty. {cause}. Check its path and its filters.")
            supply.finish(label)
            if self._kept is None and comm.gather(label, timeout, [supply.reader.all_blocks is not None]).all():
                self._kept = [canonical(block) for block in supply.reader.all_blocks or () if block.num_rows]
            supply.reader.close()
            self.at = replace(self.at, reading=self.at.reading + 1, record=b"", held=(), version_1_keys=False)
            self.supply, self.used = None, 0
        stats.add(supply.take_counts())

    def _numbered(self, table: pa.Table, number_of_pass: int) -> pa.Table:
        """Stored rows keep their pass. Their source's number may have changed."""
        if not table.num_rows:
            return EMPTY
        passes = table[PASS] if PASS in table.column_names else pa.array(np.full(table.num_rows, number_of_pass))
        table = table.drop_columns([name for name in (KEY, SOURCE, PASS) if name in table.column_names])
        return table.append_column(SOURCE, pa.array(np.full(len(table), self._number))).append_column(PASS, passes)

    def with_returned(self, taken: pa.Table) -> pa.Table:
        """The waiting rows, behind this source's of those that were `taken` and not used."""
        own = taken.filter(columns.numbers(taken, SOURCE) == self._number) if taken.num_rows else EMPTY
        rows = join.concat([own, self.rows])
        return _in_order_of_passes(rows) if own.num_rows else rows

    def _with_ledger(self, label: str) -> SourcePosition:
        return replace(self.at, usage=self.usage, **(self.supply.stored(label) if self.supply else {}))

    def position(self, label: str, unused: pa.Table) -> SourcePosition:
        """Collective. `unused` rows were taken from the sources, and have not been yielded."""
        with self._comm.fail_together(label, self._options.timeout):
            rows = Units.of_rows(self.with_returned(unused)).to_bytes("zstd")
        return replace(self._with_ledger(label), rows=self._comm.gather_bytes(label, self._options.timeout, rows))

    def close(self) -> None:
        if self.supply is not None:
            self.supply.reader.close()


def _in_order_of_passes(rows: pa.Table) -> pa.Table:
    """Rows are taken from the front, and a pass must be finished before the next is begun."""
    return rows.take(np.argsort(columns.numbers(rows, PASS), kind="stable")) if rows.num_rows else rows
