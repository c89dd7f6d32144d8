"""Parquet files, a row group at a time, and the Arrow files of `save_to_disk`, a batch at a time."""

import contextlib
import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raysplit.arrow import canonical, columns, objects
from raysplit.errors import InputError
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
def _seekable(file: File) -> Iterator[Any]:
    with reading(file), file.open(in_order=False) as (stream, _):
        if file.compression:
            if file.size > MAX_WHOLE_FILE or len(whole := stream.read(MAX_WHOLE_FILE + 1)) > MAX_WHOLE_FILE:
                raise InputError(
                    f"{file.name} would have to be read whole, and is over the limit of {MAX_WHOLE_FILE >> 20} MiB "
                    f"for that. Save it as plain {file.format}, which streams."
                )
            stream = io.BytesIO(whole)
        yield stream


@contextlib.contextmanager
def _opened(file: File) -> Iterator[pq.ParquetFile]:
    with _seekable(file) as stream:
        yield pq.ParquetFile(stream, pre_buffer=file.is_over_http)  # which joins the columns' requests


@contextlib.contextmanager
def _arrow_batches(file: File) -> Iterator[pa.RecordBatchReader]:
    """Of Arrow's file format or its stream format. A local file is mapped, so that passing over a batch is free."""
    is_local = file.filesystem.type_name == "local" and not file.compression
    with reading(file), file.open() as (stream, _):
        is_stream = stream.read(6) != b"ARROW1"
    if is_stream:
        with reading(file), file.open() as (stream, _):
            yield pa.ipc.open_stream(pa.memory_map(file.path) if is_local else stream)
        return
    with _seekable(file) as stream:
        whole = pa.ipc.open_file(pa.memory_map(file.path) if is_local else stream)
        yield pa.RecordBatchReader.from_batches(whole.schema, map(whole.get_batch, range(whole.num_record_batches)))


def read_footer(file: File) -> Footer:
    if file.format == "Arrow":
        with _arrow_batches(file) as batches:
            counts = [(batch.num_rows, batch.nbytes) for batch in batches]
            footer = Footer(batches.schema, [rows for rows, _ in counts], [size for _, size in counts])
    else:
        with _opened(file) as parquet:
            groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
            sizes = [each.total_byte_size for each in groups]
            footer = Footer(parquet.schema_arrow, [each.num_rows for each in groups], sizes)
    for field in footer.schema:
        if columns.holds(field.type, canonical.is_pickled):
            raise InputError(f"{file.name} holds pickles in column {field.name!r}. Save it without that column.")
    return footer


def read_groups(file: File, start: int, stop: int, as_records: bool) -> Iterator[pa.Table]:
    """`as_records` makes each row travel whole, for files whose columns Ray would otherwise have to merge."""
    decoder = None
    for number, table in (_arrow_tables if file.format == "Arrow" else _parquet_tables)(file, start, stop):
        if as_records:
            decoder = decoder or Decoder.of_schema(table.schema)
            table = pa.table({columns.RECORD: objects.from_values(decoder.rows(canonical.canonical(table)))})
        yield with_places(table, file.name, "row", np.arange(number, number + table.num_rows))


def _parquet_tables(file: File, start: int, stop: int) -> Iterator[tuple[int, pa.Table]]:
    """Each with the number of its first row."""
    with _opened(file) as parquet:
        groups = [parquet.metadata.row_group(index) for index in range(stop)]
        number = 1 + sum(each.num_rows for each in groups[:start])
        row_bytes = max(each.total_byte_size / max(1, each.num_rows) for each in groups[start:])
        rows = min(1 << 16, max(1, int(_BATCH_BYTES / max(1, row_bytes))))
        for batch in parquet.iter_batches(rows, range(start, stop)):
            yield number, pa.Table.from_batches([batch]).replace_schema_metadata(parquet.schema_arrow.metadata)
            number += batch.num_rows


def _arrow_tables(file: File, start: int, stop: int) -> Iterator[tuple[int, pa.Table]]:
    with _arrow_batches(file) as batches:
        number = 1
        for index, batch in enumerate(itertools.islice(batches, stop)):
            if index >= start:
                yield number, pa.Table.from_batches([batch])
            number += batch.num_rows
