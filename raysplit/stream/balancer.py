"""Dealing the steps of plain rounds anew, by cost.

The rounds underneath are exactly those of a run with no balancing. So an update that is dealt anew keeps its rows.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from raysplit.core import mixing
from raysplit.core.balance import Places
from raysplit.core.strategy import Strategy
from raysplit.core.units import NO_UNITS, Units
from raysplit.stream.reader import ROUND_BYTES
from raysplit.stream.rounds import Dealer, EpochContext
from raysplit.stream.state import Position
from raysplit.stream.transport import Round, carry_out, gather_numbers

_WINDOW_BYTES = 8 * ROUND_BYTES  # on a rank; a window of large rows is shorter

Amounts = Callable[[Units], np.ndarray]


class Balancer:
    def __init__(self, context: EpochContext, inner: Dealer, strategy: Strategy, amounts: Amounts | None) -> None:
        """`amounts` gives what each unit holds of each source, for a mix."""
        comm, start, self._takers = context.comm, context.start, context.groups.leaders
        self._inner, self._strategy, self._amounts, self._comm = inner, strategy, amounts, comm
        self._stats, self._label, self._timeout = context.stats, context.label, context.options.timeout
        self._rng = np.random.default_rng([context.options.local_shuffle_seed or 0, start.epoch, start.step])
        self._latest = Round(NO_UNITS, np.zeros((0, comm.world), np.int64), NO_UNITS, False)
        self._filler = self._left = self._units = NO_UNITS
        self._sizes = self._latest.sizes  # of the plain steps that `_units` fill
        self._is_over = False
        self._left_count = 0  # over all ranks: with `max_tokens`, rows that did not fill an update

    @property
    def used(self) -> int:
        return self._inner.used

    def next(self) -> Round:
        comm, strategy, label, timeout = self._comm, self._strategy, self._label, self._timeout
        while True:
            sizes, units = self._take_steps()
            is_last = self._latest.is_last and not len(self._sizes)
            with comm.fail_together(label, timeout):
                units = Units.concat([self._left, units])
                mine = strategy.measure(units)
            numbers, counts = gather_numbers(comm, label, timeout, mine)
            if strategy.max_tokens:
                places = strategy.plan_by_tokens(numbers, counts[self._takers], is_last, self._rng)
            elif len(sizes):
                places = strategy.plan(numbers, sizes[:, self._takers], self._rng)
            else:
                return self._latest  # the epoch has nothing left
            if self._amounts and strategy.balance == "window" and places.steps:
                places = self._mixed_evenly(places, gather_numbers(comm, label, timeout, self._amounts(units))[0])
            places = places._replace(rank=self._takers[places.rank])
            dealt, self._left, moved = carry_out(comm, label, timeout, units, places, counts)
            self._stats.moved += moved
            self._left_count = int((places.step < 0).sum())
            if places.steps or is_last:
                dropped = Units.concat([self._latest.dropped, self._left]) if is_last else NO_UNITS
                self._is_over = is_last
                return Round(dealt, places.sizes(comm.world), self._filler, is_last, dropped)

    def _mixed_evenly(self, places: Places, amounts: np.ndarray) -> Places:
        """A source may have rows of its own length, and so steps of its own. They must not come in runs."""
        by_step = np.zeros((places.steps + 1, amounts.shape[1]))  # units that wait fall into the last line
        np.add.at(by_step, places.step, amounts)
        totals = by_step[:-1].sum(axis=0)
        return places.in_order(mixing.even_order(by_step[:-1], 0 * totals, totals / max(1, totals.sum()))[0])

    def _take_steps(self) -> tuple[np.ndarray, Units]:
        """As many whole updates as are to be planned at once, or the rest of the epoch."""
        comm, update = self._comm, self._strategy.update_steps
        if not len(self._sizes):
            self._add_round()
        fewest, most = self._strategy.stretch(int(self._sizes.sum(axis=1).max(initial=1)))
        while len(self._sizes) < fewest and not self._latest.is_last:
            is_large = comm.gather(self._label, self._timeout, [self._units.table.nbytes > _WINDOW_BYTES]).any()
            if is_large and len(self._sizes) >= update:
                break
            self._add_round()
        count = len(self._sizes)
        count = count if self._latest.is_last and count <= most else min(most, count // update * update)
        sizes, self._sizes = self._sizes[:count], self._sizes[count:]
        mine = int(sizes[:, comm.rank].sum())
        units, self._units = self._units.slice(0, mine), self._units.slice(mine)
        return sizes, units

    def _add_round(self) -> None:
        self._latest = self._inner.next()
        with self._comm.fail_together(self._label, self._timeout):
            self._units = Units.concat([self._units, self._latest.units])
        self._sizes = np.concatenate([self._sizes, self._latest.sizes])
        self._filler = self._latest.filler if len(self._latest.filler) else self._filler

    def prefetch(self) -> None:
        self._inner.prefetch()

    def yielded(self, units: Units) -> None:
        self._inner.yielded(units)

    def position(self, label: str, step: int, unused: Units) -> Position:
        return self._inner.position(label, step, Units.concat([unused, self._left, self._units]))

    def end(self, step: int) -> Position:
        return self._inner.end(step)

    def units_left(self, total_rows: Any) -> float | None:
        left = 0 if self._latest.is_last else self._inner.units_left(total_rows)
        return None if left is None else left + int(self._sizes.sum()) + self._left_count

    def close(self, unused: Units) -> None:
        self._inner.close(unused if self._is_over else Units.concat([unused, self._left, self._units]))
