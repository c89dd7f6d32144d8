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


# A catalogue of steps on rows with the columns `n` and `text`, which each of them also gives.


def of_lists(batch):
    return [int(each) for each in batch["n"]], [str(each) for each in batch["text"]]


def is_kept(row, every=3):
    return row["n"] % every > 0


def is_rare(row):
    return row["n"] % 10 == 0


def with_the_rare_key(row):
    return {"n": row["n"], "text": row["text"] + (row.get("rare") or "")}


def none_one_or_two(row):
    return [{"n": row["n"], "text": f"{row['text']}/{copy}"} for copy in range(row["n"] % 3)]


def fails_late(row):
    if row["n"] == 301:
        raise ZeroDivisionError("row 301")
    return row


def upper(batch):
    numbers, texts = of_lists(batch)
    return {"n": [n + 10_000 for n in numbers], "text": [text.upper() + "." for text in texts]}


def in_place(batch):
    batch["n"] += 20_000
    return {"n": batch["n"], "text": batch["text"]}


def joins_neighbours(batch):
    numbers, texts = of_lists(batch)
    return {"n": numbers[::2], "text": ["+".join(texts[start : start + 2]) for start in range(0, len(texts), 2)]}


def sorts(batch):
    rows = sorted(zip(*of_lists(batch), strict=True), key=lambda row: row[0] % 7)
    return {"n": [n + 30_000 for n, _ in rows], "text": [text + "!" for _, text in rows]}


def drops(batch):
    rows = [row for row in zip(*of_lists(batch), strict=True) if row[0] % 4]
    return {"n": np.array([n for n, _ in rows], int), "text": np.array([text for _, text in rows], object)}


def counts(batch):
    numbers, texts = of_lists(batch)
    return {"n": [n + 40_000 for n in numbers], "text": [f"{text} of {len(texts)}" for text in texts]}


def with_a_picture(row):
    return {**row, "picture": np.full((2, 3, 3), row["n"] % 251, np.uint8)}


class OnlyFirsts:
    """Keeps state: of the rows whose `n` differ only in the last bit, the first goes on."""

    def __init__(self):
        self._seen = set()

    def __call__(self, batch):
        rows = [
            row
            for row in zip(*of_lists(batch), strict=True)
            if not (row[0] // 2 in self._seen or self._seen.add(row[0] // 2))
        ]
        return {"n": np.array([n for n, _ in rows], int), "text": np.array([text for _, text in rows], object)}


class Counts:
    def __call__(self, batch):
        return counts(batch)


# By name: Ray's method, the function, and its batch size.
CATALOGUE = {
    "filter": ("filter", is_kept, None),
    "few": ("filter", is_rare, None),
    "rare key": ("map", with_the_rare_key, None),
    "flat_map": ("flat_map", none_one_or_two, None),
    "picture": ("map", with_a_picture, None),
    "upper": ("map_batches", upper, None),
    "in place": ("map_batches", in_place, 64),
    "join": ("map_batches", joins_neighbours, 33),
    "join a block": ("map_batches", joins_neighbours, None),
    "join many": ("map_batches", joins_neighbours, 301),
    "sort": ("map_batches", sorts, 50),
    "drop": ("map_batches", drops, 100),
    "count": ("map_batches", counts, 100),
    "state": ("map_batches", OnlyFirsts, 100),
    "counting class": ("map_batches", Counts, 64),
    "raise": ("map", fails_late, None),
}


def catalogue_rows(count, has_a_rare_key=True):
    return [{"n": n, "text": f"t{n}", **({"rare": "*"} if n == 2 and has_a_rare_key else {})} for n in range(count)]


def plain(row):
    """A row in a form that can be counted."""
    picture = row.get("picture")
    return int(row["n"]), str(row["text"]), None if picture is None else int(np.sum(picture))
