"""What the user is told once for each kind: with the number of rows that it holds for, and the first of them."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from raysplit.record.notes import EQUAL_SIDES, NO_LOSS, PROSE_MISSING, SAME_SIDES, TOO_LONG, VALUE_MISSING, Note

_SAID = {
    PROSE_MISSING: (
        "The text under {topic!r} is left out of training in {count}, first at {first}. The layout or the chat "
        "template has no place for it. If that is meant, pass --drop_columns {topic}, or in a script remove it."
    ),
    NO_LOSS: (
        "No token has loss, once cut to max_length, in {count}, first at {first}. They are left out. "
        "To train them, raise --max_length."
    ),
    TOO_LONG: "{count} do not fit max_length, first at {first}. They are left out. To train them, raise --max_length.",
    SAME_SIDES: (
        "Chosen and rejected are equal, once cut to max_length, in {count}, first at {first}. They teach nothing. "
        "If they differ further on, raise --max_length."
    ),
    EQUAL_SIDES: "Chosen and rejected are equal in the file, in {count}, first at {first}. They teach nothing.",
    VALUE_MISSING: "",
}


class Remark(NamedTuple):
    rows: int
    order: list[int]  # of its first row
    first: str


class Remarks:
    """Those of one source, by kind and topic."""

    def __init__(self) -> None:
        self.found: dict[tuple[str, str], Remark] = {}
        self._told: set[tuple[str, str]] = set()

    def summary(self, notes: Iterable[Note]) -> list[list[Any]]:
        """The notes, counted, as values that `add` takes and JSON can carry."""
        groups: dict[tuple[str, str], list[Note]] = {}
        for note in notes:
            if note.kind in _SAID:
                topic = note.reason if note.kind in (PROSE_MISSING, VALUE_MISSING) else ""
                groups.setdefault((note.kind, topic), []).append(note)
        firsts = {about: min(own, key=_order) for about, own in groups.items() if about not in self._told}
        # Naming a row may mean counting a file's lines.
        return [[*about, len(groups[about]), _order(note), self._name(about, note)] for about, note in firsts.items()]

    def _name(self, about: tuple[str, str], note: Note) -> str:
        known = self.found.get(about)
        is_by_byte = (note.origin.file or "").startswith("byte ")
        return known.first if known and (is_by_byte or known.order <= _order(note)) else note.row_name

    def add(self, summary: list[list[Any]]) -> None:
        for kind, topic, count, order, first in summary:
            known = self.found.get((kind, topic), Remark(0, order, first))
            self.found[kind, topic] = Remark(known.rows + count, *min((known.order, known.first), (order, first)))

    def count(self, kind: str) -> int:
        return sum(remark.rows for (own, _), remark in self.found.items() if own == kind)

    def untold(self, of_rows: str) -> Iterator[str]:
        """The warnings that have not been given yet. `of_rows` says how many rows were looked at."""
        for (kind, topic), remark in self.found.items():
            if (kind, topic) not in self._told and _SAID[kind]:
                self._told.add((kind, topic))
                first = remark.first.replace("The row", "the row", 1)
                yield _SAID[kind].format(topic=topic, count=f"{remark.rows:,} of {of_rows}", first=first)


def _order(note: Note) -> list[int]:
    """Of shuffled rows, the first in their file is the easiest to look up."""
    return [note.origin.at or 0, note.position]
