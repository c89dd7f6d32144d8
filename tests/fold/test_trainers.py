"""Folded trainers on several ranks against the stock ones in one process, and what their layers compute."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
import trl

from tests.helpers import architectures, generating, tiny
from tests.helpers.releases import skip_if_too_old_for
from tests.helpers.trainers import RECIPES, outcome, sft

pytestmark = pytest.mark.cluster

SYSTEM = "Answer in one word, and be kind. "
# Rows that are equal, and rows that are a prefix of another.
TEXTS = [SYSTEM + text for text in ("abc", "abc", "abcdefghij", "a", "xyzzy" * 5, "xyz", "q" * 12)]
CHECKPOINTING = dict.fromkeys(tiny.NO_CHECKPOINTING, True)
BY_FOURS = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "per_device_eval_batch_size": 3}
ENGINES = {
    "ddp": {},
    "checkpointing": CHECKPOINTING,
    "zero2": {"deepspeed": tiny.zero(2)},
    "zero3": {"deepspeed": tiny.zero(3), **CHECKPOINTING},
    "fsdp": CHECKPOINTING,
}


def with_a_system_prompt(text):
    turns = {"system": SYSTEM, "user": text[-3:], "assistant": text[len(SYSTEM) :]}
    return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}


def pairs_of(kind, model):
    def row(text):
        return {"prompt": text, "chosen": text[-2:], "rejected": "no" + text[-5:]}

    def recipe(kit):
        args = kit.args(getattr(trl, f"{kind}Config"))
        return kit.ready(getattr(trl, f"{kind}Trainer")(kit.path(model), args=args, **kit.sets(row)))

    return recipe


def recipe_of(name):
    own = {
        "chats": lambda kit: sft(kit, with_a_system_prompt, assistant_only_loss=True),
        "dpo": pairs_of("DPO", "llama"),
        "reward": pairs_of("Reward", "reward"),
    }
    return (RECIPES | own)[name]


def distinct_tokens(tokens, mask):
    rows = [line[kept].tolist() for line, kept in zip(tokens, mask.bool(), strict=True)]
    return len({tuple(row[:count]) for row in rows for count in range(1, len(row) + 1)})


def watch(trainer):
    """Returns a list that gets, for each call of a model on a padded batch: its real, distinct and computed tokens."""
    calls = []

    def before(module, arguments, keywords):
        tokens = arguments[0] if arguments else keywords["input_ids"]
        mask = keywords.get("attention_mask")
        is_a_step = trainer.raysplit.folds._from_the_host is not None and not keywords.get("use_cache")
        counts = is_a_step and mask is not None and [int(mask.sum()), distinct_tokens(tokens, mask)]
        calls.append(counts and [torch.is_grad_enabled(), *counts])

    def in_a_layer(module, arguments):
        if calls and calls[-1] and len(calls[-1]) == 3:  # and not when it is computed again
            calls[-1].append(arguments[0].shape[:2].numel())

    others = [getattr(trainer, "ref_model", None), *getattr(trainer, "teacher_models", {}).values()]
    for model in filter(None, [trainer.model, *others]):
        decoder = next(each for each in model.modules() if hasattr(each, "layers"))
        decoder.register_forward_pre_hook(before, with_kwargs=True)
        decoder.layers[0].mlp.register_forward_pre_hook(in_a_layer)
    return calls


def watched(name, kit, engine):
    loading = {"distributed_config": {"fsdp_size": dist.get_world_size()}} if engine == "fsdp" else {}
    trainer = recipe_of(name)(replace(kit, settings=BY_FOURS | ENGINES[engine], loading=loading))
    calls = watch(trainer)
    return outcome(trainer), list(filter(None, calls))


def real_and_computed(by_rank):
    """Each is [rank, step]."""
    return np.array([[call[1::2] for call in calls if call[0]] for _, calls in by_rank]).transpose(2, 0, 1)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """Models with grouped keys, and a window that is shorter than the rows, under the recipes' names."""
    folder = tmp_path_factory.mktemp("windowed")
    model = architectures.build("mistral", num_hidden_layers=2, num_labels=1)
    for name, each in (("llama", model), ("reward", hf.MistralForSequenceClassification(model.config))):
        each.save_pretrained(folder / name), tiny.tokenizer().save_pretrained(folder / name)
    return folder


@pytest.mark.parametrize(
    ("engine", "name"),
    [
        *(("ddp", name) for name in ("causal", "chats", "dpo", "reward")),
        *(("checkpointing", name) for name in ("lora", "dpo")),
        ("zero2", "chats"),
        *(("zero3", name) for name in ("chats", "dpo", "reward")),
        *(("fsdp", name) for name in ("causal", "chats")),
    ],
)
def test_the_layers_compute_the_distinct_tokens_and_train_what_one_process_does(
    kept_ranks, kit, alone, windowed, engine, name
):
    skip_if_too_old_for(engine)
    expected = outcome(recipe_of(name)(replace(alone, texts=TEXTS, models=windowed)))
    by_rank = kept_ranks(watched, name, replace(kit, texts=TEXTS, models=windowed), engine, world=2)
    for got, calls in by_rank:
        assert tiny.distance(got["weights"], expected["weights"]) < 1e-5 < expected["moved"] / 100
        losses = [[update["loss"] for update in each["updates"]] for each in (got, expected)]
        assert losses[0] == pytest.approx(losses[1], abs=1e-4)
        assert got["eval"]["eval_loss"] == pytest.approx(expected["eval"]["eval_loss"], abs=1e-4)
        assert len(calls) >= 4 and all(computed == distinct for _, _, distinct, computed in calls)
    real, computed = real_and_computed(by_rank)
    logs = by_rank[0][0]["train"]
    assert logs["stream/shared"] == pytest.approx(1 - computed.sum() / real.sum(), abs=1e-4)
    assert logs["stream/useful"] == pytest.approx(computed.sum() / (2 * computed.max(0).sum()), abs=1e-4)
    assert logs["stream/shared"] > 0.4


def test_with_fold_off_the_padding_is_computed_and_the_logs_say_so(kept_ranks, kit):
    by_rank = kept_ranks(watched, "chats", replace(kit, texts=TEXTS, fold=False), "ddp", world=2)
    real, computed = real_and_computed(by_rank)
    logs = by_rank[0][0]["train"]
    assert logs["stream/shared"] == 0 and computed.sum() > real.sum()
    assert logs["stream/useful"] == pytest.approx(real.sum() / (2 * computed.max(0).sum()), abs=1e-4)


def test_a_pack_pays_for_the_attention_of_its_documents_and_not_for_its_square(kit, monkeypatch):
    lengths, attend = [], F.scaled_dot_product_attention

    def noting(query, key, *arguments, **keywords):
        if torch.is_grad_enabled() and trainer.raysplit_call.run.weight:
            lengths.append(key.shape[2])
        return attend(query, key, *arguments, **keywords)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noting)
    trainer = RECIPES["sft_packed"](replace(kit, settings={"num_train_epochs": 1}))
    assert trainer.train().metrics["stream/shared"] < 0.02
    assert sorted(lengths) == sorted(len(text) + 1 for text in kit.texts)


@pytest.mark.parametrize("method", ["GRPO", "RLOO", "Distillation", "KTO"])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_other_trainers_fold_all_their_models(kit, alone, method, is_streamed):
    prompts = [{**row, "prompt": SYSTEM + row["prompt"]} for row in generating.PROMPTS[::3]]
    labelled = [{"prompt": text, "completion": text[-4:], "label": n % 2 == 0} for n, text in enumerate(TEXTS[:4])]

    def trainer_of(kit):
        if method == "KTO":
            args = kit.args(trl.KTOConfig, per_device_train_batch_size=4, gradient_accumulation_steps=1)
            return kit.ready(trl.KTOTrainer(kit.path("llama"), args=args, train_dataset=kit.data(labelled)))
        settings = {} if method == "Distillation" else {"beta": 0.3}
        return generating.build(kit, method, lambda: {"train_dataset": kit.data(prompts)}, steps=1, **settings)

    stock = trainer_of(alone)
    before = tiny.weights(stock.model)
    stock.train()
    trainer = trainer_of(kit) if is_streamed else kit.ready(trainer_of(alone))
    calls = watch(trainer)
    trainer.train()
    after = tiny.weights(stock.model)
    assert tiny.distance(tiny.weights(trainer.model), after) < 1e-5 < tiny.distance(before, after) / 100
    calls = list(filter(None, calls))
    assert {is_trained for is_trained, *_ in calls} == {False, True}
    assert all(computed == distinct < real / 2 for _, real, distinct, computed in calls)
