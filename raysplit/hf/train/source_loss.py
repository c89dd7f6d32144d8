"""The mean loss of each source of a mix, from one log to the next."""

from collections.abc import Sequence

import numpy as np
import torch

from raysplit.arrow.columns import SOURCE
from raysplit.ranks.meeting import Meeting
from raysplit.stream.interface import Span


class SourceLosses:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._waiting: list[tuple[np.ndarray, torch.Tensor]] = []  # each batch's sources, and its rows' losses
        self._sums = np.zeros((2, len(names)))  # of the losses and of their tokens, on this rank
        self._means: dict[str, float] = {}

    def add(self, span: Span, row_losses: torch.Tensor) -> None:
        labels = span.labels
        sources = labels[SOURCE].to_numpy() if SOURCE in labels.column_names else np.zeros(len(labels), np.int64)
        self._waiting.append((sources, row_losses))

    def read_from_the_device(self) -> None:
        if not self._waiting:
            return
        sources = np.concatenate([own for own, _ in self._waiting])
        values = torch.cat([own for _, own in self._waiting], dim=1).tolist()
        self._waiting = []
        self._sums += [np.bincount(sources, each, len(self._names)) for each in values]

    def gather(self, meeting: Meeting) -> None:
        """Collective, before a log. A source that has had no token since the last one gets no value."""
        self.read_from_the_device()
        losses, tokens = np.sum(meeting.gather_json(self._sums.tolist()), axis=0)
        self._sums = np.zeros_like(self._sums)
        by_source = zip(self._names, losses.tolist(), tokens.tolist(), strict=True)
        self._means = {f"stream/{name}/loss": loss / count for name, loss, count in by_source if count}

    def take_means(self) -> dict[str, float]:
        means = self._means
        self._means = {}
        return means
