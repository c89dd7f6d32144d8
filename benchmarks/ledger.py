"""The size of a stream's state after a million rows, and the time to gather and write it."""

import io
import statistics

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist

import raysplit
from benchmarks.harness import Figure, on_workers, ratio, seconds, take_turns

ROWS, BATCH, TURNS = 1_000_000, 1000, 7
IDS = {"no ids": None, "integer ids, in order": "id", "integer ids, shuffled": "shuffled", "string ids": "name"}


def half_way(id_column):
    """A stream that has yielded `ROWS` of twice as many rows."""
    mine = np.split(np.arange(2 * ROWS), dist.get_world_size())[dist.get_rank()]
    shuffled = np.random.default_rng(0).permutation(2 * ROWS)[mine]
    table = pa.table({"id": mine, "shuffled": shuffled, "name": pa.array(mine).cast(pa.string())})
    stream = raysplit.iter_torch_batches([table], batch_size=BATCH, id_column=id_column)
    for _ in stream:
        if (stream.step.index + 1) * stream.step.total == ROWS:
            break
    return stream


def save(stream):
    file = io.BytesIO()
    torch.save(stream.state_dict(), file)
    return file.tell()


def race():
    streams = {name: half_way(column) for name, column in IDS.items()}
    savers = {name: lambda stream=stream: seconds(lambda: save(stream)) for name, stream in streams.items()}
    return {name: save(stream) for name, stream in streams.items()}, take_turns(savers, TURNS)


def measure():
    sizes, times = on_workers(race, 2)[0]
    for name, size in sizes.items():
        taken = f"{statistics.median(times[name]) * 1000:.0f} ms ({ratio(times, name, 'no ids'):.2f}x)"
        yield Figure(f"state for a million rows, {name}", f"{size / 1000:,.0f} kB, saved in {taken}")
