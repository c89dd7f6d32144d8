"""What a stream does to its rows between reading and placing them."""

import secrets
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, convert
from raysplit.arrow.columns import EMPTY
from raysplit.errors import InputError
from raysplit.plan.items import ITEM, LOOSE, NO_ITEMS, ROW, joined
from raysplit.stream.stats import Stats

HELD_BY_ANOTHER = (
    "The state holds rows that were waiting for a batched map or filter, and this data set has no such call in that "
    "place. Change the calls back, or resume from the end of an epoch."
)


class Made(NamedTuple):
    table: pa.Table
    items: np.ndarray  # one for each row. A row that is known to come from one other keeps that one's item
    spent: np.ndarray = NO_ITEMS  # rows that were left out, or that went into something opaque


class Transform:
    """Turns rows into any number of others. It may hold some back until more have come."""

    batch_rows = 0  # how many rows it needs at a time, if that matters to it
    is_row_wise = False  # it is sure to take each row by itself
    holding = 0  # rows
    takes_records = False  # it reads rows as `read_files` sends them, and need not be given their columns

    def start(self, held: pa.Table, of_pass: int, begun: Container[int]) -> "Transform":
        """The transform for one pass. Before a resume `held()` gave `held`, and the rows with the `begun` keys were
        trained in part.
        """
        if held.num_rows:
            raise InputError(HELD_BY_ANOTHER)
        return self

    def apply(self, rows: pa.Table, items: np.ndarray, stats: Stats, flush: bool) -> Made:
        """What is made of these rows. With `flush` nothing is held back, and `rows` may be none."""
        raise NotImplementedError

    def version_1_rows(self, rows: pa.Table) -> pa.Table | None:
        """What a ledger of state version 1 recorded for these rows, if it was not the rows themselves."""
        return None

    def held(self) -> pa.Table:
        """The rows that it holds back and that cannot be read again."""
        return EMPTY


class ColumnTransform(Transform):
    """The `transform` of `iter_torch_batches`, which takes and gives dicts of columns. It is opaque."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        if not callable(function):
            raise InputError(f"transform must be callable, not {function!r}.")
        self._function = function

    def apply(self, rows: pa.Table, items: np.ndarray, stats: Stats, flush: bool) -> Made:
        table = convert.to_table(self._function(convert.to_columns(columns.visible(rows)))) if len(rows) else EMPTY
        return Made(table, products_of(items, table.num_rows), items)


def products_of(items: np.ndarray, count: int) -> np.ndarray:
    """The items of `count` rows that were made of these in an unknown way. They are spread over the same places."""
    products = np.zeros(count, ITEM)
    if count == len(items):
        products["pass"], products["place"] = items["pass"], items["place"]
    elif count:
        start = items["place"].min() - ROW
        products["pass"] = items["pass"].max()
        products["place"] = start + -(-np.arange(1, count + 1) * (items["place"].max() - start) // count)
    return loosened(products)


def loosened(items: np.ndarray) -> np.ndarray:
    """The items as rows that a state must hold. Their keys only tell them apart."""
    items = joined([items])
    items["flags"] |= LOOSE
    items["key"] = secrets.randbits(62) + np.arange(len(items))
    return items
