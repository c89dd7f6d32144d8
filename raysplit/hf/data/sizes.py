"""How many rows a training set has, as far as that can be known without reading it."""

from collections.abc import Iterator
from typing import NamedTuple

from raysplit.plan.mix import Mixing
from raysplit.stream.interface import Stream

_MOST_ERROR = 0.1


class Misjudged(NamedTuple):
    """A source that has turned out to have another number of rows than it was taken to have."""

    name: str
    expected: int
    found: int
    is_counted: bool  # `found` is all of them

    def __str__(self) -> str:
        which = f"Source {self.name!r}" if self.name else "The training set"
        found = f"{'' if self.is_counted else 'at least '}{self.found:,}"
        return f"{which} was taken to have {self.expected:,} rows, and has {found}."


class Size:
    """The size of a stream's epoch, and of each of its sources."""

    def __init__(self, stream: Stream, footers: bool) -> None:
        """Collective. `footers` allows the seconds that it takes to count Parquet rows."""
        self._stream = stream
        self._sources = stream.sizes(footers)
        self.by_source = [each.at_the_start for each in self._sources.values()]
        self.rows = _rows_of_an_epoch(stream.mixing, self.by_source)
        self.is_counted = not stream.batches.is_mixed and self._sources[""].is_exact

    @property
    def uncounted(self) -> str | None:
        """Names the data whose rows keep the epoch's from being known."""
        if self.rows is not None:
            return None
        name = next(name for name, each in self._sources.items() if not each.at_the_start)
        return f"the source {name!r}" if name else "the training set"

    def errors(self) -> Iterator[Misjudged]:
        """Gives each source whose size has turned out wrong, and that does not correct it by itself."""
        for (name, size), read in zip(self._sources.items(), self._stream.sizes_as_read(), strict=True):
            expected = size.at_the_start
            found = read.counted or read.pulled
            if not expected or not found or size.corrects_itself:
                continue
            is_larger = found * (1 - _MOST_ERROR) > expected
            is_smaller = read.counted and found * (1 + _MOST_ERROR) < expected
            if is_larger or is_smaller:
                yield Misjudged(name, expected, found, is_counted=bool(read.counted))


def _rows_of_an_epoch(mixing: Mixing, sizes: list[int | None]) -> int | None:
    weights = mixing.weights_at(0)
    is_used = (weights > 0) | mixing.come_later(0)
    if any(used and not size for size, used in zip(sizes, is_used, strict=True)):
        return None
    # Until rows have been read, those of all sources are taken to be of one length.
    epochs = [size * weights.sum() / weight for size, weight in zip(sizes, weights, strict=True) if weight]
    return round(min(epochs) if mixing.stop == "first" else max(epochs))
