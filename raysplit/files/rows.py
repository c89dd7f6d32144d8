"""The form in which rows travel from `read_files` to a stream, and the way back to their own columns.

A row of a JSON, CSV or text file travels whole, as JSON text in one column. In columns of its own it would gain the
keys of its neighbours and their types. Parquet rows keep their columns. Every row also says where it came from.
"""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, convert, objects
from raysplit.arrow.columns import AT, FILE, RECORD
from raysplit.arrow.convert import Row
from raysplit.errors import InputError, RaysplitError
from raysplit.files import partitions
from raysplit.files.find import File, find_files
from raysplit.files.limits import MAX_NESTING, TOO_DEEP, is_too_deep
from raysplit.safe_text import printable

BROKEN = "\0"  # starts the text of a row that could not be read. What is wrong follows, and then this again
NOT_JSON = "is not valid JSON: {}. The file must hold one object on each line, or one array of objects."


class TypedNumber(str):
    """A number in JSON, as it was typed."""


_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_AS_TYPED = json.JSONDecoder(parse_float=TypedNumber, parse_int=TypedNumber)


class Place(NamedTuple):
    file: str
    unit: str  # "line", "row" or "item"; or "byte", where the lines before it have not been counted
    number: int

    def __str__(self) -> str:
        if self.unit == "byte":
            with contextlib.suppress(RaysplitError, OSError):
                return str(Place(self.file, "line", lines_at(find_files([self.file])[0], [self.number])[0]))
        return f"{self.file}, {self.unit} {self.number}"

    @staticmethod
    def of(file: str | None, number: int | None) -> "Place | None":
        """From the two hidden columns."""
        return Place(file.partition(" ")[2], file.partition(" ")[0], number or 0) if file else None


class UnreadableRowError(InputError):
    """Its arguments are the row's place, and what is wrong as the rest of a sentence."""

    def __str__(self) -> str:
        return printable("{} {}".format(*self.args))


def lines_at(file: File, offsets: Sequence[int]) -> list[int]:
    """The number of the line that holds each of these bytes, which are in order."""
    found = []
    line = 1
    at = 0
    with file.open() as (stream, _):
        for offset in offsets:
            while at < offset and (data := stream.read(min(offset - at, 1 << 20))):
                line = line + int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
                at = at + len(data)
            found.append(line)
    return found


def span_of_line(file: File, number: int) -> range:
    """Returns the bytes of the line with this number. There are none if the file is shorter."""
    edges = [0] if number == 1 else []  # where it starts, and where the next does
    breaks_before = 0
    at = 0
    with file.open() as (stream, _):
        while len(edges) < 2 and (data := stream.read(1 << 20)):
            starts = at + 1 + np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
            lines = breaks_before + 2 + np.arange(len(starts))
            edges += starts[(lines == number) | (lines == number + 1)].tolist()
            breaks_before += len(starts)
            at += len(data)
    return range(*[*edges, at, at][:2])


def with_places(table: pa.Table, file: str, unit: str, numbers: Sequence[int] | np.ndarray) -> pa.Table:
    names = pa.DictionaryArray.from_arrays(np.zeros(table.num_rows, np.int32), [f"{unit} {file}"])
    return table.append_column(FILE, names).append_column(AT, pa.array(numbers, pa.int64()))


def places_of(table: pa.Table) -> list[Place | None]:
    if FILE not in table.column_names:
        return [None] * table.num_rows
    return list(map(Place.of, table[FILE].to_pylist(), table[AT].to_pylist()))


def records_of(table: pa.Table, numbers_as_text: bool = False) -> list[Row | None]:
    """The rows that travel whole, and None for the others. `numbers_as_text` keeps a number as it was typed."""
    if RECORD not in table.column_names:
        return [None] * table.num_rows
    texts, blobs = (field.to_pylist() for field in columns.whole(table[RECORD]).flatten())
    found = zip(texts, blobs, places_of(table), strict=True)
    return [text and _parsed(text, own, place, numbers_as_text) for text, own, place in found]


def _parsed(text: str, blobs: list[bytes], place: Place | None, numbers_as_text: bool) -> Any:
    if text.startswith(BROKEN):
        raise UnreadableRowError(place, text.split(BROKEN)[1])
    try:
        row = _AS_TYPED.decode(text) if numbers_as_text and not blobs else objects.load(text, blobs)
        if not blobs and _SURROGATE.search(text):
            json.dumps(row, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise UnreadableRowError(
            place, "has half of a \\u surrogate pair, which is no character. Remove it."
        ) from error
    except ValueError as error:
        raise UnreadableRowError(place, NOT_JSON.format(getattr(error, "msg", error))) from error
    except RecursionError as error:
        raise UnreadableRowError(place, TOO_DEEP) from error
    row = {"messages": row} if isinstance(row, list) and row and is_turn(row[0]) else row
    if not isinstance(row, dict):
        raise UnreadableRowError(place, 'is not an object. Write each row as {"text": "..."}.')
    if text.count("[") + text.count("{") > MAX_NESTING and is_too_deep(list(row.values())):
        raise UnreadableRowError(place, TOO_DEEP)
    of_folders = partitions.of_file(place.file) if place else None
    return row | {key: value for key, value in of_folders.items() if key not in row} if of_folders else row


def is_turn(value: Any) -> bool:
    """Whether this is a turn of a chat."""
    return isinstance(value, (dict, Mapping)) and ("role" in value or "from" in value)


def with_numbers(value: Any) -> Any:
    """The value as it would have been read without `numbers_as_text`."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_numbers, value))
    return json.loads(value) if isinstance(value, TypedNumber) else value


def expanded(table: pa.Table, only: str | None = None) -> pa.Table:
    """The table with its rows' own columns, or the `only` one, beside the hidden ones."""
    if FILE not in table.column_names:
        return table
    table = table if RECORD in table.column_names else partitions.added_to(table)
    found: dict[str, Any] = {}
    for field in table.schema:
        if only in (None, field.name) and columns.holds(field.type, lambda kind: isinstance(kind, pa.JsonType)):
            found[field.name] = [_from_json(field.type, each) for each in convert.to_values(table[field.name])]
    records = records_of(table)
    present = set(table.column_names)
    wanted: list[Any] = [record or {} for record in records]
    if only:
        wanted = [record.keys() & {only} for record in wanted]
    for name in columns.names_of_all(wanted):
        own = found.get(name) or (convert.to_values(table[name]) if name in present else [None] * len(table))
        found[name] = [
            value if record is None else record.get(name) for record, value in zip(records, own, strict=True)
        ]
    made = convert.to_table(found)
    return pa.table({name: each[name] for each in (table, made) for name in each.column_names})


def _from_json(kind: pa.DataType, value: Any) -> Any:
    if value is None or isinstance(kind, pa.JsonType):
        return value and json.loads(value)
    if columns.is_list(kind):
        return [_from_json(kind.value_type, item) for item in value]
    return {each.name: _from_json(each.type, value[each.name]) for each in kind} if pa.types.is_struct(kind) else value
