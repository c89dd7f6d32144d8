"""Units, which a batch counts, and tables as bytes. A unit is one row, one pack of documents, or one whole block."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns


@dataclass(frozen=True)
class Units:
    """Unit `i` is rows `bounds[i]` to `bounds[i + 1]` of `table`. No unit is empty."""

    table: pa.Table
    bounds: np.ndarray

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def slice(self, start: int, stop: int | None = None) -> Units:
        bounds = self.bounds[start : None if stop is None else stop + 1]
        return Units(self.table.slice(bounds[0], bounds[-1] - bounds[0]), bounds - bounds[0])


NO_UNITS = Units(columns.EMPTY, np.zeros(1, np.int64))


def to_bytes(table: pa.Table, compression: str | None = None) -> bytes:
    """An Arrow stream, or nothing for a table with no rows."""
    if not table.num_rows:
        return b""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def from_bytes(data: bytes) -> pa.Table:
    """What another rank of this job has sent. Stored bytes go through `state.read_table`, which trusts them less."""
    return pa.ipc.open_stream(data).read_all() if data else columns.EMPTY
