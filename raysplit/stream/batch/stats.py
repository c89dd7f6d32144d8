"""What a stream counts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

# Users read these names, and checkpoints store them.
_STORED = (
    *("steps", "rows", "tokens", "capacity", "moved", "dropped", "dropped_tokens", "truncated", "split", "filler"),
    *("skipped", "missing", "bad", "excluded", "empty", "waited_s", "waited_for_ray_s", "waited_for_ranks_s"),
)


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
