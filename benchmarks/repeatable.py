"""A repeatable stream against one that is not, through a trainer's loader."""

import io
import tempfile
from collections import deque

import numpy as np
import pyarrow as pa
import ray.train
import torch
import transformers
from PIL import Image

import raysplit
from benchmarks import data
from benchmarks.harness import Figure, on_workers, ratio, seconds, spread, take_turns
from tests.helpers.ordered import PREFIX, ByName

TURNS, PICTURES = 3, 2048
TARGETS = {"text": 0.9, "pictures": 0.8}


def picture(number):
    pixels = np.random.default_rng(number).integers(0, 256, (28, 28, 3), np.uint8)
    Image.fromarray(pixels).resize((224, 224), Image.BICUBIC).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def race(kind):
    encode = data.tokenizer()
    prepare = {
        "text": lambda row: {"input_ids": encode(row["text"])["input_ids"]},
        "pictures": lambda row: {"image": Image.open(io.BytesIO(row["file"])).convert("RGB")},
    }[kind]
    with tempfile.TemporaryDirectory() as folder:

        def loader(name):
            args = transformers.TrainingArguments(folder, per_device_train_batch_size=16, remove_unused_columns=False)
            rows = raysplit.as_dataset(ray.train.get_dataset_shard(name)).map(prepare)
            trainer = transformers.Trainer(torch.nn.Linear(1, 1), raysplit.prepare_arguments(args), len, rows)
            stream = raysplit.prepare_trainer(trainer, watchdog=False).get_train_dataloader()
            assert stream.repeatable == name.startswith(PREFIX)
            deque(stream, 0)  # the first epoch starts Ray's processes
            return lambda: seconds(lambda: deque(stream, 0))

        return take_turns({"repeatable": loader(PREFIX + kind), "other": loader(kind)}, TURNS)


def measure():
    tables = {
        "text": (pa.table({"text": data.gsm8k_texts()}), 1000),
        "pictures": (pa.table({"file": list(map(picture, range(PICTURES)))}), 250),
    }
    sets = {prefix + kind: data.in_blocks(*each) for kind, each in tables.items() for prefix in ("", PREFIX)}
    for kind, times in on_workers(lambda: {each: race(each) for each in TARGETS}, 2, sets, config=ByName())[0].items():
        share, target = ratio(times, "other", "repeatable"), TARGETS[kind]
        result = f"{share:.2f}x, {spread(times, 'other', 'repeatable')}"
        yield Figure(f"rows/s, repeatable against not: {kind}", result, f"at least {target}x", share >= target)
