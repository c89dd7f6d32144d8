"""A prepared trainer as a world of one, against the stock trainer on rows in memory."""

import datasets
import pyarrow as pa
import pytest
import torch
import transformers as hf
import trl

import raysplit
from tests.helpers import tiny
from tests.helpers.trainers import Kit, encode, pair

ROWS = [{"input_ids": encode(text)} for text in tiny.texts(21, longest=12)]
COUNT = len(ROWS)


def build(models, output, streamed, num_rows=COUNT, kind=hf.Trainer, callbacks=None, **settings):
    """Eleven batches make six updates an epoch, and the last batch and the last update are short."""
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    args = tiny.arguments(hf.TrainingArguments, output, train_sampling_strategy="sequential", **sizes | settings)
    model = hf.AutoModelForCausalLM.from_pretrained(models / "llama")
    collator = hf.DataCollatorForLanguageModeling(tiny.tokenizer(), mlm=False)
    if streamed:
        sets = [raysplit.as_dataset([pa.Table.from_pylist(rows)], num_rows=num_rows) for rows in (ROWS, ROWS[:3])]
    else:
        sets = [datasets.Dataset.from_list(rows) for rows in (ROWS, ROWS[:3])]
    trainer = kind(model, args, collator, *sets, callbacks=callbacks)
    return raysplit.prepare_trainer(trainer, watchdog=False) if streamed else trainer


def course(trainer):
    names = "step", "loss", "eval_loss", "learning_rate"
    return [{name: entry[name] for name in names if name in entry} for entry in trainer.state.log_history]


def assert_same_run(got, wanted):
    assert course(got) == [pytest.approx(entry, abs=1e-5) for entry in course(wanted)]
    assert got.state.epoch == pytest.approx(wanted.state.epoch)
    assert tiny.distance(tiny.weights(got.model), tiny.weights(wanted.model)) < 1e-5


def every(strategy, **settings):
    return {f"{kind}_strategy": strategy for kind in ("logging", "eval", "save")} | settings


@pytest.mark.parametrize(
    "settings",
    [
        every("epoch"),
        every("steps", logging_steps=2, eval_steps=5, save_steps=4),
        every("steps", logging_steps=0.25, eval_steps=0.5, save_steps=0.5),
        {"num_train_epochs": 1.5},
        {"num_train_epochs": 0.5},
        {"warmup_steps": 3, "lr_scheduler_type": "cosine"},
        {"warmup_steps": 0.25},
        {"max_steps": 8, "warmup_steps": 0.25},
        {"dataloader_drop_last": True},
    ],
    ids=str,
)
def test_logs_saves_and_weights_equal_the_stock_trainers(models, tmp_path, settings):
    got, wanted = (build(models, tmp_path / str(streamed), streamed, **settings) for streamed in (True, False))
    got.train(), wanted.train()
    assert_same_run(got, wanted)
    saved, expected = ({path.name for path in (tmp_path / name).glob("checkpoint-*")} for name in ("True", "False"))
    assert saved == expected


def test_early_stopping_and_the_best_model(models, tmp_path):
    settings = every("epoch", num_train_epochs=9, load_best_model_at_end=True, greater_is_better=True)
    got, wanted = (
        build(models, tmp_path / str(streamed), streamed, callbacks=[hf.EarlyStoppingCallback()], **settings)
        for streamed in (True, False)
    )
    got.train(), wanted.train()
    assert got.state.epoch == 2
    assert_same_run(got, wanted)


@pytest.mark.parametrize("estimate", [5, 200])
def test_a_wrong_estimate_of_the_rows_neither_cuts_an_epoch_nor_turns_the_schedule_back(models, tmp_path, estimate):
    trainer = build(models, tmp_path, True, num_rows=estimate)
    assert trainer.train().metrics["stream/rows"] == 2 * len(ROWS)
    rates = [entry["learning_rate"] for entry in course(trainer) if "learning_rate" in entry]
    assert rates == sorted(set(rates), reverse=True)
    assert (len(rates), trainer.state.epoch, trainer.lr_scheduler.get_last_lr()[0]) == (12, 2, 0)


def test_the_progress_bar_has_a_total_and_a_time_left(models, tmp_path, capsys):
    build(models, tmp_path, True, disable_tqdm=False).train()
    assert "12/12 [" in (shown := capsys.readouterr().err) and "<00:00" in shown


class OwnSchedule(hf.Trainer):
    def create_scheduler(self, num_training_steps, optimizer=None):
        return super().create_scheduler(num_training_steps, optimizer)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"num_rows": None}, 'the "linear" learning-rate schedule cannot do without. Set max_steps'),
        ({"kind": OwnSchedule}, "own create_scheduler needs the number of steps"),
        ({"lr_scheduler_type": "warmup_stable_decay"}, "needs the number of steps"),
        ({"auto_find_batch_size": True}, "auto_find_batch_size would restart one rank"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(models, tmp_path, settings, words):
    with pytest.raises(raysplit.RaysplitError, match=words):
        build(models, tmp_path, True, **settings).train()


def test_a_constant_schedule_needs_no_row_count(models, tmp_path):
    trainer = build(models, tmp_path, True, num_rows=None, lr_scheduler_type="constant")
    assert (trainer.train().global_step, trainer.state.epoch) == (12, 2)


def test_other_trl_trainers_are_refused(models, tmp_path):
    kit = Kit(models, tmp_path, True)
    trainer = trl.DPOTrainer(kit.path("llama"), args=kit.args(trl.DPOConfig), **kit.sets(pair))
    trainer.__class__ = type("ORPOTrainer", (trl.DPOTrainer,), {"__module__": "trl.experimental.orpo.orpo_trainer"})
    with pytest.raises(raysplit.RaysplitError, match="ORPOTrainer cannot run on a stream: .*nearest.*DPOTrainer"):
        raysplit.prepare_trainer(trainer)


def packed_sft(kit, name="llama", **settings):
    args = kit.args(trl.SFTConfig, **{"packing": True, "max_length": 64, "num_train_epochs": 1, **settings})
    return kit.ready(trl.SFTTrainer(kit.path(name), args=args, **kit.sets(lambda text: {"text": text})))


def test_a_model_whose_packed_documents_would_see_each_other_is_refused(models, tmp_path):
    with pytest.raises(raysplit.RaysplitError, match="BloomForCausalLM.*would attend to each other"):
        packed_sft(Kit(models, tmp_path, True), "bloom").train()


def test_wrapped_packing_equals_trls(models, tmp_path):
    settings = {"per_device_train_batch_size": 9, "gradient_accumulation_steps": 1}
    settings["train_sampling_strategy"] = "sequential"
    got, wanted = (
        packed_sft(Kit(models, tmp_path, streamed, settings), packing_strategy="wrapped", max_length=32)
        for streamed in (True, False)
    )
    got.train(), wanted.train()
    assert_same_run(got, wanted)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_packed_documents_give_the_logits_that_they_give_alone(models, name):
    model = hf.AutoModelForCausalLM.from_pretrained(models / name)
    documents = 0
    for batch in raysplit.iter_torch_batches([pa.Table.from_pylist(ROWS)], batch_size=2, packing=raysplit.Packing(40)):
        logits = model(batch["input_ids"], position_ids=batch["position_ids"], use_cache=False).logits
        starts = (batch["position_ids"].flatten() == 0).nonzero().flatten()[1:]
        parts = batch["input_ids"].flatten().tensor_split(starts), logits.flatten(0, 1).tensor_split(starts)
        for tokens, packed in zip(*parts, strict=True):
            if tokens.any():
                documents += 1
                torch.testing.assert_close(packed, model(tokens[None]).logits[0], atol=1e-5, rtol=0)
    assert documents == len(ROWS)
