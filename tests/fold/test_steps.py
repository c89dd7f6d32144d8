"""Updates in as few steps as fit: the same rows and weights, and no more memory than the batch size took."""

import math
import random
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.distributed as dist
import transformers as hf
import trl

import raysplit
from tests.helpers import architectures, tiny
from tests.helpers.commands import build, planned
from tests.helpers.jobs import my_part
from tests.helpers.records import file_shard, write_lines
from tests.helpers.trainers import RECIPES, encode, sft

pytestmark = pytest.mark.cluster

TEXTS = [text * (6 if number % 9 == 4 else 1) for number, text in enumerate(tiny.texts(70, 3, 12))]
LONGEST = max(map(len, TEXTS)) + 1
SIZES = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
ADAM = {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-3}
CASES = {
    "plain": ("SFT", {}),
    "in any order": ("SFT", {"train_sampling_strategy": "sequential", "lr_scheduler_type": "constant"}),
    "mix": ("SFT", {}),
    "global batch": ("SFT", {"gradient_accumulation_steps": 1}),
    "grouped": ("SFT", {"train_sampling_strategy": "group_by_length"}),
    "packs": ("SFT", {"packing": True, "max_length": 80, "per_device_train_batch_size": 1}),
    "dpo": ("DPO", {}),
    "reward": ("Reward", {}),
    "zero3": ("SFT", {"deepspeed": tiny.zero(3), **ADAM}),
    "one step": ("SFT", {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}),
}


def watch(trainer):
    """Returns a list that gets, for each step: its update, the tokens that a layer computes, and its padded shape."""
    steps = []

    def before(module, arguments, keywords):
        tokens = arguments[0] if arguments else keywords["input_ids"]
        steps.append([trainer.state.global_step if torch.is_grad_enabled() else None, 0, tuple(tokens.shape)])

    def in_a_layer(module, arguments):
        steps[-1][1] = arguments[0].shape[:2].numel()

    trainer.model.base_model.register_forward_pre_hook(before, with_kwargs=True)
    trainer.model.base_model.layers[0].mlp.register_forward_pre_hook(in_a_layer)
    return steps


def train(models, folder, case, name, fold=True, max_tokens=None, resume=None):
    method, own = CASES[case]
    settings = SIZES | {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 2} | own
    args = tiny.arguments(getattr(trl, f"{method}Config"), folder / name, **settings)
    args = raysplit.prepare_arguments(args, 15 if case == "global batch" else None, max_tokens)

    def data():
        if case == "in any order":
            return raysplit.as_dataset(my_part([{"text": text} for text in TEXTS]), num_rows=len(TEXTS))
        path = folder / ("texts.jsonl" if method == "SFT" else "pairs.jsonl")
        return raysplit.as_dataset(file_shard(path, dist.get_rank(), dist.get_world_size(), seed=0))

    rows = raysplit.mix({"a": data(), "b": data()}, weights={"a": 2, "b": 1}, by="tokens") if case == "mix" else data()
    model = str(models / ("reward" if method == "Reward" else "llama"))
    trainer = raysplit.prepare_trainer(
        getattr(trl, f"{method}Trainer")(model, args=args, train_dataset=rows), fold=fold
    )
    steps = watch(trainer)
    metrics = trainer.train(resume and str(folder / resume)).metrics
    history = [each for each in trainer.state.log_history if "loss" in each]
    logs = [
        [value for key, value in sorted(each.items()) if key.endswith(("loss", "epoch", "rate"))] for each in history
    ]
    return tiny.weights(trainer.model), [each for each in steps if each[0] is not None], logs, metrics


def write_rows(folder, texts):
    write_lines(folder / "texts.jsonl", [{"text": text} for text in texts])
    pairs = [{"prompt": text, "chosen": text[:3], "rejected": "no"} for text in texts]
    write_lines(folder / "pairs.jsonl", pairs)


@pytest.fixture
def folder(tmp_path):
    write_rows(tmp_path, TEXTS)
    return tmp_path


def row_losses(folder):
    rows = raysplit.trained_rows(folder).to_pylist()
    return sorted((row["update"], row["source"] or "", row["key"], row["row_loss"] or 0) for row in rows)


def assert_the_same_run(got, wanted):
    assert tiny.distance(got[0], wanted[0]) < 1e-5
    np.testing.assert_allclose(sum(got[2], []), sum(wanted[2], []), atol=1e-4)


@pytest.mark.parametrize("case", [name for name in CASES if name not in ("packs", "one step")])
def test_an_update_keeps_its_rows_and_takes_fewer_steps_that_fit_where_the_batches_did(
    kept_ranks, models, folder, case
):
    as_before, by_rank = (kept_ranks(train, models, folder, case, str(on), on, world=2) for on in (False, True))
    assert_the_same_run(by_rank[0], as_before[0])
    got, wanted = (row_losses(folder / name) for name in ("True", "False"))
    assert [each[:3] for each in got] == [each[:3] for each in wanted]
    np.testing.assert_allclose([each[3] for each in got], [each[3] for each in wanted], atol=1e-4)

    (_, steps, *_), (_, other_steps, *_) = by_rank
    assert [step[0] for step in steps] == [step[0] for step in other_steps]
    assert len(steps) < (0.8 if case == "grouped" else 0.5) * len(as_before[0][1])
    for update, computed, _ in steps + other_steps:
        widest = max(shape[1] for each in as_before for at, _, shape in each[1] if at <= update)
        assert computed <= 2 * widest * (1 if CASES[case][0] == "SFT" else 2)


@pytest.mark.parametrize(
    ("case", "fold", "max_tokens", "are_fewer"),
    [
        ("plain", True, 1000, True),
        ("one step", True, LONGEST, False),
        ("one step", False, LONGEST, False),
        ("zero3", True, LONGEST, True),
        ("dpo", True, LONGEST + 6, True),  # a pair fits only because its prompt is shared
        ("packs", True, 330, True),
    ],
)
def test_max_tokens_bounds_every_step_and_changes_no_update(
    kept_ranks, models, folder, case, fold, max_tokens, are_fewer
):
    wanted, _ = kept_ranks(train, models, folder, case, "as before", False, world=2)
    by_rank = kept_ranks(train, models, folder, case, "bounded", fold, max_tokens, world=2)
    for got in by_rank:
        assert_the_same_run(got, wanted)
        assert max(computed for _, computed, _ in got[1]) <= max_tokens
        assert len(got[1]) < len(wanted[1]) if are_fewer else len(got[1]) > len(wanted[1])
        assert got[3]["stream/tokens"] == wanted[3]["stream/tokens"]


@pytest.mark.parametrize("case", ["plain", "grouped", "mix"])
def test_a_resume_takes_the_same_steps_and_on_other_ranks_trains_the_same(kept_ranks, models, folder, case):
    unbroken, _ = kept_ranks(train, models, folder, case, "unbroken", world=2)
    for update in (2, 6):
        resumed, _ = kept_ranks(
            train, models, folder, case, "two", True, None, f"unbroken/checkpoint-{update}", world=2
        )
        assert resumed[1] == [step for step in unbroken[1] if step[0] >= update]
        assert tiny.distance(resumed[0], unbroken[0]) == 0
    on_three, *_ = kept_ranks(train, models, folder, case, "three", True, None, "unbroken/checkpoint-2")
    assert tiny.distance(on_three[0], unbroken[0]) < 1e-5
    assert max(computed for _, computed, _ in on_three[1]) <= 2 * LONGEST


@pytest.mark.soak
@pytest.mark.parametrize("number", range(40))
def test_random_runs_train_the_same_folded_and_resumed_on_other_ranks(kept_ranks, models, tmp_path, number):
    rng = random.Random(number)
    starts = ["", *tiny.texts(2, 5, 30, seed=number)]
    texts = [rng.choice(starts) + text for text in tiny.texts(rng.randint(34, 60), 2, rng.randint(3, 40), seed=number)]
    write_rows(tmp_path, texts)
    case = rng.choice([name for name in CASES if name != "in any order"])
    max_tokens = rng.choice([None, None, 170, 400])
    wanted, _ = kept_ranks(train, models, tmp_path, case, "unfolded", False, world=2)
    got, _ = kept_ranks(train, models, tmp_path, case, "folded", True, max_tokens, world=2)
    assert_the_same_run(got, wanted)
    assert max(computed for _, computed, _ in got[1]) <= (max_tokens or math.inf)
    resumed, *_ = kept_ranks(train, models, tmp_path, case, "resumed", True, max_tokens, "folded/checkpoint-2")
    assert tiny.distance(resumed[0], wanted[0]) < 1e-5


@pytest.mark.parametrize("flags", [[], ["--fold", "false"], ["--max_tokens", "100"], ["--method", "dpo"]])
def test_the_plan_has_the_steps_and_the_useful_share_of_the_run(kept_ranks, models, folder, capsys, flags):
    is_dpo = "dpo" in flags
    words = ["--model", models / "llama", "--data", folder / ("pairs.jsonl" if is_dpo else "texts.jsonl"), *flags]
    words += ["--workers", 2, "--per_device_train_batch_size", 2, "--gradient_accumulation_steps", 4]
    words += ["--num_train_epochs", 1, "--output_dir", folder / "out"]
    words += ["--chat", "false"] if is_dpo else ["--packing", "false"]
    report = planned(capsys, *words)
    metrics, steps = kept_ranks(as_the_command, words, world=2)[0]
    assert report["folded"] == ("false" not in flags) and report["steps"] == steps
    assert report["useful_share"]["batch_rebalance"] == pytest.approx(metrics["stream/useful"], abs=0.02)


def as_the_command(words):
    _, trainer = build(*words)
    return trainer.train().metrics, trainer.raysplit_call.run.stats.by_rank[0].steps


def test_the_plan_says_why_a_model_is_not_folded_and_packs_only_those_that_can_take_packs(tmp_path, folder, capsys):
    for name, reason in (("qwen3_next", "linear_attention"), ("bloom", "another attention kernel")):
        architectures.build(name).config.save_pretrained(tmp_path / name)
        tiny.tokenizer().save_pretrained(tmp_path / name)
        report = planned(capsys, "--model", tmp_path / name, "--data", folder / "texts.jsonl")
        assert (report["packing"], report["folded"]) == (None, False) and reason in report["why_not_folded"]


def plain_trainer(kit, collator):
    args = kit.args(hf.TrainingArguments, **SIZES, num_train_epochs=1)
    data = kit.data([{"input_ids": encode(text)} for text in TEXTS])
    return kit.ready(hf.Trainer(hf.AutoModelForCausalLM.from_pretrained(kit.path("llama")), args, collator, data))


@pytest.mark.parametrize("padding", [{}, {"pad_to_multiple_of": 32}, {"padding": "max_length", "max_length": 90}])
def test_the_logits_of_a_plain_trainer_are_no_larger_than_they_were(kit, padding):
    tokenizer = tiny.tokenizer()

    def collator(rows):
        batch = tokenizer.pad(rows, return_tensors="pt", **padding)
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    runs = []
    for fold in (False, True):
        trainer = plain_trainer(replace(kit, fold=fold), collator)
        steps = watch(trainer)
        trainer.train()
        runs.append([math.prod(shape) for update, _, shape in steps if update is not None])
    assert max(runs[1]) <= max(runs[0])
    assert len(runs[1]) == len(runs[0]) if "max_length" in padding else len(runs[1]) < 0.8 * len(runs[0])


def with_experts(kit):
    model = architectures.build("mixtral", router_aux_loss_coef=0.1)
    sets = kit.sets(lambda text: {"text": text})
    return kit.ready(trl.SFTTrainer(model, kit.args(trl.SFTConfig), processing_class=tiny.tokenizer(), **sets))


def padded_on_the_left(kit):
    tokenizer = tiny.tokenizer()
    tokenizer.padding_side = "left"
    return plain_trainer(kit, hf.DataCollatorForLanguageModeling(tokenizer, mlm=False))


@pytest.mark.parametrize(
    ("recipe", "settings", "reason"),
    [
        (RECIPES["own_loss"], {}, "its loss is your own"),
        (RECIPES["dpo"], {"loss_type": ["sigmoid", "aot"]}, "compares the rows"),
        (sft, {"neftune_noise_alpha": 1e-9}, "NEFTune"),
        (with_experts, {}, "its experts are balanced"),
        (padded_on_the_left, {}, "taken on padding"),
    ],
)
def test_a_loss_that_depends_on_the_batches_keeps_them(kit, recipe, settings, reason):
    kit = replace(kit, texts=TEXTS[:24], settings=SIZES | settings | {"num_train_epochs": 1})
    trainers = [recipe(replace(kit, fold=fold)) for fold in (False, True)]
    unfolded, folded = (each.train().metrics for each in trainers)
    assert tiny.distance(*(tiny.weights(each.model) for each in trainers)) < 1e-5
    assert len({each.raysplit_call.run.stats.total.steps for each in trainers}) == 1
    assert folded["stream/useful"] > unfolded["stream/useful"] + 0.1
    with pytest.raises(raysplit.RaysplitError, match=f"max_tokens cannot cut this run's steps: .*{reason}"):
        recipe(replace(kit, max_tokens=500)).train()


def test_max_tokens_bounds_an_evaluation_too(kit):
    settings = {"per_device_eval_batch_size": 8}
    wanted = sft(replace(kit, settings=settings, fold=False)).evaluate()["eval_loss"]
    trainer = sft(replace(kit, settings=settings, max_tokens=60))
    trainer.raysplit.folds.decide()
    steps = watch(trainer)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(wanted, abs=1e-5)
    assert max(math.prod(shape) for *_, shape in steps) <= 60


def test_what_max_tokens_cannot_hold_is_an_error_that_says_so(kit, alone):
    with pytest.raises(raysplit.RaysplitError, match="has 41 tokens, more than max_tokens=40. Raise max_tokens"):
        sft(replace(kit, max_tokens=40)).train()
    with pytest.raises(raysplit.RaysplitError, match="A pack has up to 48 tokens, more than max_tokens=40"):
        RECIPES["sft_packed"](replace(kit, max_tokens=40)).train()
    with pytest.raises(raysplit.RaysplitError, match="max_tokens must be a whole number"):
        sft(replace(kit, max_tokens=0))
    in_memory = sft(alone)
    raysplit.prepare_arguments(in_memory.args, max_tokens=100)
    with pytest.raises(raysplit.RaysplitError, match="as_dataset only"):
        raysplit.prepare_trainer(in_memory)


@pytest.mark.parametrize("side", ["keep_start", "keep_end"])
def test_a_pair_is_counted_as_the_layers_compute_it(side):
    from raysplit.hf.data.steps import RowFootprints
    from tests.fold.test_trainers import distinct_tokens

    rng = np.random.default_rng(0)
    names = ("prompt_ids", "chosen_ids", "rejected_ids")
    rows = [{name: rng.integers(1, 3, rng.integers(1, 7)).tolist() for name in names} for _ in range(200)]
    collator = trl.trainer.dpo_trainer.DataCollatorForPreference(0, max_length=8, truncation_mode=side)
    computed, padded = RowFootprints(True, most=8, keeps_start=side == "keep_start")(pa.Table.from_pylist(rows))
    batches = [collator([row]) for row in rows]
    distinct = np.array([distinct_tokens(each["input_ids"], each["attention_mask"]) for each in batches])
    assert padded.tolist() == [each["input_ids"].numel() for each in batches]
    assert (computed == distinct).all() if side == "keep_start" else (computed >= distinct).all()
