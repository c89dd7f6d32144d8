"""`exclude`: lines of a record, and the rows that they stand for."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysplit.arrow.canonical import canonical
from raysplit.arrow.columns import AT, FILE, ID, ID_TEXT, KEY
from raysplit.errors import InputError
from raysplit.files.delimited import Dialect
from raysplit.files.features import Decoder
from raysplit.files.find import find_files
from raysplit.files.pieces import FileSet
from raysplit.health.logs import current_rank, logger
from raysplit.record.origins import filled, read_place

_FIX = "Give lines from raysplit.trained_rows, as a table or a file, or what `raysplit rows --json` prints."


class Line(NamedTuple):
    """A line picks rows `by` the first of "key", "id" and "place" that it has."""

    source: str | None
    by: str
    value: str
    name: str  # for a warning


@dataclass(frozen=True)
class Exclusion:
    lines: tuple[Line, ...] = ()

    @staticmethod
    def of(given: Any) -> "Exclusion":
        if given is None or isinstance(given, Exclusion):
            return given or Exclusion()
        if isinstance(given, str | os.PathLike):
            tables = FileSet(find_files([os.fspath(given)]), Dialect()).from_the_start()
            given = [row for table in tables for row in Decoder().rows(canonical(table))]
        elif hasattr(given, "__arrow_c_stream__"):
            given = pa.table(given).to_pylist()
        if not isinstance(given, list) or not all(isinstance(each, dict) for each in given):
            raise InputError(f"exclude cannot be this {type(given).__name__}. {_FIX}")
        if not given and current_rank() == 0:
            logger.warning("exclude has no lines, so no row is left out.")
        return Exclusion(tuple(dict.fromkeys(map(_line, given))))

    def lines_for(self, source: str) -> list[Line]:
        """Ids, and so keys, mean something only within one source."""
        return [line for line in self.lines if not source or line.source in (None, source)]


def _line(given: dict[str, Any]) -> Line:
    source, key, own_id, place = (given.get(name) for name in ("source", "key", "id", "place"))
    name = str(place or (f"key {key}" if own_id in (None, "") else f"id {own_id}"))
    if isinstance(key, str) and re.fullmatch("[0-9a-f]{16}", key):
        return Line(source or None, "key", key, name)
    if key in (None, "") and own_id not in (None, ""):
        return Line(source or None, "id", str(own_id), name)
    if key in (None, "") and (found := read_place(str(place))):
        file = found.file if "://" in found.file else os.path.abspath(found.file)
        return Line(source or None, "place", f"{file} {found.number}", name)
    raise InputError(f"A line of exclude has no key of 16 hex digits, no id and no place: {str(given)[:200]}. {_FIX}")


class Matcher:
    """Finds the excluded rows of one source, and notes which lines have matched."""

    def __init__(self, lines: Sequence[Line]) -> None:
        self.lines, self.has_matched = lines, np.zeros(len(lines), bool)
        self._by = {by: [n for n, line in enumerate(lines) if line.by == by] for by in {line.by for line in lines}}
        self._values = {by: pa.array([lines[n].value for n in own], pa.large_string()) for by, own in self._by.items()}
        self.keys = np.array([int(lines[n].value, 16) for n in self._by.get("key", ())], np.uint64)
        self._values["key"] = pa.array(self.keys)

    def matches(self, table: pa.Table) -> np.ndarray:
        found = np.zeros(len(table), bool)
        for by, numbers in self._by.items():
            own, wanted = _values(filled(table), by), self._values[by]
            if (are_in := pc.is_in(own, wanted).to_numpy(zero_copy_only=False)).any():
                found |= are_in
                self.has_matched[numbers] |= pc.is_in(wanted, own.filter(are_in)).to_numpy(zero_copy_only=False)
        return found


def _values(origins: dict[str, pa.Array], by: str) -> pa.Array:
    text = pa.large_string()
    if by == "place":
        files = pc.replace_substring_regex(origins[FILE], "^(line|row|item) ", "")
        return pc.binary_join_element_wise(files, origins[AT].cast(text), pa.scalar(" ", text))
    return origins[KEY] if by == "key" else pc.coalesce(origins[ID_TEXT], origins[ID].cast(text))
