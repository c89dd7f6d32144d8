"""Columns and resumes that must not fall off a cliff. Each runs in one process, on tables in memory."""

import itertools
import multiprocessing
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from ray.data.block import BlockAccessor

import raysplit
from benchmarks.harness import Figure, ratio, seconds, take_turns

TURNS, RECORDED = 5, 10_000_000


def epoch_seconds(shard, **arguments):
    return seconds(lambda: deque(raysplit.iter_torch_batches(shard, **arguments), 0), time.process_time)


def cliff(name, odd, plain, **arguments):
    contenders = {"odd": lambda: epoch_seconds(odd, **arguments), "plain": lambda: epoch_seconds(plain, **arguments)}
    cost = ratio(take_turns(contenders, TURNS), "odd", "plain")
    return Figure(name, f"{cost:.2f}x", "within 2x", cost <= 2)


def string_ids(rows):
    shard = [pa.table({"id": pa.array(np.arange(rows)).cast(pa.string())})]
    return epoch_seconds(shard, batch_size=1000, id_column="id", transform=dict) / rows


def numbered(rows):
    return [pa.table({"x": np.arange(start, start + 100_000)}) for start in range(0, rows, 100_000)]


def stopped(shard, rows, **arguments):
    stream = raysplit.iter_torch_batches(shard, **arguments)
    deque(itertools.islice(stream, rows // arguments["batch_size"]), 0)
    return stream


def first_batch_after_a_resume():
    shard = numbered(RECORDED + 100_000)
    state = stopped(shard, RECORDED, batch_size=1000).state_dict()

    def resume():
        stream = raysplit.iter_torch_batches(shard, batch_size=1000)
        stream.load_state_dict(state)
        next(iter(stream))

    contenders = {
        "resume": lambda: seconds(resume),
        "read": lambda: seconds(lambda: stopped(shard, RECORDED, batch_size=1000)),
    }
    return ratio(take_turns(contenders, TURNS), "resume", "read")


def added_peak(action):
    """By how much `action` raises this process's resident memory, at most."""

    def status(name):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(name))

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    action()
    return status("VmHWM") - before


def in_a_new_process(function, *arguments):
    """It has no freed memory to hide growth in."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result(600)


def loading_pictures(state, save=False):
    shard, pixels = [pa.table({"id": range(20_000)})], np.ones((3, 224, 224), np.float32)
    stream = raysplit.iter_torch_batches(
        shard, batch_size=8, transform=lambda rows: {"pixels": pixels * rows["id"].astype("f4")[:, None, None, None]}
    )
    if state is not None:
        stream.load_state_dict(state)
    if save:
        deque(itertools.islice(stream, 270), 0)
        return stream.state_dict()
    return added_peak(lambda: deque(itertools.islice(stream, 12), 0))


def saving():
    stream = stopped(numbered(RECORDED + 100_000), RECORDED, batch_size=1000)
    return added_peak(lambda: torch.save(stream.state_dict(), "/dev/null")) / (8 * RECORDED)


def measure():
    same, odd = (BlockAccessor.batch_to_block({"x": np.ones((16, rows, 224, 3), np.uint8)}) for rows in (224, 225))
    yield cliff("CPU time with one block of another image size", [odd] + [same] * 99, [same] * 100, batch_size=4)
    text = pa.array([f"{row:08}" * 125 for row in range(40_000)])
    tables = [[pa.table({"text": column})] for column in (text.dictionary_encode(), text)]
    yield cliff("CPU time with a dictionary of 40 MB", *tables, batch_size=32)
    times = take_turns({rows: lambda rows=rows: string_ids(rows) for rows in (50_000, 400_000)}, TURNS)
    growth = ratio(times, 400_000, 50_000)
    yield Figure("time for a row with string ids, 400,000 against 50,000", f"{growth:.2f}x", "within 2x", growth <= 2)
    wait = first_batch_after_a_resume()
    yield Figure(f"first batch after {RECORDED:,} rows, against reading them", f"{wait:.1f}x", "within 5x", wait <= 5)
    states = {"resumed": loading_pictures(None, save=True), "fresh": None}
    peaks = take_turns({name: partial(in_a_new_process, loading_pictures, states[name]) for name in states}, 3)
    growth = ratio(peaks, "resumed", "fresh")
    yield Figure("memory of a resumed run that loads pictures", f"{growth:.2f}x", "within 1.5x", growth <= 1.5)
    yield Figure("memory that a save adds, against the ledger's size", f"{in_a_new_process(saving):.1f}x")
