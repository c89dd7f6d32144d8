"""Version 1 of a run's record. It has no `row_loss`, and `row_keys.py` explains its keys."""

import pyarrow as pa


def upgraded(part: pa.Table, schema: pa.Schema) -> pa.Table:
    """Returns a part of any version with all the columns of today's `schema`."""
    for field in schema:
        if field.name not in part.column_names:
            part = part.append_column(field, pa.nulls(len(part), field.type))
    return part
