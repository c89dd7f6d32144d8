"""The one rule for which row of a batch each of a function's results was made of.

1. If a column whose values differ in every row comes back with each value once, it says so.
2. Otherwise such a column, or else an unchanged count, only suggests it. Some rows of each batch then go through the
   function again, backwards and without their neighbours, and must give the same results. No sort, join or count does.
3. If they do not, or if the function may not be called again, the results have no row.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, fingerprint
from raysplit.arrow.canonical import canonical
from raysplit.files import values

_ONE_IN = 32  # rows of a batch, that are tried
_MOST_TRIED = 8

Results = Callable[[np.ndarray], list[Any]]  # gives the results of the rows at these indices, in their order


class Called(NamedTuple):
    """One call of a function."""

    given: pa.Table
    made: pa.Table


class Suggestion(NamedTuple):
    rows: np.ndarray  # for each result of some calls, the index of a row among all that they were given
    in_doubt: list[range]  # the batches of which that is not certain


def rows_behind(calls: Sequence[Called], again: Callable[[pa.Table], pa.Table] | None) -> np.ndarray | None:
    """Returns the row that each result of these calls was made of, or None. `again` calls the function."""
    found = suggestion_of(calls)
    is_certain = found and (not found.in_doubt or (again and _is_borne_out(calls, *found, again)))
    return found.rows if found and is_certain else None


def suggestion_of(calls: Sequence[Called]) -> Suggestion | None:
    starts = columns.offsets_of([len(each.given) for each in calls]).tolist()
    rows = []
    in_doubt = []
    for start, call in zip(starts, calls, strict=False):
        suggested, is_certain = _suggested(call)
        if suggested is None:
            return None
        rows.append(start + suggested)
        if not is_certain:
            in_doubt.append(range(start, start + len(call.given)))
    return Suggestion(np.concatenate(rows), in_doubt)


def _suggested(call: Called) -> tuple[np.ndarray | None, bool]:
    """Returns the row that each result seems to come from, and whether that is certain."""
    given, made = call
    if len(given) == 1 or not len(made):
        return np.zeros(len(made), np.int64), len(given) == 1
    by_columns = _by_shared_columns(canonical(given), canonical(values.in_columns(made)))
    if not by_columns:
        return (np.arange(len(made)) if len(made) == len(given) else None), False
    if not all(np.array_equal(each, by_columns[0]) for each in by_columns):
        return None, False
    return by_columns[0], np.array_equal(np.sort(by_columns[0]), np.arange(len(given)))


def _by_shared_columns(given: pa.Table, made: pa.Table) -> list[np.ndarray]:
    """Returns what each column says that was passed on, and that differs in every given row."""
    found = []
    for name in set(given.column_names).intersection(made.column_names):
        try:
            before = fingerprint.codes(columns.whole(given[name]))
            after = fingerprint.codes(columns.whole(made[name]))
        except (pa.ArrowException, TypeError, ValueError):  # its values have no fingerprint
            continue
        distinct, rows = np.unique(before, return_index=True)
        if len(distinct) == len(given) and np.isin(after, distinct).all():
            found.append(rows[np.searchsorted(distinct, after)])
    return found


def _is_borne_out(
    calls: Sequence[Called], parents: np.ndarray, batches: list[range], again: Callable[[pa.Table], pa.Table]
) -> bool:
    given = pa.concat_tables([each.given for each in calls])
    made = values.joined([each.made for each in calls])

    def as_made(rows: np.ndarray) -> list[Any]:
        indices = np.concatenate([np.flatnonzero(parents == row) for row in rows])
        return values.in_rows(made.take(indices)) if len(indices) else []

    return gives_the_same_backwards(batches, as_made, lambda rows: values.in_rows(again(given.take(rows))))


def gives_the_same_backwards(batches: Sequence[range], as_made: Results, again: Results) -> bool:
    """The trial. It takes each batch's first and last rows and a few between, and no call is larger than a batch."""
    largest = max(map(len, batches))
    count = min(largest, _MOST_TRIED, max(2, largest // _ONE_IN * 2))
    tried = [np.unique(np.linspace(each.start, each.stop - 1, count).astype(int)) for each in batches]
    at_once = largest // count
    trials = [np.concatenate(tried[start : start + at_once])[::-1] for start in range(0, len(tried), at_once)]
    if len(trials) == len(batches):  # a function that reverses its batch would pass each of these
        trials.append(tried[0][:1])
    return _passes(trials, as_made, again)


def gives_the_same_apart(count: int, as_made: Results, again: Results) -> bool:
    """Tries every row of a batch, away from its neighbours. A drop and a split may cancel out between sampled rows."""
    rows = np.arange(count)
    return _passes([rows[::2], rows[1::2]], as_made, again)


def _passes(trials: Sequence[np.ndarray], as_made: Results, again: Results) -> bool:
    for rows in trials:
        try:
            found = again(rows)
        except Exception:  # it cannot take these rows by themselves
            return False
        if not _are_equal(_plain(found), _plain(as_made(rows))):
            return False
    return True


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if hasattr(value, "tolist"):
        return value.tolist() if getattr(value, "dtype", None) != np.dtype(object) else _plain(list(value))
    is_nested = isinstance(value, list | tuple) and not all(map(np.isscalar, itertools.islice(value, 1)))
    return list(map(_plain, value)) if is_nested else value


def _are_equal(one: Any, other: Any) -> bool:
    return one == other or repr(one) == repr(other)  # NaN equals nothing
