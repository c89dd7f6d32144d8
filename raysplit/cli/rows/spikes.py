"""Finding the rows whose loss lies furthest above the running loss, or else the batches.

A record may not fit in memory. So it is read a part at a time: once for the running loss, and again for the worst.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.lib.stride_tricks import sliding_window_view

from raysplit.record.folder import Lines, joined

_REACH = 12  # updates on each side
_UPDATES_AT_ONCE = 1 << 16
_MOST_DOTS = 20_000  # of a source, in a plot


class Kind(NamedTuple):
    """What is ranked. Each *unit* has an `update`, a `source`, a `loss`, and the `start` and `stop` of its lines."""

    name: str
    columns: list[str]
    units: Callable[[pa.Table], pa.Table]  # of the lines of some whole updates
    level: Callable[[np.ndarray, np.ndarray], np.ndarray]  # of each update, from finite losses and where each starts


def _rows(lines: pa.Table) -> pa.Table:
    starts = np.arange(len(lines))
    units = {"update": lines["update"], "source": lines["source"].fill_null(""), "loss": lines["row_loss"]}
    return pa.table({**units, "start": starts, "stop": starts + 1})


def _batches(lines: pa.Table) -> pa.Table:
    update, rank, loss = (lines[name].to_numpy() for name in ("update", "rank", "loss"))
    differs = [np.diff(each, prepend=-1) != 0 for each in (update, rank, loss.view(np.int64))]
    starts = np.flatnonzero(np.any(differs, axis=0))
    firsts = lines.take(starts)
    units = {"update": firsts["update"], "source": pa.repeat("", len(starts)), "loss": firsts["loss"]}
    return pa.table({**units, "start": starts, "stop": np.append(starts[1:], len(lines))})


def _medians(losses: np.ndarray, starts: np.ndarray) -> np.ndarray:
    counts = np.diff(starts, append=len(losses))
    in_order = losses[np.lexsort((losses, np.arange(len(starts)).repeat(counts)))]
    return (in_order[starts + (counts - 1) // 2] + in_order[starts + counts // 2]) / 2


def _means(losses: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return np.add.reduceat(losses, starts) / np.diff(starts, append=len(losses))


ROWS = Kind("row", ["update", "source", "row_loss"], _rows, _medians)
BATCHES = Kind("batch", ["update", "rank", "loss"], _batches, _means)


def kind_for(trained: Lines) -> Kind:
    """Batches are ranked only in a record in which no row has a loss of its own."""
    has_row_losses = any(part["row_loss"].null_count < len(part) for part in trained.tables(["row_loss"]))
    return ROWS if has_row_losses else BATCHES


def _units_with_a_loss(tables: Iterable[pa.Table], kind: Kind) -> Iterator[pa.Table]:
    """Here `start` and `stop` count the lines of a unit's own update."""
    for lines in _in_whole_updates(tables):
        units = kind.units(lines)
        before = np.searchsorted(lines["update"].to_numpy(), units["update"].to_numpy())
        for name in ("start", "stop"):
            units = units.set_column(units.column_names.index(name), name, pa.array(units[name].to_numpy() - before))
        yield units.filter(units["loss"].is_valid())


def _in_whole_updates(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held: list[pa.Table] = []  # the last update so far, which may go on in the next part
    for table in filter(len, tables):
        lines = joined([*held, table])
        updates = lines["update"].to_numpy()
        cut = int(np.searchsorted(updates, updates[-1]))
        if cut:
            yield lines.slice(0, cut)
        held = [lines.slice(cut)]
    yield from held


def _by_source(units: pa.Table) -> Iterator[tuple[str, pa.Table]]:
    names = units["source"].unique().to_pylist()
    for name in names:
        yield name, units if len(names) == 1 else units.filter(pc.equal(units["source"], name))


class RunningLoss(NamedTuple):
    """That of one source."""

    updates: np.ndarray
    losses: np.ndarray
    units: int


def running_losses(tables: Iterable[pa.Table], kind: Kind) -> dict[str, RunningLoss]:
    found: dict[str, list[RunningLoss]] = {}
    for units in _units_with_a_loss(tables, kind):
        for source, own in _by_source(units):
            found.setdefault(source, []).append(_levels(own, kind))
    running = {}
    for source, parts in found.items():
        updates, levels, counts = zip(*parts, strict=True)
        running[source] = RunningLoss(np.concatenate(updates), running_median(np.concatenate(levels)), sum(counts))
    return running


def _levels(units: pa.Table, kind: Kind) -> RunningLoss:
    """Returns each update's own level, which is NaN if it has no finite loss."""
    updates = units["update"].to_numpy()
    losses = units["loss"].to_numpy().astype(np.float64)
    distinct = updates[np.diff(updates, prepend=-1) != 0]
    is_finite = np.isfinite(losses)
    updates = updates[is_finite]
    starts = np.flatnonzero(np.diff(updates, prepend=-1))
    levels = np.full(len(distinct), np.nan)
    if len(starts):
        levels[np.searchsorted(distinct, updates[starts])] = kind.level(losses[is_finite], starts)
    return RunningLoss(distinct, levels, len(units))


def running_median(by_update: np.ndarray) -> np.ndarray:
    """Returns, for each update, the median of those around it. It takes as many on each side, so a trend cancels."""
    around = sliding_window_view(np.pad(by_update, _REACH, constant_values=np.nan), 2 * _REACH + 1)
    medians = np.zeros(len(by_update))
    for first in range(0, len(by_update), _UPDATES_AT_ONCE):
        updates = np.arange(first, min(first + _UPDATES_AT_ONCE, len(by_update)))
        reach = np.maximum(1, np.minimum(updates, len(by_update) - 1 - updates))
        is_near = np.abs(np.arange(-_REACH, _REACH + 1)) <= reach[:, None]
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # an update may have no finite loss
            medians[updates] = np.nanmedian(np.where(is_near, around[updates], np.nan), axis=1)
    return medians


class Spikes(NamedTuple):
    """Units, each with its `running` loss."""

    worst: pa.Table
    samples: dict[str, pa.Table]  # by source, for a plot


def find(trained: Lines, kind: Kind, count: int, among: Sequence[range] | None) -> Spikes | None:
    """Returns the worst units of some updates, or of all. None if no unit has a loss."""
    running = running_losses(trained.tables(kind.columns), kind)
    worst: list[pa.Table] = []
    samples: dict[str, list[pa.Table]] = {source: [] for source in running}
    for units in _units_with_a_loss(trained.tables(kind.columns), kind):
        for source, own in _by_source(units):
            updates, losses, total = running[source]
            own = own.append_column("running", pa.array(losses[np.searchsorted(updates, own["update"].to_numpy())]))
            samples[source].append(own.take(np.arange(0, len(own), -(-total // _MOST_DOTS))))
            worst = [_worst(pa.concat_tables([*worst, of_updates(own, among)], promote_options="permissive"), count)]
    if not worst:
        return None
    return Spikes(worst[0], {source: pa.concat_tables(parts) for source, parts in samples.items()})


def of_updates(table: pa.Table, among: Sequence[range] | None) -> pa.Table:
    if among is None:
        return table
    updates = table["update"].to_numpy()
    return table.filter(np.any([(each.start <= updates) & (updates < each.stop) for each in among], axis=0))


def _worst(units: pa.Table, count: int) -> pa.Table:
    """A loss that is NaN or infinite is the worst, and the first of those is the likely cause of the others."""
    loss = units["loss"].to_numpy()
    above = np.where(np.isfinite(loss), np.nan_to_num(loss - units["running"].to_numpy()), np.inf)
    near = np.arange(len(above))
    if len(above) > count:
        near = np.flatnonzero(above >= np.partition(above, -count)[-count])
    order = np.lexsort((units["start"].to_numpy()[near], units["update"].to_numpy()[near], -above[near]))
    return units.take(near[order[:count]])
