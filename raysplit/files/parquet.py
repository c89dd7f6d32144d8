"""Parquet files, a row group at a time."""

import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raysplit.core import canonical, columns, objects
from raysplit.core.errors import InputError
from raysplit.files.features import Decoder
from raysplit.files.find import File
from raysplit.files.limits import MAX_WHOLE_FILE
from raysplit.files.records import reading
from raysplit.files.rows import with_places

_BATCH_BYTES = 4 << 20


@dataclass(frozen=True)
class Footer:
    schema: pa.Schema
    rows: list[int]  # by row group
    sizes: list[int]  # in bytes, uncompressed


@contextlib.contextmanager
def _opened(file: File) -> Iterator[pq.ParquetFile]:
    with reading(file), file.open() as (stream, _):
        if file.compression:
            if file.size > MAX_WHOLE_FILE or len(whole := stream.read(MAX_WHOLE_FILE + 1)) > MAX_WHOLE_FILE:
                raise InputError(
                    f"{file.name} would have to be read whole, and is over the limit of {MAX_WHOLE_FILE >> 20} MiB "
                    "for that. Save it as plain Parquet, which streams."
                )
            stream = io.BytesIO(whole)
        yield pq.ParquetFile(stream)


def read_footer(file: File) -> Footer:
    with _opened(file) as parquet:
        for field in parquet.schema_arrow:
            if columns.holds(field.type, canonical.is_pickled):
                raise InputError(f"{file.name} holds pickles in column {field.name!r}. Save it without that column.")
        groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
        return Footer(
            parquet.schema_arrow, [each.num_rows for each in groups], [each.total_byte_size for each in groups]
        )


def read_groups(file: File, start: int, stop: int, as_records: bool) -> Iterator[pa.Table]:
    """`as_records` makes each row travel whole, for files whose columns Ray would otherwise have to merge."""
    with _opened(file) as parquet:
        groups = [parquet.metadata.row_group(index) for index in range(stop)]
        number = 1 + sum(each.num_rows for each in groups[:start])
        row_bytes = max(each.total_byte_size / max(1, each.num_rows) for each in groups[start:])
        rows = min(1 << 16, max(1, int(_BATCH_BYTES / max(1, row_bytes))))
        decoder = Decoder.of_schema(parquet.schema_arrow) if as_records else None
        for batch in parquet.iter_batches(rows, range(start, stop)):
            table = pa.Table.from_batches([batch]).replace_schema_metadata(parquet.schema_arrow.metadata)
            if decoder is not None:
                table = pa.table({columns.RECORD: objects.from_values(decoder.rows(canonical.canonical(table)))})
            yield with_places(table, file.name, "row", np.arange(number, number + table.num_rows))
            number += table.num_rows
