"""How long a row will be in a trainer's batch, and which way of balancing its settings ask for."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns
from raysplit.arrow.convert import Row
from raysplit.arrow.tokens import column_lengths, token_counts
from raysplit.errors import InputError
from raysplit.plan.balance import CostModel
from raysplit.stream.options import Balance
from raysplit.zero.config import hidden_size

STRATEGIES: dict[str, Balance] = {"batch_rebalance": "update", "group_by_length": "window"}
_PAIR = ("chosen_ids", "rejected_ids")


@dataclass(frozen=True)
class RowLengths:
    column: str  # `length_column_name`, which comes first if the rows have it
    main_input: str
    most: int | None  # DPO's collator cuts rows to this

    @staticmethod
    def of(trainer: Any) -> "RowLengths":
        names = getattr(trainer.processing_class, "model_input_names", None) or ["input_ids"]
        return RowLengths(trainer.args.length_column_name, names[0], getattr(trainer.data_collator, "max_length", None))

    def are_in(self, names: Container[str]) -> bool:
        return self.column in names or self.main_input in names or all(name in names for name in _PAIR)

    def fit(self, row: Row) -> bool:
        """Whether this row has tokens or a length, and not, say, a picture under its model's main input."""
        if self.column in row:
            return type(row[self.column]) is int
        return self.are_in(row) and all(isinstance(row.get(name, []), list) for name in (self.main_input, *_PAIR))

    def __call__(self, table: pa.Table) -> np.ndarray:
        names = table.column_names
        if not self.are_in(names):
            raise InputError(
                f"Rows are balanced or mixed by their lengths, and these have neither {self.main_input!r} nor "
                f"{self.column!r}. Add a column of lengths in a map, and name it with length_column_name."
            )
        if self.column in names:
            return column_lengths(self.column, table)
        if not all(name in names for name in _PAIR):
            return column_lengths(self.main_input, table)
        # Both of a pair's rows are padded to the batch's longest.
        lengths = np.maximum(*(column_lengths(name, table) for name in _PAIR))
        return (lengths + (column_lengths("prompt_ids", table) if "prompt_ids" in names else 0)).clip(max=self.most)

    def tokens(self, table: pa.Table) -> np.ndarray:
        """A pair counts by its longer side, with its prompt."""
        is_pair = all(name in table.column_names for name in _PAIR)
        return self(columns.without(table, [self.column])) if is_pair else token_counts(table)


def cost_model(trainer: Any) -> CostModel:
    return CostModel(hidden_size(trainer.model))
