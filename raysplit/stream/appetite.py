"""How many rows to ask of each source, so that the planner has its next ones in time and no more are held."""

import numpy as np

from raysplit.plan import planner
from raysplit.plan.backlog import Backlog, Rules
from raysplit.stream.reader import ROUND_BYTES
from raysplit.stream.source import Source

_GATHERED_ROWS = 1 << 15  # in a round over all ranks, so that what a rank gathers does not grow with their number
_MOST_AHEAD = 4  # rounds that a source with a small share is read for at once, since each read has a cost
_WINDOW_BYTES = 8 * ROUND_BYTES  # on a rank


class Appetite:
    """The sizes of the next reads, the same on every rank. They change when rows are read, never which are trained."""

    def __init__(self, sources: list[Source], rules: Rules, world: int) -> None:
        self._sources, self._rules, self._world = sources, rules, world
        self._round_items = min(_GATHERED_ROWS, world * min(each.options.round_rows for each in sources))
        self._has_windows = rules.bundles_rows or rules.groups_by_length
        self._is_plain = not self._has_windows and not any(each.options.transform for each in sources)
        self._window_items = rules.shape.window if rules.groups_by_length else rules.shape.size
        self._items, self._amounts = np.zeros((2, len(sources)))  # that have arrived, by source

    @property
    def round_bytes(self) -> int:
        """A window is held whole anyway, so it may be read at once."""
        return _WINDOW_BYTES if self._has_windows else ROUND_BYTES

    @property
    def is_cramped(self) -> bool:
        return sum(each.pool_bytes for each in self._sources) > _WINDOW_BYTES

    def note_arrivals(self, source: int, items: np.ndarray) -> None:
        self._items[source] += len(items)
        self._amounts[source] += self._rules.mixing.amounts(items).sum()

    def note_round(self, items: int) -> None:
        """The next window will take about as many items as the last."""
        self._window_items = items if self._has_windows else self._window_items

    def wanted(self, backlog: Backlog, short: list[int]) -> dict[Source, int]:
        """For the sources that are `short` and those that soon will be, the rows that each rank is to prepare."""
        window = max(self._window_items, planner.window_size(backlog, self._rules) or 0)
        shares = backlog.weights * np.maximum(self._items, 1) / np.maximum(self._amounts, 1)
        needs, wanted = max(self._round_items, 1.05 * window + len(shares)) * shares / max(shares.sum(), 1e-9), {}
        for number, source in enumerate(self._sources):
            fitting = self._world * self.round_bytes / source.row_bytes
            need = min(needs[number], fitting)
            lacking = need - len(backlog.waiting[number])
            has_more = self._rules.mixing.stop == "all" or source.frontier.of_pass <= backlog.goals[number]
            if number in short or (has_more and lacking > need / 8):
                shuffled = source.has_positions * (source.options.local_shuffle_buffer_size or 0)
                items = max(lacking, need / 4, 1, min(self._round_items, _MOST_AHEAD * need, fitting) * self._is_plain)
                rows = items * max(1, source.rows_used) / max(1, self._items[number])
                wanted[source] = int(np.ceil(max(rows, shuffled) / self._world))
        return wanted
