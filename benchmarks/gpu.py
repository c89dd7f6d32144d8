"""`python -m benchmarks.gpu`: real training on one GPU, with no Ray. A balanced stream against its peers."""

import statistics
import tempfile

import datasets
import numpy as np
import torch
import transformers

import raysplit
from benchmarks import data
from benchmarks.harness import Figure, ratio, seconds, spread, take_turns

TURNS, ROWS = 5, 640
# The layers of Llama 3.2 1B, with SmolLM2's vocabulary.
SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 49152,
    "use_cache": False,
}


def train(model, table, strategy, streams, max_steps=-1):
    """The seconds of an epoch, with the trainer's set-up."""
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "logging_strategy": "no"}
        sizes = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4, "num_train_epochs": 1}
        args = transformers.TrainingArguments(
            folder, bf16=True, max_steps=max_steps, train_sampling_strategy=strategy, **quiet, **sizes
        )

        def run():
            rows = raysplit.as_dataset([table], num_rows=len(table)) if streams else datasets.Dataset(table)
            trainer = transformers.Trainer(model, args, data.pad, rows)
            trainer.remove_callback(transformers.PrinterCallback)
            (raysplit.prepare_trainer(trainer) if streams else trainer).train()
            torch.cuda.synchronize()

        return seconds(run)


def measure():
    table = data.token_rows(np.random.default_rng(0).permutation(data.t0_lengths())[:ROWS].clip(max=2048))
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).to(torch.bfloat16)
    ways = {
        "a balanced stream": ("batch_rebalance", True),
        "a plain stream": ("sequential", True),
        "balanced in memory": ("batch_rebalance", False),
        "plain in memory": ("sequential", False),
    }
    for way in ways.values():  # the first run of each shape of batch pays for choosing its kernels
        train(model, table, *way)
    times = take_turns({name: lambda way=way: train(model, table, *way) for name, way in ways.items()}, TURNS)
    for ours, peer in (
        ("a balanced stream", "a plain stream"),
        ("a balanced stream", "balanced in memory"),
        ("a plain stream", "plain in memory"),
    ):
        own, other = (statistics.median(times[name]) for name in (ours, peer))
        result = f"{ratio(times, peer, ours):.2f}x ({own:.1f} s against {other:.1f} s), {spread(times, peer, ours)}"
        yield Figure(f"{ours}, against {peer}", result)


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), *measure(), sep="\n")
