"""Real training on two CPU workers: a balanced stream against a plain one, and against `Trainer` in memory."""

import statistics
import tempfile

import datasets
import numpy as np
import ray.train
import transformers

import raysplit
from benchmarks import data
from benchmarks.harness import Figure, on_workers, ratio, seconds, spread, take_turns

TURNS = 3
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 176,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 256,
    "use_cache": False,
}


def train(rows, strategy, max_steps=-1):
    """`rows` are in memory, or the name of a Ray data set."""
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "logging_strategy": "no"}
        sizes = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4, "num_train_epochs": 1}
        args = raysplit.prepare_arguments(
            transformers.TrainingArguments(
                folder, max_steps=max_steps, train_sampling_strategy=strategy, **quiet, **sizes
            )
        )
        model, streams = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)), isinstance(rows, str)

        def run():
            given = raysplit.as_dataset(ray.train.get_dataset_shard(rows)) if streams else rows
            trainer = transformers.Trainer(model, args, data.pad, given)
            trainer.remove_callback(transformers.PrinterCallback)
            (raysplit.prepare_trainer(trainer) if streams else trainer).train()

        return seconds(run)


def race(peer, table):
    theirs = ("rows", "sequential") if peer == "plain" else (datasets.Dataset(table), "batch_rebalance")
    train("rows", "batch_rebalance", max_steps=2)  # a first run pays for imports, and starts Ray's processes
    train(*theirs, max_steps=2)
    return take_turns({"balanced": lambda: train("rows", "batch_rebalance"), peer: lambda: train(*theirs)}, TURNS)


def against(peer, rows, target):
    table = data.token_rows(np.random.default_rng(0).permutation(data.t0_lengths())[:rows].clip(max=2048))
    times = on_workers(lambda: race(peer, table), 2, {"rows": data.in_blocks(table, 64)})[0]
    gain, taken = ratio(times, peer, "balanced"), [statistics.median(times[name]) for name in ("balanced", peer)]
    result = f"{gain:.2f}x ({taken[0]:.1f} s against {taken[1]:.1f} s), {spread(times, peer, 'balanced')}"
    return Figure(
        f"training on {rows} rows with batch_rebalance, against {peer}", result, f"at least {target}x", gain >= target
    )


def measure():
    yield against("plain", 640, 2.5)
    yield against("in memory", 1920, 1)
