"""A mix in a trainer."""

from collections import Counter
from dataclasses import replace

import datasets
import pytest
import trl

import raysplit
from tests.helpers import replay, tiny
from tests.helpers.jobs import my_part
from tests.helpers.trainers import chat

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
    collate, seen = trainer.data_collator, []

    def noting(rows):
        documents = [each for row in rows for each in replay.documents(row)]
        seen.append([(tuple(each["input_ids"]), tuple(each["labels"])) for each in documents])
        return collate(rows)

    trainer.data_collator = noting
    trainer.train(resume)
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
    assert rates == sorted(rates, reverse=True) and rates[-1] < 0.25 * rates[0] and logs[-1]["epoch"] == 1


def test_a_trainer_resumes_a_mix_with_new_weights_and_stages_count_updates(kit, expected):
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
