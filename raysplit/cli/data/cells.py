"""Finding the rows that lack a cell which nearly all others have."""

from collections import Counter
from collections.abc import Iterable

from raysplit.arrow.convert import Row
from raysplit.cli.data import layout as layouts
from raysplit.cli.data.layout import Layout
from raysplit.errors import InputError

_RARELY = 0.02  # a cell that no more than this share of the rows lack is one that a row needs


class FilledCells:
    """Counts how many of the first rows have text in each column of a layout."""

    def __init__(self, layout: Layout) -> None:
        self._names = [name for name in layout.columns if name not in layout.optional]
        self._filled: Counter[str] = Counter()
        self.rows = 0  # that have any text

    def count(self, rows: Iterable[Row]) -> None:
        for row in rows:
            by_name = {layouts.plain(name): value for name, value in row.items()}
            filled = [name for name in self._names if layouts.has_text(by_name.get(layouts.plain(name)))]
            self._filled.update(filled)
            self.rows += bool(filled)

    @property
    def always_empty(self) -> list[str]:
        return [name for name in self._names if not self._filled[name]]

    @property
    def needed(self) -> tuple[str, ...]:
        """The columns that nearly every row has. A row without one is no example, as with a sheet's line of totals."""
        least = max(2, self.rows - max(1, self.rows * _RARELY))
        return tuple(name for name in self._names if self._filled[name] >= least)


def refuse_empty_cells(row: Row, needed: Iterable[str]) -> None:
    for name in needed:
        if not layouts.has_text(layouts.look_up(row, name)):
            raise InputError(
                f"has no {name}, which the other rows have. Fill it in, or remove the row. If it may be empty, write "
                f"it as {{{name}:optional}} in --text, --prompt or --completion."
            )
