"""How many rows a training set has, as far as that can be known without reading it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from raysplit.cluster.shard import describe
from raysplit.dist.meeting import Meeting
from raysplit.hf.data.dataset import StreamDataset
from raysplit.stream.inputs import ShardInput
from raysplit.stream.source import Source
from raysplit.stream.stream import Stream

_MOST_ERROR = 0.1  # before a warning
_MOST_EXCESS = 1.5  # before the run is stopped


@dataclass(frozen=True)
class Size:
    rows: int | None  # in an epoch
    is_counted: bool  # and not estimated
    by_source: Sequence[int | None]

    @staticmethod
    def of(data: Any, stream: Stream, meeting: Meeting, footers: bool) -> "Size":
        """Collective. `footers` allows the seconds that it takes to count Parquet rows."""
        parts = data.parts if isinstance(data, StreamDataset) else {}
        found = [
            _of_shard(part.shard, parts[name].source.num_rows if parts else None, meeting, footers)
            for name, part in stream.inputs.parts.items()
        ]
        sizes, mixing = [size for size, _ in found], stream.inputs.mixing(stream.options)
        if stream.inputs.mix is None:
            return Size(*found[0], sizes)
        weights = mixing.weights_at(0)
        if not all(size for size, used in zip(sizes, (weights > 0) | mixing.come_later(0), strict=True) if used):
            return Size(None, False, sizes)
        # Until rows have been read, those of all sources are taken to be of one length.
        epochs = [size * weights.sum() / weight for size, weight in zip(sizes, weights, strict=True) if weight]
        return Size(round((min if mixing.stop == "first" else max)(epochs)), False, sizes)

    def errors(self, sources: Sequence[Source]) -> Iterator["Misjudged"]:
        """Gives each source whose size has turned out wrong, and that does not correct it by itself."""
        for source, size in zip(sources, self.by_source, strict=True):
            rows = source.rows or (0 if source.is_kept else source.pulled)
            if not size or not rows or (source.facts.has_shares and not source.options.expected_rows):
                continue
            if rows * (1 - _MOST_ERROR) > size or (source.rows and rows * (1 + _MOST_ERROR) < size):
                yield Misjudged(source.name, size, rows, is_counted=bool(source.rows))


class Misjudged(NamedTuple):
    """A source that has turned out to have another number of rows than it was taken to have."""

    name: str
    expected: int
    found: int
    is_counted: bool  # `found` is all of them

    @property
    def ends_the_schedule_early(self) -> bool:
        """Whether a good part of the run would be trained at a rate of almost nothing."""
        return self.found > self.expected * _MOST_EXCESS

    def __str__(self) -> str:
        which = f"Source {self.name!r}" if self.name else "The training set"
        found = f"{'' if self.is_counted else 'at least '}{self.found:,}"
        effect = "fall to almost nothing too early" if self.found > self.expected else "not fall as far as it should"
        return (
            f"{which} was taken to have {self.expected:,} rows, and has {found}. A decaying learning rate would "
            f"{effect}. Give as_dataset the right num_rows, or set max_steps."
        )


def _of_shard(source: ShardInput, given: int | None, meeting: Meeting, footers: bool) -> tuple[int | None, bool]:
    facts = source.describe(meeting)
    counted, given = facts.rows, given or facts.estimate
    if footers and not counted and not given:
        with meeting.fail_together():
            counted = describe(source.shard, meeting.world, meeting.timeout, True).rows if meeting.rank == 0 else None
        counted = meeting.gather_json(counted)[0]
    return counted or given, counted is not None
