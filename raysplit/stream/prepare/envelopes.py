"""Taking the rows that Ray Data's steps have made out of their envelopes. `files/parcels.py` explains those."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns
from raysplit.arrow.columns import AT, FILE, FILE_KEY, KEY, RECORD
from raysplit.errors import JobError, missing_column
from raysplit.files import parcels
from raysplit.files.rows import expanded, records_of
from raysplit.plan.items import ROW, joined
from raysplit.record import origins
from raysplit.record.notes import DROPPED
from raysplit.stream.stats import Stats
from raysplit.stream.transform import Made, as_untraced

_TAKEN_OUT = (DROPPED, "A step in Ray Data took it out.")


def opened(given: Made, id_column: str | None, keys_of_empty: Callable[[np.ndarray], np.ndarray], stats: Stats) -> Made:
    """Returns the rows in these envelopes. A row that is alone in its envelope keeps the envelope's item."""
    if RECORD in given.table.column_names:
        _, given = given.sifted(records_of)
    contents = parcels.contents_of(given.table)
    counts = np.bincount(contents.parents, minlength=len(given.items))
    taken_out = np.flatnonzero((counts == 0) & contents.is_followed).tolist()
    stats.dropped += len(taken_out)
    given.items["key"][taken_out] = keys_of_empty(contents.envelopes[FILE_KEY].to_numpy()[taken_out]).view(np.int64)
    left_behind = given._replace(table=contents.envelopes).without(dict.fromkeys(taken_out, _TAKEN_OUT))
    is_spent = (counts > 1) | ~contents.is_followed
    rows = _with_ids(parcels.placed_rows(contents, (KEY, FILE, AT)), id_column)
    items = _items(given.items, contents.parents, counts, is_spent)
    return Made(rows, items, joined([left_behind.spent, given.items.compress(is_spent)]), left_behind.notes)


def _items(of_envelopes: np.ndarray, parents: np.ndarray, counts: np.ndarray, is_spent: np.ndarray) -> np.ndarray:
    """The rows of a spent envelope are untraced, and share its place among them."""
    items = of_envelopes.take(parents)
    later_siblings = np.searchsorted(parents, parents, "right") - 1 - np.arange(len(parents))
    items["place"] -= later_siblings * ROW // counts[parents]
    is_untraced = is_spent[parents]
    items[is_untraced] = as_untraced(items.compress(is_untraced))
    return items


def _with_ids(rows: pa.Table, id_column: str | None) -> pa.Table:
    if id_column is None or not len(rows):
        return rows
    with_id = expanded(rows, only=id_column)
    if id_column not in with_id.column_names:
        names = columns.visible(expanded(rows)).column_names
        raise JobError(str(missing_column(id_column, names, "Set id_column to one of them.")))
    return origins.with_ids(rows, columns.whole(with_id[id_column]))
