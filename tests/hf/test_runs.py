"""A resume goes on with its own run: the right checkpoint, the same settings, and all of its files."""

import json
import shutil

import pyarrow as pa
import pytest
import torch
import transformers as hf

import raysplit
from raysplit.cluster import manifest as manifests
from raysplit.cluster.manifest import Manifest
from raysplit.cluster.storage import manifest_at
from raysplit.hf.checkpoint.folders import latest_checkpoint
from raysplit.record import folder as records
from tests.helpers.places import SAMPLES
from tests.helpers.tagged import tagged_rows, train_tagged

pytestmark = pytest.mark.slow

SAVING = {"save_strategy": "steps", "save_steps": 2, "train_sampling_strategy": "sequential"}


def rows(count=40, first=0, **keywords):
    table = pa.Table.from_pylist(
        [{"id": row["input_ids"][0], **row} for row in tagged_rows(range(first, first + count))]
    )
    return raysplit.as_dataset([table], **{"num_rows": count, "id_column": "id", **keywords})


def train(output, resume=None, stop=None, data=None, **settings):
    return train_tagged(rows() if data is None else data, output, resume, stop, **SAVING | settings)


def steps_in(output):
    return sorted(int(each.name.rpartition("-")[2]) for each in output.glob("checkpoint-*"))


def tags_of(trained):
    return sorted(sum(trained.tags.values(), []))


def test_after_going_back_a_plain_resume_takes_the_new_line_and_rotation_deletes_the_old(tmp_path):
    train(tmp_path, stop=8)
    train(tmp_path, tmp_path / "checkpoint-2", stop=4, save_total_limit=2)
    assert steps_in(tmp_path) == [2, 4]
    assert min(train(tmp_path, True).tags) == 5


def test_the_abandoned_checkpoints_stay_and_can_be_named(tmp_path, caplog):
    train(tmp_path, stop=8)
    train(tmp_path, tmp_path / "checkpoint-2", stop=4)
    assert steps_in(tmp_path) == [2, 4, 6, 8] and latest_checkpoint(tmp_path).name == "checkpoint-4"
    assert min(train(tmp_path, tmp_path / "checkpoint-8").tags) == 9 and "now returns to it" in caplog.text


def test_a_start_that_dies_before_its_first_save_has_still_gone_back_with_its_exclusions(tmp_path):
    train(tmp_path, stop=8)
    train(tmp_path, tmp_path / "checkpoint-2", data=rows(exclude=[{"id": 9}]), save_strategy="no", max_steps=3)
    assert tags_of(train(tmp_path, True)) == [tag for tag in range(8, 40) if tag != 9]


def test_a_second_run_sets_the_firsts_files_aside_and_leaves_the_users_own(tmp_path, caplog):
    train(tmp_path).trainer.save_model()
    weights = (tmp_path / "model.safetensors").read_bytes()
    for name in ("adapter_config.json", "notes.txt", "tokenizer.json"):
        (tmp_path / name).write_text("{}")
    train(tmp_path, stop=4, data=rows(first=100))

    (earlier,) = (tmp_path / "_raysplit_earlier").iterdir()
    assert str(earlier) in caplog.text and (earlier / "model.safetensors").read_bytes() == weights
    assert steps_in(earlier) == [2, 4, 6, 8, 10] and raysplit.trained_rows(earlier)["id"].to_pylist() == list(range(40))
    assert (earlier / "tokenizer.json").exists()
    assert {each.name for each in tmp_path.glob("[!_]*.*")} == {"notes.txt", "tokenizer.json"}
    assert tags_of(train(tmp_path, True, data=rows(first=100))) == list(range(116, 140))


def test_a_new_run_with_no_checkpoint_does_not_resume_an_older_runs(tmp_path):
    train(tmp_path / "old", stop=4)
    train(tmp_path / "new", save_strategy="no")
    shutil.copytree(tmp_path / "old/checkpoint-4", tmp_path / "new/checkpoint-4")
    with pytest.raises(ValueError, match="no complete checkpoint .* of its latest run"):
        train(tmp_path / "new", True)


def test_exclusions_are_kept_added_to_and_taken_back(tmp_path, caplog):
    def leg(resume, stop, exclude):
        return tags_of(train(tmp_path, resume, stop, rows(12, exclude=exclude), num_train_epochs=4))

    assert leg(None, 3, [{"id": 1}]) == [0, *range(2, 12)]
    assert leg(True, 6, None) == [0, *range(2, 12)] and "Kept: 1 lines of exclude." in caplog.text
    assert leg(True, 9, [{"id": 2}]) == [0, *range(3, 12)] and "Applied: 1 new lines" in caplog.text
    assert leg(True, None, []) == list(range(12)) and "2 lines of exclude taken back" in caplog.text


SCHEDULES = {
    "a lower rate": ({}, {"learning_rate": 1e-5}),
    "more epochs": ({}, {"num_train_epochs": 2}),
    "more epochs after a warm-up": ({"warmup_steps": 0.5}, {"num_train_epochs": 3}),
    "more steps": ({"max_steps": 10}, {"max_steps": 25}),
    "another curve": ({}, {"lr_scheduler_type": "cosine", "warmup_steps": 2, "learning_rate": 1e-4}),
}


@pytest.mark.parametrize("stop", [4, 10])
@pytest.mark.parametrize("case", SCHEDULES)
def test_every_resumed_update_has_the_new_schedules_rate(tmp_path, case, stop):
    first, changes = SCHEDULES[case]
    if stop == 10 and not changes.keys() & {"num_train_epochs", "max_steps"}:
        changes = changes | {"num_train_epochs": 2}
    train(tmp_path, stop=stop, **first)
    resumed = train(tmp_path, True, **first | changes)

    args, total = resumed.trainer.args, max(resumed.rates)
    optimizer = torch.optim.SGD([torch.zeros(1)], args.learning_rate)
    (curve,) = hf.get_scheduler(args.lr_scheduler_type, optimizer, args.get_warmup_steps(total), total).lr_lambdas
    wanted = {update: args.learning_rate * curve(update - 1) for update in range(stop + 1, total + 1)}
    assert resumed.rates == pytest.approx(wanted, rel=1e-4)


def test_a_corrected_num_rows_gives_the_schedule_of_the_true_size(tmp_path):
    train(tmp_path, stop=2, data=rows(8000, num_rows=400), per_device_train_batch_size=2)
    resumed = train(tmp_path, True, 3, rows(8000), per_device_train_batch_size=2)
    assert resumed.rates[3] == pytest.approx(1e-3 * (1 - 2 / 4000))


def test_a_new_rate_that_the_optimizer_would_not_get_is_refused(tmp_path):
    trainer = train(tmp_path, stop=4).trainer
    trainer.args.learning_rate = 1e-5
    with pytest.raises(ValueError, match="new learning_rate is refused"):
        trainer.train(True)


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize("name", ["rng_state.pth", "_raysplit_ledger/*", "config.json"])
def test_any_needed_file_that_is_missing_or_cut_is_refused_by_its_name(tmp_path, monkeypatch, name, cut):
    monkeypatch.setattr("raysplit.stream.resume.ledger_parts.PART_BYTES", 1)
    train(tmp_path, stop=6)
    path = next((tmp_path / "checkpoint-6").glob(name))
    path.write_bytes(path.read_bytes()[:-3]) if cut else path.unlink()
    with pytest.raises(ValueError, match=path.name):
        train(tmp_path, True)


def test_a_resume_whose_old_record_is_gone_says_so_and_goes_on(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(records, "_PART_LINES", 4)
    train(tmp_path, stop=6)
    before = raysplit.trained_rows(tmp_path)["key"].to_pylist()
    (tmp_path / "checkpoint-6/_raysplit_rows/part-000000.parquet").unlink()
    assert min(train(tmp_path, True).tags) == 7
    after = raysplit.trained_rows(tmp_path)["key"].to_pylist()
    assert "lacks 1 of its files, first _raysplit_rows/part-000000.parquet" in caplog.text
    assert after[: len(before) - 4] == before[4:] and len(after) > len(before) and not set(before[:4]) & set(after)


def test_a_save_that_ended_before_its_manifest_was_whole_does_not_count(tmp_path):
    train(tmp_path, stop=4)
    path = tmp_path / "checkpoint-4" / manifests.NAME
    path.write_text(json.dumps(json.loads(path.read_text()) | {"files": None}))
    assert min(train(tmp_path, True).tags) == 3


def test_each_version_of_the_manifest_opens_and_a_newer_one_is_refused():
    old, new, newest = (manifest_at(SAMPLES, f"raysplit_files_v{version}.json") for version in (1, 2, 3))
    assert (new.stage, new.identity, newest.stage, newest.identity["seed"]) == (None, {}, 0, [42, None])
    assert (old.order, old.run, old.files["optimizer.pt"]) == ((0, 4), None, 5)
    assert new.step == 4 and [step for _, step in new.parents] == [2] and new.settings["learning_rate"] == 1e-3
    with pytest.raises(ValueError, match="format version 4"):
        Manifest.parse(b'{"version": 4}', "manifest")
