"""`benchmarks.gpu` runs, and its three ways end with one loss. Nothing here is timed."""

import subprocess
import sys

import pytest

from tests.helpers.places import ROOT, data_file


@pytest.mark.slow
def test_the_benchmark_trains_each_way_to_the_same_loss():
    pytest.importorskip("trl"), data_file("gsm8k_train.jsonl")
    flags = ["--setup", "tiny", "--rows", "chats", "short-pairs", "--updates", "1", "--turns", "1"]
    run = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", *flags], cwd=ROOT, capture_output=True, text=True, timeout=600
    )
    assert run.stdout.count("| the same loss |") == 6, run.stdout + run.stderr[-3000:]
