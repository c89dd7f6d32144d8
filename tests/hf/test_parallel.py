"""FSDP2, AutoTP and Ulysses against one process. Where there are groups, four ranks make two groups of two."""

import shutil
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from accelerate import ParallelismConfig

import raysplit
from raysplit.hf.checkpoint.resume import load_versioned
from raysplit.hf.checkpoint.sharded import VERSION
from raysplit.hf.parallel.parallelism import Parallelism
from raysplit.zero.comm import start_deepspeed
from tests.helpers import tiny
from tests.helpers.jobs import logged
from tests.helpers.places import SAMPLES
from tests.helpers.releases import skip_if_too_old_for
from tests.helpers.trainers import RECIPES, causal, outcome
from tests.helpers.watching import watch_collator

pytestmark = pytest.mark.cluster

WORLDS = {"fsdp": 3, "autotp": 4, "ulysses": 4, "ulysses_zero3": 4}
# On two groups, each of these makes one update of the seven rows.
UNEVEN = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 2}
WITH_A_FILLER = {"gradient_accumulation_steps": 4}


def under(kind, kit, **settings):
    if kind == "fsdp":
        return replace(
            kit, settings=settings, loading={"distributed_config": {"fsdp_size": torch.distributed.get_world_size()}}
        )
    if kind == "autotp":
        return replace(kit, settings={"deepspeed": {**tiny.zero(1), "tensor_parallel": {"autotp_size": 2}}, **settings})
    groups = {"parallelism_config": ParallelismConfig(sp_size=2), "deepspeed": tiny.zero(3 if "zero3" in kind else 2)}
    return replace(kit, settings={**groups, **settings})


def trained(kind, name, kit, settings):
    kit = replace(kit, fold=name != "causal")  # folded, its update would be one step, with no filler
    trainer, widths = RECIPES[name](under(kind, kit, **settings)), []
    layer = trainer.model.model.layers[0]
    layer.mlp.register_forward_pre_hook(
        lambda module, given: widths.append(given[0].shape[1]) if module.training else None
    )
    result, weight = outcome(trainer), layer.mlp.up_proj.weight
    held = (weight.to_local() if kind == "fsdp" else weight).numel() / result["weights"][
        "model.layers.0.mlp.up_proj.weight"
    ].numel()
    trainer.save_model()
    return {**result, "held": held, "widest": max(widths)}


@pytest.mark.parametrize(
    ("kind", "name", "settings"),
    [
        ("fsdp", "causal", {}),
        ("fsdp", "sft_packed", UNEVEN),
        ("autotp", "causal", WITH_A_FILLER),
        ("autotp", "sft", {**UNEVEN, "train_sampling_strategy": "batch_rebalance"}),
        ("autotp", "sft_packed", WITH_A_FILLER),
        ("ulysses", "causal", WITH_A_FILLER),
        ("ulysses_zero3", "sft_completion", UNEVEN),
    ],
)
def test_weights_and_losses_equal_one_process(ranks, kit, alone, kind, name, settings):
    skip_if_too_old_for(kind)
    expected, by_rank = outcome(RECIPES[name](alone)), ranks(trained, kind, name, kit, settings, world=WORLDS[kind])
    for got in by_rank:
        assert tiny.distance(got["weights"], expected["weights"]) < 1e-5 < expected["moved"] / 100
        losses = [[update["loss"] for update in each["updates"]] for each in (got, expected)]
        assert losses[0] == pytest.approx(losses[1], abs=1e-4)
        assert got["eval"]["eval_loss"] == pytest.approx(expected["eval"]["eval_loss"], abs=1e-4)
        assert got["train"]["stream/rows"] == 14 and (name != "causal" or got["train"]["stream/filler"] > 0)
        assert got["widest"] <= 28 if "ulysses" in kind else got["held"] == 1 / (3 if kind == "fsdp" else 2)
    saved = hf.AutoModelForCausalLM.from_pretrained(kit.output)
    assert tiny.distance(tiny.weights(saved), expected["weights"]) < 1e-5


ADAM = {"optim": "adamw_torch", "learning_rate": 1e-2, "gradient_accumulation_steps": 1, "num_train_epochs": 1}


def one_leg(kind, kit, batch_size, resume):
    saving = {"save_strategy": "steps", "save_steps": 2, "per_device_train_batch_size": batch_size}
    saving["train_sampling_strategy"] = "sequential"
    trainer = causal(replace(under(kind, kit, **ADAM, **saving), texts=tiny.texts(13)))
    batches = watch_collator(trainer)
    trainer.train(resume and str(kit.output / "checkpoint-2"))
    return [[tuple(row["input_ids"]) for row in rows] for rows in batches], tiny.weights(trainer.model)


@pytest.mark.parametrize("kind", ["fsdp", "autotp", "ulysses"])
def test_a_resume_trains_the_rows_that_are_left(ranks, kit, kind):
    skip_if_too_old_for(kind)
    world = 2 if kind == "fsdp" else 4
    first, second = (ranks(one_leg, kind, kit, 2, resume, world=world) for resume in (None, True))
    leaders = range(0, world, world // 2)
    rows = [row for rank in leaders for batch in first[rank][0][:2] + second[rank][0] for row in batch]
    assert len(set(rows)) == 13 and len(rows) <= 14  # the last step has a filler
    assert tiny.distance(first[0][1], second[0][1]) < 1e-5
    if kind == "fsdp":
        third = ranks(one_leg, kind, kit, 1, True, world=4)
        assert {row for seen, _ in third for batch in seen for row in batch} == {
            row for seen, _ in second for batch in seen for row in batch
        }
        last = kit.output / "checkpoint-4"
        assert tiny.distance(tiny.weights(hf.AutoModelForCausalLM.from_pretrained(last)), third[0][1]) == 0
        sizes = [path.stat().st_size for path in last.glob("raysplit_shards/*")]
        assert len(sizes) == 4 and max(sizes) < 0.3 * sum(sizes) and len(list(last.glob("model-*"))) > 1
        next(kit.output.glob("checkpoint-2/raysplit_shards/*")).unlink()
        assert "lacks raysplit_shards/" in ranks.error(one_leg, kind, kit, 2, True, world=2)
    else:
        assert "Resume with 4 workers" in ranks.error(one_leg, kind, kit, 2, True, world=2)


def refusals(kit):
    found = []
    rebalanced, smoothed = {"train_sampling_strategy": "batch_rebalance"}, {"label_smoothing_factor": 0.1}
    for name, settings in (("sft_packed", {}), ("sft", rebalanced), ("dpo", {}), ("own_loss", smoothed)):
        with pytest.raises(raysplit.RaysplitError) as caught:
            RECIPES[name](under("ulysses", kit, **settings)).train()
        found.append(str(caught.value))
    with logged() as messages:
        kit.args(hf.TrainingArguments, fsdp=True)
    return found, messages


def test_what_cannot_work_is_refused_with_the_reason(ranks, kit):
    skip_if_too_old_for("ulysses")
    (packing, balance, pairs, loss), warnings = ranks(refusals, kit, world=2)[0]
    assert "would attend to each other" in packing and "group_by_length" in balance and "whole sequences" in pairs
    assert "would ignore this trainer's compute_loss and label_smoothing_factor" in loss
    assert any("fsdp=True shards nothing" in each for each in warnings)
    with pytest.raises(raysplit.RaysplitError, match="untested on a stream. Use DeepSpeed's AutoTP"):
        Parallelism.of(None, {"cp_size": 2})
    with pytest.raises(raysplit.RaysplitError, match="3 workers cannot make groups of 2"):
        Parallelism(tensor=2).data_parallel_size(3)


def from_a_sample(kit, name):
    """Loads the sample, and gives what the model and the optimizer then hold."""
    trainer = causal(under("fsdp", kit, **ADAM))
    trainer.create_optimizer_and_scheduler(4)
    folder = kit.output / name
    if torch.distributed.get_rank() == 0:
        shutil.copytree(SAMPLES / name, folder) if (SAMPLES / name).is_dir() else folder.mkdir(parents=True)
        (SAMPLES / name).is_dir() or shutil.copy(SAMPLES / name, folder / "raysplit_sharded.pt")
        torch.save(trainer.lr_scheduler.state_dict(), folder / "scheduler.pt")
    torch.distributed.barrier()
    trainer._load_from_checkpoint(folder), trainer._load_optimizer_and_scheduler(folder)
    states = {name: trainer.optimizer.state[each] for name, each in trainer.model.named_parameters()}
    return tiny.weights(trainer.model), {name: each["exp_avg"].full_tensor() for name, each in states.items()}


@pytest.mark.parametrize("name", ["raysplit_sharded_v1.pt", "raysplit_sharded_v2"])
def test_each_version_of_a_sharded_checkpoint_opens(ranks, kit, name):
    """The second sample holds the values of the first, as two ranks saved them."""
    skip_if_too_old_for("fsdp")
    saved = load_versioned(SAMPLES / "raysplit_sharded_v1.pt", VERSION)
    for weights, means in ranks(from_a_sample, kit, name):
        assert tiny.distance(weights, saved["model"]) == 0
        assert tiny.distance(means, {name: each["exp_avg"] for name, each in saved["optimizer"]["state"].items()}) == 0


def wrong_gathers():
    start_deepspeed(use_cpu=True)
    import deepspeed

    with deepspeed.zero.Init(config_dict_or_path={"train_batch_size": 3, "zero_optimization": {"stage": 3}}):
        layers = torch.nn.Sequential(torch.nn.LayerNorm(3_000_000, bias=False), torch.nn.LayerNorm(3, bias=False))
    wrong = 0
    for _ in range(30):
        with deepspeed.zero.GatheredParameters(list(layers.parameters())):
            wrong += not layers[0].weight.eq(1).all()
            dist.barrier()
    return wrong


def test_zero3_has_gathered_a_large_weight_whole_also_when_a_small_one_follows_it(ranks):
    assert ranks(wrong_gathers) == [0, 0, 0]
