"""Finding out which row of a batch each row that a function has returned was made of."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, fingerprint
from raysplit.arrow.canonical import canonical
from raysplit.files import values

_FEWEST_TRIED = 4
_ONE_IN = 64


def made_of(given: pa.Table, made: pa.Table, call: Callable[[pa.Table], pa.Table]) -> np.ndarray | None:
    """Returns an index in `given` for each row of `made`, or None if that cannot be told. `call` runs the function."""
    if len(given) == 1 or not len(made):
        return np.zeros(len(made), np.int64)
    by_columns = _by_shared_columns(canonical(given), canonical(values.in_columns(made)))
    if by_columns:
        return by_columns[0] if all(np.array_equal(each, by_columns[0]) for each in by_columns) else None
    if len(made) == len(given) and _keeps_order(given, made, call):
        return np.arange(len(made))
    return None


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


def _keeps_order(given: pa.Table, made: pa.Table, call: Callable[[pa.Table], pa.Table]) -> bool:
    """Whether the function makes the same of some single rows as it did of them in their batch."""
    count = max(_FEWEST_TRIED, len(given) // _ONE_IN)
    try:
        for index in np.unique(np.linspace(0, len(given) - 1, count).astype(int)).tolist():
            if _as_text(call(given.slice(index, 1))) != _as_text(made.slice(index, 1)):
                return False
    except Exception:  # it cannot take a row by itself
        return False
    return True


def _as_text(rows: pa.Table) -> str:
    def plain(value: object) -> object:
        return value.tolist() if isinstance(value, np.ndarray) else value

    return repr([{name: plain(value) for name, value in row.items()} for row in values.in_rows(rows)])
