"""The shuffle buffer."""

from collections import Counter

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from raysplit.stream.prepare.chunks import ShuffleBuffer


@given(sizes=st.lists(st.integers(0, 40), max_size=8), size=st.integers(0, 30))
def test_the_shuffle_buffer_holds_its_size_back_and_loses_nothing(sizes, size):
    buffer, out, added = ShuffleBuffer(size, np.random.default_rng(0)), [], 0
    for count in sizes:
        buffer.add(pa.table({"id": range(added, added + count)}))
        added += count
        out += buffer.take(1000, drain=False).to_pylist()
        assert len(buffer) == min(size, added)
    out += buffer.take(1000, drain=True).to_pylist()
    assert Counter(row["id"] for row in out) == Counter(range(added))


def test_rows_leave_in_a_random_order_after_about_the_buffers_size():
    buffer, out = ShuffleBuffer(500, np.random.default_rng(0)), []
    for start in range(0, 20_000, 100):
        buffer.add(pa.table({"id": range(start, start + 100)}))
        out += buffer.take(100, drain=False).to_pylist()
    order = np.array([row["id"] for row in out])
    assert (np.diff(order) > 0).mean() < 0.52 and np.abs(order - np.arange(len(order))).mean() > 250
