"""Which rows count as the worst."""

import numpy as np
import pyarrow as pa
import pytest

from raysplit.cli.rows import spikes, worst_rows


@pytest.mark.parametrize("planted", [(70, 180), (3, 399), (120, 300)])
def test_noise_is_found_while_the_loss_is_still_falling(planted):
    updates = np.arange(400) // 8 + 1
    losses = 1 + 7 * np.exp(-updates / 10) + np.random.default_rng(0).normal(0, 0.15, 400)
    losses[list(planted)] += 1.5
    lines = pa.table({"update": updates, "row_loss": losses, "source": pa.nulls(400, pa.string()), "n": range(400)})
    assert sorted(spikes.worst(worst_rows.with_running_loss(lines), 2, "row_loss")["n"].to_pylist()) == list(planted)
