"""Drawing a run's losses, with its worst rows or batches marked."""

from typing import Any

import numpy as np
import pyarrow as pa

from raysplit.cli import tables
from raysplit.cli.rows.spikes import Kind, Spikes

_MOST_LABELS = 10


def plot(spikes: Spikes, kind: Kind, path: str) -> None:
    """Draws a line for each source, over dots for some of its rows or batches."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots()
    axes.set(title=f"The loss of each {kind.name}", xlabel="update", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    for source, units in spikes.samples.items():
        updates = units["update"].to_numpy()
        (line,) = axes.plot(updates, units["running"].to_numpy(), linewidth=1.5, label=_as_label(source))
        axes.plot(updates, units["loss"].to_numpy(), ".", color=line.get_color(), alpha=0.2, markersize=3)
    _mark(axes, spikes.worst)
    figure.legend(loc="outside lower center", ncols=6, frameon=False)
    tables.save_figure(figure, path)


def _mark(axes: Any, worst: pa.Table) -> None:
    axes.plot(worst["update"].to_numpy(), worst["loss"].to_numpy(), "o", color="black", label="the worst")
    for each in worst[:_MOST_LABELS].to_pylist():
        if np.isfinite(each["loss"]):
            axes.annotate(each["update"], (each["update"], each["loss"]), xytext=(6, -3), textcoords="offset points")
        else:
            axes.axvline(each["update"], color="black", linestyle=":")


def _as_label(source: str) -> str:
    """matplotlib reads dollars as maths, and hides a label that starts with an underscore."""
    return " " + source.replace("$", r"\$") if source else "running loss"
