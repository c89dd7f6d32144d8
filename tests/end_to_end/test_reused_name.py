"""Jobs that are submitted one after another under one `RunConfig` name, with their checkpoints in a remote store."""

from functools import partial
from pathlib import Path

import fsspec.implementations.local
import pyarrow.fs
import pytest
import ray.data
import ray.train
import torch
import transformers as hf
from ray.train.torch import TorchTrainer

import raysplit
from tests.helpers import tiny
from tests.helpers.jobs import deadline, run_cases
from tests.helpers.records import write_lines
from tests.helpers.tagged import SIZES, collate, tagged_rows, train_tagged

pytestmark = pytest.mark.ray

SUBMISSIONS = {
    "first": {"stop": 4},
    "with another rate": {"learning_rate": 5e-4},
    "with another seed": {"seed": 1},
    "with other rows": {},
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
    other = write_lines(root / "other.jsonl", tagged_rows(range(1, 41)))
    results = {}
    for name, settings in SUBMISSIONS.items():
        folder = root / name
        folder.mkdir()
        results[name] = run_cases(
            {"run": partial(updates_made, root / "out", **settings)},
            folder,
            workers=2,
            datasets={"train": raysplit.read_files(other if name == "with other rows" else path)},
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
    [
        ("with another rate", "learning_rate 0.001 -> 0.0005"),
        ("with another seed", "another seed"),
        ("with other rows", "had other data"),
        ("after the end", "has finished, at step 10"),
    ],
)
def test_what_may_be_a_new_run_does_not_get_the_old_runs_weights(jobs, name, sign):
    said = jobs[name].error("run")
    assert sign in said and "choose another name" in said


def test_a_finished_stage_is_not_trained_again_and_a_second_fit_is_refused(cluster, tmp_path):
    class FailsOnce(hf.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            with (tmp_path / "updates").open("a") as file:
                print(args.run_name, state.global_step + 1, file=file)
            if (args.run_name, state.global_step) == ("second", 3) and not (tmp_path / "failed").exists():
                (tmp_path / "failed").touch()
                ray.train.get_all_reported_checkpoints()
                raise RuntimeError("planned")

    def two_stages():
        torch.manual_seed(0)
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES))
        data = raysplit.as_dataset(ray.train.get_dataset_shard("train"))
        for name in ("first", "second"):
            saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "run_name": name}
            args = tiny.arguments(hf.TrainingArguments, tmp_path / "out", **saving)
            raysplit.prepare_trainer(hf.Trainer(model, args, collate, data, callbacks=[FailsOnce()])).train()
            with (tmp_path / "weights").open("a") as file:
                print(name, model.lm_head.weight.sum().item(), file=file)

    run = ray.train.RunConfig(
        storage_path=str(tmp_path / "ray"),
        failure_config=ray.train.FailureConfig(max_failures=1),
        checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
    )
    rows = {"train": ray.data.from_items(tagged_rows(range(40)))}
    trainer = TorchTrainer(two_stages, datasets=rows, dataset_config=raysplit.DataConfig(), run_config=run)
    with deadline(400):
        result = trainer.fit()
        updates = (tmp_path / "updates").read_text()
        assert updates.splitlines() == [
            *(f"first {update}" for update in (1, 2, 3, 4)),
            *(f"second {update}" for update in (1, 2, 3, 4, 3, 4)),
        ]
        before, after, _ = (tmp_path / "weights").read_text().splitlines()
        assert before == after and result.metrics["train_loss"] > 0 and result.checkpoint
        with pytest.raises(ray.train.TrainingFailedError, match="has finished, at step 4"):
            trainer.fit()
    assert (tmp_path / "updates").read_text() == updates
