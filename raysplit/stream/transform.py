"""What a stream does to its rows between reading and placing them."""

import secrets
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, convert
from raysplit.arrow.columns import EMPTY
from raysplit.arrow.fingerprint import fingerprints
from raysplit.errors import InputError, JobError, missing_column
from raysplit.plan.items import ITEM, LOOSE, NO_ITEMS, ROW, joined
from raysplit.record.notes import BAD, DROPPED, EMPTY_TEXT, EXCLUDED, Note, reason_and_trace, sift
from raysplit.record.origins import Origin, glimpse, origins_of
from raysplit.stream.row_order import OrderCheck, order_by_a_shared_column
from raysplit.stream.stats import Stats
from raysplit.turns import users_code

T = TypeVar("T")

_PASS, _PLACE = map(list(ITEM.fields or ()).index, ("pass", "place"))
HELD_BY_ANOTHER = (
    "The state holds rows that were waiting for a batched map or filter, and this data set has no such call in that "
    "place. Change the calls back, or resume from the end of an epoch."
)


class Made(NamedTuple):
    table: pa.Table
    items: np.ndarray  # one for each row. A row that is known to come from one other keeps that one's item
    spent: np.ndarray = NO_ITEMS  # rows that were left out, or that went into something opaque
    notes: Sequence[Note] = ()

    def without(self, why: Mapping[int, Any]) -> "Made":
        """Leaves out the rows at these indices. Each has an error, or the kind and the reason of its note."""
        if not why:
            return self
        is_gone = np.isin(np.arange(len(self.items)), list(why))
        table, gone = self.table.filter(is_gone), self.items.compress(is_gone)
        notes = [
            note_on(origin, item, why[index], partial(_values, table, n))
            for n, (index, origin, item) in enumerate(zip(sorted(why), origins_of(table), gone.tolist(), strict=True))
        ]
        left = self.table.filter(~is_gone), self.items.compress(~is_gone)
        return Made(*left, joined([self.spent, gone]), [*self.notes, *notes])

    def sifted(self, function: Callable[[pa.Table], T]) -> tuple[T | None, "Made"]:
        """What `function` gives for the rows that it can take, if any, and those rows. The others are bad."""
        table = self.table
        result, failures = sift(
            len(table), lambda rows: function(table if len(rows) == len(table) else table.take(list(rows)))
        )
        return result, self.without(failures)

    def then(self, later: "Made") -> "Made":
        """`later`, which was made of these rows, with all that has been left out on the way."""
        if not self.notes and not len(self.spent):
            return later
        return later._replace(spent=joined([self.spent, later.spent]), notes=[*self.notes, *later.notes])


def note_on(origin: Origin, item: Sequence[int], why: Any, values: Callable[[], Any]) -> Note:
    """`why` is an error, or a kind and a reason. `values` gives the row."""
    kind, reason, trace = (BAD, *reason_and_trace(why)) if isinstance(why, Exception) else (*why, "")
    is_named = origin.has_name or kind in (DROPPED, EXCLUDED, EMPTY_TEXT)
    return Note(kind, reason, origin, item[_PASS], item[_PLACE], "" if is_named else glimpse(values()), trace)


def _values(table: pa.Table, index: int) -> Any:
    return convert.to_rows(columns.visible(table.slice(index, 1)))[0]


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

    def close(self) -> None:
        """Frees what it has started. It may yet be started again."""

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
        self._order_check = OrderCheck()
        self._has_changed_the_count = False

    def start(self, held: pa.Table, of_pass: int, begun: Container[int]) -> Transform:
        super().start(held, of_pass, begun)
        return ColumnTransform(self._function)  # each source's rows are checked by themselves

    def apply(self, rows: pa.Table, items: np.ndarray, stats: Stats, flush: bool) -> Made:
        result, good = Made(rows, items).sifted(self._called) if len(rows) else (None, Made(rows, items))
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
        if (order := order_by_a_shared_column(given, made)) is not None:
            return columns.select(given, order)
        if self._has_changed_the_count:  # it may carry rows over from call to call, and so must get no extra ones
            return None

        def is_the_same_alone(index: int) -> bool:
            alone = convert.to_table(self._called(given.slice(index, 1)))
            return np.array_equal(fingerprints(alone), fingerprints(made.slice(index, 1)))

        return given if self._order_check.holds(len(given), is_the_same_alone) else None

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
