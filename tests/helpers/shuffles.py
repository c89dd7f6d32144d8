"""A file that is sorted by topic, and what a good shuffle of it looks like."""

import numpy as np

ROWS, TOPICS = 60_000, 4


def sorted_by_topic(path):
    path.write_text("".join(f'{{"n": {n}, "text": "topic {n * TOPICS // ROWS}"}}\n' for n in range(ROWS)))
    return path


def check_shuffled(order):
    assert sorted(order) == list(range(ROWS))
    assert abs(np.corrcoef(order, range(ROWS))[0, 1]) < 0.05
    runs = np.reshape(order[: ROWS // 256 * 256], (-1, 256)) * TOPICS // ROWS
    assert np.mean([np.bincount(run).max() > 128 for run in runs]) < 0.02
