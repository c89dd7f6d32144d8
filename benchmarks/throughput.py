"""Rows a second against Ray's `iter_torch_batches`, and what the ledger takes off."""

import statistics
from collections import deque

import ray.train

from benchmarks.data import integer_rows
from benchmarks.harness import Figure, on_workers, ratio, seconds, stream, take_turns

ROWS, TURNS = 200_000, 7
TARGETS = {8: 5, 256: 1}


def race(batch_size):
    def ours(**arguments):
        return seconds(lambda: deque(stream("rows", batch_size=batch_size, **arguments), 0))

    def rays():
        return seconds(lambda: deque(ray.train.get_dataset_shard("rows").iter_torch_batches(batch_size=batch_size), 0))

    ours()  # the first epoch starts Ray's processes
    contenders = {
        "Ray": rays,
        "default": ours,
        "no ledger": lambda: ours(resumable=False),
        "ids": lambda: ours(id_column="id"),
    }
    return take_turns(contenders, TURNS)


def measure():
    datasets = {"rows": integer_rows(ROWS).materialize()}
    races = on_workers(lambda: {size: race(size) for size in TARGETS}, 2, datasets)[0]
    for size, times in races.items():
        gain, speed = ratio(times, "Ray", "default"), {name: ROWS / statistics.median(times[name]) for name in times}
        result = f"{gain:.2f}x Ray's ({speed['default']:,.0f} against {speed['Ray']:,.0f})"
        yield Figure(f"rows/s at batch {size}", result, f"at least {TARGETS[size]}x", gain >= TARGETS[size])
        without, with_ids = (ratio(times, "no ledger", name) for name in ("default", "ids"))
        yield Figure(f"ledger on against off, batch {size}", f"{without:.2f}x without ids, {with_ids:.2f}x with")
