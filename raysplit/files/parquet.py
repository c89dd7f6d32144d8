"""Parquet files, a row group at a time, and the Arrow files of `save_to_disk`, a batch at a time."""

import contextlib
import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raysplit.arrow import canonical, columns, objects
from raysplit.arrow.canonical import row_bytes
from raysplit.errors import InputError
from raysplit.files.features import Decoder
from raysplit.files.find import File
from raysplit.files.limits import MAX_NESTING, MAX_ROW_SIZE, MAX_WHOLE_FILE, TOO_DEEP, too_big
from raysplit.files.records import reading
from raysplit.files.rows import with_places

_TABLE_BYTES = 4 << 20
_MOST_BATCH_ROWS = 512  # how long rows are shows only once they are read, so no more are read at once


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
        if _depth(field.type) > MAX_NESTING:
            raise InputError(f"Column {field.name!r} of {file.name} {TOO_DEEP}")
    return footer


def _depth(kind: pa.DataType) -> int:
    return max((1 + _depth(kind.field(index).type) for index in range(kind.num_fields)), default=0)


def growth(file: File, footer: Footer) -> float:
    """Returns how many times larger the first rows are than the footer says. It counts a repeated value once."""
    if file.format != "Parquet" or file.is_over_http or not any(footer.rows):
        return 1.0
    first = next(index for index, rows in enumerate(footer.rows) if rows)
    with _opened(file) as parquet:
        batch = next(parquet.iter_batches(1, [first]))
    return max(1.0, row_bytes(pa.table(batch)) * footer.rows[first] / max(1, footer.sizes[first]))


def read_groups(file: File, start: int, stop: int, as_records: bool) -> Iterator[pa.Table]:
    """`as_records` makes each row travel whole, for files whose columns Ray would otherwise have to merge."""
    decoder = None
    for number, table in (_arrow_tables if file.format == "Arrow" else _parquet_tables)(file, start, stop):
        if table.get_total_buffer_size() > MAX_ROW_SIZE:
            _check_sizes(file, table, number)
        if as_records:
            decoder = decoder or Decoder.of_schema(table.schema)
            table = pa.table({columns.RECORD: objects.from_values(decoder.rows(canonical.canonical(table)))})
        yield with_places(table, file.name, "row", np.arange(number, number + table.num_rows))


def _check_sizes(file: File, table: pa.Table, number: int) -> None:
    """Raises if a row has too much text. The first has this `number`."""
    sizes = sum((_characters(chunks.combine_chunks()) for chunks in table.columns), np.zeros(len(table), np.int64))
    if sizes.max(initial=0) > MAX_ROW_SIZE:
        raise too_big(f"{file.name}, row {number + int(np.argmax(sizes > MAX_ROW_SIZE))}")


def _characters(array: pa.Array) -> np.ndarray:
    """Returns the length of all the text in each value."""
    kind = array.type
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return pc.utf8_length(array).fill_null(0).to_numpy().astype(np.int64)
    if pa.types.is_dictionary(kind):
        return np.append(_characters(array.dictionary), 0)[array.indices.cast(pa.int64()).fill_null(-1).to_numpy()]
    if columns.is_list(kind) and not columns.is_number(kind.value_type):
        return np.diff(
            columns.offsets_of(_characters(array.flatten()))[columns.offsets_of(columns.list_lengths(array))]
        )
    fields = array.flatten() if pa.types.is_struct(kind) else ()
    return sum(map(_characters, fields), np.zeros(len(array), np.int64))


def _parquet_tables(file: File, start: int, stop: int) -> Iterator[tuple[int, pa.Table]]:
    """Each with the number of its first row."""
    with _opened(file) as parquet:
        number = 1 + sum(parquet.metadata.row_group(index).num_rows for index in range(start))
        for batches in _runs_of_batches(parquet, range(start, stop)):
            table = pa.Table.from_batches(batches).combine_chunks()
            yield number, table.replace_schema_metadata(parquet.schema_arrow.metadata)
            number += len(table)


def _runs_of_batches(parquet: pq.ParquetFile, groups: range) -> Iterator[list[pa.RecordBatch]]:
    """Gives batches that make a table's worth of bytes together. Each is sized by the rows of the one before."""
    run = []
    size = 0
    for batch in parquet.iter_batches(1, groups, use_threads=False):
        own = batch.get_total_buffer_size()
        fitting = _TABLE_BYTES * len(batch) // max(1, own)
        parquet.reader.set_batch_size(max(1, min(fitting, 8 * len(batch), _MOST_BATCH_ROWS)))
        run.append(batch)
        size += own
        if size >= _TABLE_BYTES:
            yield run
            run = []
            size = 0
    if run:
        yield run


def _arrow_tables(file: File, start: int, stop: int) -> Iterator[tuple[int, pa.Table]]:
    with _arrow_batches(file) as batches:
        number = 1
        for index, batch in enumerate(itertools.islice(batches, stop)):
            if index >= start:
                yield number, pa.Table.from_batches([batch])
            number += batch.num_rows
