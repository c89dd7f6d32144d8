"""A trainer's loader with a slow `map`, with `dataloader_num_workers` and without. And what the record costs."""

import tempfile
import time
from pathlib import Path

import pyarrow as pa
import torch
import transformers

import raysplit
from benchmarks.harness import Figure, ratio, seconds, spread, take_turns
from raysplit.files.delimited import Dialect
from raysplit.files.find import find_files
from raysplit.files.pieces import FileSet
from raysplit.hf.train.recorder import Recorder
from raysplit.ranks.comm import Comm
from raysplit.record.folder import FOLDER

ROWS, TURNS, STEP_S, BATCH = 256, 3, 0.05, 8


def spin(duration):
    """So much work in Python, however long it has to wait for the GIL."""
    end = time.thread_time() + duration
    while time.thread_time() < end:
        sum(range(200))


def epoch(folder, workers, row_work, row_s, step_work):
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH,
        remove_unused_columns=False,
        dataloader_num_workers=workers,
        use_cpu=True,
    )
    rows = raysplit.as_dataset([pa.table({"n": range(ROWS)})]).map(lambda row: row_work(row_s) or row)
    trainer = raysplit.prepare_trainer(transformers.Trainer(torch.nn.Linear(1, 1), args, len, rows), watchdog=False)
    loader = trainer.get_train_dataloader()
    taken = seconds(lambda: [step_work(STEP_S) for _ in loader])
    loader.close()
    return taken


def record(folder, steps=20_000):
    """The CPU seconds of a step and the bytes of a row, with a write every 200 steps."""
    (path := Path(folder, "rows.jsonl")).write_text("".join(f'{{"n": {n}}}\n' for n in range(steps * BATCH)))
    files = FileSet(find_files([str(path)]), Dialect(), 0)
    stream, meeting = raysplit.iter_torch_batches(files.shard(), batch_size=BATCH), Comm().at("the record", 60)
    spans, losses = [stream.step.span for _ in stream], torch.rand(steps).unbind()
    (recorder := Recorder(Path(folder), stream, 0, 1)).begin(meeting, None)

    def write():
        for update, (span, loss) in enumerate(zip(spans, losses, strict=True), 1):
            recorder.add(update, span, loss, 1.0)
            if update % 200 == 0:
                recorder.write(meeting, wait=True)

    cost = seconds(write, time.process_time) / steps
    return cost, sum(each.stat().st_size for each in Path(folder, FOLDER).glob("*.parquet")) / steps / BATCH


def measure():
    cases = {
        "a map that waits 50 ms a row, and a step that sleeps": (time.sleep, 0.05, time.sleep, 3),
        "the same map, and a step that spins": (time.sleep, 0.05, spin, 3),
        "a map that spins 50 ms a row, and a step that sleeps": (spin, 0.05, time.sleep, 3),
        "a map that spins 5 ms a row, and a step that spins": (spin, 0.005, spin, 0),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, (*work, target) in cases.items():
            times = take_turns({n: lambda n=n, work=work: epoch(folder, n, *work) for n in (0, 4)}, TURNS)
            gain = ratio(times, 0, 4)
            yield Figure(
                f"4 workers against none: {name}",
                f"{gain:.2f}x, {spread(times, 0, 4)}",
                f"{target}x" * bool(target),
                gain >= target,
            )
        cost, size = sorted(record(folder) for _ in range(TURNS))[TURNS // 2]
        yield Figure("the record, of a 50 ms step", f"{cost / STEP_S:.2%}", "under 1%", cost < 0.01 * STEP_S)
        yield Figure("the record, for each row", f"{size:.1f} bytes", "under 30", size < 30)
