"""One pass over the data: rounds in, batches out, and the account of what has been yielded."""

import contextlib
import sys
import time
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import numpy as np

from raysplit.core import columns
from raysplit.core.background import BackgroundThread
from raysplit.core.errors import InputError
from raysplit.core.packing import token_counts
from raysplit.core.stats import Stats
from raysplit.core.units import NO_UNITS, Units
from raysplit.health.logs import logger
from raysplit.stream import windows
from raysplit.stream.collate import Collator
from raysplit.stream.device import Placement
from raysplit.stream.rounds import Dealer, EpochContext
from raysplit.stream.state import Position
from raysplit.stream.transport import Round


@dataclass(slots=True)
class Step:
    """The batch just yielded."""

    index: int  # within the epoch, from 0; it carries on after a resume
    is_last: bool
    size: int  # rows or packs in this rank's batch; 0 for a filler
    total: int  # the same over all ranks
    tokens: int = 0  # of the `input_ids` of this rank's real rows

    @property
    def is_filler(self) -> bool:
        """The batch repeats a unit only to keep this rank in step. Give it no weight."""
        return self.size == 0


class Epoch:
    def __init__(self, context: EpochContext, dealer: Dealer) -> None:
        self._context, self._dealer, self._stats = context, dealer, context.stats
        self._options, self._comm, self._label = context.options, context.comm, context.label
        self._leader = int(context.groups.leader_of[context.comm.rank])
        self._leads = self._leader == context.comm.rank  # a batch that several ranks share counts on the first
        self.step: Step | None = None
        self._round = Round(NO_UNITS, np.zeros((0, context.comm.world), np.int64), NO_UNITS, False)
        self._index = context.start.step
        self._yielded = self._committed = 0  # this rank's units of the round
        self._planned = 0  # all ranks' units of the round that are still to come

    @property
    def stats(self) -> Stats:
        self._commit()
        return self._stats

    def run(self, collator: Collator, placement: Placement) -> Generator[Any, None, None]:
        worker = BackgroundThread("raysplit-collate", collator.threads) if collator.threads else None
        self._comm.pulse.loops += 1
        is_finalizing = sys.is_finalizing
        try:
            while not self._round.is_last:
                self._commit()
                with self._waiting():
                    self._round = self._context.groups.share(
                        self._dealer.next(), self._comm, self._label, self._options.timeout
                    )
                self._yielded = self._committed = 0
                self._planned = int(self._round.sizes.sum())
                if self._round.is_last:
                    self._close_accounts()
                if len(self._round.sizes):
                    yield from self._steps(collator, placement, worker)
        finally:
            if not is_finalizing():  # by then the modules that this needs may have been emptied
                self._comm.pulse.helper = None
                self._comm.pulse.loops -= 1
                self._commit()
                self._dealer.close(self._unused())
                if worker:
                    worker.stop()

    def _steps(
        self, collator: Collator, placement: Placement, worker: BackgroundThread | None
    ) -> Generator[Any, None, None]:
        this, stats, packing = self._round, self._stats, self._options.packing
        bounds = columns.offsets_of(this.sizes[:, self._leader])
        table, edges = this.units.table, this.units.bounds[bounds]
        counted = columns.firsts(table) * self._leads, token_counts(table) * self._leads
        rows, tokens = (np.diff(columns.offsets_of(counts)[edges]).tolist() for counts in counted)
        totals, units = this.sizes.sum(axis=1).tolist(), bounds.tolist()
        pulse, timeout = self._comm.pulse, self._options.timeout
        batches = windows.batches(this, units, collator, placement, worker, self._collating, pulse, timeout)
        for step, batch in enumerate(batches):
            if step == 0:
                self._dealer.prefetch()
            size = units[step + 1] - units[step]
            self.step = Step(self._index, this.is_last and step == len(totals) - 1, size, totals[step], tokens[step])
            self._yielded += size
            self._planned -= totals[step]
            self._index += 1
            stats.steps += 1
            stats.filler += self._leads and not size
            stats.rows += rows[step]
            stats.tokens += tokens[step]
            stats.capacity += size * packing.max_length if packing and self._leads else 0
            if self.step.is_last:
                stats.add(self._left_over())
            pulse.beat(self._index, begins=True)
            yield placement.move(batch)

    @contextlib.contextmanager
    def _waiting(self) -> Generator[None, None, None]:
        began, patient = time.monotonic(), self._comm.pulse.patient
        # Ray starts its pipeline anew for each epoch.
        self._comm.pulse.enter(self._comm.pulse.phase, patient or self.step is None)
        try:
            yield
        finally:
            self._comm.pulse.enter(self._comm.pulse.phase, patient)
            self._stats.waited_s += time.monotonic() - began

    @contextlib.contextmanager
    def _collating(self) -> Generator[None, None, None]:
        with self._waiting(), self._comm.fail_together(f"batch {self._index} of {self._label}", self._options.timeout):
            yield

    def current_units(self) -> Units:
        """The real units of the batch just yielded."""
        return self._round.units.slice(self._yielded - self.step.size, self._yielded) if self.step else NO_UNITS

    def _left_over(self) -> Stats:
        """What `drop_last` leaves. It counts only from the last batch on: a resume before that may yet train it."""
        left = self._round.dropped.table
        return Stats(dropped=int(columns.firsts(left).sum()), dropped_tokens=int(token_counts(left).sum()))

    def _close_accounts(self) -> None:
        """In the last round everything that will be dropped is known."""
        stats, left = self._stats, self._left_over()
        mine = [stats.dropped + left.dropped, stats.dropped_tokens + left.dropped_tokens, stats.truncated]
        dropped, dropped_tokens, truncated = self._comm.gather(self._label, self._options.timeout, mine).sum(0).tolist()
        if not len(self._round.sizes):
            stats.add(left)
        if not self._index and not len(self._round.sizes):
            cause = (
                f"All {self._dealer.used} rows were dropped, by drop_last, a filter or the transform. "
                "Check those, and the batch and sequence lengths."
                if self._dealer.used
                else "The data set is empty. Check its path and its filters."
            )
            raise InputError(f"There are no batches in {self._label}. {cause}")
        if self._comm.rank == 0 and (dropped or dropped_tokens or truncated) and self._context.start.epoch == 0:
            also = f" What was dropped held {dropped_tokens} tokens." if dropped_tokens else ""
            logger.warning(
                "In %s, %d rows were dropped and %d tokens truncated.%s", self._label, dropped, truncated, also
            )
        if self._comm.rank == 0 and stats.missing:
            logger.warning(
                "%d rows that were trained before the resume never turned up in %s, so the data has changed. "
                "Rows that were edited have been trained again.",
                stats.missing,
                self._label,
            )

    def _commit(self) -> None:
        if self._leads and self._yielded > self._committed:
            self._dealer.yielded(self._round.units.slice(self._committed, self._yielded))
        self._committed = self._yielded

    def _unused(self) -> Units:
        return self._round.units.slice(self._yielded) if self._leads else NO_UNITS

    def position(self) -> Position:
        """Collective. Where a resume would start."""
        if self.step is None:
            return self._context.start
        if self.step.is_last:
            return self.end()
        self._commit()
        label = f"state_dict() after batch {self.step.index} of {self._label}"
        return self._dealer.position(label, self._index, self._unused())

    def end(self) -> Position:
        return self._dealer.end(self._index)

    def units_left(self, total_rows: Any) -> float | None:
        """The epoch's units still to be yielded over all ranks: exact in the last round, and for plain rows."""
        undealt = 0 if self._round.is_last else self._dealer.units_left(total_rows)
        return None if undealt is None else self._planned + undealt
