"""One global batch on any number of ranks, against one process."""

from dataclasses import replace
from functools import partial

import pytest
import torch.distributed as dist
import transformers as hf
import trl

import raysplit
from raysplit.hf.parallel.parallelism import Parallelism
from raysplit.hf.train import global_batch
from tests.helpers import generating, tiny
from tests.helpers.commands import planned
from tests.helpers.jobs import logged
from tests.helpers.records import file_shard, write_lines
from tests.helpers.tagged import tagged_rows, train_tagged
from tests.helpers.trainers import pair

pytestmark = pytest.mark.cluster

TEXTS = tiny.texts(130)
CASES = {
    "plain": ("SFT", {}),
    "packed mix": ("SFT", {"packing": True, "max_length": 48}),
    "balanced": ("SFT", {"train_sampling_strategy": "batch_rebalance"}),
    "dpo": ("DPO", {}),
    "zero3": ("SFT", {"deepspeed": tiny.zero(3), "optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-3}),
}


def train(models, folder, case, name, total=20, resume=None, **settings):
    method, own = CASES[case]
    settings = {"per_device_train_batch_size": 4, "num_train_epochs": 2, **own, **settings}
    saving = {"save_strategy": "steps", "save_steps": 3}
    args = tiny.arguments(getattr(trl, f"{method}Config"), folder / name, **saving, **settings)
    args = raysplit.prepare_arguments(args, global_batch_size=total)

    def data():
        return raysplit.as_dataset(file_shard(folder / "rows.jsonl", dist.get_rank(), dist.get_world_size(), seed=0))

    rows = raysplit.mix({"a": data(), "b": data()}, weights={"a": 2, "b": 1}) if "mix" in case else data()
    trainer = raysplit.prepare_trainer(
        getattr(trl, f"{method}Trainer")(str(models / "llama"), args=args, train_dataset=rows)
    )
    with logged() as messages:
        trainer.train(resume and str(folder / resume))
    return tiny.weights(trainer.model), trainer.state.global_step, " ".join(messages)


def write(folder, case):
    write_lines(folder / "rows.jsonl", [pair(text) if case == "dpo" else {"text": text} for text in TEXTS])


@pytest.mark.parametrize("case", CASES)
def test_three_ranks_train_what_one_does_with_a_batch_of_twenty(kept_ranks, models, tmp_path, case):
    write(tmp_path, case)
    whole = {"per_device_train_batch_size": 20, "deepspeed": None, "train_sampling_strategy": "random"}
    ((alone, updates, _),) = kept_ranks(partial(train, **whole), models, tmp_path, case, "one", None, world=1)
    weights, steps, _ = kept_ranks(train, models, tmp_path, case, "three", world=3)[0]
    assert steps == updates and tiny.distance(weights, alone) < 1e-5
    lines = raysplit.trained_rows(tmp_path / "three").to_pylist()
    if case == "plain":
        assert sum(line["update"] == 1 for line in lines) == 20 and {line["rank"] for line in lines} == {0, 1, 2}


def test_a_resume_keeps_its_global_batch_unless_a_size_is_changed(kept_ranks, models, tmp_path):
    write(tmp_path, "plain")
    weights, updates, _ = kept_ranks(train, models, tmp_path, "plain", "two", None, world=2)[0]
    kept, steps, said = kept_ranks(train, models, tmp_path, "plain", "kept", None, "two/checkpoint-3", world=3)[0]
    assert steps == updates and tiny.distance(kept, weights) < 1e-5 and "Kept: global_batch 8, now on 3" in said
    again = kept_ranks(train, models, tmp_path, "plain", "again", None, "kept/checkpoint-6", world=1)[0]
    assert tiny.distance(again[0], weights) < 1e-5
    changed = partial(train, per_device_train_batch_size=5)
    _, steps, said = kept_ranks(changed, models, tmp_path, "plain", "own", None, "two/checkpoint-3", world=3)[0]
    assert steps == 3 + 8 + 9 and "per_device_train_batch_size 4 -> 5, global_batch 8 -> 15" in said


def uneven_rows(folder):
    from tests.helpers.jobs import my_part

    data = raysplit.as_dataset(my_part(tagged_rows(range(61))), num_rows=61)
    return train_tagged(data, folder, global_batch_size=20, per_device_train_batch_size=8).tags


def test_rows_that_come_in_any_order_get_the_same_sizes(kept_ranks, tmp_path):
    by_rank = kept_ranks(uneven_rows, tmp_path, world=3)
    assert [len(tags[1]) for tags in by_rank] == [7, 7, 6]
    assert sorted(tag for tags in by_rank for update in tags.values() for tag in update) == list(range(61))


def test_sizes_that_must_be_equal_divide_or_are_refused_with_the_nearest(tmp_path):
    args = tiny.arguments(trl.GRPOConfig, tmp_path, per_device_train_batch_size=8, num_generations=4)
    with pytest.raises(ValueError, match="global_batch_size to 18 or 21"):
        global_batch.ask_for(args, 20, Parallelism(), 3)
    with pytest.raises(ValueError, match="global_batch_size to 12 or 24"):
        global_batch.ask_for(args, 18, Parallelism(), 3)
    global_batch.ask_for(args, 36, Parallelism(), 3)
    assert (*global_batch.Sizes.of(args), args.generation_batch_size, args.steps_per_generation) == (6, 2, 36, 2)
    with pytest.raises(ValueError, match="global_batch_size to 18 or 21"):
        global_batch.ask_for(tiny.arguments(hf.TrainingArguments, tmp_path), 20, Parallelism(sequence=2), 6)
    with pytest.raises(ValueError, match="raysplit chooses gradient_accumulation_steps"):
        raysplit.prepare_arguments(tiny.arguments(hf.TrainingArguments, tmp_path, gradient_accumulation_steps=2), 20)


def test_plan_shows_it(settings, capsys):
    report = planned(capsys, *settings, "--workers", "2-3", "--global_batch_size", 50, "--packing", "false")
    sizes = report["deepspeed"]
    assert (report["global_batch"], report["workers"], report["updates"]) == (50, 3, 12)
    assert (sizes["train_micro_batch_size_per_gpu"], sizes["gradient_accumulation_steps"]) == (6, 3)


def generations(kit, name, resume=None):
    sizes = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 1, "max_steps": 3}
    kit = replace(kit, output=kit.output / name)
    rows = raysplit.as_dataset(file_shard(kit.output.parent / "rows.jsonl", dist.get_rank(), dist.get_world_size()))
    trainer = generating.build(
        kit, "GRPO", lambda: {"train_dataset": rows}, save_strategy="steps", save_steps=1, **sizes
    )
    trainer.train(resume and str(kit.output.parent / resume))
    return tiny.weights(trainer.model), trainer.args.generation_batch_size


def test_a_resume_of_grpo_keeps_the_size_of_its_generations(kept_ranks, kit):
    kit.output.mkdir()
    write_lines(kit.output / "rows.jsonl", generating.PROMPTS * 2)
    weights, size = kept_ranks(generations, kit, "two", world=2)[0]
    resumed, kept = kept_ranks(generations, kit, "one", "two/checkpoint-1", world=1)[0]
    assert size == kept == 12 and tiny.distance(weights, resumed) < 1e-5
