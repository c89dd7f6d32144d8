"""Rows and functions for Ray Data pipelines after `read_files`. Ray's workers import this."""

import json
import os
from pathlib import Path

import numpy as np

ROWS = 1500


def row(n):
    arguments = {"city": "Oslo", "days": 2} if n % 2 else {"ratio": 2.0}
    call = {"name": "f", "arguments": arguments}
    return {"n": n, "text": f"row {n}", "quality": (0, 0.5, 1)[n % 3], "amount": (2, 2.0)[n % 2], "call": call}


def is_good(row):
    return row.get("quality", 0) > 0


def clean(row):
    return {**row, "text": row["text"].upper()}


def tokens_of(text):
    n = int(text.split()[1])
    return [n + 1] * (1 + n % 5)


def tokenise(batch):
    """Returns only new columns."""
    return {"input_ids": [tokens_of(text) for text in batch["text"]]}


def by_length(batch):
    return {"input_ids": sorted(tokenise(batch)["input_ids"], key=len)}


def in_pairs(batch):
    rows = tokenise(batch)["input_ids"]
    return {"input_ids": [sum(rows[start : start + 2], []) for start in range(0, len(rows), 2)]}


def twice(row):
    return [{"input_ids": [token]} for token in tokens_of(row["text"])[: row["n"] % 3]]


class Scaled:
    def __init__(self, factor):
        self._factor = factor

    def __call__(self, batch):
        return {"input_ids": np.asarray(batch["n"])[:, None] * self._factor + 1}


def noting(row, folder):
    with Path(folder, f"{os.getpid()}.seen").open("a") as file:
        print(json.dumps(row["n"]), file=file)
    return row
