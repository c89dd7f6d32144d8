"""What a row is known by."""

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from raysplit.arrow.canonical import canonical
from raysplit.arrow.fingerprint import fingerprints

ROW = st.fixed_dictionaries(
    {
        "n": st.none() | st.integers(-3, 3),
        "text": st.none() | st.text("ab多", max_size=2),
        "ids": st.none() | st.lists(st.integers(0, 2), max_size=3),
        "chat": st.lists(st.fixed_dictionaries({"role": st.sampled_from("ab")}), max_size=2),
    }
)


@given(st.lists(ROW, min_size=1, max_size=12))
def test_fingerprints_depend_on_values_and_not_on_blocks(rows):
    together = fingerprints(canonical(pa.Table.from_pylist(rows))).tolist()
    assert together == [fingerprints(canonical(pa.Table.from_pylist([row])))[0] for row in rows]
    assert len(set(together)) == len({repr(sorted(row.items())) for row in rows})
