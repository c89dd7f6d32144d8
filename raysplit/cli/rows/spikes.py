"""The batches of a record, and how far each one's loss lies above the running loss."""

import warnings
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

from raysplit.cli import tables

_REACH = 12  # updates on each side


def batches_of(lines: pa.Table) -> pa.Table:
    """Each has the `start` and the `stop` of its lines. The `running` loss is the median of the updates around."""
    update, rank, loss = (lines[name].to_numpy() for name in ("update", "rank", "loss"))
    differs = [np.diff(each, prepend=-1) != 0 for each in (update, rank, loss.view(np.int64))]
    starts = np.flatnonzero(np.any(differs, axis=0))
    found = lines.select(["update", "rank", "loss"]).take(starts)
    _, of_batch = np.unique(update[starts], return_inverse=True)
    is_finite = np.isfinite(loss[starts])
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # an update may have no finite loss
        means = np.bincount(of_batch, np.where(is_finite, loss[starts], 0)) / np.bincount(of_batch, is_finite)
    running = running_median(means)
    more = {"running": running[of_batch], "start": starts, "stop": np.append(starts[1:], len(lines))}
    return pa.table({**dict(zip(found.column_names, found.columns, strict=True)), **more})


def running_median(by_update: np.ndarray) -> np.ndarray:
    """Returns, for each update, the median of those around it. It takes as many on each side, so a trend cancels."""
    around = sliding_window_view(np.pad(by_update, _REACH, constant_values=np.nan), 2 * _REACH + 1)
    updates = np.arange(len(by_update))
    reach = np.maximum(1, np.minimum(updates, updates[::-1]))
    is_near = np.abs(np.arange(-_REACH, _REACH + 1)) <= reach[:, None]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # an update may have no finite loss
        return np.nanmedian(np.where(is_near, around, np.nan), axis=1)


def worst(found: pa.Table, count: int, column: str = "loss") -> pa.Table:
    """A loss that is NaN or infinite is the worst, and the first of those is the likely cause of the others."""
    found = found.filter(found[column].is_valid())
    loss = found[column].to_numpy()
    above = np.where(np.isfinite(loss), np.nan_to_num(loss - found["running"].to_numpy()), np.inf)
    return found.take(np.argsort(-above, kind="stable")[:count])


def plot(batches: pa.Table, marked: pa.Table, path: str) -> None:
    figure, axes = new_figure("The loss of each batch")
    update = batches["update"].to_numpy()
    axes.plot(update, batches["loss"].to_numpy(), ".", color=tables.BLUE, alpha=0.35, markersize=4, label="a batch")
    axes.plot(update, batches["running"].to_numpy(), color="black", linewidth=1, label="running loss")
    mark(axes, marked, "loss", tables.ORANGE)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    tables.save_figure(figure, path)


def new_figure(title: str) -> tuple[Any, Any]:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots()
    axes.set(title=title, xlabel="update", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure, axes


def mark(axes: Any, marked: pa.Table, column: str, colour: str) -> None:
    axes.plot(marked["update"].to_numpy(), marked[column].to_numpy(), "o", color=colour, label="the worst")
    for each in marked.to_pylist()[:10]:
        if np.isfinite(each[column]):
            axes.annotate(each["update"], (each["update"], each[column]), xytext=(6, -3), textcoords="offset points")
        else:
            axes.axvline(each["update"], color=colour, linestyle=":")
