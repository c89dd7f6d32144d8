"""`raysplit demo`: `raysplit train` on rows that it makes up."""

import argparse
import importlib.util
import json
import random
import tempfile
from pathlib import Path

import torch

from raysplit.cli.config.job import Job
from raysplit.cli.train.command import train

_ROWS = 48
_ZERO3 = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}


def run(flags: argparse.Namespace) -> int:
    has_deepspeed = importlib.util.find_spec("deepspeed") is not None
    if not has_deepspeed:
        print("DeepSpeed is not installed, so the demo uses DDP. Install the [deepspeed] extra to see ZeRO-3.")
    from transformers import TrainingArguments

    has_the_new_name = hasattr(TrainingArguments, "activation_checkpointing")
    checkpointing = "activation_checkpointing" if has_the_new_name else "gradient_checkpointing"
    settings = {
        "output_dir": flags.output_dir,
        "deepspeed": _ZERO3 if has_deepspeed else None,
        "packing": True,
        "max_length": 128,
        "per_device_train_batch_size": 1,
        "num_train_epochs": 1,
        "learning_rate": 1e-4,
        checkpointing: False,
        "ddp_find_unused_parameters": False,
        "logging_steps": 1,
        "save_strategy": "no",
    }
    with tempfile.TemporaryDirectory(prefix="raysplit-demo-") as folder:
        data = Path(folder, "rows.jsonl")
        data.write_text("".join(json.dumps({"text": text}) + "\n" for text in countdowns(_ROWS)))
        workers = 1 if torch.cuda.device_count() == 1 else 2
        return train(Job(model=flags.model, data=[str(data)], workers=workers, storage_path=folder, training=settings))


def countdowns(count: int) -> list[str]:
    """Most are short and a few are long, as in real data."""
    rng = random.Random(0)
    starts = [min(28, 1 + round(rng.lognormvariate(1.2, 0.9))) for _ in range(count)]
    return [f"Count down from {start}: {', '.join(map(str, range(start, 0, -1)))}, lift-off!" for start in starts]
