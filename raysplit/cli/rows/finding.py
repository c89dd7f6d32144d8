"""Finding the lines of a record that stand for one line of a user's file."""

import functools
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysplit.errors import InputError, RaysplitError
from raysplit.files.find import find_files
from raysplit.files.rows import Place, span_of_line
from raysplit.record.origins import read_place

_BY_BYTE = ", byte "


def lines_at_place(words: str, tables: Iterable[pa.Table]) -> list[dict[str, Any]]:
    """The file may be named by its path from here, or by the end of its path."""
    if (asked := read_place(words)) is None:
        raise InputError(f"--find takes a file and a line, as in data.jsonl:12, not {words!r}.")
    by_file: dict[str, list[dict[str, Any]]] = {}
    for table in tables:
        is_by_byte = pc.match_substring(table["place"], _BY_BYTE)
        has_the_number = pc.ends_with(table["place"], f" {asked.number}")
        numbered = table.filter(has_the_number if asked.unit == "byte" else pc.and_not(has_the_number, is_by_byte))
        for line in numbered.to_pylist() + _by_their_bytes(table.filter(is_by_byte), asked):
            by_file.setdefault(line["place"].rpartition(", ")[0], []).append({"update": None, **line})
    names = _files_meant(asked.file, list(by_file))
    if len(names) > 1:
        raise InputError(f"{asked.file} could be {names[0]} or {names[1]}. Give more of its path.")
    if not names:
        raise InputError(
            f"The record has no row at {words}. The run had not come to it, it was held out to evaluate on, or no row "
            "of the run's files starts there."
        )
    return by_file[names[0]]


def _files_meant(asked: str, names: list[str]) -> list[str]:
    if whole := [name for name in names if name in (asked, os.path.abspath(asked))]:
        return whole
    if ending := [name for name in names if name.endswith(f"/{asked}") and not os.path.exists(asked)]:
        return ending
    return [name for name in names if os.path.realpath(name) == os.path.realpath(asked)]


def _by_their_bytes(table: pa.Table, asked: Place) -> list[dict[str, Any]]:
    """Rows of large or remote files are recorded by their bytes. Only the files that may be meant are read."""
    if not len(table) or asked.unit == "byte":
        return []
    halves = pc.split_pattern(table["place"], _BY_BYTE, max_splits=1, reverse=True)
    files = pc.list_element(halves, 0)
    found = []
    for name in files.unique().to_pylist():
        if span := _span_if_meant(name, asked):
            is_own = pc.equal(files, name)
            offsets = pc.list_element(halves.filter(is_own), 1).cast(pa.int64()).to_numpy()
            rows = table.filter(is_own).take(np.flatnonzero((span.start <= offsets) & (offsets < span.stop)))
            found += [line | {"place": str(Place(name, "line", asked.number))} for line in rows.to_pylist()]
    return found


@functools.cache
def _span_if_meant(name: str, asked: Place) -> range | None:
    try:
        return span_of_line(find_files([name])[0], asked.number) if _files_meant(asked.file, [name]) else None
    except (RaysplitError, OSError):
        return None
