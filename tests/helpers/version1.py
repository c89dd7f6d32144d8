"""Blocks whose rows state version 1 knew by other keys. `samples/stream_values_v1.pt` was saved from these."""

import datetime as dt
import decimal

import numpy as np
import pyarrow as pa
from ray.data.block import BlockAccessor


def blocks(column):
    spans = [np.arange(start, start + 20) for start in range(0, 120, 20)]
    return [pa.table({"row": rows, "x": column(number, rows)}) for number, rows in enumerate(spans)]


def images(height, rows):
    return BlockAccessor.batch_to_block({"x": np.stack([np.full((height, 4), row) for row in rows])})["x"]


def moments(unit, rows):
    return pa.array([dt.datetime(2024, 1, 1) + dt.timedelta(seconds=int(row)) for row in rows], pa.timestamp(unit))


def nested(rows):
    return pa.array([[[row, 1], [2, 3]] for row in rows], pa.list_(pa.list_(pa.int64(), 2), 2))


MIXED = {
    "one size": (blocks(lambda number, rows: images(3, rows)), {}),
    "two sizes": (blocks(lambda number, rows: images(3 + number % 2, rows)), {}),
    "two units": (blocks(lambda number, rows: moments("ns" if number % 2 else "ms", rows)), {}),
    "two scales": (blocks(lambda number, rows: [decimal.Decimal("1.25" if number % 2 else "1.5")] * 20), {}),
    "times as ids": (blocks(lambda number, rows: moments("us", rows)), {"id_column": "x"}),
    "times in dicts": (blocks(lambda number, rows: [{"at": [each]} for each in moments("us", rows).to_pylist()]), {}),
    "nested lists": (blocks(lambda number, rows: nested(rows)), {}),
    "stored arrays": (blocks(lambda number, rows: images(3, rows)), {"transform": dict}),
}
