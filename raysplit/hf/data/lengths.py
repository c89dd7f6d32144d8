"""How long a row will be in a trainer's batch, and which way of balancing its settings ask for."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raysplit.arrow.convert import Row
from raysplit.arrow.tokens import column_lengths, token_counts
from raysplit.errors import InputError
from raysplit.plan.balance import CostModel
from raysplit.stream.interface import Balance
from raysplit.zero.config import hidden_size

STRATEGIES: dict[str, Balance] = {"batch_rebalance": "update", "group_by_length": "window"}
_ANSWERS = ("chosen_ids", "rejected_ids", "completion_ids")
_OF_TRL = ("prompt_ids", *_ANSWERS)


@dataclass(frozen=True)
class RowLengths:
    column: str  # `length_column_name`, which comes first if the rows have it
    main_input: str
    most: int | None  # the collators of DPO and KTO cut rows to this

    @staticmethod
    def of(trainer: Any) -> "RowLengths":
        names = getattr(trainer.processing_class, "model_input_names", None) or ["input_ids"]
        return RowLengths(trainer.args.length_column_name, names[0], getattr(trainer.data_collator, "max_length", None))

    def are_in(self, names: Container[str]) -> bool:
        return any(name in names for name in (self.column, self.main_input, *_OF_TRL))

    def fit(self, row: Row) -> bool:
        """Whether this row has tokens or a length, and not, say, a picture under its model's main input."""
        if self.column in row:
            return type(row[self.column]) is int
        return self.are_in(row) and all(isinstance(row.get(name, []), list) for name in (self.main_input, *_OF_TRL))

    def __call__(self, table: pa.Table) -> np.ndarray:
        names = table.column_names
        if not self.are_in(names):
            raise InputError(
                f"Rows are balanced or mixed by their lengths, and these have neither {self.main_input!r} nor "
                f"{self.column!r}. Add a column of lengths in a map, and name it with length_column_name."
            )
        if self.column in names:
            return column_lengths(self.column, table)
        return self.tokens(table) if self._are_in_parts(names) else column_lengths(self.main_input, table)

    def _are_in_parts(self, names: Container[str]) -> bool:
        return "chosen_ids" in names or ("prompt_ids" in names and self.main_input not in names)

    def tokens(self, table: pa.Table) -> np.ndarray:
        """A pair counts by its longer side, to which both are padded."""
        if not self._are_in_parts(table.column_names):
            return token_counts(table)
        none = np.zeros(len(table), np.int64)
        prompt, *answers = (column_lengths(name, table) if name in table.column_names else none for name in _OF_TRL)
        return (prompt + np.max(answers, axis=0)).clip(max=self.most)


def cost_model(trainer: Any) -> CostModel:
    return CostModel(hidden_size(trainer.model))
