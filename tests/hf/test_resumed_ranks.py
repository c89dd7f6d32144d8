"""Resumes on several ranks, under DDP, ZeRO and FSDP2: new rates, a trainer's own state, and DeepSpeed's formats."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers as hf

from tests.helpers import generating, tiny
from tests.helpers.releases import skip_if_too_old_for
from tests.helpers.trainers import TEXTS, causal, encode

pytestmark = pytest.mark.cluster

SHARDED = {"distributed_config": {"fsdp_size": 2}}
NO_ZIP = {"checkpoint": {"checkpoint_serialization": False}}
WAYS = {
    "ddp": {},
    "zero2": {"settings": {"deepspeed": tiny.zero(2) | NO_ZIP}},
    "zero3": {"settings": {"deepspeed": tiny.zero(3)}},
    "fsdp": {"loading": SHARDED},
}
RATES = [(1e-2, 0.0), (2e-3, 0.5)]  # the learning rate and the decay of each of two updates


def with_new_rates(kit):
    usual = {"optim": "adamw_torch", "adam_epsilon": 1e-3, "lr_scheduler_type": "constant", "save_strategy": "epoch"}
    for done, (rate, decay) in enumerate(RATES):
        rates = {"learning_rate": rate, "weight_decay": decay, "num_train_epochs": done + 1}
        trainer = causal(kit, gradient_accumulation_steps=4, **usual, **rates)
        trainer.train(bool(done))
    return tiny.weights(trainer.model)


@pytest.mark.parametrize("way", WAYS)
def test_a_new_rate_and_decay_give_the_weights_of_plain_torch(ranks, kit, way):
    skip_if_too_old_for(way)
    model = hf.AutoModelForCausalLM.from_pretrained(kit.path("llama"))
    matrices, norms = ([each for each in model.parameters() if each.ndim == rank] for rank in (2, 1))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": norms}], eps=1e-3, weight_decay=0)
    batch = hf.DataCollatorForLanguageModeling(tiny.tokenizer(), mlm=False)([encode(text) for text in TEXTS])
    for rate, decay in RATES:
        optimizer.param_groups[0].update(lr=rate, weight_decay=decay)
        optimizer.param_groups[1].update(lr=rate)
        model(**batch).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    assert tiny.distance(ranks(with_new_rates, replace(kit, **WAYS[way]), world=2)[0], tiny.weights(model)) < 1e-5


def entropy_coefficients(kit):
    entropy = {"use_adaptive_entropy": True, "entropy_target": 100.0, "entropy_coef_delta": 0.01}
    settings = {"model_init_kwargs": SHARDED, "save_strategy": "steps", "save_steps": 2, **entropy}
    found = []
    for resume in (None, str(kit.output / "checkpoint-2")):
        trainer = generating.build(kit, "GRPO", partial(generating.prompts_for, kit), **settings)
        trainer.train(resume)
        found.append(trainer.entropy_coef)
    return found


def test_what_a_trainer_adds_to_its_checkpoint_survives_under_fsdp2(ranks, kit):
    skip_if_too_old_for("fsdp")
    unbroken, resumed = ranks(entropy_coefficients, kit, world=2)[0]
    assert resumed == pytest.approx(unbroken) and unbroken > 0.02


def with_two_groups(kit, name, resume=None):
    learning = {"optim": "adamw_torch", "adam_epsilon": 1e-3, "learning_rate": 1e-2, "weight_decay": 0.5}
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4, "num_train_epochs": 3}
    trainer = causal(replace(kit, output=kit.output / name), save_strategy="epoch", **learning, **sizes)
    trainer.train(resume and str(kit.output / resume))
    return tiny.weights(trainer.model)


def test_zero3_on_another_number_of_workers_keeps_each_groups_decay_and_step_count(ranks, kit):
    sharded = replace(kit, **WAYS["zero3"])
    unbroken = ranks(with_two_groups, sharded, "two", world=2)[0]
    resumed = ranks(with_two_groups, sharded, "three", "two/checkpoint-1", world=3)[0]
    assert tiny.distance(resumed, unbroken) < 1e-5
