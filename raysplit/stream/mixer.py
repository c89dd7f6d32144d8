"""Rounds from a mix: the rows that `Blend` takes are packed, and given steps in an order that keeps the shares."""

import time
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from raysplit.core import columns, join, mixing
from raysplit.core.balance import Places
from raysplit.core.columns import EMPTY, PASS, SOURCE
from raysplit.core.packing import Packer
from raysplit.core.plan import Holding, plan_round
from raysplit.core.stats import SourceStats, Stats
from raysplit.core.units import NO_UNITS, Units
from raysplit.stream.blend import Blend
from raysplit.stream.rounds import EpochContext
from raysplit.stream.state import Position
from raysplit.stream.transport import Round, carry_out, gather_numbers

_MOST_HELD = 64  # packs for each rank that wait for others which even out their shares


class Mixer:
    def __init__(self, context: EpochContext, blend: Blend, dormant: Position) -> None:
        """`dormant` has the sources that were taken out of the mix, whose state is kept."""
        self._context, self._blend, self._dormant = context, blend, dormant.sources
        self._comm, self._label, self._options = context.comm, context.label, context.options.for_counting()
        packing = self._options.packing
        self._packer = packing and Packer(packing, in_order=True)
        self._units = NO_UNITS  # taken, and not yet given a step
        self._dropped = NO_UNITS  # by `drop_last`; a resume before the last batch may yet train them
        self._owners = np.zeros(0, np.int64)  # of all ranks' such units, in the order of the mix
        self._on_the_way = np.zeros(len(blend.sources), np.int64)  # what they and unfinished packs hold of each source
        self._given_back = False
        self._step, self._rows_taken, self._units_dealt = context.start.step, 0, 0
        context.stats.sources.update({source.name: SourceStats() for source in blend.sources})

    @property
    def used(self) -> int:
        return self._rows_taken

    def next(self) -> Round:
        comm, label, options, blend = self._comm, self._label, self._options, self._blend
        since, until_stage = time.monotonic(), self._enter_stage()
        step_rows = 1 if self._packer else (options.batch_size or 1) * len(self._context.groups.leaders)
        while True:
            since = blend.read(label, self._context.stats, since)
            rows, owners, is_last = blend.take(label, self._on_the_way, step_rows, len(self._owners))
            self._rows_taken += len(owners)
            with comm.fail_together(label, options.timeout):
                made = self._packer.pack_documents(rows, is_last) if self._packer else Units.of_rows(rows)
                self._units = Units.concat([self._units, made])
            self._owners = np.concatenate([self._owners, owners])
            this = self._deal(is_last, until_stage)
            if len(this.sizes) or this.is_last:
                return this

    def _enter_stage(self) -> int | None:
        """Sets the weights, and says for how many steps they hold."""
        start, mix, each = self._context.start, self._blend.mix, self._options.accumulation or 1
        update = start.updates_before + self._step // each
        if (mix.weights_at(update) != self._blend.weights).any():
            self._blend.give_back(self._undealt())
            self._units, self._owners, self._on_the_way = NO_UNITS, self._owners[:0], 0 * self._on_the_way
            self._packer = self._packer and Packer(self._packer.packing, in_order=True)
            self._blend.set_weights(mix.weights_at(update))
        first = mix.next_stage(update)
        return None if first is None else (first - start.updates_before) * each - self._step

    def _undealt(self) -> pa.Table:
        return join.concat([self._units.table, self._packer.carry.table if self._packer else EMPTY])

    def _deal(self, is_last: bool, until_stage: int | None) -> Round:
        comm, label, options, blend = self._comm, self._label, self._options, self._blend
        held = comm.gather(label, options.timeout, [len(self._units), self._units.table.num_rows, is_last])
        plan = plan_round(
            [Holding(*each) for each in held],
            options.batch_size or 1,
            options.steps_multiple_of,
            options.drop_last,
            self._context.groups.leaders,
        )
        sizes, multiple = plan.sizes, options.steps_multiple_of
        if until_stage is not None and (steps := -(-until_stage // multiple) * multiple) < len(sizes):
            sizes, is_last = sizes[:steps], False
        units = self._units.open(int(plan.opens[comm.rank])) if is_last else self._units
        counts = held[:, 0] + plan.opens * is_last
        owners = np.arange(comm.world).repeat(counts)
        if self._packer:
            order, sizes = self._order_of_packs(units, sizes, is_last)
        else:
            order = np.argsort(np.argsort(self._owners, kind="stable"))
        dealt, waiting = np.split(order, [sizes.sum()])
        places = Places(np.full(len(order), -1), owners.copy(), len(sizes))
        places.step[dealt], places.rank[dealt] = mixing.ranks_in_steps(owners[dealt], sizes)
        mine, self._units, moved = carry_out(comm, label, options.timeout, units, places, counts)
        self._context.stats.moved += moved
        self._owners = owners[waiting]
        self._step += len(sizes)
        self._units_dealt += len(dealt)
        served, self._on_the_way = blend.totals(label, mine.table, self._undealt())
        blend.served = blend.served + served
        dropped = self._units if is_last else NO_UNITS
        if is_last:
            blend.served, self._dropped, self._units = blend.served + self._on_the_way, dropped, NO_UNITS
        return Round(mine, sizes, self._filler(mine, sizes), is_last, dropped)

    def _order_of_packs(self, packs: Units, sizes: np.ndarray, is_last: bool) -> tuple[np.ndarray, np.ndarray]:
        """Also ends the round early, where the packs that are left would put the shares off."""
        blend, multiple = self._blend, self._options.steps_multiple_of
        amounts, counts = gather_numbers(self._comm, self._label, self._options.timeout, blend.amounts(packs))
        # Each rank's first pack, then each one's second, and so on.
        turns = np.argsort(columns.ranges(0 * counts, counts), kind="stable")
        order, errors = mixing.even_order(amounts[turns], blend.served, blend.weights / blend.weights.sum())
        order = turns[order]
        if is_last or not len(sizes):
            return order, sizes
        ends = np.cumsum(sizes.sum(axis=1))[multiple - 1 :: multiple]
        fine = (errors[ends - 1] <= amounts.sum(axis=1).max() / 2) | (len(order) - ends > _MOST_HELD * self._comm.world)
        return order, sizes[: (np.flatnonzero(fine).max(initial=-1) + 1) * multiple]

    def _filler(self, mine: Units, sizes: np.ndarray) -> Units:
        first = mine.slice(0, 1) if len(mine) else NO_UNITS
        if not len(sizes) or sizes.sum(axis=0)[self._context.groups.leaders].all():
            return first
        return Units.from_bytes(max(self._comm.gather_bytes(self._label, self._options.timeout, first.to_bytes())))

    def prefetch(self) -> None:
        if self._options.prefetch_batches:
            self._blend.prefetch()

    def yielded(self, units: Units) -> None:
        table, names = units.table, [source.name for source in self._blend.sources]
        numbers, passes = columns.numbers(table, SOURCE), np.zeros(len(names), np.int64)
        np.maximum.at(passes, numbers, columns.numbers(table, PASS) + 1)
        rows, tokens = (
            np.bincount(numbers, each, len(names)) for each in (columns.firsts(table), self._blend.tokens(table))
        )
        counts = {names[n]: SourceStats(int(rows[n]), int(tokens[n]), int(passes[n])) for n in np.flatnonzero(passes)}
        self._context.stats.add(Stats(sources=counts))

    def position(self, label: str, step: int, unused: Units) -> Position:
        """Nothing is stored as a pack or a batch, so that new weights hold from the first step after a resume."""
        served = self._blend.served - self._blend.totals(label, Units.concat([unused, self._dropped]).table)[0]
        taken = [] if self._given_back else [unused.table, self._undealt()]
        sources = self._blend.positions(label, join.concat([*taken, self._dropped.table]), served.clip(0).tolist())
        return replace(self._context.start, step=step, sources={**self._dormant, **sources}, pools=(), carries=())

    def end(self, step: int) -> Position:
        return Position(self._context.start.epoch, step, True, updates_before=self._context.start.updates_before)

    def units_left(self, total_rows: Mapping[str, int | None] | None) -> float | None:
        rows = self._blend.rows_left(total_rows) if total_rows else None
        waiting = len(self._owners)
        return None if rows is None else waiting + rows * (self._units_dealt + waiting) / max(1, self._rows_taken)

    def close(self, unused: Units) -> None:
        """The sources stay open for the next epoch, which begins with the rows that this one did not get to."""
        self._given_back = True
        self._blend.give_back(join.concat([unused.table, self._undealt()]))
