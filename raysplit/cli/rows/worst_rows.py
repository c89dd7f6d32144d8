"""The rows of a record, and how far each one's own loss lies above the running loss of its source."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysplit.cli import tables
from raysplit.cli.rows import spikes

_MOST_DOTS = 20_000  # of a source


def with_running_loss(lines: pa.Table) -> pa.Table:
    """Returns the lines that have a `row_loss`, each with the median loss of its source's updates around it."""
    lines = lines.filter(lines["row_loss"].is_valid())
    updates = lines["update"].to_numpy()
    losses = lines["row_loss"].to_numpy()
    running = np.zeros(len(lines))
    for _, own in _by_source(lines):
        _, starts, of_line = np.unique(updates[own], return_index=True, return_inverse=True)
        medians = [_finite_median(losses[own[start:stop]]) for start, stop in pairwise([*starts, len(own)])]
        running[own] = spikes.running_median(np.array(medians))[of_line]
    return lines.append_column("running", pa.array(running))


def _by_source(lines: pa.Table) -> Iterator[tuple[str, np.ndarray]]:
    sources = lines["source"].fill_null("")
    for name in sources.unique().to_pylist():
        yield name, np.flatnonzero(pc.equal(sources, name).to_numpy(zero_copy_only=False))


def _finite_median(losses: np.ndarray) -> float:
    finite = losses[np.isfinite(losses)]
    return float(np.median(finite)) if len(finite) else np.nan


def plot(lines: pa.Table, marked: pa.Table, path: str) -> None:
    """Draws a line for each source, over dots for some of its rows."""
    figure, axes = spikes.new_figure("The loss of each row")
    for name, own in _by_source(lines):
        rows = lines.take(own[:: -(-len(own) // _MOST_DOTS)])
        updates = rows["update"].to_numpy()
        (line,) = axes.plot(updates, rows["running"].to_numpy(), linewidth=1.5, label=_as_label(name))
        axes.plot(updates, rows["row_loss"].to_numpy(), ".", color=line.get_color(), alpha=0.2, markersize=3)
    spikes.mark(axes, marked, "row_loss", "black")
    figure.legend(loc="outside lower center", ncols=6, frameon=False)
    tables.save_figure(figure, path)


def _as_label(source: str) -> str:
    """matplotlib reads dollars as maths, and hides a label that starts with an underscore."""
    return " " + source.replace("$", r"\$") if source else "running loss"
