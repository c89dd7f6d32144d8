"""Transforms, which turn the rows that are read into those that are trained.

A row that comes out is *traced* if it is known which one row it was made of. A resume can then read that row and
transform it again. An *untraced* row cannot be made again, so a state has to hold its content.
"""

import secrets
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, convert
from raysplit.arrow.columns import EMPTY
from raysplit.errors import InputError, JobError, missing_column
from raysplit.files import following
from raysplit.plan.items import ITEM, NO_ITEMS, ROW, UNTRACED, joined
from raysplit.record.notes import BAD, DROPPED, EMPTY_TEXT, EXCLUDED, Note, reason_and_trace, sift
from raysplit.record.origins import Origin, glimpse, origins_of
from raysplit.stream.stats import Stats
from raysplit.turns import users_code

T = TypeVar("T")

_PASS, _PLACE = map(list(ITEM.fields or ()).index, ("pass", "place"))
HELD_BY_ANOTHER = (
    "The state holds rows that were waiting for a batched map or filter, and this data set has no such call in that "
    "place. Change the calls back, or resume from the end of an epoch."
)


class Made(NamedTuple):
    """Rows on their way through a transform, and what has been left behind on that way."""

    table: pa.Table
    items: np.ndarray  # one for each row. A row that is known to come from one other keeps that one's item
    spent: np.ndarray = NO_ITEMS  # rows that were left out, or that went into something opaque
    notes: Sequence[Note] = ()

    def without(self, why: Mapping[int, Any]) -> "Made":
        """Leaves out the rows at these indices. Each has an error, or the kind and the reason of its note."""
        if not why:
            return self
        is_gone = np.isin(np.arange(len(self.items)), list(why))
        gone_rows = self.table.filter(is_gone)
        gone_items = self.items.compress(is_gone)
        gone = zip(origins_of(gone_rows), gone_items.tolist(), sorted(why), strict=True)
        notes = [
            note_on(origin, item, why[index], partial(_values, gone_rows, number))
            for number, (origin, item, index) in enumerate(gone)
        ]
        return Made(
            table=self.table.filter(~is_gone),
            items=self.items.compress(~is_gone),
            spent=joined([self.spent, gone_items]),
            notes=[*self.notes, *notes],
        )

    def sifted(self, function: Callable[[pa.Table], T]) -> tuple[T | None, "Made"]:
        """What `function` gives for the rows that it can take, if any, and those rows. The others are bad."""

        def attempt(rows: Sequence[int]) -> T:
            return function(self.table if len(rows) == len(self.table) else self.table.take(list(rows)))

        result, failures = sift(len(self.table), attempt)
        return result, self.without(failures)

    def then(self, later: "Made") -> "Made":
        """`later`, which was made of these rows, with all that has been left out on the way."""
        if not self.notes and not len(self.spent):
            return later
        return later._replace(spent=joined([self.spent, later.spent]), notes=[*self.notes, *later.notes])


def note_on(origin: Origin, item: Sequence[int], why: Any, values: Callable[[], Any]) -> Note:
    """`why` is an error, or a kind and a reason. `values` gives the row."""
    if isinstance(why, Exception):
        kind = BAD
        reason, trace = reason_and_trace(why)
    else:
        kind, reason = why
        trace = ""
    is_named = origin.has_name or kind in (DROPPED, EXCLUDED, EMPTY_TEXT)
    return Note(kind, reason, origin, item[_PASS], item[_PLACE], "" if is_named else glimpse(values()), trace)


def _values(table: pa.Table, index: int) -> Any:
    return convert.to_rows(columns.visible(table.slice(index, 1)))[0]


class Transform:
    """Turns rows into any number of others. It may hold some back until more have come."""

    batch_rows = 0  # how many rows it needs at a time, if that matters to it
    is_row_wise = False  # it is sure to take each row by itself
    holding = 0  # rows
    filters = ""  # a hash of the user's own functions that decide which rows it drops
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

    def close(self) -> None:
        """Frees what it has started. It may yet be started again."""

    def held(self) -> pa.Table:
        """The rows that it holds back and that cannot be read again."""
        return EMPTY


class ColumnTransform(Transform):
    """The `transform` of `iter_torch_batches`, which takes and gives dicts of columns. Its rows are untraced."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        if not callable(function):
            raise InputError(f"transform must be callable, not {function!r}.")
        self._function = function
        self._has_changed_the_count = False

    def start(self, held: pa.Table, of_pass: int, begun: Container[int]) -> Transform:
        super().start(held, of_pass, begun)
        return ColumnTransform(self._function)  # each source's rows are checked by themselves

    def apply(self, rows: pa.Table, items: np.ndarray, stats: Stats, flush: bool) -> Made:
        if not len(rows):
            return Made(EMPTY, items)
        result, good = Made(rows, items).sifted(self._called)
        table = convert.to_table(result) if len(good.items) else EMPTY
        if len(table) != len(good.items):
            self._has_changed_the_count = True
        elif len(table) and (sources := self._source_rows(good.table, table)) is not None:
            table = columns.with_origins_of(table, sources)
        return good.then(Made(table, products_of(good.items, len(table)), good.items))

    def _source_rows(self, given: pa.Table, made: pa.Table) -> pa.Table | None:
        """Returns the rows of `given` in the order of those that were made of them. None if that cannot be told."""
        if set(given.column_names).isdisjoint(columns.ORIGIN):
            return None

        def again(rows: pa.Table) -> pa.Table:
            return convert.to_table(self._called(rows))

        # One that has changed the count may carry rows over from call to call, and so must get no extra ones.
        call = following.Called(columns.visible(given), made)
        trial = following.gives_the_same_backwards  # a resume does not depend on it, and a GPU may be waiting
        order = following.rows_behind([call], None if self._has_changed_the_count else again, trial)
        return None if order is None else columns.select(given, order)

    def _called(self, rows: pa.Table) -> Any:
        given = convert.to_columns(columns.visible(rows))
        names = list(given)
        try:
            with users_code:
                return self._function(given)
        except KeyError as error:
            # Only a look-up in the columns themselves fails for no rows as well.
            if error.args and error.args[0] not in names and self._fails_on_nothing(rows, error):
                raise JobError(str(missing_column(error.args[0], names, "Correct it in `transform`."))) from error
            raise

    def _fails_on_nothing(self, rows: pa.Table, error: KeyError) -> bool:
        try:
            with users_code:
                self._function({name: np.zeros(0, object) for name in columns.visible(rows).column_names})
        except Exception as other:
            return isinstance(other, KeyError) and other.args == error.args
        return False


def products_of(items: np.ndarray, count: int) -> np.ndarray:
    """The items of `count` rows that were made of these in an unknown way. They are spread over the same places."""
    products = np.zeros(count, ITEM)
    if count == len(items):
        products["pass"] = items["pass"]
        products["place"] = items["place"]
    elif count:
        start = items["place"].min() - ROW
        products["pass"] = items["pass"].max()
        products["place"] = start + -(-np.arange(1, count + 1) * (items["place"].max() - start) // count)
    return as_untraced(products)


def as_untraced(items: np.ndarray) -> np.ndarray:
    """The items as rows that a state must hold. Their keys only tell them apart."""
    items = joined([items])
    items["flags"] |= UNTRACED
    items["key"] = secrets.randbits(62) + np.arange(len(items))
    return items
