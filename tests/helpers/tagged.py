"""A real `Trainer` on rows whose tokens say which row they are."""

from typing import NamedTuple

import torch
import transformers as hf

import raysplit

SIZES = {"vocab_size": 1024, "hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}


class Trained(NamedTuple):
    tags: dict  # by update: those of the rows that this rank's model saw
    rates: dict  # by update
    trainer: hf.Trainer


def tagged_rows(tags):
    return [{"input_ids": [tag, tag]} for tag in tags]


def collate(rows):
    ids = torch.tensor([[row["input_ids"][0]] * 2 for row in rows])
    return {"input_ids": ids, "labels": ids}


def train_tagged(data, output, resume=None, stop=None, global_batch_size=None, **settings):
    """`stop` is the update after which the run saves and stops."""
    tags, rates = {}, {}

    class Stopping(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == stop:
                control.should_save = control.should_training_stop = True

    class Noting(hf.Trainer):
        def compute_loss(self, model, inputs, *arguments, **keywords):
            update = self.state.global_step + 1
            tags.setdefault(update, []).extend(inputs["input_ids"][:, 0].tolist())
            rates[update] = self.optimizer.param_groups[0]["lr"]
            ids = inputs["input_ids"]
            return super().compute_loss(model, {"input_ids": ids, "labels": ids}, *arguments, **keywords)

    usual = {
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
        "logging_strategy": "no",
        "save_strategy": "no",
    }
    usual |= {"num_train_epochs": 1, "per_device_train_batch_size": 4, "learning_rate": 1e-3}
    args = raysplit.prepare_arguments(hf.TrainingArguments(str(output), **usual | settings), global_batch_size)
    torch.manual_seed(0)
    trainer = Noting(hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)), args, collate, data, callbacks=[Stopping()])
    trainer.remove_callback(hf.PrinterCallback)
    raysplit.prepare_trainer(trainer, timeout=60).train(resume if resume in (None, True, False) else str(resume))
    return Trained(tags, rates, trainer)
