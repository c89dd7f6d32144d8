"""`make soak`: many more random runs, and sizes that are too large for every run of the tests."""

import pyarrow as pa
import pytest
from hypothesis import given, seed

from tests.helpers import everything, mixes, revisions, values
from tests.helpers.threads import run

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]

LONG = values.cycles(500)


@pytest.mark.parametrize("part", range(20))
def test_everything(part):
    """In parts, so that several processes can share them."""
    seed(part)(LONG(given(**everything.CYCLES)(everything.check)))()


@LONG
@given(**values.VALUE_CYCLES)
def test_values(**cycle):
    values.check_values(**cycle)


@LONG
@given(**values.TOKEN_CYCLES)
def test_tokens(**cycle):
    values.check_tokens(**cycle)


@LONG
@given(**mixes.MIX_CYCLES)
def test_mixes(**cycle):
    mixes.check_mix(**cycle)


@pytest.mark.parametrize("arguments", [{"local_shuffle_buffer_size": 4}, {"transform": dict}], ids=str)
def test_a_batch_of_over_2_gb_of_text_moves_to_another_rank(arguments):
    size, count = 1 << 20, 2100
    filling = "x" * size

    class Texts:
        def __iter__(self):
            for row in range(2 * count):
                yield pa.table({"id": [row], "text": [f"{row:08}{filling}"]})

    def body(stream):
        (batch,) = stream
        pairs = zip(batch["id"].tolist(), batch["text"], strict=True)
        return [row for row, text in pairs if text == f"{row:08}{filling}"]

    rows = run([Texts(), []], body, batch_size=count, timeout=600, **arguments)
    assert sorted(sum(rows, [])) == list(range(2 * count))


@values.cycles(400)
@given(**revisions.CYCLES)
def test_runs_that_are_edited_and_taken_back(**cycle):
    revisions.check(**cycle)
