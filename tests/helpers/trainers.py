"""One recipe for each kind of trainer, which builds it on a stream or, as the reference, on rows in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import datasets
import torch
import transformers as hf
import trl

import raysplit
from tests.helpers import tiny
from tests.helpers.jobs import my_part

TEXTS, HELD_OUT = tiny.texts(7), tiny.texts(11, seed=1)


@dataclass
class Kit:
    """Seven rows make one update: on 3 ranks, two rounds of a row each, and then one row and two fillers."""

    models: Path
    output: Path
    streamed: bool
    settings: dict = field(default_factory=dict)
    texts: Sequence[str] = tuple(TEXTS)
    loading: dict = field(default_factory=dict)  # for from_pretrained
    fold: bool = True
    max_tokens: int | None = None

    def args(self, kind, **settings):
        sizes = (1, 3, 1) if self.streamed else (7, 1, 11)
        names = "per_device_train_batch_size", "gradient_accumulation_steps", "per_device_eval_batch_size"
        settings = {"num_train_epochs": 2, **dict(zip(names, sizes, strict=True)), **settings, **self.settings}
        args = tiny.arguments(kind, self.output, **settings)
        return raysplit.prepare_arguments(args, max_tokens=self.max_tokens) if self.streamed else args

    def data(self, rows, **keywords):
        if not self.streamed:
            return datasets.Dataset.from_list(rows)
        return raysplit.as_dataset(my_part(rows), num_rows=len(rows), timeout=60, **keywords)

    def sets(self, make_row):
        train, held_out = ([make_row(text) for text in texts] for texts in (self.texts, HELD_OUT))
        return {"train_dataset": self.data(train), "eval_dataset": self.data(held_out)}

    def path(self, name):
        return str(self.models / name)

    def ready(self, trainer, **keywords):
        return raysplit.prepare_trainer(trainer, fold=self.fold, timeout=60, **keywords) if self.streamed else trainer


def encode(text):
    return [4 + byte for byte in text.encode()]


def causal(kit, kind=hf.Trainer, name="llama", **settings):
    args = kit.args(hf.TrainingArguments, include_num_input_tokens_seen="non_padding", **settings)
    model = hf.AutoModelForCausalLM.from_pretrained(kit.path(name), **kit.loading)
    collator = hf.DataCollatorForLanguageModeling(tiny.tokenizer(), mlm=False)
    sets = kit.sets(lambda text: {"input_ids": encode(text), "text": text})
    return kit.ready(kind(model, args, collator, **sets))


def accuracy(outputs):
    return {"accuracy": (outputs.predictions.argmax(-1) == outputs.label_ids).mean(), "rows": len(outputs.label_ids)}


def classifier(kit, **keywords):
    args = kit.args(hf.TrainingArguments)
    model = hf.AutoModelForSequenceClassification.from_pretrained(kit.path("bert"))
    sets = kit.sets(lambda text: {"input_ids": encode(text), "label": len(text) % 3})
    collator = hf.DataCollatorWithPadding(tiny.tokenizer())
    return kit.ready(hf.Trainer(model, args, collator, **sets, **{"compute_metrics": accuracy, **keywords}))


def seq2seq(kit):
    def generated(outputs):
        return {"rows": len(outputs.predictions), "tokens": int(outputs.predictions.clip(min=0).sum())}

    args = kit.args(hf.Seq2SeqTrainingArguments, predict_with_generate=True, generation_max_length=5)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(kit.path("t5"))
    sets = kit.sets(lambda text: {"input_ids": encode(text), "labels": encode(text[::-2])})
    collator = hf.DataCollatorForSeq2Seq(tiny.tokenizer(), model)
    return kit.ready(hf.Seq2SeqTrainer(model, args, collator, **sets, compute_metrics=generated))


class OwnLoss(hf.Trainer):
    """As people write it: a plain mean, which takes no notice of `num_items_in_batch`."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = torch.nn.functional.cross_entropy(outputs.logits[:, :-1].transpose(1, 2) * 2, labels[:, 1:])
        return (loss, outputs) if return_outputs else loss


def masked(kit, keep, kind=hf.Trainer):
    """Only the rows that `keep` accepts have labels."""

    def row(text):
        return {"input_ids": encode(text), "labels": encode(text) if keep(text) else [-100] * len(text)}

    args = kit.args(hf.TrainingArguments)
    model = hf.AutoModelForCausalLM.from_pretrained(kit.path("llama"))
    return kit.ready(kind(model, args, hf.DataCollatorForSeq2Seq(tiny.tokenizer()), **kit.sets(row)))


def sft(kit, row=lambda text: {"text": text}, trainer=(), **settings):
    args = kit.args(trl.SFTConfig, model_init_kwargs=kit.loading, **settings)
    return kit.ready(trl.SFTTrainer(kit.path("llama"), args=args, **kit.sets(row), **dict(trainer)))


def chat(text):
    return {"messages": [{"role": "user", "content": text[::2]}, {"role": "assistant", "content": text}]}


def lora(kit):
    import peft

    args = kit.args(trl.SFTConfig)
    model = hf.AutoModelForCausalLM.from_pretrained(kit.path("llama"))
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))
    return kit.ready(trl.SFTTrainer(model, args=args, **kit.sets(lambda text: {"text": text})))


def pair(text):
    return {"prompt": text[:2], "chosen": text, "rejected": text[::-2]}


def dpo(kit):
    return kit.ready(trl.DPOTrainer(kit.path("llama"), args=kit.args(trl.DPOConfig), **kit.sets(pair)))


def reward(kit):
    return kit.ready(trl.RewardTrainer(kit.path("reward"), args=kit.args(trl.RewardConfig), **kit.sets(pair)))


def packed(kit, strategy="bfd", max_length=48):
    """The reference packs with TRL. Its update holds the same documents, in other packs."""
    return sft(kit, packing=True, packing_strategy=strategy, max_length=max_length)


RECIPES = {
    "causal": causal,
    "gpt2": lambda kit: causal(kit, name="gpt2"),
    "classifier": classifier,
    "seq2seq": seq2seq,
    "own_loss": lambda kit: causal(kit, OwnLoss),
    "one_row_unmasked": lambda kit: masked(kit, lambda text: len(text) == 40),
    "one_row_unmasked_own_loss": lambda kit: masked(kit, lambda text: len(text) == 40, OwnLoss),
    "sft": sft,
    "sft_truncated": lambda kit: sft(kit, max_length=16),
    "sft_formatting": lambda kit: sft(kit, lambda text: {"q": text}, {"formatting_func": lambda row: f"<{row['q']}>"}),
    "sft_completion": lambda kit: sft(kit, lambda text: {"prompt": text[::3], "completion": text}),
    "sft_chat": lambda kit: sft(kit, chat),
    "sft_assistant_only": lambda kit: sft(kit, chat, assistant_only_loss=True),
    "sft_packed": packed,
    "sft_packed_truncated": lambda kit: packed(kit, "bfd", 32),
    "sft_packed_split": lambda kit: packed(kit, "bfd_split", 32),
    "lora": lora,
    "dpo": dpo,
    "reward": reward,
}


def outcome(trainer):
    before = tiny.weights(trainer.model)
    output = trainer.train()
    after = tiny.weights(trainer.model)
    updates = [entry for entry in trainer.state.log_history if "loss" in entry]
    return {
        "weights": after,
        "moved": tiny.distance(before, after),
        "updates": updates,
        "train": output.metrics,
        "eval": trainer.evaluate(),
    }
