"""Seeing which rows a trainer's collator gets."""

import torch
import transformers as hf

import raysplit
from tests.helpers import tiny


class AnyRows(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x):
        return {"loss": super().forward(x).mean()}


def collated(data, folder, resume=None, **settings):
    """The rows of one epoch, in their order."""
    rows = []

    def collate(batch):
        rows.extend(batch)
        return {"x": torch.ones(1)}

    settings = {"remove_unused_columns": False, "num_train_epochs": 1, "lr_scheduler_type": "constant", **settings}
    settings.setdefault("train_sampling_strategy", "sequential")
    trainer = hf.Trainer(AnyRows(), tiny.arguments(hf.TrainingArguments, folder, **settings), collate, data)
    raysplit.prepare_trainer(trainer, watchdog=False).train(resume)
    return rows
