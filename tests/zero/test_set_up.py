"""DeepSpeed on three ranks: the order of set-up, offloading and a native loop."""

import functools
import json

import pytest
import torch
import torch.distributed as dist
import transformers as hf

import raysplit
from tests.helpers import issue_42008, tiny
from tests.helpers.jobs import my_part
from tests.helpers.set_up import check_set_up, in_order
from tests.helpers.trainers import TEXTS, Kit, causal, encode

pytestmark = pytest.mark.cluster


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


@pytest.mark.parametrize(
    ("order", "settings", "at_load", "sharded"),
    [
        ("args prepare model", {"deepspeed": tiny.zero(3)}, True, True),
        ("args prepare model", {"deepspeed": "zero3.json", "use_cpu": False}, True, True),
        ("model args prepare", {"deepspeed": tiny.zero(3)}, False, True),
        ("model args prepare", {"use_cpu": False}, False, False),
    ],
    ids=["dict", "path, no use_cpu", "model first", "nothing, no use_cpu"],
)
def test_every_order_of_set_up_trains_as_one_job(ranks, kit, alone, tmp_path, order, settings, at_load, sharded):
    if settings.get("deepspeed") == "zero3.json":
        (tmp_path / "zero3.json").write_text(json.dumps(tiny.zero(3)))
        settings = {**settings, "deepspeed": str(tmp_path / "zero3.json")}
    check_set_up(ranks(functools.partial(in_order, kit, order, **settings)), alone, at_load, sharded)


def test_a_total_batch_size_that_does_not_fit_is_one_clear_error(ranks, kit):
    job = functools.partial(in_order, kit, "args prepare model", deepspeed={**tiny.zero(3), "train_batch_size": 12})
    assert "batch size 1 x accumulation 3 x 3 workers = 9" in ranks.error(job)


def test_the_stock_stack_takes_the_world_size_for_1(ranks, kit):
    for failure in ranks.raw(issue_42008.stock_zero3, kit):
        assert "train_batch_size" in failure.message and "24 != 4 * 2 * 1" in failure.message


def test_offloaded_zero3_saves_a_model_that_loads(ranks, kit, models):
    weights, folder = ranks(offloaded, kit)[0]
    load = hf.AutoModelForCausalLM.from_pretrained
    assert tiny.distance(tiny.weights(load(folder)), weights) == 0
    assert tiny.distance(tiny.weights(load(models / "llama")), weights) > 1e-2


def test_a_native_deepspeed_loop_equals_one_process(ranks, kit, alone):
    trainer = causal(alone, num_train_epochs=1)
    trainer.train()
    for weights, config, untouched in ranks(native_deepspeed, kit):
        assert tiny.distance(weights, tiny.weights(trainer.model)) < 1e-5
        assert (config["train_batch_size"], untouched) == (9, True)
