"""Finding trained rows that have gained a key since the checkpoint. By their values alone they would pass for new."""

import json
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, fingerprint
from raysplit.arrow.columns import RECORD
from raysplit.errors import InputError
from raysplit.files.spelling import keys_by_value, with_texts
from raysplit.stream.resume.ledger import Ledger

Without = Iterator[tuple[list[str], np.ndarray]]  # some names, and the keys that the rows would have without them


def refuse_rows_that_gained_keys(rows: pa.Table, keys: np.ndarray, stored: Ledger) -> None:
    """Takes rows that the ledger does not know, with only the columns that their `keys` are made of."""
    for names, smaller in _of_records(rows) if RECORD in rows.column_names else _of_columns(rows, keys):
        if (stored.find(smaller)[0] & (smaller != keys)).any():
            raise InputError(
                f"Rows that were trained before the resume have gained {' and '.join(map(repr, names))}, and would "
                "be trained twice. Take that out until this epoch is over, or start the epoch again with "
                "ignore_data_skip=True. A run with id_column can follow its rows through such edits."
            )


def _suspects(has: dict[str, np.ndarray]) -> list[list[str]]:
    """Returns each name by itself, and together those that some rows lack."""
    rare = [name for name, by_row in has.items() if not by_row.all()]
    return [[name] for name in has] + ([rare] if len(rare) > 1 else [])


def _of_columns(rows: pa.Table, keys: np.ndarray) -> Without:
    parts = {name: fingerprint.field_codes(name, columns.whole(rows[name])) for name in rows.column_names}
    for names in _suspects({name: part != 0 for name, part in parts.items()}):
        yield names, keys - np.sum([parts[name] for name in names], axis=0, dtype=np.uint64)


def _of_records(rows: pa.Table) -> Without:
    records = list(map(_parsed, columns.whole(rows[RECORD]).field(0).to_pylist()))
    has = {name: np.array([name in each for each in records]) for name in columns.names_of_all(records)}
    for names in _suspects(has):
        texts = [json.dumps({name: value for name, value in each.items() if name not in names}) for each in records]
        yield names, keys_by_value(with_texts(rows, texts))


def _parsed(text: str | None) -> dict:
    try:
        record = json.loads(text or "")
    except (ValueError, RecursionError):  # it will be found bad
        return {}
    return record if isinstance(record, dict) else {}
