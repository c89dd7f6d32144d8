"""`plan --show`: rows as the model will see them."""

import itertools
from typing import Any

from raysplit.cli.data.corpus import Corpus
from raysplit.core.canonical import canonical
from raysplit.core.packing import IGNORE_INDEX
from raysplit.hf.recipe import Recipe


def first_rows(corpus: Corpus, recipe: Recipe, tokenizer: Any, count: int) -> list[dict[str, Any]]:
    """In the order of the files. Each row is cut into spans of text that have loss or have none."""
    shown: list[dict[str, Any]] = []
    limit = recipe.packing.max_length if recipe.packing and recipe.packing.overflow == "truncate" else None
    for table in corpus.files.in_file_order() if count else ():
        for start in range(0, table.num_rows, count):
            rows = recipe.rows(canonical(table.slice(start, count)))
            for call in recipe.calls:
                rows = call.apply(rows) if call.method != "select_columns" else rows
            for row, place in rows:
                tokens = list(zip(row["input_ids"], row["labels"], strict=True))[:limit]
                shown.append({"place": str(place), "tokens": len(tokens), "spans": _spans(tokens, tokenizer)})
            if len(shown) >= count:
                return shown[:count]
    return shown


def _spans(tokens: list[tuple[int, int]], tokenizer: Any) -> list[dict[str, Any]]:
    runs = itertools.groupby(tokens, lambda token: token[1] != IGNORE_INDEX)
    return [{"text": tokenizer.decode([token for token, _ in run]), "loss": has_loss} for has_loss, run in runs]
