"""The command against a mock Hub, by what that is asked for and what it receives."""

import json
import os
import shutil
import socket

import numpy as np
import pytest

import raysplit
from raysplit.cli.data.corpus import Corpus, Reading
from raysplit.cli.train import access
from raysplit.cli.train.command import _checkpoint_to_resume
from raysplit.cluster import reporting
from raysplit.files.delimited import Dialect
from raysplit.files.find import find_files
from raysplit.files.pieces import FileSet
from tests.cli.test_methods import config_file
from tests.files.test_pieces import column
from tests.helpers import hub, shuffles
from tests.helpers.commands import job_of, work
from tests.helpers.jobs import logged
from tests.helpers.trainers import TEXTS

pytestmark = pytest.mark.cluster

ROWS = [{"text": text} for text in TEXTS]
FILE = "hf://datasets/town/tides/rows.jsonl"


def as_ray_leaves_it(checkpoint, storage_path, output_dir):
    kept = shutil.copytree(checkpoint, storage_path / "run-1" / "checkpoint_1" / reporting.FOLDER)
    (kept / "raysplit_files.json").unlink()
    manifest = {"version": 1, "step": 1, "output_dir": str(output_dir), "files": reporting.list_files(kept)}
    (kept / "raysplit_files.json").write_text(json.dumps(manifest))
    return kept


def pushing(address, home, *words):
    hub.use(address, home)
    with logged() as messages:
        work(*words, "--push_to_hub", "--hub_token", "hf_secret")
    return messages


@pytest.mark.parametrize("strategy", ["every_save", "checkpoint"])
def test_rows_optimizer_state_and_credentials_are_pushed_only_with_checkpoints(ranks, models, tmp_path, strategy):
    config = config_file(tmp_path, models, ROWS, save_strategy="steps", save_steps=1, max_steps=1)
    ranks(work, config, world=2)
    out = tmp_path / "out"
    old = as_ray_leaves_it(out / "checkpoint-1", out / "ray", out)
    as_ray_leaves_it(out / "checkpoint-1", out / "my [store]", "another run")
    shutil.move(out / "checkpoint-1", out / ".raysplit-upload-old")
    (out / "_raysplit_start.json").unlink()  # the releases that wrote such manifests had none
    assert _checkpoint_to_resume(job_of(config, "--resume")) == str(old)
    words = config, "--resume", old, "--max_steps", 2, "--hub_strategy", strategy, "--storage_path", "s3://me:secret@b"
    with hub.serving(tmp_path, "town/tides") as served:
        said = ranks(pushing, served.address, tmp_path, *words, world=2)[0]
    assert json.loads((out / "raysplit_results.json").read_text())["resumed_at"] == 1
    assert "model.safetensors" in served.pushed and not any(b"secret" in each for each in served.pushed.values())
    private = {path for path in served.pushed if "/" in path or path.endswith(".pt")}
    assert {path.partition("/")[0] for path in private} == ({"last-checkpoint"} if strategy == "checkpoint" else set())
    assert sum("They hold the optimizer's state" in each for each in said) == (strategy == "checkpoint")


def read_shuffled(address, home, window):
    hub.use(address, home)
    if window is None:  # as the command does, with its looks at the first rows
        corpus = Corpus.open([FILE], Reading(seed=0))
        return corpus.first_table() and column(corpus.files)
    return column(FileSet(find_files([FILE]), Dialect(), 0, window))


@pytest.mark.parametrize("window", [None, 4 << 20])
def test_a_shuffled_file_is_downloaded_once_in_large_requests(ranks, tmp_path, window):
    lines = shuffles.sorted_by_topic(tmp_path / "rows.jsonl").read_text().splitlines()
    (tmp_path / "rows.jsonl").write_text("".join(f'{line[:-1]}, "more": "{"x" * 500}"}}\n' for line in lines))
    size = (tmp_path / "rows.jsonl").stat().st_size
    with hub.serving(tmp_path, "town/tides") as served:
        (order,) = ranks(read_shuffled, served.address, tmp_path, window, world=1)
    shuffles.check_shuffled(order)
    assert size > 30e6 and size <= served.sent <= 1.2 * size
    listing = 5  # requests, whatever the size
    assert window or served.requests <= listing + np.ceil(150 * size / 1e9)


def without_a_token(address, home):
    hub.use(address, home)
    os.environ["HF_TOKEN"] = "hf_secret"
    repos, files = {("town/tides", "dataset")}, FileSet(find_files([FILE]), Dialect())
    assert access.lacks_access(repos) is None
    del os.environ["HF_TOKEN"]
    with pytest.raises(raysplit.RaysplitError) as caught:
        list(files.tables())
    return access.lacks_access(repos), str(caught.value)


def test_a_node_that_lacks_the_token_is_named_by_the_check_and_by_a_read(ranks, tmp_path):
    shuffles.sorted_by_topic(tmp_path / "rows.jsonl")
    with hub.serving(tmp_path, "town/tides", token="hf_secret") as served:
        (said,) = ranks(without_a_token, served.address, tmp_path, world=1)
    for message in said:
        assert f"the node {socket.gethostname()} has no Hugging Face token" in message and "secret" not in message
