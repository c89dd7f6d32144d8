"""Keeping one rank's stats through an epoch, and closing them with the other ranks at its end."""

from collections.abc import Sequence

import numpy as np

from raysplit.errors import InputError
from raysplit.health.logs import logger
from raysplit.plan.items import are_firsts
from raysplit.plan.pack import Packing
from raysplit.plan.schedule import Schedule
from raysplit.ranks.groups import Groups
from raysplit.ranks.meeting import Meeting
from raysplit.record.notes import DROPPED, Note
from raysplit.record.origins import origins_of
from raysplit.stream.batch.step import Step
from raysplit.stream.findings import LeftOutRows
from raysplit.stream.options import Options
from raysplit.stream.source.pool import Pool
from raysplit.stream.source.source import Source
from raysplit.stream.stats import SourceStats, Stats


def count_cuts(items: np.ndarray, packing: Packing | None) -> Stats:
    """Counts the tokens that these items' rows have lost, and the rows that were split over packs."""
    is_row = are_firsts(items)
    split = int((items["total"][is_row] > packing.max_length).sum()) if packing else 0
    return Stats(truncated=int(items["cut"][is_row].sum()), split=split)


def count_dropped(items: np.ndarray, pools: Sequence[Pool], options: Options) -> tuple[Stats, dict[int, list[Note]]]:
    """Returns the counts of what `drop_last` has left over, and notes by source. The rows must be in these pools."""
    packing = options.batches.packing
    stats = count_cuts(items, packing)
    stats.dropped = int(are_firsts(items).sum())
    notes = {}
    for source in np.unique(items["source"]).tolist():
        rows = pools[source].take(items.compress(items["source"] == source), are_documents=packing is not None)
        stats.dropped_tokens += int(options.tokens(rows).sum())
        notes[source] = [Note(DROPPED, "drop_last left it over.", origin) for origin in origins_of(rows)]
    return stats, notes


def count_by_source(items: np.ndarray, names: Sequence[str]) -> dict[str, SourceStats]:
    """Counts the items of each source that has any."""
    sources = np.ascontiguousarray(items["source"])
    rows = np.bincount(sources, are_firsts(items), len(names))
    tokens = np.bincount(sources, items["length"], len(names))
    passes = np.zeros(len(names), np.int64)
    np.maximum.at(passes, sources, items["pass"] + 1)
    present = np.flatnonzero(passes).tolist()
    return {names[n]: SourceStats(int(rows[n]), int(tokens[n]), int(passes[n])) for n in present}


class EpochStats:
    """A batch counts on the first of the ranks that share it. A row's cut counts on the rank that read it."""

    def __init__(
        self, sources: Sequence[Source], options: Options, groups: Groups, meeting: Meeting, left_out: LeftOutRows
    ) -> None:
        self._sources = sources
        self._options = options
        self._meeting = meeting
        self._left_out = left_out
        self._dp_rank = int(groups.dp_rank_of[meeting.rank])
        self.counts_batches = bool(groups.leader_of[meeting.rank] == meeting.rank)
        self._stats = Stats(sources={each.name: SourceStats() for each in sources if each.name})
        self._schedule: Schedule | None = None
        self._counted_steps = 0  # of that schedule
        self._dropped = Stats()
        self._dropped_notes: dict[int, list[Note]] = {}

    def add(self, stats: Stats) -> None:
        self._stats.add(stats)

    def begin_round(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._counted_steps = 0

    def add_step(self, step: Step, rows: int) -> None:
        stats = self._stats
        stats.steps += 1
        if self.counts_batches:
            stats.rows += rows
            stats.tokens += step.tokens
            stats.filler += step.is_filler
            if packing := self._options.batches.packing:
                stats.capacity += step.size * packing.max_length
        if step.is_last:
            self._add_dropped()

    def after(self, steps: int) -> Stats:
        """Returns the stats once so many steps of the round are yielded. The dearer counts are made only now."""
        if self._schedule is not None and steps > self._counted_steps:
            self._stats.add(self._of_items(self._schedule, self._counted_steps, steps))
            self._counted_steps = steps
        return self._stats

    def _of_items(self, schedule: Schedule, start: int, stop: int) -> Stats:
        batches = self._options.batches
        if not (batches.is_mixed or batches.packing or self._sources[0].own.transform):
            return Stats()
        steps, ranks = schedule.assignment
        is_among = (steps >= start) & (steps < stop)
        stats = count_cuts(schedule.items.compress(is_among & self._was_read_here(schedule.items)), batches.packing)
        if batches.is_mixed and self.counts_batches:
            trained_here = schedule.items.compress(is_among & (ranks == self._dp_rank))
            stats.add(Stats(sources=count_by_source(trained_here, [each.name for each in self._sources])))
        return stats

    def _was_read_here(self, items: np.ndarray) -> np.ndarray:
        return items["slot"] % self._meeting.world == self._meeting.rank

    def _add_dropped(self) -> None:
        self._stats.add(self._dropped)
        for source, notes in self._dropped_notes.items():
            self._left_out.add(source, notes)

    def close(self, last: Schedule, has_had_steps: bool, is_first_epoch: bool) -> None:
        """Collective, before the epoch's last round is trained. It tells the user what the epoch has lost."""
        own_dropped = last.dropped.compress(self._was_read_here(last.dropped))
        # These count only from the last batch on, since a resume may yet train them.
        self._dropped, self._dropped_notes = count_dropped(
            own_dropped, [each.pool for each in self._sources], self._options
        )
        own = Stats.total([self._stats, self._dropped, self._of_items(last, 0, last.steps)])
        in_all = self._meeting.gather([own.dropped, own.dropped_tokens, own.truncated]).sum(axis=0)
        if not last.steps:
            self._add_dropped()
            if not has_had_steps:
                raise self._no_batches()
        if self._meeting.rank != 0:
            return
        if is_first_epoch and in_all.any():
            self._warn_of_losses(*in_all.tolist())
        if own.missing:
            logger.warning(
                "%d rows that were trained before the resume never turned up in %s, so the data has changed. "
                "Rows that were edited have been trained again.",
                own.missing,
                self._meeting.label,
            )

    def _warn_of_losses(self, dropped: int, dropped_tokens: int, truncated: int) -> None:
        also = f" What was dropped held {dropped_tokens} tokens." if dropped_tokens else ""
        said = "In %s, %d rows were dropped and %d tokens truncated.%s"
        logger.warning(said, self._meeting.label, dropped, truncated, also)

    def _no_batches(self) -> InputError:
        cause = "The data set is empty. Check its path and its filters."
        if used := sum(each.reports.used for each in self._sources if each.reports):
            cause = (
                f"All {used} rows were dropped, by drop_last, a filter or the transform, or as bad or excluded. "
                "Check those, and the batch and sequence lengths."
            )
        return InputError(f"There are no batches in {self._meeting.label}. {cause}")
