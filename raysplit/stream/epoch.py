"""One pass over the data: rounds in, batches out, and the account of what has been yielded."""

import contextlib
import sys
import time
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raysplit.core import columns
from raysplit.core.background import BackgroundThread
from raysplit.core.columns import FIRST, KEY
from raysplit.core.errors import InputError
from raysplit.core.ledger import open_ledger
from raysplit.core.packing import token_counts
from raysplit.core.stats import Stats
from raysplit.core.units import NO_UNITS, Units
from raysplit.health.logs import logger
from raysplit.stream import windows
from raysplit.stream.collate import Collator
from raysplit.stream.comm import Comm
from raysplit.stream.device import Placement
from raysplit.stream.feed import Unfinished
from raysplit.stream.options import Options
from raysplit.stream.reader import Reader
from raysplit.stream.rounds import Round, Rounds
from raysplit.stream.state import Position, Usage, share_of


@dataclass(slots=True)
class Step:
    """The batch just yielded."""

    index: int  # within the epoch, from 0; it carries on after a resume
    is_last: bool
    size: int  # rows or packs in this rank's batch; 0 for a filler
    total: int  # the same over all ranks

    @property
    def is_filler(self) -> bool:
        """The batch repeats a unit only to keep this rank in step. Give it no weight."""
        return self.size == 0


class Epoch:
    def __init__(self, reader: Reader, options: Options, comm: Comm, start: Position, name: str, ordered: bool) -> None:
        self._reader, self._options, self._comm, self._start = reader, options, comm, start
        self._label = f"epoch {start.epoch} of {name}"
        self._ledger = open_ledger(options.id_column, start.record) if options.resumable else None
        self.stats = Stats()
        self.step: Step | None = None
        with comm.fail_together(self._label, options.timeout):
            pool, carry, held = (
                share_of(each, comm.rank, comm.world) for each in (start.pools, start.carries, start.held)
            )
            self._rounds = Rounds(
                reader,
                options,
                comm,
                self._ledger,
                self.stats,
                label=self._label,
                epoch=start.epoch,
                ordered=ordered,
                pool=pool,
                unfinished=Unfinished(carry, held.table),
                version_1_keys=start.version_1_keys,
            )
        self._round = Round(NO_UNITS, np.zeros((0, comm.world), np.int64), NO_UNITS, False)
        self._index = start.step
        self._yielded = self._committed = 0  # this rank's units of the round
        self._planned = 0  # all ranks' units of the round that are still to come

    def run(self, collator: Collator, placement: Placement) -> Generator[Any, None, None]:
        worker = BackgroundThread("raysplit-collate", collator.threads) if collator.threads else None
        self._comm.pulse.loops += 1
        is_finalizing = sys.is_finalizing
        try:
            while not self._round.is_last:
                self._commit()
                with self._waiting():
                    self._round = self._rounds.next()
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
                self._reader.close()
                if worker:
                    worker.stop()

    def _steps(
        self, collator: Collator, placement: Placement, worker: BackgroundThread | None
    ) -> Generator[Any, None, None]:
        this, stats, packing = self._round, self.stats, self._options.packing
        bounds = columns.offsets_of(this.sizes[:, self._comm.rank])
        table, edges = this.units.table, this.units.bounds[bounds]
        firsts = table[FIRST].to_numpy() if FIRST in table.column_names else np.ones(table.num_rows, bool)
        rows, tokens = (np.diff(columns.offsets_of(counts)[edges]).tolist() for counts in (firsts, token_counts(table)))
        totals, units = this.sizes.sum(axis=1).tolist(), bounds.tolist()
        for step, batch in enumerate(
            windows.batches(
                this, units, collator, placement, worker, self._collating, self._comm.pulse, self._options.timeout
            )
        ):
            if step == 0:
                self._rounds.prefetch()
            size = units[step + 1] - units[step]
            self.step = Step(self._index, this.is_last and step == len(totals) - 1, size, totals[step])
            self._yielded += size
            self._planned -= totals[step]
            self._index += 1
            stats.steps += 1
            stats.filler += not size
            stats.rows += rows[step]
            stats.tokens += tokens[step]
            stats.capacity += size * packing.max_length if packing else 0
            if self.step.is_last:
                stats.add(self._left_over())
            self._comm.pulse.beat(self._index, begins=True)
            yield placement.move(batch)

    @contextlib.contextmanager
    def _waiting(self) -> Generator[None, None, None]:
        began, patient = time.monotonic(), self._comm.pulse.patient
        self._comm.pulse.enter(
            self._comm.pulse.phase, patient or self.step is None
        )  # Ray starts its pipeline anew for each epoch
        try:
            yield
        finally:
            self._comm.pulse.enter(self._comm.pulse.phase, patient)
            self.stats.waited_s += time.monotonic() - began

    @contextlib.contextmanager
    def _collating(self) -> Generator[None, None, None]:
        with self._waiting(), self._comm.fail_together(f"batch {self._index} of {self._label}", self._options.timeout):
            yield

    def current_units(self) -> Units:
        """The real units of the batch just yielded."""
        return self._round.units.slice(self._yielded - self.step.size, self._yielded) if self.step else NO_UNITS

    def _left_over(self) -> Stats:
        """What `drop_last` leaves. It counts only from the last batch on: a resume before that may yet train it."""
        left = self._rounds.pool.table
        rows = int(left[FIRST].to_numpy().sum()) if FIRST in left.column_names else left.num_rows
        return Stats(dropped=rows, dropped_tokens=int(token_counts(left).sum()))

    def _close_accounts(self) -> None:
        """In the last round everything that will be dropped is known."""
        stats, left = self.stats, self._left_over()
        stats.missing = self._ledger.earlier - self._ledger.claimed if self._ledger else 0
        mine = [stats.dropped + left.dropped, stats.dropped_tokens + left.dropped_tokens, stats.truncated]
        dropped, dropped_tokens, truncated = self._comm.gather(self._label, self._options.timeout, mine).sum(0).tolist()
        if not len(self._round.sizes):
            stats.add(left)
        if not self._index and not len(self._round.sizes):
            cause = (
                f"All {self._rounds.used} rows were dropped, by drop_last, a filter or the transform. "
                "Check those, and the batch and sequence lengths."
                if self._rounds.used
                else "The data set is empty. Check its path and its filters."
            )
            raise InputError(f"There are no batches in {self._label}. {cause}")
        if self._comm.rank == 0 and (dropped or dropped_tokens or truncated) and self._start.epoch == 0:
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
        """Plain rows carry their keys, and are recorded once they have been yielded."""
        if self._ledger is not None and not self._options.derived and self._yielded > self._committed:
            self._ledger.commit(self._round.units.slice(self._committed, self._yielded).table[KEY].to_numpy())
        self._committed = self._yielded

    def position(self) -> Position:
        """Collective. Where a resume would start."""
        assert self._ledger is not None
        if self.step is None:
            return self._start
        if self.step.is_last:
            return Position(
                self._start.epoch, self._index, finished=True, usage=self.usage, first_read=self._start.first_read
            )
        self._commit()
        label, timeout = f"state_dict() after batch {self.step.index} of {self._label}", self._options.timeout
        with self._comm.fail_together(label, timeout):
            share, stored = self._ledger.share(), self._stored_units() if self._options.derived else {}
        record = self._ledger.merge(self._comm.gather_bytes(label, timeout, share))
        gathered: dict[str, Any] = {
            name: self._comm.gather_bytes(label, timeout, data) for name, data in stored.items()
        }
        return replace(self._start, step=self._index, record=record, usage=self.usage, **gathered)

    def _stored_units(self) -> dict[str, bytes]:
        """What has been made from recorded rows and not yet yielded."""
        unfinished = self._rounds.unfinished
        if isinstance(unfinished.held, InputError):
            raise unfinished.held
        pool = Units.concat([self._round.units.slice(self._yielded), self._rounds.pool])
        parts = {"pools": pool, "carries": unfinished.carry, "held": Units.of_rows(unfinished.held)}
        return {name: units.to_bytes("zstd") for name, units in parts.items()}

    @property
    def usage(self) -> Usage:
        return Usage(self._start.usage.rows + self._rounds.used, float(self._start.usage.units + self._rounds.made))

    def units_left(self, total_rows: int | None) -> float | None:
        """The epoch's units still to be yielded over all ranks: exact in the last round, and for plain rows."""
        if self._round.is_last:
            return self._planned
        if total_rows is None:
            return None
        rows, units = self.usage
        unread = max(0, total_rows - self._rounds.used - (self._ledger.earlier if self._ledger else 0))
        return self._planned + self._rounds.waiting + unread * (units / rows if rows else 1)
