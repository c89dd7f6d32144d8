"""The columns that Hive's `key=value` folders stand for.

They are worked out from a row's place when it is decoded. So they are no part of its key, nor of how it is held out.
"""

import functools
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from raysplit.arrow import columns
from raysplit.arrow.columns import FILE

_NULL = "__HIVE_DEFAULT_PARTITION__"


@functools.lru_cache(1 << 16)
def of_file(name: str) -> dict[str, str | None]:
    """Returns the values that a file's folders give its rows. As in Ray, they are text."""
    folders = (name.partition("?")[0] if "://" in name else name).split("/")[:-1]
    pairs = (each.split("=") for each in folders if each.count("=") == 1)
    return {unquote(key): None if value == _NULL else unquote(value) for key, value in pairs if key}


def are_in(table: pa.Table) -> bool:
    """Whether any of these rows comes from such a folder."""
    return FILE in table.column_names and any(map(of_file, pc.unique(table[FILE]).drop_null().to_pylist()))


def added_to(table: pa.Table) -> pa.Table:
    """Returns rows that are in columns with those of their folders. A file's own column comes first."""
    if not are_in(table):
        return table
    by_row = [of_file(name or "") for name in table[FILE].to_pylist()]
    for key in columns.names_of_all(by_row):
        if key not in table.column_names:
            table = table.append_column(key, pa.array([each.get(key) for each in by_row], pa.large_string()))
    return table
