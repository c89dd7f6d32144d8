"""A shard of a corpus as TRL's examples."""

from dataclasses import replace
from typing import Any

from raysplit.arrow.convert import Row
from raysplit.cli.data.corpus import Examples
from raysplit.dist.comm import DEFAULT_TIMEOUT_S
from raysplit.hf.data.dataset import StreamDataset
from raysplit.hf.data.source import PeekedShard


class Counted:
    """The data set of a shard's examples, and a count of its rows with no text."""

    def __init__(self, examples: Examples, shard: Any, timeout: float = DEFAULT_TIMEOUT_S) -> None:
        source = PeekedShard(shard, None, None, timeout)
        recipe = examples.recipe(source.head)
        self._examples, self.empty = examples, 0
        counting = replace(recipe.calls[0], keywords={"function": self._of_row})
        self.dataset = StreamDataset(source, replace(recipe, calls=(counting,)))

    def _of_row(self, row: Row) -> Row | None:
        example = self._examples.of_row(row)
        self.empty += example is None
        return example
