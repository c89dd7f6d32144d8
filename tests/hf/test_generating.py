"""GRPO, RLOO, distillation and KTO on three ranks, against stock TRL in one process on rows in memory."""

import math
import time
from collections import Counter
from dataclasses import replace

import datasets
import pyarrow.compute as pc
import pytest
import torch
import torch.distributed as dist
import transformers as hf
import trl

import raysplit
from raysplit.health.pulse import process_pulse
from tests.helpers import tiny
from tests.helpers.generating import COPIES, PROMPTS, build
from tests.helpers.records import file_shard, line_numbers, write_lines

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

CASES = {
    "dapo": ("GRPO", {"loss_type": "dapo"}),
    "grpo with KL": ("GRPO", {"loss_type": "grpo", "beta": 0.3, "scale_rewards": "batch"}),
    "dr_grpo": ("GRPO", {"loss_type": "dr_grpo"}),
    "two iterations": ("GRPO", {"loss_type": "grpo", "num_iterations": 2, "importance_sampling_level": "sequence"}),
    "two generations in an update": (
        "GRPO",
        {"loss_type": "dapo", "steps_per_generation": 2, "gradient_accumulation_steps": 4},
    ),
    "RLOO": ("RLOO", {"beta": 0.3, "num_iterations": 2, "learning_rate": 0.01}),
    "distillation": ("Distillation", {"prompts": 6}),
}
OF_A_GENERATION = ("reward", "reward_std", "frac_reward_zero_std", "completions/mean_length", "num_tokens")


@pytest.fixture
def path(tmp_path):
    return write_lines(tmp_path / "prompts.jsonl", PROMPTS)


def streamed(path, name="train_dataset", **keywords):
    return lambda: {
        name: raysplit.as_dataset(file_shard(path, dist.get_rank(), dist.get_world_size()), timeout=60, **keywords)
    }


def outcome(trainer):
    seen = getattr(trainer, "reward_funcs", [None])[0]
    return (
        tiny.weights(trainer.model),
        [each for each in trainer.state.log_history if "loss" in each],
        seen and seen.seen,
    )


def train(kit, path, case, resume=None, skip_rules=(), **more):
    method, settings = CASES[case]
    trainer = build(kit, method, streamed(path, **dict(skip_rules)), **settings | more)
    trainer.train(resume)
    return outcome(trainer)


def in_memory(rows):
    return datasets.Dataset.from_dict({"n": [each["n"] for each in rows]}).with_transform(
        lambda batch: {name: [PROMPTS[n][name] for n in batch["n"]] for name in PROMPTS[0]}
    )


def stock(alone, case):
    """TRL drops a short generation. So a second trainer, whose generations have that size, goes on with it."""
    method, settings = CASES[case]
    size = settings.get("prompts", 4)
    full = len(PROMPTS) // size * size
    first = build(alone, method, lambda: {"train_dataset": in_memory(PROMPTS[:full])}, **settings)
    first.train()
    short = {**settings, "prompts": len(PROMPTS) - full, "steps": 1, "gradient_accumulation_steps": 1}
    short = {name: value for name, value in short.items() if name != "steps_per_generation"}
    second = build(alone, method, lambda: {"train_dataset": in_memory(PROMPTS[full:])}, **short)
    second.model.load_state_dict(first.model.state_dict())
    second.train()
    logs = outcome(second)[1]
    for each in logs[:1]:
        each["num_tokens"] += first.state.num_input_tokens_seen
    return outcome(second)[0], outcome(first)[1] + logs


@pytest.mark.parametrize("case", CASES)
def test_the_weights_and_the_metrics_are_those_of_stock_trl_the_short_generation_included(
    kept_ranks, kit, alone, path, case
):
    by_rank, (weights, logs) = kept_ranks(train, kit, path, case, world=3), stock(alone, case)
    start = tiny.weights(hf.AutoModelForCausalLM.from_pretrained(kit.path("llama")))
    assert tiny.distance(by_rank[0][0], weights) < 1e-5 and tiny.distance(start, weights) > 1e-3
    names = [*OF_A_GENERATION, *["kl"] * (case == "RLOO")]
    got, wanted = (
        [{name: each[name] for name in names if name in each} for each in own] for own in (by_rank[0][1], logs)
    )
    assert got == [pytest.approx(each, abs=1e-4) for each in wanted]
    assert sorted(line_numbers(raysplit.trained_rows(kit.output))) == list(range(1, 12))
    if case != "distillation":
        assert Counter(n for _, _, seen in by_rank for _, n in seen) == dict.fromkeys(range(11), COPIES)


def uneven(kit):
    rows = [{"prompt": each["prompt"], "n": each["n"]} for each in PROMPTS]
    more = {"reward_funcs": lambda completions, **_: list(map(len, completions))}
    trainer = build(
        kit,
        "GRPO",
        lambda: {"train_dataset": kit.data(rows, id_column="n")},
        more=more,
        num_train_epochs=2,
        lr_scheduler_type="linear",
    )
    trainer.train()
    return [each["learning_rate"] for each in outcome_of_logs(trainer)]


def outcome_of_logs(trainer):
    return [each for each in trainer.state.log_history if "loss" in each]


def test_uneven_shards_give_each_prompt_once_an_epoch_and_the_schedule_ends_with_the_run(kept_ranks, kit):
    assert kept_ranks(uneven, kit, world=3)[0] == pytest.approx([0.1 * (6 - n) / 6 for n in range(6)])
    lines = raysplit.trained_rows(kit.output).to_pandas()
    assert [sorted(own["id"]) for _, own in lines.groupby("epoch")] == [list(range(11))] * 2
    assert list(lines.groupby("update").size()) == [4, 4, 3] * 2


def test_a_save_waits_for_the_end_of_its_generation_and_resumes_on_other_ranks(kept_ranks, kit, path):
    saving = {"save_strategy": "steps", "save_steps": 3, "num_train_epochs": 2}
    whole = kept_ranks(train, replace(kit, settings=saving), path, "two iterations", world=3)
    assert sorted(int(each.name[11:]) for each in kit.output.glob("checkpoint-*")) == [4, 6, 10, 12]
    lines = raysplit.trained_rows(kit.output)
    rest = kept_ranks(
        train, replace(kit, settings=saving), path, "two iterations", str(kit.output / "checkpoint-4"), world=2
    )
    assert tiny.distance(rest[0][0], whole[0][0]) < 1e-5
    assert sorted(each for _, _, seen in rest for each in seen) == sorted(
        each for _, _, seen in whole for each in seen if each[0] >= 4
    )
    assert raysplit.trained_rows(kit.output).drop_columns("loss") == lines.drop_columns("loss")


def stopped(kit, path):
    class Stop(hf.TrainerCallback):
        def on_train_begin(self, *_, **__):
            trainer.raysplit.stop_asked = dist.get_rank() == 1

    trainer = build(kit, "GRPO", streamed(path), num_iterations=2, more={"callbacks": [Stop()]})
    return trainer.train().global_step


def test_a_stop_that_is_asked_for_saves_at_the_end_of_the_generation(kept_ranks, kit, path):
    assert (
        kept_ranks(stopped, kit, path, world=2) == [2, 2] and (kit.output / "checkpoint-2/trainer_state.json").exists()
    )


def mixed(kit, paths):
    def data():
        shards = {name: file_shard(each, dist.get_rank(), dist.get_world_size()) for name, each in paths.items()}
        mix = raysplit.mix(shards, weights={0: {"a": 1, "b": 0}, 2: {"a": 0, "b": 1}})
        return {"train_dataset": raysplit.as_dataset(mix, max_bad_rows=2, exclude=[{"place": f"{paths['b']}:1"}])}

    build(kit, "GRPO", data, num_iterations=2, max_steps=4).train()


def test_a_mix_in_stages_with_bad_and_excluded_rows(kept_ranks, kit, tmp_path):
    rows = {
        "a": [PROMPTS[0], {"n": 99}, *PROMPTS[1:6]],
        "b": [*PROMPTS[6:8], {"prompt": [{"role": "user", "content": "a"}]}, *PROMPTS[8:]],
    }
    kept_ranks(mixed, kit, {name: write_lines(tmp_path / f"{name}.jsonl", own) for name, own in rows.items()}, world=3)
    lines = raysplit.trained_rows(kit.output)
    got = list(zip(lines["update"].to_pylist(), lines["source"].to_pylist(), line_numbers(lines), strict=True))
    assert got == [(1, "a", n) for n in (1, 3, 4, 5)] + [(3, "b", n) for n in (2, 4, 5, 6)]


def evaluated(kit, path, method, is_in_memory):
    rows = datasets.Dataset.from_list([{"prompt": each["prompt"]} for each in PROMPTS])
    seen = []
    more = (
        {}
        if method == "Distillation"
        else {"reward_funcs": lambda prompts, completions, **_: seen.extend(prompts) or list(map(len, completions))}
    )
    held = (lambda: {"eval_dataset": rows}) if is_in_memory else streamed(path, "eval_dataset")
    train = streamed(path) if kit.streamed else lambda: {"train_dataset": rows}
    settings = {"per_device_eval_batch_size": 12 if kit.streamed else 11 * COPIES}
    return build(kit, method, lambda: train() | held(), prompts=6, more=more, **settings).evaluate(), seen


@pytest.mark.parametrize(("method", "is_in_memory"), [("GRPO", False), ("RLOO", True)])
def test_evaluate_scores_each_prompt_once(kept_ranks, kit, alone, path, method, is_in_memory):
    by_rank, (wanted, _) = (
        kept_ranks(evaluated, kit, path, method, is_in_memory, world=3),
        evaluated(alone, path, method, True),
    )
    assert Counter(each for _, seen in by_rank for each in seen) == {each["prompt"]: COPIES for each in PROMPTS}
    for name in ("eval_loss", "eval_reward", "eval_completions/mean_length", "eval_entropy"):
        assert by_rank[0][0][name] == pytest.approx(wanted[name], abs=1e-4)


def sampled(kit, path):
    import peft

    more = {"peft_config": peft.LoraConfig(r=2, task_type="CAUSAL_LM")}
    trainer = build(
        kit, "GRPO", streamed(path), own_sampling=True, more=more, beta=0.1, deepspeed=tiny.zero(3), optim="adamw_torch"
    )
    trainer.train()
    return outcome(trainer)


def test_grpo_samples_for_itself_under_zero3_with_lora(ranks, kit, path):
    by_rank = ranks(sampled, kit, path, world=2)
    assert Counter(n for _, _, seen in by_rank for _, n in seen) == dict.fromkeys(range(11), COPIES)
    weights, logs, _ = by_rank[0]
    assert all(each.abs().max() > 0 for name, each in weights.items() if "lora_B" in name)
    assert len(logs) == 3 and all(math.isfinite(each["loss"]) for each in logs)


def slowly(kit, path):
    trainer, quiet = build(kit, "GRPO", streamed(path), own_sampling=True, max_steps=1), []

    def look(*_):
        if process_pulse().phase == "generating":
            quiet.append(process_pulse().last)
            time.sleep(0.002)

    trainer.model.lm_head.register_forward_hook(look)
    trainer.train()
    return quiet


def test_each_sampled_token_is_progress_for_the_watchdog(kept_ranks, kit, path):
    beats = kept_ranks(slowly, kit, path, world=2)[0]
    assert len(set(beats)) == len(beats) >= 6


def refused(kit, path, settings):
    with pytest.raises(raysplit.RaysplitError) as caught:
        build(kit, "GRPO", streamed(path), **settings)
    return str(caught.value)


def test_balancing_is_refused_with_the_reason(kept_ranks, kit, path):
    said = kept_ranks(refused, kit, path, {"train_sampling_strategy": "batch_rebalance"}, world=2)
    assert all("batch_rebalance cannot work" in each and "equal slice" in each for each in said)


PAIRS = [{"prompt": f"{n}:", "chosen": text, "rejected": text[::-2]} for n, text in enumerate(tiny.texts(9, 4, 12))]
LABELLED = [
    {"prompt": each["prompt"], "completion": each[side], "label": side == "chosen"}
    for each in PAIRS
    for side in ("chosen", "rejected")
]


def kto(kit, rows, loss_type, batch_size, accumulation=1):
    sizes = {
        "per_device_train_batch_size": batch_size,
        "gradient_accumulation_steps": accumulation,
        "num_train_epochs": 2,
    }
    args = kit.args(trl.KTOConfig, loss_type=loss_type, beta=0.5, **sizes)
    trainer = kit.ready(trl.KTOTrainer(kit.path("llama"), args=args, train_dataset=kit.data(rows)))
    step, batches = trainer.training_step, []

    def noting(model, inputs, *rest):
        if kit.streamed and inputs:
            batches.append(inputs if trainer.raysplit_call.run._to_run[0][0].weight else None)
        return step(model, inputs, *rest)

    trainer.training_step = noting
    trainer.train()
    return tiny.weights(trainer.model), batches


@pytest.mark.parametrize("rows", [PAIRS[:7], LABELLED[:13]], ids=["paired", "labelled"])
def test_kto_with_no_kl_term_is_stock_trl(kept_ranks, kit, alone, rows):
    got = kept_ranks(kto, kit, rows, "apo_zero_unpaired", 2, 3, world=3)[0][0]
    assert tiny.distance(got, kto(alone, rows, "apo_zero_unpaired", 14)[0]) < 1e-5


def completions(batch, prefix=""):
    return [
        ids[mask.bool()].tolist()
        for ids, mask in zip(batch[f"{prefix}input_ids"], batch[f"{prefix}completion_mask"], strict=True)
    ]


def test_ktos_partners_are_of_their_own_batch_and_the_update_is_stock_trls_on_the_same_batches(kept_ranks, kit, alone):
    by_rank = kept_ranks(kto, kit, PAIRS, "kto", 2, world=3)
    for batch in (batch for _, batches in by_rank for batch in batches):
        assert completions(batch, "KL_") == completions(batch)[::-1] and sorted(batch["label"].tolist()) == [
            False,
            True,
        ]
    lines = raysplit.trained_rows(kit.output)
    assert set(pc.value_counts(lines["key"]).field("counts").to_pylist()) == {4}
    args = alone.args(trl.KTOConfig, beta=0.5, per_device_train_batch_size=6)
    stock = trl.KTOTrainer(alone.path("llama"), args=args, train_dataset=alone.data(LABELLED))
    pad = torch.nn.utils.rnn.pad_sequence
    steps = list(zip(*(batches for _, batches in by_rank), strict=True))
    for n, step in enumerate(steps):  # the mean of equal ranks' means is that of one batch with the same partners
        whole = {name: pad([row for each in step for row in each[name]], True) for name in step[0] if name != "label"}
        stock.compute_loss(stock.model, {**whole, "label": torch.cat([each["label"] for each in step])}).backward()
        torch.optim.SGD(stock.model.parameters(), 0.1 * (1 - n / len(steps))).step()
        stock.model.zero_grad()
    assert tiny.distance(by_rank[0][0], tiny.weights(stock.model)) < 1e-5
