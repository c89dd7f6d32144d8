"""One spelling for each row that travels as JSON text, so that its key depends on its values alone.

Keys are stored in checkpoints and records, so a change here needs new versions of both.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns
from raysplit.arrow.columns import RECORD
from raysplit.arrow.fingerprint import fingerprints


def _number(text: str) -> int | float:
    value = float(text)
    return int(value) if value.is_integer() else value


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None} if None in values.values() else values


_READER = json.JSONDecoder(parse_float=_number, object_hook=_without_nulls)
_WRITER = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False)


def keys_by_value(rows: pa.Table) -> np.ndarray:
    """Returns the keys of rows that have no ids."""
    return fingerprints(in_one_spelling(rows))


def in_one_spelling(table: pa.Table) -> pa.Table:
    """Returns the rows with one kind of spaces, escapes and key order. 1.0 becomes 1, and a null an absent key."""
    if RECORD not in table.column_names:
        return table
    texts, _ = columns.whole(table[RECORD]).flatten()
    return with_texts(table, list(map(_respelled, texts.to_pylist())))


def with_texts(table: pa.Table, texts: Sequence[str | None]) -> pa.Table:
    """Returns the rows with other JSON text."""
    records = columns.whole(table[RECORD])
    before, blobs = records.flatten()
    respelled = pa.array(texts, before.type)
    column = pa.StructArray.from_arrays([respelled, blobs], fields=list(records.type), mask=records.is_null())
    return table.set_column(table.column_names.index(RECORD), RECORD, column)


def _respelled(text: str | None) -> str | None:
    try:
        return text and _WRITER.encode(_READER.decode(text))
    except (ValueError, RecursionError):  # a bad row is known by its text
        return text
