"""What a stream counts."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any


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
    waited_s: float = 0.0

    @property
    def fill(self) -> float | None:
        """The share of the packs that tokens took up, or None without packing."""
        return self.tokens / self.capacity if self.capacity else None

    def state(self) -> dict[str, Any]:
        """Checkpoints hold these by name, so a field that is renamed needs a migration."""
        return asdict(self)

    def add(self, other: Stats) -> None:
        vars(self).update(vars(Stats.total([self, other])))

    @staticmethod
    def total(parts: Iterable[Stats]) -> Stats:
        return Stats(*map(sum, zip(*(vars(part).values() for part in parts), strict=True)))
