"""Parquet files, a row group at a time, and the Arrow files of `save_to_disk`, a batch at a time."""

import contextlib
import functools
import io
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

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
from raysplit.files.ranges import REQUEST_BYTES
from raysplit.files.records import reading
from raysplit.files.rows import with_places

_TABLE_BYTES = 4 << 20
_MOST_BATCH_ROWS = 512  # how long rows are shows only once they are read, so no more are read at once


_MAGIC = b"ARROW1"  # starts Arrow's file format, and not its stream format

_making_a_slot = threading.Lock()


class Groups(NamedTuple):
    """Some neighbouring row groups or batches, with all that it takes to read them and nothing before them."""

    numbers: range
    first_row: int  # from 1
    span: tuple[int, int] | None = None  # their bytes, in a remote Arrow file
    stream_schema: pa.Schema | None = None  # if that has the stream format


@dataclass(frozen=True)
class Footer:
    schema: pa.Schema
    rows: list[int]  # by row group
    sizes: list[int]  # in bytes, uncompressed
    can_be_cut: bool  # a later group can be read without the earlier ones
    edges: list[int] | None = None  # of a remote Arrow file: the byte at which each batch starts, and the last ends
    is_stream: bool = False

    @cached_property
    def _rows_before(self) -> list[int]:
        return columns.offsets_of(self.rows).tolist()

    def groups(self, start: int, stop: int) -> Groups:
        groups = Groups(range(start, stop), self._rows_before[start] + 1)
        if self.edges is None:
            return groups
        schema = self.schema if self.is_stream else None
        return groups._replace(span=(self.edges[start], self.edges[stop]), stream_schema=schema)


@contextlib.contextmanager
def _seekable(file: File, ahead: int = 0) -> Iterator[Any]:
    with reading(file), file.open(REQUEST_BYTES if file.compression else ahead) as (stream, _):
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
    """Every piece needs the file's metadata, which grows with the number of pieces. So a remote one's is kept."""
    with _seekable(file) as stream:
        if file.is_local or file.compression:
            yield pq.ParquetFile(stream, pre_buffer=False)
            return
        with _making_a_slot:
            slot = _metadata_slot(file)
        with slot.lock:
            slot.metadata = slot.metadata or pq.read_metadata(stream)
        yield pq.ParquetFile(stream, metadata=slot.metadata, pre_buffer=True)  # which joins the columns' requests


class _MetadataSlot:
    """The threads of a task all open a file at once, and only one is to fetch its metadata."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.metadata: pq.FileMetaData | None = None


@functools.lru_cache(128)
def _metadata_slot(file: File) -> _MetadataSlot:
    return _MetadataSlot()


class _ArrowFile(NamedTuple):
    schema: pa.Schema
    batches: Callable[[range | None], Iterator[pa.RecordBatch]]  # gives those with these numbers, or all
    stream: Any  # that they are read from
    is_stream: bool


@contextlib.contextmanager
def _arrow_file(file: File, ahead: int = REQUEST_BYTES) -> Iterator[_ArrowFile]:
    """Of either format. A local file is mapped, so that passing over a batch is free."""
    is_mapped = file.is_local and not file.compression
    with reading(file), file.open(0) as (stream, _):
        is_stream = stream.read(len(_MAGIC)) != _MAGIC
    if is_stream:
        with reading(file), file.open(ahead) as (stream, _):
            reader = pa.ipc.open_stream(pa.memory_map(file.path) if is_mapped else stream)
            yield _ArrowFile(reader.schema, partial(_from_a_stream, reader), stream, is_stream)
        return
    with _seekable(file, ahead) as stream:
        whole = pa.ipc.open_file(pa.memory_map(file.path) if is_mapped else stream)
        every = range(whole.num_record_batches)
        yield _ArrowFile(whole.schema, lambda numbers: map(whole.get_batch, numbers or every), stream, is_stream)


def _from_a_stream(reader: pa.RecordBatchReader, numbers: range | None) -> Iterator[pa.RecordBatch]:
    return itertools.islice(reader, numbers.start, numbers.stop) if numbers else iter(reader)


def read_footer(file: File) -> Footer:
    footer = _arrow_footer(file) if file.format == "Arrow" else _parquet_footer(file)
    for field in footer.schema:
        if columns.holds(field.type, canonical.is_pickled):
            raise InputError(f"{file.name} holds pickles in column {field.name!r}. Save it without that column.")
        if _depth(field.type) > MAX_NESTING:
            raise InputError(f"Column {field.name!r} of {file.name} {TOO_DEEP}")
    return footer


def _parquet_footer(file: File) -> Footer:
    with _opened(file) as parquet:
        groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
        schema = parquet.schema_arrow
    rows = [each.num_rows for each in groups]
    if any(columns.holds(field.type, columns.is_list) for field in schema):
        _check_items(file, groups)
    return Footer(schema, rows, [each.total_byte_size for each in groups], can_be_cut=not file.compression)


def _check_items(file: File, groups: list[pq.RowGroupMetaData]) -> None:
    """Raises if a group has so many list items that one of its rows must be over the limit. Nothing is read."""
    first = 1
    for group in groups:
        values = max(group.column(index).num_values for index in range(group.num_columns))
        if values > MAX_ROW_SIZE * max(1, group.num_rows):
            last = first + group.num_rows - 1
            rows = f"row {first}" if first == last else f"one of the rows {first} to {last},"
            raise too_big(f"{file.name}, {rows}")
        first += group.num_rows


def _arrow_footer(file: File) -> Footer:
    """Arrow lists neither the rows of its batches nor their sizes, so the file is read through."""
    rows = []
    sizes = []
    with _arrow_file(file) as arrow:
        is_ranged = not (file.is_local or file.compression)
        edges = [arrow.stream.tell() if is_ranged and arrow.is_stream else 0]
        for batch in arrow.batches(None):
            rows.append(batch.num_rows)
            sizes.append(batch.nbytes)
            edges.append(arrow.stream.tell() if is_ranged else 0)
    # In a stream, a batch's dictionaries may lie anywhere before it.
    has_dictionaries = any(columns.holds(field.type, pa.types.is_dictionary) for field in arrow.schema)
    if file.compression or (is_ranged and arrow.is_stream and has_dictionaries):
        return Footer(arrow.schema, rows, sizes, can_be_cut=False)
    return Footer(arrow.schema, rows, sizes, True, edges if is_ranged else None, arrow.is_stream)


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


def read_groups(file: File, groups: Groups, as_records: bool) -> Iterator[pa.Table]:
    """`as_records` makes each row travel whole, for files whose columns Ray would otherwise have to merge."""
    decoder = None
    number = groups.first_row
    for table in (_arrow_tables if file.format == "Arrow" else _parquet_tables)(file, groups):
        _check_sizes(file, table, number)
        if as_records:
            decoder = decoder or Decoder.of_schema(table.schema)
            table = pa.table({columns.RECORD: objects.from_values(decoder.rows(canonical.canonical(table)))})
        yield with_places(table, file.name, "row", np.arange(number, number + table.num_rows))
        number += table.num_rows


def _check_sizes(file: File, table: pa.Table, number: int) -> None:
    """Raises if a row has too many characters and list items. The first has this `number`."""
    counts_text = table.get_total_buffer_size() > MAX_ROW_SIZE  # that takes time, and a small table has too little
    sizes = np.zeros(len(table), np.int64)
    for column in table.columns:
        sizes += _sizes(columns.whole(column), counts_text)
    if sizes.max(initial=0) > MAX_ROW_SIZE:
        raise too_big(f"{file.name}, row {number + int(np.argmax(sizes > MAX_ROW_SIZE))}")


def _sizes(array: pa.Array, counts_text: bool) -> np.ndarray:
    """Returns the characters of text in each value. A list item that is no text counts as one."""
    kind = array.type
    if counts_text and (pa.types.is_string(kind) or pa.types.is_large_string(kind)):
        return pc.utf8_length(array).fill_null(0).to_numpy().astype(np.int64)
    if pa.types.is_dictionary(kind):
        indices = array.indices.cast(pa.int64()).fill_null(-1).to_numpy()
        return np.append(_sizes(array.dictionary, counts_text), 0)[indices]
    if columns.is_list(kind):
        lengths = columns.list_lengths(array)
        if columns.is_number(kind.value_type) or lengths.max(initial=0) > MAX_ROW_SIZE:
            return lengths
        of_items = _sizes(array.flatten(), counts_text).clip(min=1)
        return np.diff(columns.offsets_of(of_items)[columns.offsets_of(lengths)])
    fields = array.flatten() if pa.types.is_struct(kind) else ()
    return sum((_sizes(field, counts_text) for field in fields), np.zeros(len(array), np.int64))


def _parquet_tables(file: File, groups: Groups) -> Iterator[pa.Table]:
    with _opened(file) as parquet:
        for batches in _runs_of_batches(parquet, groups.numbers):
            table = pa.Table.from_batches(batches).combine_chunks()
            yield table.replace_schema_metadata(parquet.schema_arrow.metadata)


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


def _arrow_tables(file: File, groups: Groups) -> Iterator[pa.Table]:
    return (pa.Table.from_batches([batch]) for batch in _arrow_batches(file, groups))


def _arrow_batches(file: File, groups: Groups) -> Iterator[pa.RecordBatch]:
    start, stop = groups.span or (0, REQUEST_BYTES)
    if groups.stream_schema is None:
        with _arrow_file(file, ahead=max(1, stop - start)) as arrow:
            yield from arrow.batches(groups.numbers)
        return
    with reading(file), file.open(0) as (stream, _):
        stream.seek(start)
        yield from pa.ipc.open_stream(groups.stream_schema.serialize().to_pybytes() + stream.read(stop - start))
