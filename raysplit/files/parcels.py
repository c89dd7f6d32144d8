"""The form in which rows from `read_files` travel through Ray Data's row-wise steps.

Each row of the files becomes an *envelope*: its key and its place, with a list of the rows that the steps have made of
it. A filter leaves that list empty, and the envelope goes on. So a stream sees the same rows, in the same blocks, as it
would with no step at all. A block of envelopes travels as one value, a *parcel*, which Ray cannot cut or join.

Ray fills a step's batches from several blocks if one has too few rows. So before such a step, a parcel is followed by
nulls, which make its block as long as the rows in it. The step then gets the rows that it would get from Ray.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, convert, fingerprint, join, objects
from raysplit.arrow.canonical import canonical
from raysplit.arrow.columns import AT, BLOCK_KEY, FILE, FILE_KEY, MARK, PRODUCTS, RECORD, SHARE
from raysplit.arrow.units import from_bytes, to_bytes
from raysplit.files import partitions, values
from raysplit.files.rows import UnreadableRowError, expanded, records_of
from raysplit.files.spelling import keys_by_value

_PARCEL = "__raysplit_parcel"
NONE = pa.table({_PARCEL: pa.array([], pa.large_binary())})


class Contents(NamedTuple):
    """Envelopes with their rows taken out."""

    envelopes: pa.Table
    rows: pa.Table
    parents: np.ndarray  # for each row, its envelope. They are in order

    @property
    def is_followed(self) -> np.ndarray:
        """By envelope: whether its rows are known to have been made of its own row of the files."""
        return self.envelopes[BLOCK_KEY].to_numpy() == 0

    def with_rows(self, rows: pa.Table, made_of: np.ndarray) -> "Contents":
        """Returns it after a step. For each of the step's rows, `made_of` has the one that it came from."""
        parents = self.parents[made_of]
        if (np.diff(parents) >= 0).all():
            return Contents(self.envelopes, rows, parents)
        order = np.argsort(parents, kind="stable")
        return Contents(self.envelopes, rows.take(order), parents[order])

    def with_rows_of_all(self, rows: pa.Table, may_span_blocks: bool) -> "Contents":
        """The rows are spread over the envelopes, which lose their places and are known only as a whole.

        One block may be trained without the next. So rows that span blocks are also known by their values.
        """
        envelopes = self.envelopes
        is_sound = ~_are_bad(envelopes)
        sound = np.flatnonzero(is_sound)
        parents = sound[np.arange(len(rows)) * len(sound) // max(1, len(rows))]
        if not (self.is_followed.all() or may_span_blocks):
            return Contents(envelopes, rows, parents)
        keys = envelopes[FILE_KEY].to_numpy()
        known = np.append(keys, keys_by_value(canonical(rows))) if may_span_blocks and len(rows) else keys
        block_key = fingerprint.mix(known + np.arange(len(known), dtype=np.uint64)).sum(keepdims=True) | np.uint64(1)
        changed = {
            FILE_KEY: pa.array(np.where(is_sound, fingerprint.mix(keys + block_key), keys)),
            BLOCK_KEY: pa.array(np.where(is_sound, block_key, np.uint64(0))),
        }
        for name, column in changed.items():
            envelopes = envelopes.set_column(envelopes.column_names.index(name), name, column)
        return Contents(envelopes, rows, parents).without_places()

    def without_places(self) -> "Contents":
        """Only bad rows keep theirs."""
        is_bad = _are_bad(self.envelopes)
        files = columns.spread(columns.whole(self.envelopes[FILE].filter(is_bad)), is_bad)
        return self._replace(envelopes=self.envelopes.set_column(self.envelopes.column_names.index(FILE), FILE, files))


def sealed(block: pa.Table, is_as_long_as_its_rows: bool = False) -> pa.Table:
    """Returns a block from `read_files` as a parcel. A bad row's envelope is empty, and carries that row's text."""
    block = canonical(block)
    if not len(block):
        return NONE
    is_bad = find_bad_rows(block)
    envelopes = block.select([name for name in (FILE, AT, MARK, SHARE) if name in block.column_names])
    envelopes = envelopes.append_column(FILE_KEY, pa.array(keys_by_value(columns.without_places(block))))
    envelopes = envelopes.append_column(BLOCK_KEY, pa.array(np.zeros(len(block), np.uint64)))
    if is_bad.any():
        envelopes = envelopes.append_column(RECORD, columns.spread(columns.whole(block[RECORD].filter(is_bad)), is_bad))
        block = block.filter(~is_bad)
    if RECORD not in block.column_names:
        rows = columns.without_places(expanded(block))
    elif partitions.are_in(block):  # those are known by the places, which stay with the envelopes
        rows = values.table_of_rows(values.in_rows(block))
    else:
        rows = columns.without_places(block)
    return packed(Contents(envelopes, rows, np.flatnonzero(~is_bad)), is_as_long_as_its_rows)


def find_bad_rows(block: pa.Table) -> np.ndarray:
    def is_bad(rows: pa.Table) -> list[bool]:
        try:
            records_of(rows)
        except UnreadableRowError:
            half = len(rows) // 2
            return [*is_bad(rows.slice(0, half)), *is_bad(rows.slice(half))] if half else [True]
        return [False] * len(rows)

    return np.array(is_bad(block))


def _are_bad(envelopes: pa.Table) -> np.ndarray:
    if RECORD not in envelopes.column_names:
        return np.zeros(len(envelopes), bool)
    return columns.present_in(columns.whole(envelopes[RECORD]))


def packed(contents: Contents, is_as_long_as_its_rows: bool) -> pa.Table:
    """Returns the parcel."""
    envelopes, rows, parents = contents
    offsets = np.searchsorted(parents, np.arange(len(envelopes) + 1))
    structs = columns.whole(rows.to_struct_array()) if len(rows) and rows.num_columns else pa.nulls(0)
    products = pa.LargeListArray.from_arrays(offsets if len(structs) else 0 * offsets, structs)
    nulls = [None] * (len(rows) - 1 if is_as_long_as_its_rows else 0)
    return _of_values([to_bytes(envelopes.append_column(PRODUCTS, products)), *nulls])


def _of_values(parcels: list[bytes | None]) -> pa.Table:
    return pa.table({_PARCEL: pa.array(parcels, pa.large_binary())})


def each_of(block: pa.Table) -> list[pa.Table]:
    """Returns the parcels in one of Ray's blocks, which may have none or several."""
    return [block.slice(index, 1) for index in np.flatnonzero(block[_PARCEL].is_valid())] or [NONE]


def one_for_each_block(block: pa.Table, block_rows: int) -> pa.Table:
    """Cuts parcels that were made of several. Only the first keeps its marks, so a read never starts among them."""
    envelopes = envelopes_in(block)
    blocks = [
        envelopes.take(np.arange(len(envelopes))[at : at + block_rows]) for at in range(0, len(envelopes), block_rows)
    ]
    return _of_values(
        [to_bytes(columns.without(each, [MARK]) if number else each) for number, each in enumerate(blocks)]
    )


def is_parcel(block: pa.Table) -> bool:
    return _PARCEL in block.column_names


def envelopes_in(parcels: pa.Table) -> pa.Table:
    return join.concat([from_bytes(parcel.as_buffer()) for parcel in parcels[_PARCEL].drop_null()])


def are_envelopes(table: pa.Table) -> bool:
    return PRODUCTS in table.column_names


def contents_of(envelopes: pa.Table) -> Contents:
    products = columns.whole(envelopes[PRODUCTS])
    if products.type == objects.TYPE:  # envelopes whose rows differ in their types have been joined
        lists = convert.to_values(products)
        counts = np.array([len(each) for each in lists])
        rows = values.table_of_rows([row.get(RECORD, row) for each in lists for row in each])
    else:
        counts = columns.list_lengths(products)
        rows = pa.Table.from_struct_array(products.flatten()) if counts.any() else columns.EMPTY
    rows = rows.replace_schema_metadata(envelopes.schema.metadata)
    return Contents(envelopes.drop_columns(PRODUCTS), rows, np.arange(len(envelopes)).repeat(counts))


def placed_rows(contents: Contents, names: tuple[str, ...] = (FILE, AT)) -> pa.Table:
    """Returns the rows with these columns of their envelopes. Those that were not followed have nulls there."""
    envelopes, rows, parents = contents
    if not len(rows):
        return columns.EMPTY
    own = pa.array(parents, mask=~contents.is_followed[parents])
    for name in names:
        if name in envelopes.column_names:
            rows = rows.append_column(name, envelopes[name].take(own))
    return rows


def bad_rows(envelopes: pa.Table) -> pa.Table:
    """Returns the rows of the files that could not be read, as `read_files` gives them."""
    is_bad = _are_bad(envelopes)
    return envelopes.select([RECORD, FILE, AT]).filter(is_bad) if is_bad.any() else columns.EMPTY
