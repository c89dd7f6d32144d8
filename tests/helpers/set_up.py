"""The orders in which a script may build its arguments and its model."""

import transformers as hf

import raysplit
from tests.helpers import tiny
from tests.helpers.jobs import logged
from tests.helpers.trainers import TEXTS, causal, encode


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


def check_set_up(by_rank, alone, at_load, sharded):
    trainer = causal(alone)
    trainer.train()
    for weights, *sharding, _ in by_rank:
        assert tiny.distance(weights, tiny.weights(trainer.model)) < 1e-5
        assert sharding == [at_load, sharded]
    assert any("move from_pretrained below" in each for each in by_rank[0][-1]) == (sharded and not at_load)
