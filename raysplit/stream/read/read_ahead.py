"""How many rows to ask of each source, so that the planner has its next ones in time and no more are held."""

import math
from collections.abc import Container

import numpy as np

from raysplit.plan import planner
from raysplit.plan.backlog import Backlog, Rules
from raysplit.stream.read.new_items import GATHERED_ROWS
from raysplit.stream.read.reader import ROUND_BYTES
from raysplit.stream.read.rounds import Wanted
from raysplit.stream.read.source import Source

_MOST_AHEAD = 4  # rounds that a source with a small share is read for at once, since each read has a cost
_WINDOW_BYTES = 8 * ROUND_BYTES  # on a rank


class ReadAhead:
    """Its answers are the same on every rank. They change when rows are read, and never which are trained."""

    def __init__(self, sources: list[Source], rules: Rules, world: int) -> None:
        self._sources = sources
        self._rules = rules
        self._world = world
        self._round_items = min(GATHERED_ROWS, world * min(each.round_rows for each in sources))
        # A window is the items that are packed, or grouped by length, together. It is held whole, so it is read whole.
        self._has_windows = rules.bundles_rows or rules.groups_by_length
        self._window_items = rules.shape.window if rules.groups_by_length else rules.shape.size
        self._round_bytes = _WINDOW_BYTES if self._has_windows else ROUND_BYTES
        self._rows_are_cheap = not self._has_windows and not any(each.setup.own.transform for each in sources)
        self._items = np.zeros(len(sources))  # that have arrived of each source
        self._amounts = np.zeros(len(sources))  # what the mix's weights count of those
        self._rows_for_an_item = np.ones(len(sources))

    @property
    def is_over_memory_limit(self) -> bool:
        return sum(each.pool_bytes for each in self._sources) > _WINDOW_BYTES

    def note_arrivals(self, source: int, items: np.ndarray) -> None:
        self._items[source] += len(items)
        self._amounts[source] += self._rules.mixing.amounts(items).sum()
        if not self._sources[source].has_items_to_gather:
            self._rows_for_an_item[source] = max(1, self._sources[source].rows_used) / max(1, self._items[source])

    def note_round(self, items: int) -> None:
        """The next window will take about as many items as the last round had."""
        if self._has_windows:
            self._window_items = items

    def wanted(self, backlog: Backlog, short: Container[int]) -> Wanted:
        """Returns what to read of the sources that are `short`, and of those that soon will be."""
        rows = {}
        for number, (source, share) in enumerate(zip(self._sources, self._next_items(backlog), strict=True)):
            fitting = self._world * self._round_bytes / source.row_bytes
            needed = min(share, fitting)
            lacking = needed - len(backlog.waiting[number])
            has_more = self._rules.mixing.stop == "all" or source.new_items.gathered_to.of_pass <= backlog.goals[number]
            if number not in short and not (has_more and lacking > needed / 8):
                continue
            items = max(lacking, needed / 4, 1)
            if self._rows_are_cheap:
                items = max(items, min(self._round_items, _MOST_AHEAD * needed, fitting))
            rows[source] = self._rows_for(number, items)
        return Wanted(rows, self._round_bytes)

    def _next_items(self, backlog: Backlog) -> np.ndarray:
        """Returns about how many items of each source the next round will take."""
        window = max(self._window_items, planner.window_size(backlog, self._rules) or 0)
        in_all = max(self._round_items, 1.05 * window + len(self._sources))
        shares = backlog.weights * np.maximum(self._items, 1) / np.maximum(self._amounts, 1)
        return in_all * shares / max(shares.sum(), 1e-9)

    def _rows_for(self, number: int, items: float) -> int:
        """Returns the rows that each rank must prepare for so many items in all, going by the rows so far."""
        source = self._sources[number]
        rows = round(items * self._rows_for_an_item[number], 6)
        if shuffle := source.order.shuffle:  # it gives no row until it has all of its own
            rows = max(rows, shuffle.size)
        return math.ceil(rows / self._world)
