"""Running the commands."""

import json
import subprocess
import sys

import torch.distributed as dist

from raysplit.cli.config.reading import read_job
from raysplit.cli.main import main, parse
from raysplit.cli.train import worker
from tests.helpers import tiny
from tests.helpers.places import ROOT

CONFIGS = ROOT / "configs"
ANSWERS = tiny.texts(300, longest=20) + tiny.texts(300, shortest=30, longest=90)


def planned(capsys, *words):
    assert main(["plan", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def command(*words, cwd, status=0):
    run = subprocess.run(
        [sys.executable, "-m", "raysplit", *map(str, words)], cwd=cwd, capture_output=True, text=True, timeout=600
    )
    assert run.returncode == status, run.stderr[-3000:]
    return run


def job_of(*words):
    return read_job(parse(["train", *map(str, words)]))


def build(*words):
    """The job, and the trainer that a worker of `raysplit train` builds on a rank with no Ray."""
    job, rank, world = job_of(*words), dist.get_rank(), dist.get_world_size()
    corpora = dict(zip(("train", "eval"), job.corpora(), strict=True))
    examples = {kind: {name: each.examples for name, each in sets.items()} for kind, sets in corpora.items()}
    shards = {kind: {name: each.shard(rank, world) for name, each in sets.items()} for kind, sets in corpora.items()}
    return job, worker.build(job, examples, shards, use_gpu=False)


def work(*words):
    """All that such a worker does. Returns the results."""
    job, trainer = build(*words)
    trainer.train(job.resume)
    return worker.finish(job, trainer)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
