"""Taking rows from a mix's sources in their shares. This goes on from one epoch to the next."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raysplit.core import columns, join, mixing
from raysplit.core.columns import PASS, SOURCE
from raysplit.core.errors import InputError
from raysplit.core.packing import token_counts
from raysplit.core.stats import Stats
from raysplit.core.units import Units
from raysplit.stream.comm import Comm
from raysplit.stream.feed import round_rows
from raysplit.stream.mix import Mix
from raysplit.stream.mixed_source import MixedSource
from raysplit.stream.options import Options
from raysplit.stream.reader import ROUND_BYTES
from raysplit.stream.state import SourcePosition
from raysplit.stream.supply import meet
from raysplit.stream.transport import gather_numbers

_GATHERED_ROWS = 1 << 15  # in a round over all ranks, so that what a rank gathers does not grow with their number
_PASSES_AT_ONCE = 4
_FEWEST_ROWS = 8  # in a round on a rank


class Taken(NamedTuple):
    rows: pa.Table  # this rank's, in the order of the mix
    owners: np.ndarray  # the rank that has each row of the mix
    ends_epoch: bool


class Blend:
    """Apart from the sources' rows, its fields are the same on every rank."""

    def __init__(self, mix: Mix, sources: list[MixedSource], options: Options, comm: Comm, ordered: bool) -> None:
        self.mix, self.sources, self._options, self._comm, self._ordered = mix, sources, options, comm, ordered
        self.weights = np.array([each.at.weight for each in sources])
        # Rows or tokens that have been given a step, since the weights last changed.
        self.served = np.array([each.at.served for each in sources])
        self._goals, self._taken = [each.at.goal for each in sources], [each.at.taken for each in sources]
        self._step_rows = (1 if options.packing else options.batch_size or 1) * options.steps_multiple_of
        self._round_rows = max(self._step_rows, _FEWEST_ROWS)  # on a rank; it grows
        # By source: rows, their amount and their bytes, over all that have been seen waiting.
        self._seen = np.zeros((3, len(sources)))
        # By source: rows, and the amount that is left of its goal.
        self._waiting = np.zeros((2, len(sources)), np.int64)

    def tokens(self, table: pa.Table) -> np.ndarray:
        counts_them = self.mix.by == "tokens" and not self._options.packing and table.num_rows
        return self._options.lengths(table) if counts_them else token_counts(table)

    def _row_amounts(self, table: pa.Table) -> np.ndarray:
        return np.maximum(1, self.tokens(table)) if self.mix.by == "tokens" else columns.firsts(table).astype(np.int64)

    def amounts(self, units: Units) -> np.ndarray:
        """[unit, source]: what each counts for."""
        slots = np.arange(len(units)).repeat(np.diff(units.bounds)) * len(self.sources)
        slots = slots + columns.numbers(units.table, SOURCE)
        summed = np.bincount(slots, self._row_amounts(units.table), len(units) * len(self.sources))
        return summed.astype(np.int64).reshape(len(units), len(self.sources))

    def totals(self, label: str, *tables: pa.Table) -> np.ndarray:
        """Collective. [table, source]: what all ranks' rows count for."""
        mine = [
            np.bincount(columns.numbers(each, SOURCE), self._row_amounts(each), len(self.sources)) for each in tables
        ]
        everyone = self._comm.gather(label, self._options.timeout, np.ravel(mine).astype(np.int64).tolist())
        return everyone.sum(axis=0).reshape(len(tables), -1)

    def set_weights(self, weights: np.ndarray) -> None:
        """The shares follow new weights from here on, and make up for nothing that came before."""
        if (weights != self.weights).any():
            self.weights, self.served = weights, np.zeros_like(self.served)

    def set_goals(self, label: str, anew: bool) -> None:
        """Collective. Under "first", a source that is in mid-pass goes on into the next, so that no epoch is a stub."""
        mine = [int(columns.numbers(each.rows, PASS).min(initial=each.at.reading)) for each in self.sources]
        for number, current in enumerate(self._comm.gather(label, self._options.timeout, mine).min(axis=0).tolist()):
            if anew or self._goals[number] < 0:
                self._goals[number] = current + (self.mix.stop == "first" and self._taken[number] >= current)

    def give_back(self, table: pa.Table) -> None:
        with_returned = [each.with_returned(table) for each in self.sources]
        for source, rows in zip(self.sources, with_returned, strict=True):
            source.rows = rows

    def _wanted(self) -> dict[int, int]:
        """For each source that is running short, the rows that a rank is to make of it in a round."""
        rows, amount, size = np.maximum(self._seen, 1)
        shares = self.weights * rows / amount
        shares = shares / shares.sum()
        most = min(
            round_rows(self._options), _GATHERED_ROWS // self._comm.world, ROUND_BYTES / (shares @ (size / rows))
        )
        wanted = np.ceil(shares * max(self._step_rows, min(self._round_rows, most))).astype(np.int64)
        return {
            number: int(wanted[number])
            for number, source in enumerate(self.sources)
            if self._waiting[0, number] < wanted[number] * self._comm.world
            and (self.mix.stop == "all" or source.at.reading <= self._goals[number])
        }

    def prefetch(self) -> None:
        for number, rows in self._wanted().items():
            if (supply := self.sources[number].supply) is not None:
                supply.request(rows)

    def read(self, label: str, stats: Stats, since: float) -> float:
        """Collective. Reads from the sources that are running short. `since` and the result are as `meet` needs."""
        wanted = self._wanted()
        for _ in range(_PASSES_AT_ONCE):
            if not wanted:
                break
            supplies = [self.sources[number].open(label) for number in wanted]
            for supply, rows in zip(supplies, wanted.values(), strict=True):
                supply.request(rows)
            headers = meet(supplies, self._comm, label, self._options.timeout, self._ordered, since)
            since = time.monotonic() if headers.ready.all() else since
            with self._comm.fail_together(label, self._options.timeout):
                for number in wanted:
                    self.sources[number].add_arrivals()
            for number, by_rank in zip(wanted, headers, strict=True):
                self.sources[number].take_in(label, by_rank, stats)
                self._waiting[0, number] += by_rank.units.sum()
            # A pass over a small source may be far less than a round needs, and another costs little.
            wanted = {number: rows for number, rows in self._wanted().items() if self.sources[number].is_kept}
        self._round_rows = min(2 * self._round_rows, _GATHERED_ROWS)
        return since

    def take(self, label: str, on_the_way: np.ndarray, step_rows: int, begun: int) -> Taken:
        """Collective. As many rows as can be put in order. `on_the_way` were taken earlier, and have no step yet.

        Within each `step_rows`, of which `begun` have been taken, a source's rows stay together, so none is copied.
        """
        comm, timeout, live = self._comm, self._options.timeout, np.flatnonzero(self.weights).tolist()
        with comm.fail_together(label, timeout):
            mine = np.concatenate([self._described(self.sources[number]) for number in live])
        found, counts = gather_numbers(comm, label, timeout, mine)
        owners, waiting, queues = np.arange(comm.world).repeat(counts), [], []
        for number in live:
            own = np.flatnonzero(found[:, 0] == number)
            # A pass is finished before the next is begun. Within one the ranks take turns, so that few rows move.
            turn = np.arange(len(own)) - np.searchsorted(owners[own], owners[own])
            own = own[np.argsort(found[own, 1] * len(own) + turn, kind="stable")]
            is_read = self.sources[number].at.reading > self._goals[number]
            waiting.append(
                mixing.Waiting(found[own, 2], int((found[own, 1] <= self._goals[number]).sum()) if is_read else None)
            )
            queues.append(own)
        order, ends = mixing.choose(waiting, (self.served + on_the_way)[live], self.weights[live], self.mix.stop)
        order = order[np.argsort((begun + np.arange(len(order))) // step_rows * len(live) + order, kind="stable")]
        chosen, parts = np.empty(len(order), np.int64), []
        for index, (number, own) in enumerate(zip(live, queues, strict=True)):
            places, source = np.flatnonzero(order == index), self.sources[number]
            chosen[places], left = own[: len(places)], own[len(places) :]
            self._taken[number] = int(found[chosen[places], 1].max(initial=self._taken[number]))
            self._seen[:, number] += len(own), found[own, 2].sum(), found[own, 3].sum()
            self._waiting[:, number] = len(left), found[left, 2][found[left, 1] <= self._goals[number]].sum()
            count = int((owners[chosen[places]] == comm.rank).sum())
            parts.append(source.rows.slice(0, count))
            source.rows = source.rows.slice(count)
        with comm.fail_together(label, timeout):
            rows, own_order = join.concat(parts), order[owners[chosen] == comm.rank]
            rows = columns.select(rows, np.argsort(np.argsort(own_order, kind="stable"))) if len(own_order) else rows
        return Taken(rows, owners[chosen], ends)

    def _described(self, source: MixedSource) -> np.ndarray:
        """For each waiting row: its source, its pass, its amount and about its bytes."""
        rows = source.rows
        try:
            amounts = self._row_amounts(rows)
        except InputError as error:
            raise InputError(f"The tokens of source {source.name!r} cannot be counted. {error}") from error
        size = np.full(len(rows), rows.nbytes // max(1, len(rows)))
        return np.column_stack([columns.numbers(rows, SOURCE), columns.numbers(rows, PASS), amounts, size])

    def rows_left(self, sizes: Mapping[str, int | None]) -> float | None:
        """About how many more rows the epoch will take, given each source's size."""
        times, rate = [], 0.0
        for number in np.flatnonzero(self.weights).tolist():
            source, (rows, amount, _) = self.sources[number], np.maximum(self._seen[:, number], 1)
            if (size := sizes[source.name]) is None:
                return None
            unread = max(0, (self._goals[number] + 1 - source.at.reading) * size - source.used)
            made = source.usage.units / source.usage.rows if source.usage.rows else 1
            times.append((self._waiting[1, number] + unread * made * amount / rows) / self.weights[number])
            rate += self.weights[number] * rows / amount
        return float((min if self.mix.stop == "first" else max)(times) * rate)

    def positions(self, label: str, unused: pa.Table, served: Sequence[int]) -> dict[str, SourcePosition]:
        """Collective. `unused` were taken and have not been yielded, and `served` leaves them out."""
        return {
            source.name: replace(
                source.position(label, unused),
                goal=self._goals[number],
                taken=self._taken[number],
                served=int(served[number]),
                weight=int(self.weights[number]),
            )
            for number, source in enumerate(self.sources)
        }
