"""What a stream counts, and the warning when too much of its time goes to waiting for data."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from raysplit.health.logs import logger

# Users read these names, and checkpoints store them.
_STORED = (
    *("steps", "rows", "tokens", "capacity", "moved", "dropped", "dropped_tokens", "truncated", "split", "filler"),
    *("skipped", "missing", "bad", "excluded", "empty", "waited_s", "waited_for_ray_s", "waited_for_ranks_s"),
)
_MOST_WAITING = 0.1
WINDOW_S = 60.0
_ADVICE = {
    "ray": (
        "Ray Data does not deliver rows fast enough. Give the cluster more CPUs beside the workers', speed up the "
        "steps of its pipeline, or bring the files nearer."
    ),
    "preparation": (
        "this rank's own maps, tokenising or collating are too slow. Set dataloader_num_workers, or move the slow "
        "step into Ray Data."
    ),
    "ranks": "other ranks are later than this one. Look for a node that is slow to read or to prepare its rows.",
}


@dataclass(frozen=True)
class SourceStats:
    """One source's part of a mix."""

    rows: int = 0
    tokens: int = 0
    passes: int = 0  # that the run has begun over the source, in all its epochs

    def plus(self, other: SourceStats) -> SourceStats:
        return SourceStats(self.rows + other.rows, self.tokens + other.tokens, max(self.passes, other.passes))


@dataclass
class Stats:
    """One rank's counts. Fillers are in `steps` and `filler` and in nothing else."""

    steps: int = 0
    rows: int = 0  # a row that was cut counts once, with its first piece
    tokens: int = 0  # of `input_ids`; the padding of packs is left out
    capacity: int = 0  # the tokens that the packs had room for
    moved: int = 0  # rows or packs sent to other ranks
    dropped: int = 0  # rows lost to `drop_last`, to a trainer's filter, or for having no tokens
    dropped_tokens: int = 0  # of those rows, and of the pieces of other rows that `drop_last` left
    truncated: int = 0  # tokens cut off
    split: int = 0  # rows longer than a pack that were cut into pieces
    filler: int = 0  # batches
    skipped: int = 0  # rows passed over on resume because they were trained before
    missing: int = 0  # rows trained before the resume that never turned up, over all ranks
    bad: int = 0  # rows passed over under `max_bad_rows`
    excluded: int = 0  # rows
    empty: int = 0  # of the dropped rows, those with no text
    waited_s: float = 0.0
    waited_for_ray_s: float = 0.0  # parts of that. The rest went to this rank's own preparation
    waited_for_ranks_s: float = 0.0
    sources: dict[str, SourceStats] = field(default_factory=dict)  # of a mix

    @property
    def fill(self) -> float | None:
        """The share of the packs that tokens took up, or None without packing."""
        return self.tokens / self.capacity if self.capacity else None

    @property
    def waits(self) -> dict[str, float]:
        """The seconds that were waited, by what for."""
        own = self.waited_s - self.waited_for_ray_s - self.waited_for_ranks_s
        return {"ray": self.waited_for_ray_s, "preparation": max(0.0, own), "ranks": self.waited_for_ranks_s}

    def state(self) -> dict[str, Any]:
        """Returns the counts as checkpoints and results store them."""
        sources = {
            name: {"rows": each.rows, "tokens": each.tokens, "passes": each.passes}
            for name, each in self.sources.items()
        }
        return {**{name: getattr(self, name) for name in _STORED}, "sources": sources}

    @staticmethod
    def of_state(state: Mapping[str, Any]) -> Stats:
        sources = {
            name: SourceStats(rows=each["rows"], tokens=each["tokens"], passes=each["passes"])
            for name, each in state["sources"].items()
        }
        return Stats(**{name: state[name] for name in _STORED}, sources=sources)

    def add(self, other: Stats) -> None:
        for name, value in vars(other).items():
            if name != "sources":
                setattr(self, name, getattr(self, name) + value)
        for name, counts in other.sources.items():
            self.sources[name] = counts.plus(self.sources.get(name, SourceStats()))

    @staticmethod
    def total(parts: Iterable[Stats]) -> Stats:
        total = Stats()
        for part in parts:
            total.add(part)
        return total


class WaitWatch:
    """Warns once, when a rank has waited for over a tenth of a minute. It starts with the first batch."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._waited = Stats()
        self._has_warned = False

    def note(self, waited: Stats) -> None:
        now = time.monotonic()
        if self._since is None or self._has_warned:
            self._since = now
            return
        self._waited.add(waited)
        if (seconds := now - self._since) < WINDOW_S:
            return
        if (share := self._waited.waited_s / seconds) > _MOST_WAITING:
            self._has_warned = True
            by_cause = self._waited.waits
            advice = _ADVICE[max(by_cause, key=by_cause.__getitem__)]
            logger.warning("%.0f%% of the last %.0f s went to waiting for data: %s", 100 * share, seconds, advice)
        self._since = now
        self._waited = Stats()
