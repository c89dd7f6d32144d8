"""The collective half of a round: agree on a plan, and move the surplus."""

import time
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raysplit.core import join
from raysplit.core.columns import EMPTY
from raysplit.core.errors import RaysplitError, name_ranks
from raysplit.core.ledger import IdLedger, Ledger
from raysplit.core.plan import Holding, RoundPlan, plan_round
from raysplit.core.stats import Stats
from raysplit.core.units import NO_UNITS, Units
from raysplit.stream.comm import Comm
from raysplit.stream.feed import Feed, FeedResult, Unfinished, shuffling
from raysplit.stream.options import Options
from raysplit.stream.reader import Reader

POLL_S = 0.5  # how often waiting ranks meet, and so how soon they learn that one has failed
_PATIENCE_S = 2.0


class Header(NamedTuple):
    ready: int
    waited_ms: int
    units: int
    rows: int
    exhausted: int
    pull_limit: int
    maybe_trained: int
    used: int  # source rows, so far
    made: int  # thousandths of a unit, so far
    carried: int  # thousandths of a pack


_GATHERED = np.dtype([(name, np.int64) for name in (*Header._fields, "overdue")])


@dataclass(frozen=True)
class Round:
    units: Units  # this rank's, in the order of the steps
    sizes: np.ndarray  # [step, rank]
    filler: Units
    is_last: bool


class Rounds:
    """Holds one rank's units between the feed and the steps."""

    def __init__(
        self,
        reader: Reader,
        options: Options,
        comm: Comm,
        ledger: Ledger | None,
        stats: Stats,
        *,
        label: str,
        epoch: int,
        ordered: bool,
        pool: Units,
        unfinished: Unfinished,
        version_1_keys: bool,
    ) -> None:
        self._reader, self._options, self._comm, self._ledger, self._stats = reader, options, comm, ledger, stats
        self._label, self._ordered = label, ordered
        self.pool, self.unfinished = pool, unfinished
        self._feed = Feed(reader, options, ledger, unfinished, shuffling(options, epoch, comm.rank), version_1_keys)
        self._mine = Header(0, 0, 0, 0, 0, self._feed.first_pull_limit, 0, 0, 0, 0)
        self._target = self._feed.first_pull_limit
        self._job: Future[FeedResult] | None = None
        self._maybe_trained = self._returned = EMPTY
        self._tickets = np.empty(0, np.uint64)
        # Over all ranks, and the same on all: source rows used, units made of them, and units not yet planned.
        self.used, self.made, self.waiting = 0, 0.0, 0.0

    def next(self) -> Round:
        """The next round that has steps, or the last."""
        since = time.monotonic()
        while True:
            headers = self._meet(since)
            if headers.ready.all():
                since = time.monotonic()
                self._comm.pulse.stir()
            if headers.maybe_trained.any():
                self._settle_claims()
            holdings = list(map(Holding, headers.units, headers.rows, headers.exhausted))
            options = self._options
            plan = plan_round(holdings, options.batch_size or 1, options.steps_multiple_of, options.drop_last)
            # Every rank pulls to the same row count: Ray's splitter stalls if one rank outruns the others.
            limits = headers.pull_limit[(headers.ready == 1) & (headers.exhausted == 0)]
            self._target = int(limits.min()) if len(limits) else self._target
            self.used, self.made = int(headers.used.sum()), (headers.made + headers.carried).sum() / 1000
            self.waiting = (headers.units + plan.opens + headers.carried / 1000).sum() - plan.sizes.sum()
            if plan.is_last and isinstance(self._ledger, IdLedger):
                with self._comm.fail_together(self._label, options.timeout):
                    seen = self._ledger.seen()
                self._ledger.merge(self._comm.gather_bytes(self._label, options.timeout, seen))
            if plan.steps or plan.is_last:
                return self._deal(plan)

    def prefetch(self) -> None:
        """Call once this round's first batch is made, which would otherwise have to share the GIL with the feed."""
        if self._options.prefetch_batches:
            self._request()

    def _request(self) -> None:
        if self._job is None and not self._mine.exhausted:
            self._reader.check_open()
            self._job = self._reader.worker.submit(self._feed.produce, self._target, self._returned)
            self._returned = EMPTY

    def _meet(self, since: float) -> np.recarray:
        """Gathers headers until every rank's feed has delivered, or it is better to go on with those that have."""
        self._request()
        began = time.monotonic()
        while True:
            error = None
            if self._job is not None:
                self._comm.pulse.helper = self._reader.worker.threads[0].ident
                if wait([self._job], timeout=POLL_S).done:
                    self._comm.pulse.helper = None
                    try:
                        self._admit(self._job.result())
                    except Exception as caught:
                        error = caught
                    self._job = None
            self._mine = self._mine._replace(
                ready=self._job is None,
                waited_ms=int((time.monotonic() - began) * 1000),
                units=len(self.pool),
                rows=self.pool.table.num_rows,
                maybe_trained=self._maybe_trained.num_rows,
            )
            overdue = time.monotonic() - since > self._options.timeout
            gathered = self._comm.gather(self._label, self._options.timeout, [*self._mine, overdue], error)
            headers = np.rec.fromarrays(gathered.T, _GATHERED)
            late = np.flatnonzero(headers.ready == 0)
            if len(late) and headers.overdue[late].any():
                raise RaysplitError(no_data(late.tolist(), self._options.timeout))
            # A late rank may be waiting for memory that only the others' progress can free.
            # Going on makes the batches depend on timing, which `preserve_order` rules out.
            impatient = not self._ordered and headers.ready.any() and headers.waited_ms.max() > _PATIENCE_S * 1000
            if not len(late) or impatient:
                self._comm.pulse.helper = None
                return headers

    def _admit(self, result: FeedResult) -> None:
        """From here on the result's rows are this rank's to answer for: trained, or stored in its state."""
        self.pool = Units.concat([self.pool, result.units])
        self.unfinished, self._maybe_trained, self._tickets = result.unfinished, result.maybe_trained, result.tickets
        if self._ledger is not None:
            self._ledger.commit(result.keys)
        self._stats.add(result.stats)
        self._mine = self._mine._replace(
            exhausted=result.exhausted,
            pull_limit=result.pull_limit,
            used=self._mine.used + result.rows,
            made=self._mine.made + len(result.units) * 1000,
            carried=int(result.carried * 1000),
        )

    def _settle_claims(self) -> None:
        """All ranks apply all claims in one order, so a row recorded twice is skipped twice and no more."""
        assert self._ledger is not None
        tickets = self._tickets.tobytes() if self._maybe_trained.num_rows else b""
        claims = self._comm.gather_bytes(self._label, self._options.timeout, tickets)
        start = sum(map(len, claims[: self._comm.rank])) // 8
        granted = self._ledger.claim(np.frombuffer(b"".join(claims), np.uint64))[start : start + len(tickets) // 8]
        self._stats.skipped += int(granted.sum())
        if not granted.all():
            self._returned = join.concat([self._returned, self._maybe_trained.filter(~granted)])
        self._maybe_trained = EMPTY

    def _deal(self, plan: RoundPlan) -> Round:
        rank, timeout = self._comm.rank, self._options.timeout
        pool, loan = self.pool.open(int(plan.opens[rank])), NO_UNITS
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
                    loan = arrivals.pop()
                pool = Units.concat([pool, *arrivals])
        needed = int(plan.sizes[:, rank].sum())
        self.pool = pool.slice(needed).copy()
        return Round(pool.slice(0, needed), plan.sizes, pool.slice(0, 1) if needed else loan, plan.is_last)


def no_data(late: list[int], timeout: float) -> str:
    return (
        f"No data reached {name_ranks(late)} in {timeout:g} s. If the workers hold every CPU, Ray Data has none to "
        "read with: add CPUs or use fewer workers. If the source or the transform is only slow, raise the timeout."
    )
