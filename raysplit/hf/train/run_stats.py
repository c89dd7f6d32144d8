"""A run's counts over all ranks and epochs, as its logs and checkpoints have them."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raysplit.hf.fold.trainer import Tokens
from raysplit.stream.interface import Stats

_LOGGED = ("rows", "tokens", "fill", "moved", "dropped", "dropped_tokens", "truncated", "filler", "bad", "excluded")


class RunStats:
    def __init__(self) -> None:
        self.by_rank: list[Stats] = []  # since this train() began
        self._before_the_resume = Stats()  # over all ranks
        self._past_epochs = Stats()  # this rank's
        self._this_epoch = Stats()
        self._real_tokens = 0
        self._shared_tokens = 0
        self._paid_tokens = 0  # that all ranks computed or waited for
        self._logged_at = time.monotonic()
        self._waited_by_then = Stats().waits

    def begin(self, saved: Mapping[str, Any] | None) -> None:
        """Starts the clock, and takes up a checkpoint's counts."""
        self._logged_at = time.monotonic()
        if saved:
            self._before_the_resume = Stats.of_state(saved)

    def own(self, of_this_epoch: Stats) -> Stats:
        """Returns this rank's counts since train() began. A stream makes a new object for each epoch."""
        if of_this_epoch is not self._this_epoch:
            self._past_epochs.add(self._this_epoch)
            self._this_epoch = of_this_epoch
        return Stats.total([self._past_epochs, self._this_epoch])

    def take_in(self, by_rank: Sequence[Mapping[str, Any]]) -> None:
        self.by_rank = [Stats.of_state(each) for each in by_rank]

    def add_tokens(self, counts: Sequence[Sequence[Tokens]]) -> None:
        """`counts` has those of some steps, by data-parallel rank."""
        real, shared, computed = np.array(counts, np.int64).reshape(len(counts), -1, len(Tokens._fields)).T
        self._real_tokens += int(real.sum())
        self._shared_tokens += int(shared.sum())
        self._paid_tokens += int(computed.max(axis=1).sum()) * len(counts)

    @property
    def total(self) -> Stats:
        """Those of the whole run."""
        return Stats.total([self._before_the_resume, *self.by_rank])

    def metrics(self) -> dict[str, float]:
        if not self.by_rank:
            return {}
        total = self.total
        metrics = {f"stream/{name}": value for name in _LOGGED if (value := getattr(total, name)) is not None}
        for source, own in total.sources.items():
            metrics[f"stream/{source}/rows"] = own.rows
            metrics[f"stream/{source}/tokens"] = own.tokens
            metrics[f"stream/{source}/passes"] = own.passes
        if not total.tokens:  # the rows have none before the collator
            metrics = {name: value for name, value in metrics.items() if not name.endswith("/tokens")}
        if self._real_tokens:
            metrics["stream/useful"] = round((self._real_tokens - self._shared_tokens) / self._paid_tokens, 4)
            metrics["stream/shared"] = round(self._shared_tokens / self._real_tokens, 4)
        metrics["stream/waited_s"] = round(max(each.waited_s for each in self.by_rank), 3)
        return metrics

    def waiting_shares(self) -> dict[str, float]:
        """Returns the share of the time since the last call that the average rank has waited for data, by cause."""
        now = time.monotonic()
        waited = Stats.total(self.by_rank).waits
        rank_seconds = len(self.by_rank) * (now - self._logged_at)
        shares = {cause: (waited[cause] - self._waited_by_then[cause]) / rank_seconds for cause in waited}
        self._logged_at = now
        self._waited_by_then = waited
        parts = {f"stream/waiting_{cause}": round(max(0, share), 4) for cause, share in shares.items()}
        return {"stream/waiting": round(sum(shares.values()), 4), **parts}
