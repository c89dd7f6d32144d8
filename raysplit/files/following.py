"""The one rule for which row of a batch each of a function's results was made of.

1. If a column whose values differ in every row comes back with each value once, it says so.
2. Otherwise such a column, or else an unchanged count, only suggests it. Some rows of each batch then go through the
   function again, backwards and without their neighbours, and must give the same results. No sort, join or count does.
   But a drop and a split may cancel out between those rows. So where a resume depends on the answer, every other row is
   tried too.
3. If they do not, or if the function may not be called again, the results have no row.
"""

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
Trial = Callable[[Sequence[range], Results, Results], bool]  # of batches, with their results as made and made again
Again = Callable[[pa.Table], pa.Table]  # calls the function


class Called(NamedTuple):
    """One call of a function."""

    given: pa.Table
    made: pa.Table


class Suggestion(NamedTuple):
    rows: np.ndarray  # for each result of some calls, the index of a row among all that they were given
    in_doubt: list[range]  # the batches of which that is not certain


def rows_behind(calls: Sequence[Called], again: Again | None, trial: Trial) -> np.ndarray | None:
    """Returns the row that each result of these calls was made of, or None."""
    found = suggestion_of(calls)
    is_certain = found and (not found.in_doubt or (again and _is_borne_out(calls, found, again, trial)))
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


def _is_borne_out(calls: Sequence[Called], found: Suggestion, again: Again, trial: Trial) -> bool:
    given = pa.concat_tables([each.given for each in calls])
    made = values.joined([each.made for each in calls])
    by_row = np.argsort(found.rows, kind="stable")
    starts = np.searchsorted(found.rows[by_row], np.arange(len(given) + 1))

    def as_made(rows: np.ndarray) -> list[Any]:
        indices = np.concatenate([by_row[starts[row] : starts[row + 1]] for row in rows])
        return values.in_rows(made.take(indices)) if len(indices) else []

    def made_again(rows: np.ndarray) -> list[Any]:
        return values.in_rows(again(given.take(rows)))

    has_results = np.diff(starts) > 0
    gone = [_gone_rows(batch, has_results) for batch in found.in_doubt]
    return trial(found.in_doubt, as_made, made_again) and _passes(gone, as_made, made_again)


def _gone_rows(batch: range, has_results: np.ndarray) -> np.ndarray:
    """Rows with no result may have been joined to others. One that was kept follows, as a function may need one."""
    rows = np.array(batch)
    gone = rows[~has_results[rows]]
    kept = rows[has_results[rows]]
    return np.append(gone, kept[:1]) if len(gone) else gone


def gives_the_same_backwards(batches: Sequence[range], as_made: Results, again: Results) -> bool:
    """Tries each batch's first and last rows and a few between. No call is larger than a batch."""
    largest = max(map(len, batches))
    count = min(largest, _MOST_TRIED, max(2, largest // _ONE_IN * 2))
    tried = [np.unique(np.linspace(each.start, each.stop - 1, count).astype(int)) for each in batches]
    at_once = largest // count
    trials = [np.concatenate(tried[start : start + at_once])[::-1] for start in range(0, len(tried), at_once)]
    if len(trials) == len(batches):  # a function that reverses its batch would pass each of these
        trials.append(tried[0][:1])
    return _passes(trials, as_made, again)


def gives_the_same_apart(batches: Sequence[range], as_made: Results, again: Results) -> bool:
    """Tries the sample, and then every other row. That leaves each of the rest only its own results."""
    if not gives_the_same_backwards(batches, as_made, again):
        return False
    halves = [np.array(each[1::2], np.int64) for each in batches]
    trials = [np.concatenate(halves[start : start + 2]) for start in range(0, len(halves), 2)]
    return _passes(trials, as_made, again)


def _passes(trials: Sequence[np.ndarray], as_made: Results, again: Results) -> bool:
    for rows in filter(len, trials):
        try:
            found = again(rows)
        except Exception:  # it cannot take these rows by themselves
            return False
        if not _are_equal(found, as_made(rows)):
            return False
    return True


def _are_equal(one: Any, other: Any) -> bool:
    """An array equals the list of its values, since a function may give either, by the shapes in its batch."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_are_equal(one[name], other[name]) for name in one)
    if _is_dense(one) and _is_dense(other) and np.array_equal(one, other):
        return True
    one, other = (each.tolist() if hasattr(each, "tolist") else each for each in (one, other))
    if isinstance(one, list | tuple) and isinstance(other, list | tuple) and not (_is_flat(one) and _is_flat(other)):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    return one == other or repr(one) == repr(other)  # NaN equals nothing


def _is_dense(value: Any) -> bool:
    return hasattr(value, "dtype") and value.dtype != np.dtype(object)


def _is_flat(sequence: Sequence[Any]) -> bool:
    return all(map(np.isscalar, sequence[:1]))
