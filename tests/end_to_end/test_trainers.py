"""Whole `Trainer` jobs on Ray Data with three workers."""

import functools
import time
from collections import Counter

import numpy as np
import pytest
import ray
import ray.train
import torch.distributed as dist
import transformers as hf
import trl

import raysplit
from tests.helpers import issue_42008, tiny, vision
from tests.helpers.jobs import run_cases
from tests.helpers.releases import skip_if_too_old_for
from tests.helpers.set_up import check_set_up, in_order
from tests.helpers.trainers import HELD_OUT, TEXTS, Kit, encode, outcome, sft
from tests.helpers.watching import watch_gradients

pytestmark = pytest.mark.ray

# Sorted by length, so that equal rows are far from equal packs.
SUMS = sorted((" ".join(f"{n}+{k}={n + k}" for k in range(8 + n * 7 % 90)) for n in range(120)), key=len)
ONE_UPDATE = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3, "num_train_epochs": 2}


def sft_args(kit, **settings):
    return raysplit.prepare_arguments(tiny.arguments(trl.SFTConfig, kit.output, **settings))


def shard(name):
    return raysplit.as_dataset(ray.train.get_dataset_shard(name), timeout=120)


def packed_job(kit):
    import deepspeed

    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    learning = {"optim": "adamw_torch", "learning_rate": 1e-2}
    args = sft_args(kit, deepspeed=tiny.zero(3), packing=True, max_length=1024, **sizes, **learning)
    trainer = trl.SFTTrainer(kit.path("llama"), args=args, train_dataset=shard("sums"))
    held = sum(each.numel() for each in trainer.model.parameters())
    trained = watch_gradients(raysplit.prepare_trainer(trainer))
    trainer.train()
    return {
        "held": held,
        "world": (deepspeed.comm.get_world_size(), trainer.model_wrapped.dp_world_size),
        "trained": trained,
        "state": trainer.state,
        "last_lr": trainer.lr_scheduler.get_last_lr()[0],
    }


def sharded_job(kit):
    """FSDP2, with seven rows in each update."""
    args = sft_args(kit, model_init_kwargs={"distributed_config": {"fsdp_size": 3}}, **ONE_UPDATE)
    sets = {"train_dataset": shard("seven"), "eval_dataset": shard("held_out")}
    trainer = raysplit.prepare_trainer(trl.SFTTrainer(kit.path("llama"), args=args, **sets))
    return outcome(trainer), trainer.model.model.layers[0].mlp.up_proj.weight.to_local().shape[0]


def grouped_loop():
    """Ranks 0 and 1 are one group, and rank 2 another."""
    group = dist.new_subgroups_by_enumeration([[0, 1], [2]])[0]
    stream = raysplit.iter_torch_batches(ray.train.get_dataset_shard("sums"), batch_size=7, group=group)
    return [batch["text"][: stream.step.size] for batch in stream]


def endless_job(kit):
    unshuffled = {"train_sampling_strategy": "sequential"}  # a shuffle buffer would wait for more rows
    args = sft_args(kit, packing=True, max_length=64, max_steps=3, per_device_train_batch_size=1, **unshuffled)
    trainer = trl.SFTTrainer(kit.path("llama"), args=args, train_dataset=shard("stalls"))
    return raysplit.prepare_trainer(trainer).train().global_step


def first_block_only(batch):
    if batch["id"][0] > 0:
        time.sleep(600)
    return {"text": np.array(tiny.texts(400))}


def plain_sft(kit, name, prepare=raysplit.prepare_trainer, **settings):
    args = sft_args(kit, max_steps=1, **settings)
    return prepare(trl.SFTTrainer(kit.path("llama"), args=args, train_dataset=shard(name))).train()


def forgot_with_plain_trainer(kit):
    model, args = hf.AutoModelForCausalLM.from_pretrained(kit.path("llama")), kit.args(hf.TrainingArguments)
    hf.Trainer(model, args, train_dataset=kit.data([{"input_ids": encode(text)} for text in TEXTS])).train()


@pytest.fixture(scope="module")
def results(cluster, models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    kit = Kit(models, folder / "out", True)
    (folder / "gone.jsonl").write_text('{"text": "x"}\n')
    on_driver = tiny.arguments(hf.TrainingArguments, kit.output, **ONE_UPDATE)
    zero_on_driver = tiny.arguments(hf.TrainingArguments, kit.output, **ONE_UPDATE, deepspeed=tiny.zero(3))
    raysplit.prepare_arguments(on_driver)  # takes the DeepSpeed config out of this process again
    vision.chats().to_parquet(folder / "chats.parquet")
    datasets = {
        "stalls": ray.data.range(2, override_num_blocks=2).map_batches(first_block_only, batch_size=None),
        "missing": ray.data.read_json(str(folder / "gone.jsonl")),
        "empty": ray.data.range(5).filter(lambda row: False),
        "other_columns": ray.data.from_items([{"question": "a", "answer": "b"}] * 5),
        "sums": ray.data.from_items([{"text": text} for text in SUMS], override_num_blocks=6),
        "seven": ray.data.from_items([{"text": text} for text in TEXTS], override_num_blocks=2),
        "held_out": ray.data.from_items([{"text": text} for text in HELD_OUT], override_num_blocks=4),
        "embedded": ray.data.from_huggingface(vision.chats(), override_num_blocks=2),
        "parquet": ray.data.read_parquet(str(folder / "chats.parquet")),
        **issue_42008.datasets(folder),
    }
    (folder / "gone.jsonl").unlink()
    order = functools.partial(in_order, kit)
    cases = {
        "gpt_j": lambda: order("args model", deepspeed=tiny.zero(3)),  # first, while nothing has started DeepSpeed
        "stock_strings": lambda: next(iter(ray.train.get_dataset_shard("other_columns").iter_torch_batches())),
        "strings": lambda: list(
            raysplit.iter_torch_batches(ray.train.get_dataset_shard("other_columns"), batch_size=8)
        ),
        "second_script": lambda: issue_42008.second_script(kit, max_steps=4),
        "second_script_by_epochs": lambda: issue_42008.second_script(kit),
        "other_batch_size": lambda: issue_42008.second_script(kit, batch_size=5),
        "missing": lambda: plain_sft(kit, "missing"),
        "empty": lambda: plain_sft(kit, "empty"),
        "no_column": lambda: plain_sft(kit, "other_columns"),
        "forgot_sft": lambda: plain_sft(kit, "other_columns", lambda trainer: trainer, dataset_text_field="answer"),
        "forgot_plain": lambda: forgot_with_plain_trainer(kit),
        "driver, unprepared": lambda: order("args model", on_driver),
        "driver": lambda: order("args prepare model", on_driver),
        "driver, zero": lambda: order("args prepare model", zero_on_driver),
        "no use_cpu": lambda: order("model args prepare", use_cpu=False),
        "embedded": lambda: vision.trained(kit, shard("embedded")),
        "parquet": lambda: vision.trained(kit, shard("parquet")),
        "grouped": grouped_loop,
        "sharded": lambda: sharded_job(kit),
        "packed": lambda: packed_job(kit),
    }
    cases["stalls"] = lambda: endless_job(kit)
    cases["uneven_packs"] = lambda: issue_42008.packed_epoch(kit, "raysplit")
    return run_cases(cases, folder, 3, lambda: issue_42008.packed_epoch(kit, "stock"), datasets=datasets)


def test_packed_zero3_trains_each_row_once_an_epoch(results):
    texts, ranks = SUMS, results["packed"]
    assert len({got["state"].global_step for got in ranks}) == len({len(got["trained"]) for got in ranks}) == 1
    for epoch in (0, 1):
        trained = [text for got in ranks for batch in got["trained"] if batch.epoch == epoch for text in batch.texts]
        assert Counter(trained) == Counter(texts)
    for got in ranks:
        losses = [entry["loss"] for entry in got["state"].log_history if "loss" in entry]
        rates = [entry["learning_rate"] for entry in got["state"].log_history if "loss" in entry]
        assert (got["held"], got["world"], got["state"].epoch, got["last_lr"]) == (0, (3, 3), 2, 0)
        assert losses[-1] < 0.8 * losses[0]
        assert rates == sorted(set(rates), reverse=True)


def test_fsdp2_equals_one_process(results, alone):
    skip_if_too_old_for("fsdp")
    expected = outcome(sft(alone))
    for got, rows_held in results["sharded"]:
        assert tiny.distance(got["weights"], expected["weights"]) < 1e-5 and rows_held == 48 / 3
        assert got["eval"]["eval_loss"] == pytest.approx(expected["eval"]["eval_loss"], abs=1e-4)


def test_the_ranks_of_a_process_group_share_their_batches(results):
    leader, follower, other = results["grouped"]
    assert leader == follower and len(leader) == len(other) and Counter(sum(leader + other, [])) == Counter(SUMS)


@pytest.mark.parametrize("source", ["embedded", "parquet"])
def test_a_vision_language_model_trains_on_embedded_pictures_as_it_does_in_memory(results, alone, source):
    expected = vision.trained(alone, vision.chats())
    assert expected["moved"] > 1e-3
    for got in results[source]:
        assert tiny.distance(got["weights"], expected["weights"]) < 1e-5
        assert got["eval"]["eval_loss"] == pytest.approx(expected["eval"]["eval_loss"], abs=1e-4)


def test_max_steps_finishes_on_a_source_whose_later_blocks_never_arrive(results):
    assert results["stalls"] == [3, 3, 3]


def test_a_string_column_fails_on_the_stock_stack_and_passes_here(results):
    assert any(
        "numpy.str_" in getattr(each, "trace", "") or "numpy.object_" in getattr(each, "trace", "")
        for each in results.raw("stock_strings")
    )
    assert [text for (batch,) in results["strings"] for text in batch["question"]] == ["a"] * 5


@pytest.mark.parametrize(("case", "steps", "epochs"), [("second_script", 4, 1), ("second_script_by_epochs", 8, 2)])
def test_the_second_script_of_ray_42008(results, case, steps, epochs):
    for state, reporters in results[case]:
        assert (state.global_step, state.epoch, reporters) == (steps, epochs, 0)
        assert sum("eval_loss" in entry for entry in state.log_history) == epochs
        assert state.log_history[-1]["stream/rows"] == issue_42008.TRAINING_ROWS * epochs


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("missing", "gone.jsonl"),
        ("empty", 'The data set "empty" is empty'),
        ("no_column", "There is no column 'text'. The columns are ['question', 'answer']"),
        ("forgot_sft", "raysplit.prepare_trainer(trainer)"),
        ("forgot_plain", "raysplit.prepare_trainer(trainer)"),
        ("other_batch_size", "batch_size=5, but per_device_train_batch_size is 2"),
        ("driver, unprepared", "call raysplit.prepare_arguments(args) before"),
    ],
)
def test_mistakes_end_in_one_clear_error_on_every_rank(results, case, words):
    assert words in results.error(case)


@pytest.mark.parametrize(
    ("case", "zero"), [("driver", False), ("driver, zero", True), ("no use_cpu", False), ("gpt_j", True)]
)
def test_arguments_are_fitted_to_a_ray_worker(results, alone, case, zero):
    check_set_up(results[case], alone, at_load=zero, sharded=zero)


def test_packing_hangs_the_stock_stack_and_finishes_here(results):
    assert results["uneven_packs"] == [60, 60, 60]
    assert "Timed out" in results.ending
