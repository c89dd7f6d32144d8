"""Whole `Trainer` jobs on Ray Data with three workers."""

import functools
import json
import time
from collections import Counter

import numpy as np
import pytest
import ray
import ray.train
import torch
import torch.distributed as dist
import transformers as hf
import trl

import raysplit
from tests import issue_42008, tiny
from tests.conftest import DATA, data_file
from tests.jobs import logged, my_part, run_cases
from tests.trainers import HELD_OUT, TEXTS, Kit, accuracy, causal, classifier, encode
from tests.watching import watch_gradients

pytestmark = pytest.mark.cluster

GSM8K_ROWS = 120


def sft_args(kit, **settings):
    return raysplit.prepare_arguments(tiny.arguments(trl.SFTConfig, kit.output, **settings))


def shard(name):
    return raysplit.as_dataset(ray.train.get_dataset_shard(name), timeout=120)


def gsm8k_job(kit):
    import deepspeed

    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    learning = {"optim": "adamw_torch", "learning_rate": 1e-2}
    args = sft_args(kit, deepspeed=tiny.zero(3), packing=True, max_length=1024, **sizes, **learning)
    trainer = trl.SFTTrainer(kit.path("llama"), args=args, train_dataset=shard("gsm8k"))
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


def endless_job(kit):
    args = sft_args(kit, packing=True, max_length=64, max_steps=3, per_device_train_batch_size=1)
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


def evaluations(kit):
    """Sets of 11 and 2 rows, evaluated at every step, and then predictions with their ids."""
    rows = [{"key": f"row {n}", "input_ids": encode(text), "label": len(text) % 3} for n, text in enumerate(HELD_OUT)]
    trainer = classifier(Kit(kit.models, kit.output, kit.streamed, {"eval_strategy": "steps", "eval_steps": 1}))
    trainer.eval_dataset = {"many": kit.data(rows), "few": kit.data(rows[:2])}
    trainer.train()
    output = trainer.predict(kit.data(rows, id_column="key"))
    keys = trainer.row_ids if kit.streamed else [row["key"] for row in rows]
    history = [entry for entry in trainer.state.log_history if any(name.startswith("eval_") for name in entry)]
    return history, dict(zip(keys, output.predictions.tolist(), strict=True)), len(output.predictions)


def batched_metrics(kit):
    seen = []

    def running(outputs, compute_result):
        seen.append((outputs.predictions, outputs.label_ids, outputs.losses))
        if compute_result:
            logits, labels, losses = (torch.cat(each).numpy() for each in zip(*seen, strict=True))
            return {**accuracy(hf.EvalPrediction(logits, labels)), "losses": len(losses)}
        return None

    settings = {"batch_eval_metrics": True, "include_for_metrics": ["loss"]}
    settings |= {"per_device_eval_batch_size": 2} if kit.streamed else {}
    return classifier(Kit(kit.models, kit.output, kit.streamed, settings), compute_metrics=running).evaluate()


def in_order(kit, order, arguments=None, **settings):
    """Trains with the steps of set-up in the given order."""
    made = {}
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3, "num_train_epochs": 2}
    steps = {
        "args": lambda: arguments or tiny.arguments(hf.TrainingArguments, kit.output, **sizes, **settings),
        "prepare": lambda: raysplit.prepare_arguments(made["args"]),
        "model": lambda: hf.AutoModelForCausalLM.from_pretrained(kit.path("llama")),
    }
    hf.integrations.deepspeed.unset_hf_deepspeed_config()  # as in a new process
    for step in order.split():
        made[step] = steps[step]()
    sharded_at_load = all(each.numel() == 0 for each in made["model"].parameters())
    collator = hf.DataCollatorForLanguageModeling(tiny.tokenizer(), mlm=False)
    data = kit.data([{"input_ids": encode(text)} for text in TEXTS])
    with logged() as messages:
        trainer = raysplit.prepare_trainer(hf.Trainer(made["model"], made["args"], collator, data), timeout=60)
    trainer.train()
    sharded = all(hasattr(each, "ds_id") for each in trainer.model.parameters())
    assert trainer.is_deepspeed_enabled == sharded
    return tiny.weights(trainer.model), sharded_at_load, sharded, messages


def offloaded(kit):
    on_cpu = {"device": "cpu"}
    config = tiny.zero(3, offload_optimizer=on_cpu, offload_param=on_cpu, stage3_param_persistence_threshold="auto")
    trainer = causal(Kit(kit.models, kit.output / "offloaded", True), deepspeed=config, optim="adamw_torch")
    trainer.train()
    trainer.save_model()
    return tiny.weights(trainer.model), trainer.args.output_dir


def native_deepspeed(kit):
    """The loop in docs/deepspeed.md. Seven rows make one update of three steps, two of them with fillers."""
    import deepspeed

    hf.integrations.deepspeed.unset_hf_deepspeed_config()
    model = hf.AutoModelForCausalLM.from_pretrained(kit.path("llama"))
    given = {**tiny.zero(3), "zero_allow_untested_optimizer": True}
    before = json.dumps(given)
    config = raysplit.deepspeed_config(
        given, model=model, per_device_train_batch_size=1, gradient_accumulation_steps=3, max_grad_norm=0.0
    )
    engine, *_ = deepspeed.initialize(model=model, config=config, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    rows = [{"input_ids": encode(text)} for text in TEXTS]
    stream = raysplit.iter_torch_batches(my_part(rows), batch_size=1, steps_multiple_of=3, timeout=60)
    update = []
    for batch in stream:
        update.append((batch["input_ids"], 0 if stream.step.is_filler else batch["input_ids"][:, 1:].numel()))
        if len(update) == 3:
            total = torch.tensor(sum(weight for _, weight in update))
            dist.all_reduce(total)
            for ids, weight in update:
                engine.backward(engine(input_ids=ids, labels=ids).loss * weight / total * 3 * dist.get_world_size())
                engine.step()
            update = []
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        weights = {name: each.detach().clone() for name, each in model.named_parameters()}
    return weights, config, json.dumps(given) == before


def gsm8k_texts():
    rows = map(json.loads, data_file("gsm8k_train.jsonl").read_text().splitlines())
    texts = (f"{row['question']}\n{row['answer']}" for row in rows)
    return sorted([text for text in texts if len(text.encode()) < 1000][:GSM8K_ROWS], key=len)


@pytest.fixture(scope="module")
def results(cluster, models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    kit, config_path = Kit(models, folder / "out", True), folder / "zero3.json"
    config_path.write_text(json.dumps(tiny.zero(3)))
    (folder / "gone.jsonl").write_text('{"text": "x"}\n')
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3, "num_train_epochs": 2}
    on_driver = tiny.arguments(hf.TrainingArguments, kit.output, **sizes)
    zero_on_driver = tiny.arguments(hf.TrainingArguments, kit.output, **sizes, deepspeed=tiny.zero(3))
    raysplit.prepare_arguments(on_driver)  # takes the DeepSpeed config out of this process again
    datasets = {
        "stalls": ray.data.range(2, override_num_blocks=2).map_batches(first_block_only, batch_size=None),
        "missing": ray.data.read_json(str(folder / "gone.jsonl")),
        "empty": ray.data.range(5).filter(lambda row: False),
        "other_columns": ray.data.from_items([{"question": "a", "answer": "b"}] * 5),
        **issue_42008.datasets(folder),
    }
    (folder / "gone.jsonl").unlink()
    order = functools.partial(in_order, kit)
    cases = {
        "stock_world_size": lambda: issue_42008.stock_zero3(kit),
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
        "evaluations": lambda: evaluations(kit),
        "batched_metrics": lambda: batched_metrics(kit),
        "driver, unprepared": lambda: order("args model", on_driver),
        "driver": lambda: order("args prepare model", on_driver),
        "driver, zero": lambda: order("args prepare model", zero_on_driver),
        "dict": lambda: order("args prepare model", deepspeed=tiny.zero(3)),
        "path, no use_cpu": lambda: order("args prepare model", deepspeed=str(config_path), use_cpu=False),
        "model first": lambda: order("model args prepare", deepspeed=tiny.zero(3)),
        "nothing, no use_cpu": lambda: order("model args prepare", use_cpu=False),
        "total": lambda: order("args prepare model", deepspeed={**tiny.zero(3), "train_batch_size": 12}),
        "offloaded": lambda: offloaded(kit),
        "native": lambda: native_deepspeed(kit),
    }
    if (DATA / "gsm8k_train.jsonl").exists():
        texts = gsm8k_texts()
        datasets["gsm8k"] = ray.data.from_items([{"text": text} for text in texts], override_num_blocks=6)
        cases["gsm8k"] = lambda: gsm8k_job(kit)
    cases["stalls"] = lambda: endless_job(kit)
    cases["uneven_packs"] = lambda: issue_42008.packed_epoch(kit, "raysplit")
    return run_cases(cases, folder, 3, lambda: issue_42008.packed_epoch(kit, "stock"), datasets=datasets)


@pytest.fixture(scope="module")
def alone(models, tmp_path_factory):
    return Kit(models, tmp_path_factory.mktemp("alone"), False)


@pytest.fixture(scope="module")
def expected_weights(alone):
    trainer = causal(alone)
    trainer.train()
    return tiny.weights(trainer.model)


def test_packed_zero3_trains_each_gsm8k_row_once_an_epoch(results):
    texts, ranks = gsm8k_texts(), results["gsm8k"]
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


def test_max_steps_finishes_on_a_source_whose_later_blocks_never_arrive(results):
    assert results["stalls"] == [3, 3, 3]


def test_the_stock_stack_takes_the_world_size_for_1(results):
    for failure in results.raw("stock_world_size"):
        assert "train_batch_size" in failure.message and "24 != 4 * 2 * 1" in failure.message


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
        ("empty", "The data set is empty"),
        ("no_column", "There is no column 'text'. The columns are ['question', 'answer']"),
        ("forgot_sft", "raysplit.prepare_trainer(trainer)"),
        ("forgot_plain", "raysplit.prepare_trainer(trainer)"),
        ("other_batch_size", "batch_size=5, but per_device_train_batch_size is 2"),
        ("driver, unprepared", "call raysplit.prepare_arguments(args) before"),
        ("total", "batch size 1 x accumulation 3 x 3 workers = 9"),
    ],
)
def test_mistakes_end_in_one_clear_error_on_every_rank(results, case, words):
    assert words in results.error(case)


def test_evaluation_scores_each_row_once_and_matches_predictions_to_rows(results, alone):
    history, predictions, _ = evaluations(alone)
    assert [entry.get("eval_many_rows", entry.get("eval_few_rows")) for entry in history] == [11, 2, 11, 2]
    for got_history, got_predictions, count in results["evaluations"]:
        for got, wanted in zip(got_history, history, strict=True):
            names = [name for name in wanted if name.endswith(("_loss", "_rows", "_accuracy"))]
            assert [got[name] for name in names] == pytest.approx([wanted[name] for name in names], abs=1e-4)
        assert count == 11
        torch.testing.assert_close(got_predictions, predictions, atol=1e-4, rtol=0)


def test_batch_eval_metrics(results, alone):
    wanted = batched_metrics(alone)
    for got in results["batched_metrics"]:
        assert (got["eval_rows"], got["eval_losses"], got["eval_accuracy"]) == (11, 11, wanted["eval_accuracy"])


@pytest.mark.parametrize(
    ("case", "at_load", "sharded"),
    [
        ("driver", False, False),
        ("driver, zero", True, True),
        ("dict", True, True),
        ("path, no use_cpu", True, True),
        ("model first", False, True),
        ("nothing, no use_cpu", False, False),
    ],
)
def test_every_order_of_set_up_trains_as_one_job(results, expected_weights, case, at_load, sharded):
    for weights, *sharding, _ in results[case]:
        assert tiny.distance(weights, expected_weights) < 1e-5
        assert sharding == [at_load, sharded]
    assert any("move from_pretrained below" in each for each in results[case][0][-1]) == (case == "model first")


def test_offloaded_zero3_saves_a_model_that_loads(results, models):
    weights, folder = results["offloaded"][0]
    load = hf.AutoModelForCausalLM.from_pretrained
    assert tiny.distance(tiny.weights(load(folder)), weights) == 0
    assert tiny.distance(tiny.weights(load(models / "llama")), weights) > 1e-2


def test_a_native_deepspeed_loop_equals_one_process(results, alone):
    trainer = causal(alone, num_train_epochs=1)
    trainer.train()
    for weights, config, untouched in results["native"]:
        assert tiny.distance(weights, tiny.weights(trainer.model)) < 1e-5
        assert (config["train_batch_size"], untouched) == (9, True)


def test_packing_hangs_the_stock_stack_and_finishes_here(results):
    assert results["uneven_packs"] == [60, 60, 60]
    assert "Timed out" in results.ending
