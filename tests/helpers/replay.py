"""Noting which rows each update of a streamed run held, and giving the stock trainer the same ones."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch

from tests.helpers.trainers import RECIPES, outcome

EPOCHS = 2
# The rate must not depend on an estimate of the steps.
SETTINGS = {"lr_scheduler_type": "constant", "learning_rate": 0.05}


def documents(row):
    """A row, or each document of a pack as a pack of its own."""
    if "seq_lengths" not in row:
        return [row]
    edges = pairwise(np.cumsum([0, *row["seq_lengths"]]).tolist())
    return [
        {"input_ids": row["input_ids"][a:b], "labels": row["labels"][a:b], "seq_lengths": [b - a]} for a, b in edges
    ]


def key(row):
    return tuple(tuple(row[name]) for name in sorted(row) if name.endswith("_ids"))


def recorded(name, kit):
    """The outcome on one rank, with the documents that its collator was given at each step."""
    trainer = RECIPES[name](replace(kit, settings={**SETTINGS, **kit.settings}))
    collate, steps, updates = trainer.data_collator, [], []

    def noting(rows):
        if trainer.is_in_train:
            steps.append([key(each) for row in rows for each in documents(row)])
        return collate(rows)

    def note_the_update(*_):
        if torch.is_grad_enabled():
            updates.append((int(trainer.state.epoch or 0), trainer.state.global_step))

    trainer.data_collator = noting
    trainer.model.register_forward_pre_hook(note_the_update)
    result = outcome(trainer)
    return {**result, "steps": steps[-len(updates) :], "updates_of_steps": updates}  # trials come before those


def updates_of(by_rank):
    """For each epoch, the documents of each update. A filler repeats one that has been seen."""
    steps = list(zip(by_rank[0]["updates_of_steps"], *(each["steps"] for each in by_rank), strict=True))
    for epoch in range(EPOCHS):
        first_seen = {}
        for (of_epoch, update), *batches in steps:
            for document in sum(batches, []) * (of_epoch == epoch):
                first_seen.setdefault(document, update)
        yield [[each for each, at in first_seen.items() if at == update] for update in sorted({*first_seen.values()})]


def in_one_process(name, alone, by_rank):
    trainer = RECIPES[name](replace(alone, settings={**SETTINGS, "num_train_epochs": 1}))
    prepared = trainer._remove_unused_columns(trainer.train_dataset)
    rows = {key(each): each for row in prepared for each in documents(row)}
    batches = []
    for epoch in updates_of(by_rank):
        assert sorted(sum(epoch, [])) == sorted(rows)
        batches += [trainer.data_collator([rows[each] for each in update]) for update in epoch]
    trainer.get_train_dataloader = lambda: batches
    return outcome(trainer)
