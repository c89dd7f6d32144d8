"""What a trainer loses to a slow checkpoint store, and to asking whether its node is about to be taken."""

import statistics
import tempfile
import time
from unittest import mock

import pyarrow as pa
import ray.train
import torch
import transformers as hf

import raysplit
from benchmarks.harness import Figure, on_workers, seconds, take_turns

STEP_S, STEPS, SAVE_STEPS, TURNS = 0.1, 42, 15, 3
UPLOAD_S = 10 * STEP_S


class Sleeper(torch.nn.Linear):
    def forward(self, x):
        time.sleep(STEP_S)
        return {"loss": super().forward(x).mean()}


def train(upload_s):
    storage = ray.train.get_context().get_storage()
    persist = storage.persist_current_checkpoint
    slowed = mock.patch.object(storage, "persist_current_checkpoint", lambda *a: time.sleep(upload_s) or persist(*a))
    quiet = {"report_to": "none", "disable_tqdm": True, "log_level": "error", "train_sampling_strategy": "sequential"}
    with tempfile.TemporaryDirectory() as folder, slowed:
        args = hf.TrainingArguments(folder, 1, max_steps=STEPS, save_steps=SAVE_STEPS, **quiet)
        data = raysplit.as_dataset([pa.table({"x": [[1.0]] * STEPS})])
        trainer = raysplit.prepare_trainer(hf.Trainer(Sleeper(1, 1), args, train_dataset=data))
        trainer.remove_callback(hf.PrinterCallback)
        return trainer.train(False).metrics["train_runtime"], trainer.raysplit_call.run


def race():
    run = train(0)[1]
    times = take_turns({"slow": lambda: train(UPLOAD_S)[0], "quick": lambda: train(0)[0]}, TURNS)
    return times, seconds(lambda: [run._reason_to_stop() for _ in range(10_000)]) / 10_000


def measure():
    times, asking = on_workers(race, 2)[0]
    uploading = STEPS // SAVE_STEPS * UPLOAD_S
    lost = statistics.median(slow - quick for slow, quick in zip(*times.values(), strict=True)) / uploading
    yield Figure("share of an upload's time that training loses", f"{lost:.1%}", "under 10%", lost < 0.1)
    result = f"{asking / 0.05:.3%} ({asking * 1e6:.0f} µs)"
    yield Figure("asking for a pre-emption notice, against a 50 ms step", result, "under 1%", asking < 0.0005)
