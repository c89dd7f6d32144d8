"""Rounds from one source: agree on how many steps there are units for, and move only the surplus."""

import time
from dataclasses import dataclass, replace
from typing import Any, Protocol

from raysplit.core.columns import KEY
from raysplit.core.plan import Holding, RoundPlan, plan_round
from raysplit.core.stats import Stats
from raysplit.core.units import NO_UNITS, Units
from raysplit.stream.comm import Comm
from raysplit.stream.feed import shuffling
from raysplit.stream.groups import Groups
from raysplit.stream.options import Options
from raysplit.stream.reader import Reader
from raysplit.stream.state import Position, SourcePosition, Usage, share_of
from raysplit.stream.supply import Supply, meet
from raysplit.stream.transport import Round


@dataclass(frozen=True)
class EpochContext:
    """What all the parts of one epoch work with."""

    comm: Comm
    groups: Groups
    options: Options
    start: Position
    stats: Stats
    label: str


class Dealer(Protocol):
    """What gives an epoch its rounds. All calls but `prefetch`, `yielded` and `close` are collective."""

    @property
    def used(self) -> int:
        """Source rows of this epoch, over all ranks."""

    def next(self) -> Round:
        """The next round that has steps, or the last."""

    def prefetch(self) -> None:
        """Call once this round's first batch is made, which would otherwise have to share the GIL with the feed."""

    def yielded(self, units: Units) -> None: ...

    def position(self, label: str, step: int, unused: Units) -> Position:
        """Where a resume would start. `unused` were dealt to this rank, and have not been yielded."""

    def end(self, step: int) -> Position:
        """The position after the epoch's last batch."""

    def units_left(self, total_rows: Any) -> float | None:
        """About how many units have not been dealt yet, over all ranks."""

    def close(self, unused: Units) -> None:
        """The epoch has ended, or its loop was left with `unused` still to come."""


class Rounds:
    def __init__(self, context: EpochContext, reader: Reader, source: SourcePosition, ordered: bool) -> None:
        options, comm, start = context.options.for_counting(), context.comm, context.start
        self._options, self._comm, self._stats, self._label = options, comm, context.stats, context.label
        self._start, self._source, self._ordered, self._takers = start, source, ordered, context.groups.leaders
        pool, carry = (share_of(parts, comm.rank, comm.world) for parts in (start.pools, start.carries))
        self._supply = Supply(reader, options, comm, source, shuffling(options, start.epoch, comm.rank), pool, carry)
        # Over all ranks, and the same on all: source rows used, units made of them, and units not yet planned.
        self.used, self._made, self._waiting = 0, 0.0, 0.0

    def next(self) -> Round:
        since, options, supply = time.monotonic(), self._options, self._supply
        while True:
            supply.request()
            (headers,) = meet([supply], self._comm, self._label, options.timeout, self._ordered, since)
            since = time.monotonic() if headers.ready.all() else since
            holdings = list(map(Holding, headers.units, headers.rows, headers.exhausted))
            plan = plan_round(
                holdings, options.batch_size or 1, options.steps_multiple_of, options.drop_last, self._takers
            )
            self.used, self._made = int(headers.used.sum()), (headers.made + headers.carried).sum() / 1000
            self._waiting = (headers.units + plan.opens + headers.carried / 1000).sum() - plan.sizes.sum()
            if plan.is_last:
                supply.finish(self._label)
            self._stats.add(supply.take_counts())
            if plan.steps or plan.is_last:
                return self._deal(plan)

    def _deal(self, plan: RoundPlan) -> Round:
        rank, timeout = self._comm.rank, self._options.timeout
        pool, loan = self._supply.pool.open(int(plan.opens[rank])), NO_UNITS
        if plan.moves or plan.loans:
            payloads = [b""] * self._comm.world
            for move in (move for move in plan.loans if move.source == rank):
                payloads[move.target] = pool.slice(0, 1).to_bytes()
            for move in (move for move in plan.moves if move.source == rank):
                payloads[move.target] = pool.slice(0, move.units).to_bytes()
                pool = pool.slice(move.units)
                self._stats.moved += move.units
            received = self._comm.exchange(self._label, timeout, payloads)
            with self._comm.fail_together(self._label, timeout):
                arrivals = [Units.from_bytes(payload) for payload in received if payload]
                if any(move.target == rank for move in plan.loans):
                    loan = arrivals.pop()  # a rank that is lent a unit is sent no others
                pool = Units.concat([pool, *arrivals])
        needed = int(plan.sizes[:, rank].sum())
        self._supply.pool = left = pool.slice(needed).copy()
        filler = pool.slice(0, 1) if needed else loan
        return Round(pool.slice(0, needed), plan.sizes, filler, plan.is_last, left if plan.is_last else NO_UNITS)

    def prefetch(self) -> None:
        if self._options.prefetch_batches:
            self._supply.request()

    def yielded(self, units: Units) -> None:
        """Plain rows carry their keys, and are recorded once they have been yielded."""
        if self._supply.ledger is not None and not self._options.derived and len(units):
            self._supply.ledger.commit(units.table[KEY].to_numpy())

    def position(self, label: str, step: int, unused: Units) -> Position:
        comm, timeout, supply = self._comm, self._options.timeout, self._supply
        source = replace(self._source, usage=self._usage, **supply.stored(label))
        position = replace(self._start, step=step, sources={"": source})
        if not self._options.derived:
            return position
        with comm.fail_together(label, timeout):
            parts = [units.to_bytes("zstd") for units in (Units.concat([unused, supply.pool]), supply.unfinished.carry)]
        pools, carries = (comm.gather_bytes(label, timeout, part) for part in parts)
        return replace(position, pools=pools, carries=carries)

    def end(self, step: int) -> Position:
        source = SourcePosition(usage=self._usage, first_read=self._source.first_read)
        return Position(self._start.epoch, step, finished=True, sources={"": source})

    @property
    def _usage(self) -> Usage:
        return Usage(self._source.usage.rows + self.used, float(self._source.usage.units + self._made))

    def units_left(self, total_rows: int | None) -> float | None:
        if total_rows is None:
            return None
        (rows, units), ledger = self._usage, self._supply.ledger
        unread = max(0, total_rows - self.used - (ledger.earlier if ledger else 0))
        return self._waiting + unread * (units / rows if rows else 1)

    def close(self, unused: Units) -> None:
        self._supply.reader.close()
