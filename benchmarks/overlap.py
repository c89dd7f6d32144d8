"""Time that a training loop loses to data, and to the watchdog. A step is a sleep and a barrier."""

import contextlib
import statistics
import time

import pyarrow as pa
import torch.distributed as dist

import raysplit
from benchmarks import data
from benchmarks.harness import Figure, on_workers, ratio, stream, take_turns

STEP_S, TURNS = 0.05, 3


def run_steps(batches, watch=contextlib.nullcontext):
    """Seconds until the first batch, and from then to the end."""
    dist.barrier()
    began, first = time.perf_counter(), None
    with watch():
        for _ in batches:
            first = first or time.perf_counter()
            time.sleep(STEP_S)
            dist.barrier()
    return first - began, time.perf_counter() - first


def race():
    tokenizer = data.tokenizer()

    def tokenize(rows):
        return {"input_ids": tokenizer(rows["text"].tolist(), return_attention_mask=False)["input_ids"]}

    packs = stream("texts", batch_size=1, transform=tokenize, packing=raysplit.Packing(2048))
    steps = sum(1 for _ in packs)  # the first epoch starts Ray's processes
    contenders = {
        "none": lambda: run_steps(range(steps)),
        "loader": lambda: run_steps(packs),
        "watched": lambda: run_steps(packs, raysplit.watchdog),
    }
    results = take_turns(contenders, TURNS)
    assert packs.stats.steps == steps
    return steps, results


def measure():
    texts = data.in_blocks(pa.table({"text": data.gsm8k_texts()}))
    steps, results = on_workers(race, 2, {"texts": texts}, ordered=True)[0]
    whole = {name: list(map(sum, turns)) for name, turns in results.items()}
    running = {name: [rest for _, rest in turns] for name, turns in results.items()}
    lost, watching = ratio(whole, "loader", "none") - 1, ratio(whole, "watched", "loader") - 1
    wait = statistics.median(first for first, _ in results["loader"])
    yield Figure(f"time lost to data in an epoch of {steps} steps", f"{lost:.1%}", "under 2%", lost < 0.02)
    yield Figure("the same from the first batch on", f"{ratio(running, 'loader', 'none') - 1:.1%}")
    yield Figure("wait for an epoch's first batch", f"{wait:.2f} s")
    yield Figure("time lost to the watchdog", f"{watching:.1%}", "under 1%", watching < 0.01)
