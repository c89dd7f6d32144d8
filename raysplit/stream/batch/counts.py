"""Working out a stream's stats from the items of its schedules."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raysplit.plan.items import are_firsts
from raysplit.plan.pack import Packing
from raysplit.record.notes import DROPPED, Note
from raysplit.record.origins import origins_of
from raysplit.stream.batch.stats import SourceStats, Stats
from raysplit.stream.options import Options
from raysplit.stream.read.pool import Pool


class Dropped(NamedTuple):
    """What `drop_last` has left over."""

    stats: Stats
    notes: dict[int, list[Note]]  # by the number of their source


def cuts(items: np.ndarray, packing: Packing | None) -> Stats:
    """Counts the tokens that these items' rows have lost, and the rows that were split over packs."""
    is_row = are_firsts(items)
    split = int((items["total"][is_row] > packing.max_length).sum()) if packing else 0
    return Stats(truncated=int(items["cut"][is_row].sum()), split=split)


def dropped(items: np.ndarray, pools: Sequence[Pool], options: Options) -> Dropped:
    """Counts these items as left over. Their rows must be in this rank's pools."""
    packing = options.batches.packing
    stats = cuts(items, packing)
    stats.dropped = int(are_firsts(items).sum())
    notes = {}
    for source in np.unique(items["source"]).tolist():
        rows = pools[source].take(items.compress(items["source"] == source), are_documents=packing is not None)
        stats.dropped_tokens += int(options.tokens(rows).sum())
        notes[source] = [Note(DROPPED, "drop_last left it over.", origin) for origin in origins_of(rows)]
    return Dropped(stats, notes)


def by_source(items: np.ndarray, names: Sequence[str]) -> dict[str, SourceStats]:
    """Counts the items of each source that has any."""
    sources = np.ascontiguousarray(items["source"])
    rows = np.bincount(sources, are_firsts(items), len(names))
    tokens = np.bincount(sources, items["length"], len(names))
    passes = np.zeros(len(names), np.int64)
    np.maximum.at(passes, sources, items["pass"] + 1)
    present = np.flatnonzero(passes).tolist()
    return {names[n]: SourceStats(int(rows[n]), int(tokens[n]), int(passes[n])) for n in present}
