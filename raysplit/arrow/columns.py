"""Small helpers for Arrow columns."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa

from raysplit.errors import InputError, JobError

# Bookkeeping that travels with a row, in columns that users never see.
KEY = "__raysplit_key"  # the row's entry in the ledger
FIRST = "__raysplit_first"  # false on the later pieces of a row that was cut
RECORD = "__raysplit_record"  # the whole row, as `read_files` found it in a JSON, CSV or text file
FILE, AT = "__raysplit_file", "__raysplit_at"  # where `read_files` found it
ID, ID_TEXT = "__raysplit_id", "__raysplit_id_text"  # its `id_column`: a whole number, or else as text
SOURCE = "__raysplit_source"  # the number of its source in a mix
PASS, POSITION = "__raysplit_of_pass", "__raysplit_position"  # where it stands in its source
MARK = "__raysplit_mark"  # its read task and its number there. The reader takes this off again
SHARE = "__raysplit_share"  # how much of its pass has been read with it, by an estimate. The reader takes this off too
# Of an envelope, which `files/parcels.py` explains.
PRODUCTS = "__raysplit_products"  # the rows that Ray Data's steps have made of its row
FILE_KEY = "__raysplit_file_key"  # the key of that row, as the file has it
BLOCK_KEY = "__raysplit_block_key"  # 0, unless the products are known only to have been made of its whole block
ORDER = "__raysplit_order"  # its place among the rows that a rank is sent
ITEM_FIELD = "__raysplit_item_"  # starts the names of a stored row's numbers
ORIGIN = (KEY, FILE, AT, ID, ID_TEXT)  # these say which row it is, and stay with all that is made of it
HIDDEN = (*ORIGIN, SOURCE, FIRST, RECORD, PASS, POSITION, MARK, SHARE, ORDER, PRODUCTS, FILE_KEY, BLOCK_KEY)
MOST_RARE_COLUMNS = 256  # that rows which are held together may have beyond those of the widest. Each costs every row

_LONG_RUN = 16  # rows
EMPTY = pa.table({})


def visible(table: pa.Table) -> pa.Table:
    return without(table, HIDDEN)


def without(table: pa.Table, names: Sequence[str]) -> pa.Table:
    return table.drop_columns([name for name in table.column_names if name in names])


def with_origins_of(table: pa.Table, other: pa.Table) -> pa.Table:
    """The rows of `table`, each known as the one at its index in `other`."""
    table = without(table, ORIGIN)
    for name in other.column_names:
        if name in ORIGIN:
            table = table.append_column(name, other[name])
    return table


def without_places(table: pa.Table) -> pa.Table:
    """A row stays the same row when its file is moved or sorted."""
    return without(table, (FILE, AT, MARK, SHARE))


def names_of_all(parts: Sequence[Collection[str]]) -> list[str]:
    """Returns the names that any of some rows or tables has, in their order. Raises if too many are rare."""
    names = list(dict.fromkeys(name for part in parts for name in part))
    if len(names) - max(map(len, parts), default=0) > MOST_RARE_COLUMNS:
        raise JobError(
            f"Neighbouring rows have {len(names):,} different columns, such as {names[-1]!r}, and the limit is "
            f"{MOST_RARE_COLUMNS} more than any one row has. Put the keys that vary into one column, as an object."
        )
    return names


def firsts(table: pa.Table) -> np.ndarray:
    """Which rows count as rows: all but the later pieces of one that was cut."""
    return table[FIRST].to_numpy() if FIRST in table.column_names else np.ones(table.num_rows, bool)


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def select(table: pa.Table, rows: np.ndarray) -> pa.Table:
    """As `take`, but rows that come in long runs are not copied. They then keep all of `table` alive."""
    starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
    is_one_run = len(starts) == 1  # `take` would first join all the table's chunks, however few rows it takes
    if not (is_one_run or 0 < len(starts) * _LONG_RUN <= len(rows)):
        return table.take(rows)
    return pa.concat_tables(map(table.slice, rows[starts].tolist(), np.diff(starts, append=len(rows)).tolist()))


def list_lengths(array: pa.Array) -> np.ndarray:
    return array.value_lengths().fill_null(0).to_numpy().astype(np.int64)


def offsets_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each pair, end to end."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def nulls_of(array: pa.Array) -> pa.Array | None:
    """The `mask` that gives a rebuilt array the nulls of this one."""
    return array.is_null() if array.null_count else None


def lists_like(array: pa.Array, values: pa.Array) -> pa.Array:
    """Lists with the lengths and the nulls of `array`, holding `values`."""
    return pa.LargeListArray.from_arrays(offsets_of(list_lengths(array)), values, mask=nulls_of(array))


def spread(values: pa.Array, present: np.ndarray) -> pa.Array:
    """`values` at the places that `present` marks, with nulls between."""
    return values if present.all() else values.take(pa.array(np.cumsum(present) - 1, mask=~present))


def present_in(array: pa.Array) -> np.ndarray:
    return array.is_valid().to_numpy(zero_copy_only=False)


def holds(kind: pa.DataType, test: Callable[[pa.DataType], bool]) -> bool:
    """Whether this type, or one nested in it, passes `test`."""
    return test(kind) or any(holds(kind.field(index).type, test) for index in range(kind.num_fields))


@contextlib.contextmanager
def naming(name: str, fix: str) -> Iterator[None]:
    """Turns a failure to handle a column's values into an error that names the column."""
    try:
        yield
    except InputError:
        raise
    except (pa.ArrowException, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"Column {name!r} cannot be carried: {error}. {fix}") from error
