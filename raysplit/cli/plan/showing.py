"""`plan --show`: rows as the model will see them."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from raysplit.arrow import columns, convert
from raysplit.arrow.canonical import canonical
from raysplit.arrow.tokens import IGNORE_INDEX
from raysplit.cli.data.corpus import Corpus
from raysplit.files.rows import places_of
from raysplit.hf.data.recipe import Recipe
from raysplit.hf.data.replay import RecipeTransform
from raysplit.hf.trl.accounting import Cut, Side, sides_of
from raysplit.plan.items import ITEM
from raysplit.stream.stats import Stats

TOKEN_COLUMNS = ("input_ids", "labels", "prompt_ids", "chosen_ids", "rejected_ids", "completion_ids")


def first_rows(corpus: Corpus, recipe: Recipe, cut: Cut, tokenizer: Any, count: int) -> list[dict[str, Any]]:
    """The first rows of the files, each in spans of text that have loss or have none, with what is cut off."""
    shown: list[dict[str, Any]] = []
    transform = RecipeTransform(
        replace(recipe, calls=recipe.calls[: recipe.first_cut], keeps_rows_whole=False), TOKEN_COLUMNS, cut
    )
    if count:
        for table in corpus.files.from_the_start():
            for start in range(0, table.num_rows, count):
                rows = canonical(table.slice(start, count))
                made = transform.apply(rows, np.zeros(len(rows), ITEM), Stats(), flush=True).table
                for row, place in zip(convert.to_rows(columns.visible(made)), places_of(made), strict=True):
                    sides = sides_of(row)
                    for side, name in zip(
                        sides, [""] if len(sides) == 1 else [" (chosen)", " (rejected)"], strict=True
                    ):
                        kept = cut.kept(side)
                        shown.append(
                            {"place": f"{place}{name}", "tokens": len(kept.ids), "spans": _spans(kept, tokenizer)}
                        )
                        if lost := len(side.ids) - len(kept.ids):
                            shown[-1] |= {"cut_tokens": lost, "cut_at": "start" if cut.keeps_end else "end"}
                    if len(shown) == count * len(sides):
                        return shown
    return shown


def _spans(side: Side, tokenizer: Any) -> list[dict[str, Any]]:
    runs = itertools.groupby(zip(*side, strict=True), lambda token: token[1] != IGNORE_INDEX)
    return [{"text": tokenizer.decode([token for token, _ in run]), "loss": has_loss} for has_loss, run in runs]
