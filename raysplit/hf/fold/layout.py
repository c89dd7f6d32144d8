"""Where a batch's tokens lie in its fold. Pure numpy.

A *cell* is a position of the padded batch, counted line after line. A *row* is what attends to itself: a line without
its padding, or one document of a pack. The fold holds each row's *segment*, which is what follows the prefix that the
row shares with an earlier one.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from raysplit.arrow.columns import offsets_of, ranges


class NotFoldable(Exception):
    """Its message is the reason, and goes into the log."""


class Rows(NamedTuple):
    """Row `i` is `cells[bounds[i] : bounds[i + 1]]`. None is empty."""

    cells: np.ndarray
    bounds: np.ndarray


class Layout(NamedTuple):
    tokens: np.ndarray  # that the layers compute: the segments, and then any padding that the loss reads
    positions: np.ndarray
    query_bounds: np.ndarray  # where each segment starts among the tokens, and where the last ends
    keys: np.ndarray  # the tokens of each segment's whole row, which its own attend to
    key_bounds: np.ndarray
    cells: np.ndarray  # that get a state
    sources: np.ndarray  # the token whose state each of those gets

    @property
    def shares(self) -> bool:
        return len(self.sources) > len(self.tokens)


def padded_rows(mask: np.ndarray) -> Rows:
    """Returns the rows of a batch that is padded on either side."""
    runs = np.diff(mask, axis=1, prepend=False) & mask
    if (runs.sum(axis=1) > 1).any():
        raise NotFoldable("its attention_mask has gaps inside a row")  # a sliding window would count them
    lengths = mask.sum(axis=1)
    return Rows(np.flatnonzero(mask), offsets_of(lengths[lengths > 0]))


def packed_rows(positions: np.ndarray) -> Rows:
    """Returns the documents of a batch that has no mask. Each starts where the positions do."""
    starts = np.ones(positions.shape, bool)
    starts[:, 1:] = np.diff(positions, axis=1) != 1
    if positions[:, 1:][starts[:, 1:]].any():
        raise NotFoldable("its position_ids jump")  # kernels differ in whether that starts a document
    return Rows(np.arange(positions.size), np.append(np.flatnonzero(starts), positions.size))


def from_zero(rows: Rows, size: int) -> np.ndarray:
    """Returns the position in its row of each of so many cells. Padding has 0."""
    lengths = np.diff(rows.bounds)
    positions = np.zeros(size, np.int64)
    positions[rows.cells] = ranges(np.zeros_like(lengths), lengths)
    return positions


def lay_out(tokens: np.ndarray, positions: np.ndarray, rows: Rows, share: bool, read_padding: np.ndarray) -> Layout:
    """Folds a batch. `tokens` and `positions` are by cell. Without `share`, the rows stay whole and in their order.

    The cells of `read_padding` are computed too, and attend to nothing.
    """
    lengths = np.diff(rows.bounds)
    cells = rows.cells
    common = np.zeros_like(lengths)
    if share:
        values = positions[cells].astype(np.int64) << 32 | tokens[cells]
        order = _sorted_order(values, rows.bounds)
        lengths = lengths[order]
        in_order = ranges(rows.bounds[order], lengths)
        cells = cells[in_order]
        common = _common_prefixes(values[in_order], lengths)

    own = ranges(offsets_of(lengths)[:-1] + common, lengths - common)
    sources = _sources(own, lengths, common)
    has_segment = common < lengths
    computed = np.append(cells[own], read_padding)
    return Layout(
        tokens=tokens[computed],
        positions=positions[computed],
        query_bounds=offsets_of((lengths - common)[has_segment]),
        keys=sources[has_segment.repeat(lengths)],
        key_bounds=offsets_of(lengths[has_segment]),
        cells=np.append(cells, read_padding),
        sources=np.append(sources, np.arange(len(own), len(computed))),
    )


def _sorted_order(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """In this order, no earlier row shares more with a row than the one just before it does."""
    raw = values.tobytes()
    as_bytes = [raw[start:stop] for start, stop in pairwise((bounds * values.itemsize).tolist())]
    return np.array(sorted(range(len(as_bytes)), key=as_bytes.__getitem__))


def _common_prefixes(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns how many of its first values each row shares with the one before it."""
    lengths_before = np.append(0, lengths[:-1])
    offsets = ranges(np.zeros_like(lengths), lengths)
    above = values[np.arange(len(values)) - lengths_before.repeat(lengths)]
    differences = np.where(values != above, offsets, len(values))
    first_difference = np.minimum.reduceat(differences, offsets_of(lengths)[:-1])
    return np.minimum(first_difference, np.minimum(lengths, lengths_before))


def _sources(own: np.ndarray, lengths: np.ndarray, common: np.ndarray) -> np.ndarray:
    """Returns the token of the fold that stands for each of the rows' own. Those at `own` stand for themselves."""
    sources = np.empty(lengths.sum(), np.int64)
    sources[own] = np.arange(len(own))
    starts = offsets_of(lengths)[:-1].tolist()
    for (before, start), count in zip(pairwise(starts), common[1:].tolist(), strict=True):
        sources[start : start + count] = sources[before : before + count]
    return sources
