"""Jobs that are submitted one after another under one `RunConfig` name, with their checkpoints in a remote store."""

from functools import partial
from pathlib import Path

import fsspec.implementations.local
import pyarrow.fs
import pytest
import ray.train

import raysplit
from tests.helpers.jobs import run_cases
from tests.helpers.records import write_lines
from tests.helpers.tagged import tagged_rows, train_tagged

pytestmark = pytest.mark.ray

SUBMISSIONS = {
    "first": {"stop": 4},
    "with another rate": {"learning_rate": 5e-4},
    "again": {"stop": 8},
    "going back": {"resume": "checkpoint-2"},
    "after the end": {},
}


class Store(pyarrow.fs.FSSpecHandler):
    """A folder that Ray takes for a remote store. It writes down which files are read."""

    def __init__(self, log):
        super().__init__(fsspec.implementations.local.LocalFileSystem())
        self._log = log

    def get_type_name(self):
        return "store"

    def open_input_stream(self, path):
        with self._log.open("a") as file:
            print(Path(path).name, file=file)
        return super().open_input_stream(path)


def updates_made(output, resume=None, **settings):
    data = raysplit.as_dataset(ray.train.get_dataset_shard("train"))
    saving = {"save_strategy": "steps", "save_steps": 2}
    trained = train_tagged(data, output, resume and output / resume, global_batch_size=4, **saving, **settings)
    return sorted(trained.tags)


@pytest.fixture(scope="module")
def jobs(cluster, tmp_path_factory):
    root = tmp_path_factory.mktemp("reused")
    path = write_lines(root / "rows.jsonl", tagged_rows(range(40)))
    results = {}
    for name, settings in SUBMISSIONS.items():
        folder = root / name
        folder.mkdir()
        results[name] = run_cases(
            {"run": partial(updates_made, root / "out", **settings)},
            folder,
            workers=2,
            datasets={"train": raysplit.read_files(path)},
            seconds=200,
            name="reused",
            storage_path=str(root / "store"),
            storage_filesystem=pyarrow.fs.PyFileSystem(Store(folder / "reads")),
        )
    return results


def test_a_job_that_was_cut_short_goes_on(jobs):
    assert jobs["first"]["run"] == [[1, 2, 3, 4]] * 2
    assert jobs["again"]["run"] == [[5, 6, 7, 8]] * 2


def test_two_workers_on_one_node_download_the_checkpoint_once(jobs):
    assert (jobs["again"].folder / "reads").read_text().split().count("optimizer.pt") == 1


def test_a_checkpoint_that_is_named_comes_before_rays_latest(jobs):
    assert jobs["going back"]["run"] == [list(range(3, 11))] * 2


@pytest.mark.parametrize(
    ("name", "sign"),
    [("with another rate", "learning_rate 0.001 -> 0.0005"), ("after the end", "has finished, at step 10")],
)
def test_what_may_be_a_new_run_does_not_get_the_old_runs_weights(jobs, name, sign):
    said = jobs[name].error("run")
    assert sign in said and "choose another name" in said
