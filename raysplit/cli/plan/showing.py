"""`plan --show`: rows as the model will see them."""

import itertools
from typing import Any

import numpy as np

from raysplit.arrow import columns, convert
from raysplit.arrow.canonical import canonical
from raysplit.arrow.convert import Row
from raysplit.arrow.tokens import IGNORE_INDEX
from raysplit.cli.data.corpus import Corpus
from raysplit.files.rows import places_of
from raysplit.hf.data.recipe import Recipe
from raysplit.hf.data.replay import RecipeTransform
from raysplit.plan.items import ITEM
from raysplit.stream.stats import Stats

TOKEN_COLUMNS = ("input_ids", "labels", "prompt_ids", "chosen_ids", "rejected_ids")


def first_rows(corpus: Corpus, recipe: Recipe, tokenizer: Any, count: int) -> list[dict[str, Any]]:
    """The first rows of the files, each cut into spans of text that have loss or have none."""
    shown: list[dict[str, Any]] = []
    limit = recipe.packing.max_length if recipe.packing and recipe.packing.overflow == "truncate" else None
    transform = RecipeTransform(recipe, TOKEN_COLUMNS)
    for table in corpus.files.from_the_start() if count else ():
        for start in range(0, table.num_rows, count):
            rows = canonical(table.slice(start, count))
            made = transform.apply(rows, np.zeros(len(rows), ITEM), Stats(), flush=True).table
            for row, place in zip(convert.to_rows(columns.visible(made)), places_of(made), strict=True):
                sides = sequences(row)
                for tokens, side in zip(sides, [""] if len(sides) == 1 else [" (chosen)", " (rejected)"], strict=True):
                    spans = _spans(tokens[:limit], tokenizer)
                    shown.append({"place": f"{place}{side}", "tokens": len(tokens[:limit]), "spans": spans})
                if len(shown) == count * len(sides):
                    return shown
    return shown


def sequences(row: Row) -> list[list[tuple[int, bool]]]:
    """What the model reads of a row, as tokens and whether each has loss. A preference pair gives two."""
    if "chosen_ids" not in row:
        return [[(token, label != IGNORE_INDEX) for token, label in zip(row["input_ids"], row["labels"], strict=True)]]
    prompt = [(token, False) for token in row.get("prompt_ids", ())]
    return [prompt + [(token, True) for token in row[name]] for name in ("chosen_ids", "rejected_ids")]


def _spans(tokens: list[tuple[int, bool]], tokenizer: Any) -> list[dict[str, Any]]:
    runs = itertools.groupby(tokens, lambda token: token[1])
    return [{"text": tokenizer.decode([token for token, _ in run]), "loss": has_loss} for has_loss, run in runs]
