"""Units: what a batch counts. A unit is one row, one pack of documents, or one whole block."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raysplit.core import columns, join, objects
from raysplit.core.canonical import canonical

_STARTS = "__raysplit_starts"


@dataclass(frozen=True)
class Units:
    """Unit `i` is rows `bounds[i]` to `bounds[i + 1]` of `table`. No unit is empty."""

    table: pa.Table
    bounds: np.ndarray

    @staticmethod
    def of_rows(table: pa.Table) -> Units:
        return Units(table, np.arange(table.num_rows + 1))

    @staticmethod
    def of_block(table: pa.Table) -> Units:
        return Units(table, np.unique([0, table.num_rows]))

    @staticmethod
    def concat(parts: Sequence[Units]) -> Units:
        sizes = np.concatenate([np.diff(part.bounds) for part in (NO_UNITS, *parts)])
        return Units(join.concat([part.table for part in parts]), columns.offsets_of(sizes))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def slice(self, start: int, stop: int | None = None) -> Units:
        bounds = self.bounds[start : None if stop is None else stop + 1]
        return Units(self.table.slice(bounds[0], bounds[-1] - bounds[0]), bounds - bounds[0])

    def take(self, indices: np.ndarray, may_share: bool = False) -> Units:
        """With `may_share`, the result may be made of slices of these units."""
        if not len(indices):
            return NO_UNITS
        sizes = np.diff(self.bounds)[indices]
        rows = columns.ranges(self.bounds[indices], sizes)
        return Units(
            columns.select(self.table, rows) if may_share else self.table.take(rows), columns.offsets_of(sizes)
        )

    def copy(self) -> Units:
        """The same units in memory of their own: a slice keeps its whole block alive."""
        return self.take(np.arange(len(self)))

    def open(self, more: int) -> Units:
        """Makes `more` more units, by halving those with the most rows."""
        if not more:
            return self
        heap = [(start - stop, start) for start, stop in zip(self.bounds[:-1], self.bounds[1:], strict=True)]
        heapq.heapify(heap)
        for _ in range(more):
            negative, start = heapq.heappop(heap)
            half = -negative // 2
            heapq.heappush(heap, (-half, start))
            heapq.heappush(heap, (negative + half, start + half))
        return Units(self.table, np.array([*sorted(start for _, start in heap), self.bounds[-1]]))

    def to_bytes(self, compression: str | None = None) -> bytes:
        if not len(self):
            return b""
        starts = np.zeros(self.table.num_rows, bool)
        starts[self.bounds[:-1]] = True
        table = self.table.append_column(_STARTS, pa.array(starts))
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
            writer.write_table(table)
        return sink.getvalue().to_pybytes()

    @staticmethod
    def from_bytes(data: bytes, stored: bool = False) -> Units:
        """`stored` data comes from a checkpoint: it is not trusted, and an earlier version may have written it."""
        if not data:
            return NO_UNITS
        table = canonical(objects.read_stream(data)) if stored else pa.ipc.open_stream(data).read_all()
        starts = np.flatnonzero(table[_STARTS].to_numpy())
        return Units(table.drop_columns(_STARTS), np.append(starts, table.num_rows))


NO_UNITS = Units.of_rows(columns.EMPTY)
