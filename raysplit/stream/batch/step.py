"""What a loop can ask about the batch that it has just been given: `stream.step`."""

from collections.abc import Sequence
from dataclasses import InitVar, dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raysplit.record import origins
from raysplit.record.folder import TRAINED_LINES


class RoundLabels(NamedTuple):
    """What this rank's rows of one round are known by."""

    table: pa.Table  # from `origins.labels_of`
    sources: Sequence[str]
    epoch: int
    rank: int
    unit_bounds: np.ndarray  # where each row or pack that a batch counts starts in the table, and where the last ends


class Span(NamedTuple):
    """One batch's rows among those of its round."""

    round: RoundLabels
    start: int
    stop: int

    @property
    def labels(self) -> pa.Table:
        return self.round.table.slice(self.start, self.stop - self.start)

    @property
    def unit_bounds(self) -> np.ndarray:
        """Where each of the batch's packs starts among its rows, and where the last ends."""
        first, last = np.searchsorted(self.round.unit_bounds, [self.start, self.stop])
        return self.round.unit_bounds[first : last + 1] - self.start


class _HasSpan:
    __slots__ = ("span",)  # it is no field, so that steps print and compare by their numbers alone
    span: Span | None


@dataclass(slots=True)
class Step(_HasSpan):
    """The batch just yielded."""

    index: int  # within the epoch, from 0; it carries on after a resume
    is_last: bool
    size: int  # rows or packs in this rank's batch; 0 for a filler
    total: int  # the same over all ranks
    tokens: int = 0  # of the `input_ids` of this rank's real rows
    ends_update: bool = True
    among: InitVar[Span | None] = None

    def __post_init__(self, among: Span | None) -> None:
        self.span = among  # type: ignore[misc]

    @property
    def is_filler(self) -> bool:
        """The batch repeats a unit only to keep this rank in step. Give it no weight."""
        return self.size == 0

    @property
    def rows(self) -> pa.Table:
        """A line for each row, or piece of one, as `trained_rows` gives. A loop's `update` and losses are null."""
        if self.span is None or self.span.start == self.span.stop:
            return TRAINED_LINES.empty_table()
        labels = self.span.labels
        count = len(labels)
        _, sources, epoch, rank, _ = self.span.round
        where = {"update": pa.nulls(count, pa.int64()), "epoch": np.full(count, epoch), "rank": np.full(count, rank)}
        losses = {name: pa.nulls(count, TRAINED_LINES.field(name).type) for name in ("loss", "row_loss")}
        what = {"tokens": labels["tokens"], **losses}
        return pa.table({**where, **origins.as_lines(labels, sources), **what})
