"""Rows a second against Ray's `iter_torch_batches`, and what the ledger takes off."""

import statistics
from collections import deque

import numpy as np
import pyarrow as pa
import ray.data
import ray.train

from benchmarks.data import in_blocks
from benchmarks.harness import Figure, on_workers, ratio, seconds, spread, stream, take_turns

TURNS, ROWS = 5, {"tensors": 200_000, "lists": 200_000, "more tensors": 600_000}
TARGETS = {("tensors", 8): 5, ("tensors", 256): 1.1, ("more tensors", 256): 1.4, ("lists", 256): 1.2}


def race(name, batch_size):
    def ours(**arguments):
        return seconds(lambda: deque(stream(name, batch_size=batch_size, **arguments), 0))

    def rays():
        return seconds(lambda: deque(ray.train.get_dataset_shard(name).iter_torch_batches(batch_size=batch_size), 0))

    ours()  # the first epoch starts Ray's processes
    contenders = {"Ray": rays, "default": ours, "no ledger": lambda: ours(resumable=False)}
    return take_turns(contenders | ({"ids": lambda: ours(id_column="id")} if name == "lists" else {}), TURNS)


def measure():
    values, count = np.arange(max(ROWS.values()))[:, None] + np.arange(128), ROWS["lists"]
    lists = pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * 128, values[:count].ravel())
    datasets = {
        **{name: ray.data.from_numpy(np.split(values[:rows], rows // 5000)) for name, rows in ROWS.items()},
        "lists": in_blocks(pa.table({"id": np.arange(count), "tokens": lists}), 5000),
    }
    races = on_workers(lambda: {case: race(*case) for case in TARGETS}, 2, datasets)[0]
    for (name, size), times in races.items():
        gain, speed = (
            ratio(times, "Ray", "default"),
            {each: ROWS[name] / statistics.median(times[each]) for each in times},
        )
        result = f"{gain:.2f}x Ray's ({speed['default']:,.0f} against {speed['Ray']:,.0f})"
        result += f", {spread(times, 'Ray', 'default')}"
        yield Figure(
            f"rows/s, {ROWS[name]:,} {name.split()[-1]}, batch {size}",
            result,
            f"at least {TARGETS[name, size]}x",
            gain >= TARGETS[name, size],
        )
        costs = [f"{ratio(times, 'no ledger', each):.2f}x {each}" for each in ("default", "ids") if each in times]
        yield Figure(f"ledger on against off, {name}, batch {size}", ", ".join(costs))
