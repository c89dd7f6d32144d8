"""What a stream does to its rows between reading and packing them."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa

from raysplit.core import columns, convert
from raysplit.core.columns import EMPTY
from raysplit.core.errors import InputError
from raysplit.core.stats import Stats

HELD_BY_ANOTHER = (
    "The state holds rows that were waiting for a batched map or filter, and this data set has no such call in that "
    "place. Change the calls back, or resume from the end of an epoch."
)


class Transform:
    """Turns rows into any number of others. It may hold some back until more have come."""

    chunk_rows = 128  # a tokenizer holds the GIL while it converts its output: for 30 ms of a step with 1,024 rows
    holding = 0  # rows
    takes_records = False  # it reads rows as `read_files` sends them, and need not be given their columns

    def start(self, held: pa.Table) -> "Transform":
        """The transform for one epoch. `held` is what `held()` gave before a resume."""
        if held.num_rows:
            raise InputError(HELD_BY_ANOTHER)
        return self

    def apply(self, rows: pa.Table, stats: Stats) -> pa.Table:
        raise NotImplementedError

    def version_1_rows(self, rows: pa.Table) -> pa.Table | None:
        """What a ledger of state version 1 recorded for these rows, if it was not the rows themselves."""
        return None

    def flush(self, stats: Stats) -> pa.Table:
        """No more rows will come."""
        return EMPTY

    def held(self) -> pa.Table:
        return EMPTY


class ColumnTransform(Transform):
    """The `transform` of `iter_torch_batches`, which takes and gives dicts of columns."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        if not callable(function):
            raise InputError(f"transform must be callable, not {function!r}.")
        self._function = function

    def apply(self, rows: pa.Table, stats: Stats) -> pa.Table:
        return convert.to_table(self._function(convert.to_columns(columns.visible(rows))))
