"""`eval_fraction`: which rows are held out."""

import json
from dataclasses import dataclass

from xxhash import xxh3_64_intdigest

from raysplit.arrow.convert import Row
from raysplit.cli.data.layout import with_plain_newlines
from raysplit.hf.trl.pairs import question_of


@dataclass(frozen=True)
class Split:
    """By a hash of the example, so that rows which differ only in a column that is not trained on stay together."""

    fraction: float
    by: str  # "prompt" keeps together all answers to one prompt that are to be compared; or "row"

    def holds_out(self, example: Row | None) -> bool:
        if not (example := with_plain_newlines(example)):
            return False
        by_prompt = self.by == "prompt" and ("chosen" in example or "label" in example)
        hashed = example if not by_prompt else question_of(example) if "chosen" in example else example["prompt"]
        return xxh3_64_intdigest(json.dumps(hashed, sort_keys=True, default=str).encode()) < self.fraction * 2**64
