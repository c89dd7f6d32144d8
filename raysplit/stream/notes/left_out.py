"""This rank's notes on the rows that it has read and will not train, kept until someone asks for them."""

from collections.abc import Iterable, Sequence

import pyarrow as pa

from raysplit.arrow.columns import SOURCE
from raysplit.record import origins
from raysplit.record.folder import LEFT_OUT_LINES
from raysplit.record.notes import BAD, LEFT_OUT, Note
from raysplit.safe_text import printable

_REASON_LENGTH = 500


class LeftOutRows:
    """It keeps one epoch's bad rows. Once a trainer has said that it will take them, it keeps all kinds until then."""

    def __init__(self, sources: Sequence[str]) -> None:
        self._sources = sources
        self._notes: list[tuple[int, Note]] = []  # each with the number of its source
        self._will_be_taken = False

    def keep_until_taken(self) -> None:
        self._will_be_taken = True

    def begin_epoch(self) -> None:
        if not self._will_be_taken:
            self._notes = []

    def add(self, source: int, notes: Iterable[Note]) -> None:
        kinds = LEFT_OUT if self._will_be_taken else (BAD,)
        self._notes += [(source, note) for note in notes if note.kind in kinds]

    def take(self, epoch: int) -> pa.Table | None:
        """Returns the lines, if there are any, and forgets them."""
        lines = self.lines(epoch) if self._notes else None
        self._notes = []
        return lines

    def lines(self, epoch: int) -> pa.Table:
        """Returns the notes as lines of a run's record."""
        if not self._notes:
            return LEFT_OUT_LINES.empty_table()
        sources, notes = zip(*self._notes, strict=True)
        known_by = origins.as_table([note.origin for note in notes])
        labels = pa.table({SOURCE: sources, **{name: known_by[name] for name in known_by.column_names}})
        return pa.table(
            {
                "epoch": [epoch] * len(notes),
                **origins.as_lines(labels, self._sources),
                "kind": [note.kind for note in notes],
                "reason": [printable(note.reason)[:_REASON_LENGTH] for note in notes],
            }
        )
