"""The batches of a record, and how far each one's loss lies above the running loss."""

import warnings

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

from raysplit.cli import tables

_WINDOW = 25  # updates


def batches_of(lines: pa.Table) -> pa.Table:
    """Each has the `start` and the `stop` of its lines. The `running` loss is the median of the updates before."""
    update, rank, loss = (lines[name].to_numpy() for name in ("update", "rank", "loss"))
    differs = [np.diff(each, prepend=-1) != 0 for each in (update, rank, loss.view(np.int64))]
    starts = np.flatnonzero(np.any(differs, axis=0))
    found = lines.select(["update", "rank", "loss"]).take(starts)
    _, of_batch = np.unique(update[starts], return_inverse=True)
    is_finite = np.isfinite(loss[starts])
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # an update may have no finite loss
        means = np.bincount(of_batch, np.where(is_finite, loss[starts], 0)) / np.bincount(of_batch, is_finite)
        earlier = np.concatenate([np.full(_WINDOW - 1, np.nan), means[:1], means[:-1]])
        running = np.nanmedian(sliding_window_view(earlier, _WINDOW), axis=1)
    more = {"running": running[of_batch], "start": starts, "stop": np.append(starts[1:], len(lines))}
    return pa.table({**dict(zip(found.column_names, found.columns, strict=True)), **more})


def worst(batches: pa.Table, count: int) -> pa.Table:
    """A loss that is NaN or infinite is the worst, and the first such batch is the likely cause of the others."""
    batches = batches.filter(batches["loss"].is_valid())
    loss = batches["loss"].to_numpy()
    above = np.where(np.isfinite(loss), np.nan_to_num(loss - batches["running"].to_numpy()), np.inf)
    return batches.take(np.argsort(-above, kind="stable")[:count])


def plot(batches: pa.Table, marked: pa.Table, path: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots()
    update = batches["update"].to_numpy()
    axes.plot(update, batches["loss"].to_numpy(), ".", color=tables.BLUE, alpha=0.35, markersize=4, label="a batch")
    axes.plot(update, batches["running"].to_numpy(), color="black", linewidth=1, label="running loss")
    axes.plot(marked["update"].to_numpy(), marked["loss"].to_numpy(), "o", color=tables.ORANGE, label="the worst")
    for each in marked.to_pylist()[:10]:
        if np.isfinite(each["loss"]):
            axes.annotate(each["update"], (each["update"], each["loss"]), xytext=(6, -3), textcoords="offset points")
        else:
            axes.axvline(each["update"], color=tables.ORANGE, linestyle=":")
    axes.set(title="The loss of each batch", xlabel="update", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    tables.save_figure(figure, path)
