"""`raysplit train --resume`: the driver's steps, and then a worker's, as a world of one."""

import json
import shutil
from dataclasses import replace

import pytest
import transformers as hf

import raysplit
from raysplit.cli.train import command, worker
from raysplit.cluster import manifest as manifests
from tests.helpers.commands import job_of, write_rows
from tests.helpers.places import SAMPLES
from tests.helpers.records import line_numbers, write_lines

pytestmark = pytest.mark.slow

ROWS = [{"text": f"row {number:03} " * (1 + number % 5)} for number in range(60)]


@pytest.fixture
def train(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.jsonl", ROWS)
    usual = ["--model", models / "llama", "--data", "rows.jsonl", "--output_dir", "out", "--use_cpu"]
    usual += ["--num_train_epochs", 1, "--save_steps", 2, "--logging_steps", 1]

    def run(*words, stop=None):
        class Stopping(hf.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                trainer.raysplit.stop_asked = state.global_step + 1 == stop

        job = command._with_its_first_split(job_of(*usual, *words))
        corpora = dict(zip(("train", "eval"), job.corpora(), strict=True))
        job = command._with_full_paths(job)
        job = replace(job, resume=command._checkpoint_to_resume(job))
        examples = {kind: {name: each.examples for name, each in sets.items()} for kind, sets in corpora.items()}
        shards = {kind: {name: each.shard(0, 1) for name, each in sets.items()} for kind, sets in corpora.items()}
        trainer = worker.build(job, examples, shards, use_gpu=False)
        trainer.add_callback(Stopping())
        trainer.train(job.resume)
        if not stop:
            worker.finish(job, trainer)
        return trainer

    return run


PLAIN = ("--packing", "false", "--per_device_train_batch_size", 4)


def trained_lines(output="out"):
    return sorted(line_numbers(raysplit.trained_rows(output)))


def test_a_resume_keeps_all_that_it_is_not_given_and_says_so(train, tmp_path, caplog):
    write_lines(tmp_path / "rows.jsonl", ['{"cut', *ROWS])
    write_rows(tmp_path / "bad.jsonl", [{"place": f"rows.jsonl:{line}"} for line in (1, 5, 50)])
    given = (*PLAIN, "--exclude", "bad.jsonl", "--eval_fraction", 0.25, "--learning_rate", 1e-3)
    unbroken = train(*given, "--output_dir", "unbroken")
    train(*given, stop=3)
    resumed = train("--resume")
    assert trained_lines() == trained_lines("unbroken") and not {1, 5, 50} & set(trained_lines())
    assert resumed.model.lm_head.weight.equal(unbroken.model.lm_head.weight)
    assert (
        "Kept: learning_rate 0.001, packing False, per_device_train_batch_size 4, eval_fraction 0.25, 3" in caplog.text
    )


def test_eval_fraction_cannot_be_added(train):
    train(*PLAIN, stop=3)
    with pytest.raises(ValueError, match="eval_fraction is refused: the run began without it"):
        train("--resume", "--eval_fraction", 0.25)


def test_rays_copy_of_an_abandoned_checkpoint_is_not_resumed(train, tmp_path):
    train(*PLAIN, stop=8)
    (tmp_path / "out/_ray/run-1").mkdir(parents=True)
    shutil.move(tmp_path / "out/checkpoint-8", tmp_path / "out/_ray/run-1/checkpoint")
    assert train("--resume", stop=10).raysplit_call.run.resume.step == 8
    train("--resume", "out/checkpoint-2", stop=4)
    for step in (6, 10):
        shutil.rmtree(tmp_path / f"out/checkpoint-{step}")
    assert train("--resume").raysplit_call.run.resume.step == 4 and trained_lines() == list(range(1, 61))


def test_a_finished_model_is_not_overwritten(train, tmp_path):
    train("--max_steps", 1, "--save_strategy", "no", "--use_peft", "--lora_target_modules", "all-linear")
    with pytest.raises(ValueError, match="holds a model, which this run would overwrite. Choose another --output_dir"):
        train()


OLD = ("--max_length", 32, "--per_device_train_batch_size", 2, "--optim", "sgd")


def test_a_checkpoint_with_no_manifest_keeps_the_defaults_of_its_release(train, tmp_path):
    """The sample has raysplit's own files of such a run at step 4, and the keys that the whole run trained."""
    train(*OLD, stop=4)
    (tmp_path / "out/checkpoint-4" / manifests.NAME).unlink()
    (tmp_path / "out" / manifests.START_NAME).unlink()
    shutil.rmtree(tmp_path / "out/checkpoint-2")
    shutil.copytree(SAMPLES / "command_checkpoint_v3", tmp_path / "out/checkpoint-4", dirs_exist_ok=True)
    train(*OLD, "--resume", stop=6)
    assert train(*OLD, "--resume").args.packing_strategy == "bfd"
    wanted = json.loads((SAMPLES / "command_checkpoint_v3/unbroken_keys.json").read_text())
    assert sorted(raysplit.trained_rows("out")["key"].to_pylist()) == sorted(wanted) and len(wanted) < len(ROWS)
