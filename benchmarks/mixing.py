"""A mix against one source, in speed and in memory, and its shares against those of Ray's `Dataset.mix`."""

import multiprocessing
import re
from collections import deque
from pathlib import Path

import numpy as np
import pyarrow as pa
import ray.data
import ray.train

import raysplit
from benchmarks.data import gsm8k_texts, in_blocks, integer_rows, token_rows, tokenizer
from benchmarks.harness import Figure, on_workers, ratio, seconds, spread, stream, take_turns

ROWS, TEXTS, TURNS = 400_000, 20_000, 3
WEIGHTS = {"a": 0.4, "b": 0.3, "c": 0.2, "d": 0.1}


def mixed(prefix, **arguments):
    shards = {name: ray.train.get_dataset_shard(prefix + name) for name in WEIGHTS}
    return raysplit.iter_torch_batches(raysplit.mix(shards, weights=WEIGHTS), timeout=300, **arguments)


def race():
    def run(batches):
        taken = seconds(lambda: deque(batches, 0))
        batches.close()
        return taken

    def one_and_four(prefix, **arguments):
        one, four = (lambda: run(stream(f"{prefix}one", **arguments))), lambda: run(mixed(prefix, **arguments))
        take_turns({"one": one, "four": four}, 1)  # the first epoch starts Ray's processes
        return take_turns({"one": one, "four": four}, TURNS)

    encode = tokenizer()
    times = {
        "text that is tokenised and packed": one_and_four(
            "text_",
            batch_size=1,
            transform=lambda rows: {"input_ids": encode(rows["text"].tolist())["input_ids"]},
            packing=raysplit.Packing(2048),
        ),
        "integers, with no work done on them": one_and_four(""),
    }
    two = {"a": ray.train.get_dataset_shard("one"), "b": ray.train.get_dataset_shard("two")}

    def with_two_rows():
        return raysplit.iter_torch_batches(raysplit.mix(two, weights={"a": 9, "b": 1}, stop="all"), timeout=300)

    turns = take_turns({"one": lambda: run(stream("one")), "four": lambda: 0.9 * run(with_two_rows())}, TURNS)
    times["integers, but of two sources, one with two rows and a tenth of the weight"] = turns
    ways = {"ours": mixed("tagged_", batch_size=8), "Ray": stream("rays", batch_size=8)}
    counts = {
        name: [np.bincount(batch["source"], minlength=4).tolist() for batch in each] for name, each in ways.items()
    }
    return times, counts


def worst_error(by_rank):
    """Over all ranks, in any 20 steps of the first nine tenths."""
    served = np.sum(by_rank, axis=0).cumsum(axis=0)
    spans = (served[20:] - served[:-20])[: len(served) * 9 // 10]
    return np.abs(spans / spans.sum(axis=1, keepdims=True) - list(WEIGHTS.values())).max()


class Blocks:
    def __iter__(self):
        for _ in range(200):
            yield token_rows([256] * 1000)


def peak_mb(count):
    """In a new process, with no Ray."""
    shards = {f"source {number}": Blocks() for number in range(count)}
    source = raysplit.mix(shards, weights=dict.fromkeys(shards, 1)) if count > 1 else Blocks()
    for _ in zip(range(700), raysplit.iter_torch_batches(source), strict=False):
        pass
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def measure():
    sets = {name: integer_rows(int(ROWS * weight)).materialize() for name, weight in {"one": 1, **WEIGHTS}.items()}
    sets["two"] = integer_rows(2).materialize()
    texts = pa.table({"text": gsm8k_texts() * 3})
    sets |= {f"text_{name}": in_blocks(texts[: int(TEXTS * weight)]) for name, weight in {"one": 1, **WEIGHTS}.items()}
    tagged = [
        ray.data.from_arrow([pa.table({"source": [number] * 1000})] * int(40 * weight))
        for number, weight in enumerate(WEIGHTS.values())
    ]
    sets |= {f"tagged_{name}": each for name, each in zip(WEIGHTS, tagged, strict=True)}
    sets["rays"] = tagged[0].mix(*tagged[1:], weights=list(WEIGHTS.values()))
    times, counts = zip(*on_workers(race, 2, sets), strict=True)
    for kind, turns in times[0].items():
        share = ratio(turns, "one", "four")
        result = f"{share:.2f}x, {spread(turns, 'one', 'four')}"
        yield Figure(f"rows/s of four sources against one: {kind}", result, "at least 0.8x", share >= 0.8)
    ours, rays = (worst_error([rank[name] for rank in counts]) for name in ("ours", "Ray"))
    yield Figure(
        "worst error in a share over 20 steps", f"{100 * ours:.1f} points, against {100 * rays:.0f} for Dataset.mix"
    )
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        one, fifty = pool.map(peak_mb, (1, 50), 1)
    yield Figure(
        "peak memory of 50 sources, against one",
        f"{fifty / one:.2f}x ({fifty:.0f} MB against {one:.0f})",
        "within 2x",
        fifty <= 2 * one,
    )
