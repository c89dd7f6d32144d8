"""Finds out whether a function that takes many rows at once has kept each in its place. One that sorts has not."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, fingerprint

_FIRST_ROWS = 128  # that are all tried
_ONE_IN = 64  # of the later rows


class OrderCheck:
    """Gives one function single rows, to see whether it makes the same of them as it did in their batch."""

    def __init__(self) -> None:
        self._rows_seen = 0
        self._has_failed = False
        self._random = np.random.default_rng(0)

    def holds(self, count: int, is_the_same_alone: Callable[[int], bool]) -> bool:
        """Whether a batch of `count` rows has kept its order. Once one has not, every row of the next is tried."""
        if count == 1:
            return True
        if self._has_failed or self._rows_seen < _FIRST_ROWS:
            tried = list(range(count))
        else:
            tried = self._random.choice(count, -(-count // _ONE_IN), replace=False).tolist()
        self._rows_seen += count
        try:
            is_in_order = all(map(is_the_same_alone, tried))
        except Exception:  # it cannot take a row by itself
            is_in_order = False
        self._has_failed |= not is_in_order
        return is_in_order


def order_by_a_shared_column(given: pa.Table, made: pa.Table) -> np.ndarray | None:
    """Returns, for each row of `made`, its index in `given`, if a column of distinct values was passed on."""
    shared = set(columns.visible(given).column_names).intersection(made.column_names)
    for name in sorted(shared, key=lambda name: (given[name].nbytes, name)):
        try:
            before, after = (fingerprint.codes(columns.whole(table[name])) for table in (given, made))
        except (pa.ArrowException, TypeError, ValueError):  # its values have no fingerprint
            continue
        distinct, rows = np.unique(before, return_index=True)
        if len(distinct) == len(given) and np.array_equal(distinct, np.sort(after)):
            return rows[np.searchsorted(distinct, after)]
    return None
