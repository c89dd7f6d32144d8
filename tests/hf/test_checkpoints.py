"""A trainer's checkpoints, as a world of one."""

import functools
import os
import shutil
import signal
from collections import Counter
from dataclasses import replace

import pyarrow as pa
import pytest
import torch
import trl
from transformers import AutoModelForCausalLM

import raysplit
from raysplit.cluster.reporting import assign_files
from raysplit.cluster.storage import manifest_at
from tests.helpers import tiny
from tests.helpers.places import SAMPLES
from tests.helpers.trainers import TEXTS, Kit, causal, dpo, packed
from tests.helpers.watching import watch_gradients
from tests.hf.test_trainer import ROWS, assert_same_run, build

pytestmark = pytest.mark.slow

SETTINGS = {"optim": "adamw_torch", "learning_rate": 1e-2, "warmup_steps": 2}


@pytest.fixture(scope="module")
def unbroken(models, tmp_path_factory):
    trainer = build(models, tmp_path_factory.mktemp("run"), True, save_strategy="steps", save_steps=1, **SETTINGS)
    trainer.train()
    return trainer


@pytest.fixture
def saved(unbroken, tmp_path):
    def copy(step, has_manifest=True):
        name, left_out = f"checkpoint-{step}", () if has_manifest else ("raysplit_files.json",)
        source = f"{unbroken.args.output_dir}/{name}"
        return shutil.copytree(source, tmp_path / name, ignore=shutil.ignore_patterns(*left_out))

    return copy


@pytest.mark.parametrize("step", range(1, 13))
def test_a_resume_from_every_step_goes_on_as_the_unbroken_run_did(models, tmp_path, unbroken, saved, step):
    trainer = build(models, tmp_path, True, **SETTINGS)
    trainer.train(resume_from_checkpoint=saved(step))
    assert_same_run(trainer, unbroken)


def test_a_packed_run_resumes_with_the_rows_that_are_left(models, tmp_path):
    settings = {"gradient_accumulation_steps": 1, "num_train_epochs": 1, "save_strategy": "steps", "save_steps": 1}
    first, second = (packed(Kit(models, tmp_path, True, settings)) for _ in range(2))
    before, after = watch_gradients(first), watch_gradients(second)
    first.train()
    second.train(resume_from_checkpoint=tmp_path / "checkpoint-2")
    assert after and Counter(text for batch in before[:2] + after for text in batch.texts) == Counter(TEXTS)


def test_rows_that_were_not_yet_read_are_packed_anew_and_trained_once(models, tmp_path):
    texts = tiny.texts(200, shortest=8)

    def run(resume):
        sizes = {"max_length": 64, "per_device_train_batch_size": 4, "num_train_epochs": 1, "save_steps": 5}
        args = tiny.arguments(trl.SFTConfig, tmp_path, packing=True, save_strategy="steps", **sizes, **SETTINGS)
        data = raysplit.as_dataset([pa.table({"text": texts})], num_rows=len(texts))
        trainer = raysplit.prepare_trainer(trl.SFTTrainer(str(models / "llama"), args=args, train_dataset=data))
        batches = watch_gradients(trainer)
        trainer.train(resume)
        return trainer, batches

    (unbroken, before), (resumed, after) = run(None), run(tmp_path / "checkpoint-5")
    assert Counter(text for batch in before[:5] + after for text in batch.texts) == Counter(texts)
    # Plain torch, with no break, on the same rows at the same rates.
    model, tokenizer = AutoModelForCausalLM.from_pretrained(models / "llama"), tiny.tokenizer()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    rates = [entry["learning_rate"] for entry in resumed.state.log_history if "learning_rate" in entry]
    for batch, rate in zip(before[:5] + after, rates, strict=True):
        rows = [torch.tensor([[*tokenizer(text)["input_ids"], tiny.EOS]]) for text in batch.texts]
        summed = sum(model(row, labels=row).loss * (row.numel() - 1) for row in rows)
        (summed / sum(row.numel() - 1 for row in rows)).backward()
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step(), optimizer.zero_grad()
    assert tiny.distance(tiny.weights(resumed.model), tiny.weights(model)) < 1e-5
    assert rates[:5] == [entry["learning_rate"] for entry in unbroken.state.log_history[:5]]


def test_a_crash_in_mid_save_leaves_the_checkpoint_before_it_usable(models, tmp_path, unbroken):
    def crash(output_dir):
        raise OSError("No space left on device")

    first = build(models, tmp_path, True, save_strategy="steps", save_steps=3, save_total_limit=1, **SETTINGS)
    save = first._save_optimizer_and_scheduler
    first._save_optimizer_and_scheduler = lambda folder: (crash if first.state.global_step == 6 else save)(folder)
    with pytest.raises(raysplit.RaysplitError, match="checkpoint-6 could not be written whole, because its disk is"):
        first.train()
    assert (tmp_path / "checkpoint-6").exists()
    second = build(models, tmp_path, True, **SETTINGS)
    second.train(resume_from_checkpoint=True)
    assert_same_run(second, unbroken)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "truncated or damaged"),
        (lambda path: torch.save({"version": 99}, path), "format version 99"),
        (lambda path: torch.save({"version": 1, "stream": print}, path), "truncated or damaged"),
        (lambda path: path.unlink(), "does not say which rows were trained.*ignore_data_skip"),
        (lambda path: path.with_name("trainer_state.json").unlink(), "not a complete checkpoint"),
    ],
)
def test_a_checkpoint_that_cannot_be_trusted_is_refused(models, tmp_path, saved, spoil, words):
    spoil((folder := saved(2, has_manifest=False)) / "raysplit_state.pt")
    with pytest.raises(raysplit.RaysplitError, match=words):
        build(models, tmp_path, True, **SETTINGS).train(resume_from_checkpoint=folder)


def test_ignore_data_skip_starts_the_epoch_again(models, tmp_path, saved):
    ((folder := saved(2, has_manifest=False)) / "raysplit_state.pt").unlink()
    trainer = build(models, tmp_path, True, ignore_data_skip=True, **SETTINGS)
    assert trainer.train(resume_from_checkpoint=folder).metrics["stream/rows"] == 2 * len(ROWS)
    assert (trainer.state.global_step, trainer.state.epoch) == (14, 2)


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_each_version_of_the_trainers_state_resumes(models, tmp_path, unbroken, saved, version):
    sample = SAMPLES / f"raysplit_state_v{version}.pt"
    assert torch.load(sample, weights_only=True)["version"] == version
    shutil.copy(sample, (folder := saved(8, has_manifest=version >= 4)) / "raysplit_state.pt")
    if manifest := manifest_at(folder):
        manifest.files["raysplit_state.pt"] = sample.stat().st_size
        manifest.write(folder / "raysplit_files.json", 0)
    trainer = build(models, tmp_path, True, **SETTINGS)
    trainer.train(resume_from_checkpoint=folder)
    # Its steps may be cut otherwise.
    assert tiny.distance(tiny.weights(trainer.model), tiny.weights(unbroken.model)) < 1e-6


def test_each_file_is_uploaded_once_by_a_rank_that_has_it():
    shared = {"model": 9, "state": 1}
    holdings = [{**shared, "shard 0": 5}, {**shared, "shard 1": 5}, {"shard 2": 5}, {}]
    assigned = assign_files(holdings)
    assert sorted(sum(assigned, [])) == ["model", "shard 0", "shard 1", "shard 2", "state"]
    assert all(set(files) <= set(held) for files, held in zip(assigned, holdings, strict=True))


def told_to_stop(kit):
    """SIGTERM reaches one rank, in the second update. Then the run is resumed."""
    settings = {"enable_jit_checkpoint": True, "num_train_epochs": 5}
    first, second = (causal(replace(kit, settings=settings)) for _ in range(2))

    def signal_one_rank(batch):
        if (batch.update, torch.distributed.get_rank()) == (2, 1):
            os.kill(os.getpid(), signal.SIGTERM)

    watch_gradients(first, signal_one_rank)
    stopped = first.train().global_step
    second.train(resume_from_checkpoint=True)
    return stopped, second.raysplit_call.run.resume.step, tiny.weights(second.model)


@pytest.mark.cluster
def test_with_jit_checkpoints_sigterm_on_one_rank_saves_on_all_at_the_next_updates_end(ranks, kit, alone):
    unbroken = causal(replace(alone, settings={"num_train_epochs": 5}))
    unbroken.train()
    for stopped, resumed_from, weights in ranks(told_to_stop, kit):
        assert stopped == resumed_from == 3 and tiny.distance(weights, tiny.weights(unbroken.model)) < 1e-5


def test_a_uri_is_refused_as_output_dir_and_taken_to_resume_from(models, tmp_path, unbroken, saved, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(raysplit.RaysplitError, match=r"RunConfig\(storage_path"):
        raysplit.prepare_arguments(tiny.arguments(trl.SFTConfig, "s3://bucket/out"))
    trainer = build(models, tmp_path / "out", True, **SETTINGS)
    trainer.train(resume_from_checkpoint=saved(5).as_uri())
    assert_same_run(trainer, unbroken)


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt", "model.safetensors"])
def test_a_file_that_is_missing_or_cut_is_refused_by_name(models, tmp_path, saved, name, cut):
    path = saved(2) / name
    path.write_bytes(path.read_bytes()[:-30]) if cut else path.unlink()
    with pytest.raises(ValueError, match=name):
        build(models, tmp_path, True, **SETTINGS).train(resume_from_checkpoint=path.parent)


def test_a_checkpoint_of_the_model_alone_resumes_with_a_warning(models, tmp_path, caplog):
    build(models, tmp_path, True, save_strategy="steps", save_steps=11, save_only_model=True).train()
    assert build(models, tmp_path, True).train(str(tmp_path / "checkpoint-11")).global_step == 12
    assert caplog.text.count("saved with save_only_model") == 1


def synced(kit, resume, **settings):
    syncing = {"sync_ref_model": True, "ref_model_sync_steps": 1, "num_train_epochs": 3, "save_strategy": "epoch"}
    trainer = dpo(replace(kit, settings=syncing | settings))
    trainer.train(resume and str(kit.output / "checkpoint-2"))
    return tiny.weights(trainer.model)


@pytest.mark.cluster
@pytest.mark.parametrize("settings", [{}, {"deepspeed": tiny.zero(3)}], ids=["ddp", "zero3"])
def test_a_reference_model_that_follows_the_trained_one_resumes_too(ranks, kit, alone, settings):
    unbroken = synced(alone, None)
    for resume in (None, True):
        assert tiny.distance(ranks(functools.partial(synced, kit, resume, **settings))[0], unbroken) < 1e-5
    if settings:
        next(kit.output.glob("checkpoint-2/global_step*/*rank_2*optim_states.pt")).unlink()
        assert "zero_pp_rank_2_mp_rank_00_optim_states.pt. Restore" in ranks.error(
            functools.partial(synced, kit, True, **settings)
        )
