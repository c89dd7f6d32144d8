"""A mix in a trainer."""

from collections import Counter
from dataclasses import replace

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers as hf
import trl

import raysplit
from tests.helpers import replay, tiny
from tests.helpers.collating import AnyRows, collated
from tests.helpers.jobs import my_part
from tests.helpers.trainers import chat
from tests.helpers.watching import watch_collator

pytestmark = pytest.mark.slow

ROWS = {
    "qa": [{"prompt": text[::3], "completion": text} for text in tiny.texts(24, shortest=6)],
    "chat": [{"dialogue": chat(text)["messages"]} for text in tiny.texts(8, shortest=6, seed=1)],
}
SETTINGS = {"assistant_only_loss": True, "max_length": 128, "gradient_accumulation_steps": 1, "num_train_epochs": 1}


def mixed_run(kit, settings, resume=None, weights=None):
    args = kit.args(trl.SFTConfig, **SETTINGS | settings)
    parts = {name: kit.data(rows) for name, rows in ROWS.items()}
    parts["chat"] = parts["chat"].rename_column("dialogue", "messages")
    data = raysplit.mix(parts, weights=weights or {"qa": 1, "chat": 1}, stop="all")
    trainer = kit.ready(trl.SFTTrainer(kit.path("llama"), args=args, train_dataset=data))
    batches = watch_collator(trainer)
    trainer.train(resume)
    documents = [[each for row in rows for each in replay.documents(row)] for rows in batches]
    seen = [[(tuple(each["input_ids"]), tuple(each["labels"])) for each in own] for own in documents]
    return seen[2 * args.packing :], trainer.state.log_history


@pytest.fixture(scope="module")
def expected(alone):
    """The tokens and the labels that TRL makes of each source alone."""
    found = {}
    for name, rows in ROWS.items():
        rows = [{"messages": row["dialogue"]} if name == "chat" else row for row in rows]
        args = alone.args(trl.SFTConfig, **SETTINGS | {"assistant_only_loss": name == "chat"})
        made = trl.SFTTrainer(
            alone.path("llama"), args=args, train_dataset=datasets.Dataset.from_list(rows)
        ).train_dataset
        found[name] = [(tuple(row["input_ids"]), tuple(row["labels"])) for row in made]
    return found


@pytest.mark.cluster
@pytest.mark.parametrize("packing", [False, True])
def test_chats_and_completions_each_get_their_own_masks_and_the_schedule_ends_with_the_run(
    ranks, kit, expected, packing
):
    by_rank = ranks(mixed_run, kit, {"packing": packing, "per_device_train_batch_size": 2}, world=2)
    seen, logs = Counter(row for batches, _ in by_rank for batch in batches for row in batch), by_rank[0][1]
    assert {seen.pop(row) for row in expected["qa"]} == {1} and seen.keys() == set(expected["chat"])
    assert abs(seen.total() - 24) <= 1 and max(seen.values()) == 3
    assert [logs[-1][f"stream/{name}"] for name in ("qa/rows", "qa/passes", "chat/passes")] == [24, 1, 3]
    assert logs[-1]["stream/qa/tokens"] == sum(len(ids) for ids, _ in expected["qa"])
    rates = [entry["learning_rate"] for entry in logs if "learning_rate" in entry]
    assert rates == sorted(rates, reverse=True) and rates[-1] < 1.25 * rates[0] / len(rates) and logs[-1]["epoch"] == 1


def test_a_trainer_resumes_a_mix_with_new_weights_and_stages_count_updates(kit, expected):
    kit.fold = False  # so that each update has two batches
    saving = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "save_strategy": "steps",
        "save_steps": 3,
    }
    first, _ = mixed_run(kit, saving)
    stages = {0: {"qa": 1e-6, "chat": 1}, 4: {"qa": 1, "chat": 0}}
    second, _ = mixed_run(kit, saving, str(kit.output / "checkpoint-3"), stages)
    assert all(row in expected["chat"] for batch in second[:2] for row in batch)
    assert sorted(row for batch in first[:6] + second[2:] for row in batch if row in expected["qa"]) == sorted(
        expected["qa"]
    )


def test_as_dataset_takes_a_mix_of_shards_and_names_an_empty_source(kit):
    shards = {"qa": my_part(ROWS["qa"]), "none": []}
    with pytest.raises(raysplit.RaysplitError, match="Source 'none' of the mix: The data set is empty"):
        raysplit.as_dataset(raysplit.mix(shards, weights={"qa": 1, "none": 1}))
    data = raysplit.as_dataset(raysplit.mix({"qa": shards["qa"]}, weights={"qa": 1}))
    args = replace(kit, settings={"lr_scheduler_type": "constant"}).args(trl.SFTConfig)
    assert (
        kit.ready(trl.SFTTrainer(kit.path("llama"), args=args, train_dataset=data)).train().metrics["stream/qa/rows"]
        == 48
    )


def test_orpo_is_refused_before_it_touches_the_rows(kit):
    from trl.experimental.orpo import ORPOTrainer

    with pytest.raises(raysplit.RaysplitError, match="ORPOTrainer cannot run on a stream"):
        ORPOTrainer(kit.path("llama"), train_dataset=kit.data(ROWS["qa"]))


def numbered(name, count, **keywords):
    table = pa.table({"source": [name] * count, name: range(count), "input_ids": [[1] * 3] * count})
    return raysplit.as_dataset([table], **{"num_rows": count, **keywords})


def rates_of(data, folder, **settings):
    args = tiny.arguments(hf.TrainingArguments, folder, remove_unused_columns=False, learning_rate=1.0, **settings)
    trainer = hf.Trainer(AnyRows(), args, lambda rows: {"x": torch.zeros(1)}, data)
    raysplit.prepare_trainer(trainer, watchdog=False).train()
    return np.array([entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry])


@pytest.mark.parametrize(("small", "large"), [(1, 0), (0, 1)], ids=["small first", "large first"])
@pytest.mark.parametrize("epochs", [1, 3])
def test_the_schedule_follows_the_whole_staged_run(tmp_path, small, large, epochs):
    stages = {0: {"a": small, "b": large}, 10: {"a": large, "b": small}}
    data = raysplit.mix({"a": numbered("a", 60), "b": numbered("b", 400)}, weights=stages)
    rates = rates_of(data, tmp_path, per_device_train_batch_size=4, num_train_epochs=epochs)
    assert len(rates) > 20 and rates == pytest.approx(1 - np.arange(len(rates)) / len(rates), abs=0.02)


@pytest.mark.parametrize(("given", "words"), [(200, "has at least"), (900, "has 400"), (380, None)])
def test_a_count_that_is_off_by_more_than_a_tenth_gets_one_warning(tmp_path, caplog, given, words):
    rates_of(numbered("a", 400, num_rows=given).map(dict), tmp_path, per_device_train_batch_size=8, num_train_epochs=2)
    assert caplog.text.count("was taken to have") == bool(words) and (words or "") in caplog.text


def test_stages_stay_at_their_updates_through_a_resume_with_another_accumulation(tmp_path):
    def run(resume, **settings):
        stages = {0: {"a": 1, "b": 0}, 8: {"a": 0, "b": 1}}
        data = raysplit.mix({name: numbered(name, 300) for name in "ab"}, weights=stages)
        return collated(data, tmp_path, resume, per_device_train_batch_size=1, max_steps=12, **settings)

    run(None, gradient_accumulation_steps=4, save_strategy="steps", save_steps=5)
    for accumulation in (1, 9):
        rows = run(tmp_path / "checkpoint-5", gradient_accumulation_steps=accumulation)
        assert [row["source"] for row in rows[: 7 * accumulation]] == ["a"] * 3 * accumulation + [
            "b"
        ] * 4 * accumulation


def test_one_data_set_becomes_a_mix_and_sources_with_their_own_ids_change_places(tmp_path):
    def run(order, resume, folder):
        parts = {name: numbered(name, 40, id_column=name) for name in order}
        data = parts["a"] if order == "a" else raysplit.mix(parts, weights=dict.fromkeys(parts, 1))
        return collated(
            data, tmp_path / folder, resume, per_device_train_batch_size=4, save_strategy="steps", save_steps=1
        )

    rows = run("a", None, "1")[:12] + run("ab", tmp_path / "1/checkpoint-3", "2")[:12]
    rows += run("ba", tmp_path / "2/checkpoint-6", "3")
    assert sorted(row["a"] for row in rows if "a" in row) == list(range(40))
    assert sorted(others := [row["b"] for row in rows if "b" in row]) == list(range(len(others))) and len(others) > 25


@pytest.mark.parametrize("stop", ["first", "all"])
def test_a_mix_as_an_evaluation_set_scores_each_row_once(tmp_path, stop):
    seen, parts = [], {"a": numbered("a", 50), "b": numbered("b", 7), "c": numbered("c", 3)}
    data = raysplit.mix(parts, weights={"a": 1, "b": 5, "c": 0}, stop=stop)
    args = tiny.arguments(hf.TrainingArguments, tmp_path, remove_unused_columns=False)
    trainer = hf.Trainer(AnyRows(), args, lambda rows: seen.extend(rows) or {"x": torch.zeros(1)}, eval_dataset=data)
    for _ in range(2):
        raysplit.prepare_trainer(trainer, watchdog=False).evaluate()
    counts = Counter((row["source"], row[row["source"]]) for row in seen)
    assert counts == {(name, row): 2 for name, count in (("a", 50), ("b", 7), ("c", 3)) for row in range(count)}
