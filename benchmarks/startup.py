"""`raysplit train`, from the command to its first step, against the same command at the last release."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Figure, ratio, spread, take_turns
from tests.helpers import tiny

RELEASE, TURNS, ROOT = "a5b8fb9", 3, Path(__file__).parents[1]


def first_step(source, folder):
    words = ["--model", folder / "llama", "--data", folder / "rows.jsonl", "--max_steps", "1", "--logging_steps", "1"]
    with tempfile.TemporaryDirectory() as output:
        words, began = [sys.executable, "-m", "raysplit", "train", *words, "--output_dir", output], time.perf_counter()
        where = {"cwd": source, "env": os.environ | {"PYTHONPATH": str(source)}}  # for Ray's workers too
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, **where) as run:
            (taken,) = [time.perf_counter() - began for line in run.stdout if line.startswith("step 1/")]
    return taken


def measure():
    with tempfile.TemporaryDirectory() as name:
        folder = tiny.save_models(Path(name))
        (folder / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in tiny.texts(500)))
        archive = subprocess.run(["git", "archive", RELEASE, "raysplit"], cwd=ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "x"], cwd=folder, input=archive.stdout, check=True)
        contenders = {"now": lambda: first_step(ROOT, folder), "released": lambda: first_step(folder, folder)}
        times = take_turns(contenders, TURNS)
    share, taken = ratio(times, "now", "released"), statistics.median(times["now"])
    result = f"{share:.2f}x the release's ({taken:.1f} s), {spread(times, 'now', 'released')}"
    yield Figure("time to the first step", result, "at most 0.67x", share <= 2 / 3)
