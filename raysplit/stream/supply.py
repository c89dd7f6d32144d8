"""One pass over one source, as the training thread sees it: asking the feed for rows, and meeting the other ranks."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import numpy as np

from raysplit.core import join
from raysplit.core.columns import EMPTY
from raysplit.core.errors import InputError, RaysplitError, name_ranks
from raysplit.core.ledger import IdLedger, open_ledger
from raysplit.core.stats import Stats
from raysplit.core.units import NO_UNITS, Units
from raysplit.stream.comm import Comm
from raysplit.stream.feed import Feed, FeedResult, Unfinished
from raysplit.stream.options import Options
from raysplit.stream.reader import Reader
from raysplit.stream.state import SourcePosition, share_of

POLL_S = 0.5  # how often waiting ranks meet, and so how soon they learn that one has failed
_PATIENCE_S = 2.0


class Header(NamedTuple):
    """What a rank tells the others of one source."""

    ready: int = 0  # its feed has delivered
    units: int = 0
    rows: int = 0
    exhausted: int = 0
    pull_limit: int = 0
    maybe_trained: int = 0
    used: int = 0  # source rows, so far
    made: int = 0  # thousandths of a unit, so far
    carried: int = 0  # thousandths of a pack


_GATHERED = np.dtype([(name, np.int64) for name in (*Header._fields, "waited_ms", "overdue")])


class Supply:
    def __init__(
        self,
        reader: Reader,
        options: Options,
        comm: Comm,
        start: SourcePosition,
        rng: np.random.Generator,
        pool: Units = NO_UNITS,
        carry: Units = NO_UNITS,
    ) -> None:
        self.reader, self._comm, self._timeout, self._stats = reader, comm, options.timeout, Stats()
        self.ledger = open_ledger(options.id_column, start.record) if options.resumable else None
        self.pool = pool  # made, and not yet given a step
        self.unfinished = Unfinished(carry, share_of(start.held, comm.rank, comm.world).table)
        self._feed = Feed(reader, options, self.ledger, self.unfinished, rng, start.version_1_keys)
        self._mine = Header(pull_limit=self._feed.first_pull_limit)
        self._target = self._feed.first_pull_limit
        self._job: Future[FeedResult] | None = None
        self._maybe_trained = self._returned = EMPTY
        self._tickets = np.empty(0, np.uint64)

    def request(self, most_rows: int | None = None) -> None:
        if self._job is None and not self._mine.exhausted:
            self.reader.check_open()
            self._job = self.reader.worker.submit(self._feed.produce, self._target, self._returned, most_rows)
            self._returned = EMPTY

    def receive(self, until: float) -> Header:
        """Takes in what the feed has made, if it is done by then."""
        if self._job is not None:
            self._comm.pulse.helper = self.reader.worker.threads[0].ident
            if wait([self._job], timeout=max(0, until - time.monotonic())).done:
                job, self._job, self._comm.pulse.helper = self._job, None, None
                self._admit(job.result())
        counts = {"units": len(self.pool), "rows": self.pool.table.num_rows}
        return self._mine._replace(ready=self._job is None, maybe_trained=self._maybe_trained.num_rows, **counts)

    def _admit(self, result: FeedResult) -> None:
        """From here on the result's rows are this rank's to answer for: trained, or stored in its state."""
        self.pool = Units.concat([self.pool, result.units])
        self.unfinished, self._maybe_trained, self._tickets = result.unfinished, result.maybe_trained, result.tickets
        if self.ledger is not None:
            self.ledger.commit(result.keys)
        self._stats.add(result.stats)
        self._mine = self._mine._replace(
            exhausted=result.exhausted,
            pull_limit=result.pull_limit,
            used=self._mine.used + result.rows,
            made=self._mine.made + len(result.units) * 1000,
            carried=int(result.carried * 1000),
        )

    def agree(self, label: str, headers: np.recarray) -> None:
        """Collective. Acts on all ranks' headers."""
        if headers.maybe_trained.any():
            self._settle_claims(label)
        # Every rank pulls to the same row count: Ray's splitter stalls if one rank outruns the others.
        limits = headers.pull_limit[(headers.ready == 1) & (headers.exhausted == 0)]
        self._target = int(limits.min()) if len(limits) else self._target

    def _settle_claims(self, label: str) -> None:
        """All ranks apply all claims in one order, so a row recorded twice is skipped twice and no more."""
        assert self.ledger is not None
        tickets = self._tickets.tobytes() if self._maybe_trained.num_rows else b""
        claims = self._comm.gather_bytes(label, self._timeout, tickets)
        start = sum(map(len, claims[: self._comm.rank])) // 8
        granted = self.ledger.claim(np.frombuffer(b"".join(claims), np.uint64))[start : start + len(tickets) // 8]
        self._stats.skipped += int(granted.sum())
        if not granted.all():
            self._returned = join.concat([self._returned, self._maybe_trained.filter(~granted)])
        self._maybe_trained = EMPTY

    def finish(self, label: str) -> None:
        """Collective. Once every rank has read to its end, ids can be compared and missing rows counted."""
        if isinstance(self.ledger, IdLedger):
            with self._comm.fail_together(label, self._timeout):
                seen = self.ledger.seen()
            self.ledger.merge(self._comm.gather_bytes(label, self._timeout, seen))
        self._stats.missing += self.ledger.earlier - self.ledger.claimed if self.ledger else 0

    def take_counts(self) -> Stats:
        """What has been counted since the last call."""
        counts, self._stats = self._stats, Stats()
        return counts

    def stored(self, label: str) -> dict[str, Any]:
        """Collective. The fields of a `SourcePosition` that say which rows of this pass have been used."""
        assert self.ledger is not None
        comm, held = self._comm, self.unfinished.held
        with comm.fail_together(label, self._timeout):
            if isinstance(held, InputError):
                raise held
            share = self.ledger.share()
        record = self.ledger.merge(comm.gather_bytes(label, self._timeout, share))
        return {"record": record, "held": comm.gather_bytes(label, self._timeout, Units.of_rows(held).to_bytes("zstd"))}


def meet(
    supplies: Sequence[Supply], comm: Comm, label: str, timeout: float, ordered: bool, since: float
) -> np.recarray:
    """Collective. Headers by source and rank, once every feed has delivered or it is better to go on without some.

    `since` is when they last all had.
    """
    began = time.monotonic()
    while True:
        error, until = None, time.monotonic() + POLL_S
        try:
            mine = [supply.receive(until) for supply in supplies]
        except Exception as caught:
            error, mine = caught, [Header()] * len(supplies)
        clock = [int((time.monotonic() - began) * 1000), time.monotonic() - since > timeout]
        gathered = comm.gather(label, timeout, [value for header in mine for value in (*header, *clock)], error)
        headers = np.rec.fromarrays(gathered.reshape(comm.world, len(supplies), -1).T, _GATHERED)
        late = headers.ready == 0
        if headers.overdue[late].any():
            raise RaysplitError(no_data(np.flatnonzero(late.any(axis=0)).tolist(), timeout))
        # A late rank may be waiting for memory that only the others' progress can free.
        # Going on makes the batches depend on timing, which `preserve_order` rules out.
        impatient = not ordered and headers.ready.any(axis=1).all() and headers.waited_ms.max() > _PATIENCE_S * 1000
        if not late.any() or impatient:
            comm.pulse.helper = None
            if not late.any():
                comm.pulse.stir()
            for supply, by_rank in zip(supplies, headers, strict=True):
                supply.agree(label, by_rank)
            return headers


def no_data(late: list[int], timeout: float) -> str:
    return (
        f"No data reached {name_ranks(late)} in {timeout:g} s. If the workers hold every CPU, Ray Data has none to "
        "read with: add CPUs or use fewer workers. If the source or the transform is only slow, raise the timeout."
    )
