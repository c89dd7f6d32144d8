"""`exclude`: lines of a record, and the rows that they stand for."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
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


OtherKeys = Callable[[pa.Table], np.ndarray | None]
RowsAt = Callable[[str, Sequence[int]], Iterable[pa.Table]]  # takes the name of a file, and numbers of its lines


class Line(NamedTuple):
    """A line picks rows `by` the first of "key", "id" and "place" that it has."""

    source: str | None
    by: str
    value: str
    name: str  # for a warning
    place: str | None = None  # beside a key

    def stored(self) -> list[str | None]:
        """Returns the line as checkpoints hold it."""
        return [self.source, self.by, self.value, self.name, self.place]

    @staticmethod
    def of_stored(values: Sequence[Any]) -> "Line":
        source, by, value, name, place = values
        return Line(source=source, by=by, value=value, name=name, place=place)


@dataclass(frozen=True)
class Exclusion:
    lines: tuple[Line, ...] = ()
    is_reset: bool = False  # it was given with no lines, which takes back those that a resumed run has kept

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
        return Exclusion(tuple(dict.fromkeys(map(_line, given))), is_reset=not given)

    def keeping(self, earlier: Iterable[Line]) -> "Exclusion":
        """Returns the exclusion of a resumed run, which also has the stored lines of the run so far."""
        if self.is_reset:
            return self
        return Exclusion(tuple(dict.fromkeys([*earlier, *self.lines])))

    def lines_for(self, source: str) -> list[Line]:
        """Ids, and so keys, mean something only within one source."""
        return [line for line in self.lines if not source or line.source in (None, source)]


def _line(given: dict[str, Any]) -> Line:
    source, key, own_id, place = (given.get(name) for name in ("source", "key", "id", "place"))
    name = str(place or (f"key {key}" if own_id in (None, "") else f"id {own_id}"))
    place = _in_full(str(place))
    if isinstance(key, str) and re.fullmatch("[0-9a-f]{16}", key):
        return Line(source or None, "key", key, name, place)
    if key in (None, "") and own_id not in (None, ""):
        return Line(source or None, "id", str(own_id), name)
    if key in (None, "") and place:
        return Line(source or None, "place", place, name)
    raise InputError(f"A line of exclude has no key of 16 hex digits, no id and no place: {str(given)[:200]}. {_FIX}")


def _in_full(place: str) -> str | None:
    if not (found := read_place(place)):
        return None
    return f"{found.file if '://' in found.file else os.path.abspath(found.file)} {found.number}"


class Matcher:
    """Finds the excluded rows of one source, and notes which lines have matched.

    Equal rows have one key. A line that also has a place picks only the copy there, unless the row has since moved.
    """

    def __init__(
        self, lines: Sequence[Line], other_keys: OtherKeys = lambda _: None, rows_at: RowsAt | None = None
    ) -> None:
        """`other_keys` gives rows the keys of another format version. `rows_at` reads rows back, with their keys."""
        self.lines = lines
        self.has_matched = np.zeros(len(lines), bool)
        self._other_keys = other_keys
        self._rows_at = rows_at
        self._by: dict[str, list[int]] = defaultdict(list)  # the lines' numbers, by what they pick rows by
        self._keyed: dict[tuple[int, str | None], list[int]] = defaultdict(list)  # the same, by key and place
        for number, line in enumerate(lines):
            if line.by == "key":
                self._keyed[int(line.value, 16), line.place].append(number)
            else:
                self._by[line.by].append(number)
        self._values = {by: pa.array([lines[n].value for n in own], pa.large_string()) for by, own in self._by.items()}
        self.keys = np.array([key for key, _ in self._keyed], np.uint64)

    def matches(self, table: pa.Table) -> np.ndarray:
        found = np.zeros(len(table), bool)
        for by, numbers in self._by.items():
            own = _values(filled(table), by)
            wanted = self._values[by]
            if (are_in := pc.is_in(own, wanted).to_numpy(zero_copy_only=False)).any():
                found |= are_in
                self.has_matched[numbers] |= pc.is_in(wanted, own.filter(are_in)).to_numpy(zero_copy_only=False)
        for row, key, place in self._with_listed_keys(table):
            numbers = self._keyed.get((key, place)) or self._of_any_copy.get(key, [])
            found[row] |= bool(numbers)
            self.has_matched[numbers + self._keyed.get((key, None), [])] = True
        return found

    def note_matches(self, table: pa.Table) -> None:
        """Marks the lines that these rows match, for rows that will not go through `matches`."""
        self.matches(table)

    def _with_listed_keys(self, table: pa.Table) -> Iterator[tuple[int, int, str | None]]:
        """Gives the index, the key and the place of each row whose key some line has."""
        if not self._keyed or not len(table):
            return
        origins = filled(table)
        for keys in (origins[KEY].fill_null(0).to_numpy(), self._other_keys(table)):
            if keys is not None and len(rows := np.flatnonzero(np.isin(keys, self.keys))):
                places = _values(origins, "place").take(rows).to_pylist()
                yield from zip(rows.tolist(), keys[rows].tolist(), places, strict=True)

    @cached_property
    def _of_any_copy(self) -> dict[int, list[int]]:
        """By key, the lines whose rows are not known to be at their places. It reads those back from the files."""
        by_file = defaultdict(list)
        for file, _, number in (place.rpartition(" ") for _, place in self._keyed if place):
            by_file[file].append(int(number))
        in_place = set()
        for file, numbers in by_file.items():
            if self._rows_at:
                for table in self._rows_at(file, numbers):
                    in_place |= {(key, place) for _, key, place in self._with_listed_keys(table)}
        lines: dict[int, list[int]] = defaultdict(list)
        for key, place in self._keyed.keys() - in_place:
            lines[key] += self._keyed[key, place]
        return lines


def _values(origins: dict[str, pa.Array], by: str) -> pa.Array:
    text = pa.large_string()
    if by == "place":
        files = pc.replace_substring_regex(origins[FILE], "^(line|row|item) ", "")
        return pc.binary_join_element_wise(files, origins[AT].cast(text), pa.scalar(" ", text))
    return pc.coalesce(origins[ID_TEXT], origins[ID].cast(text))
