"""The stats that come from a schedule's numbers. A row's cuts count on the rank that read it, when it is trained."""

from collections.abc import Sequence

import numpy as np

from raysplit.dist.meeting import Meeting
from raysplit.plan.items import are_firsts
from raysplit.record.notes import DROPPED, Note
from raysplit.record.origins import origins_of
from raysplit.stream.options import Options
from raysplit.stream.pool import Pool
from raysplit.stream.stats import SourceStats, Stats


def cuts(items: np.ndarray, is_counted: np.ndarray, options: Options, meeting: Meeting) -> Stats:
    if not (options.packing or options.transform):
        return Stats()
    is_own = is_counted & are_firsts(items) & (items["row"] % meeting.world == meeting.rank)
    longest = options.packing.max_length if options.packing else np.inf
    return Stats(truncated=int(items["cut"][is_own].sum()), split=int((items["total"][is_own] > longest).sum()))


def dropped(
    items: np.ndarray, pools: Sequence[Pool], options: Options, meeting: Meeting
) -> tuple[Stats, list[tuple[int, Note]]]:
    """The counts of what `drop_last` leaves, and a note on each row with the number of its source."""
    own, notes = items.compress(items["row"] % meeting.world == meeting.rank), []
    counts = cuts(own, np.ones(len(own), bool), options, meeting)
    counts.dropped = int(are_firsts(own).sum())
    for number in np.unique(own["source"]).tolist():
        rows = pools[number].take(own.compress(own["source"] == number), options.packing is not None)
        counts.dropped_tokens += int(options.tokens(rows).sum())
        notes += [(number, Note(DROPPED, "drop_last left it over.", origin)) for origin in origins_of(rows)]
    return counts, notes


def by_source(items: np.ndarray, is_counted: np.ndarray, names: Sequence[str]) -> dict[str, SourceStats]:
    items = items if is_counted.all() else items.compress(is_counted)
    sources, passes = np.ascontiguousarray(items["source"]), np.zeros(len(names), np.int64)
    rows, tokens = (np.bincount(sources, each, len(names)) for each in (are_firsts(items), items["length"]))
    np.maximum.at(passes, sources, items["pass"] + 1)
    return {
        names[n]: SourceStats(int(rows[n]), int(tokens[n]), int(passes[n])) for n in np.flatnonzero(passes).tolist()
    }
