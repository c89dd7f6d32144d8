"""Every value arrives as it was given."""

import datetime as dt
import decimal
import subprocess
import sys
import threading
import uuid
import zoneinfo
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from PIL import Image
from ray.data.block import BlockAccessor

import raysplit
from raysplit.stream.options import ROUND_BYTES
from tests.helpers import values
from tests.helpers.places import SAMPLES
from tests.helpers.threads import outcomes, run
from tests.helpers.values import Leg, one_epoch, picture
from tests.helpers.version1 import MIXED

QUICK = values.cycles(25)
LEGS = [Leg(2, [30], 3, 9, 2, 0), Leg(3, [7], 2, None, 2, 1), Leg(1, [11], 4, 5, 0, 2)]


@pytest.mark.slow
@QUICK
@given(**values.VALUE_CYCLES)
def test_any_schema_comes_through_blocks_shuffles_moves_and_resumes(**cycle):
    values.check_values(**cycle)


@pytest.mark.slow
@QUICK
@given(**values.TOKEN_CYCLES)
def test_tokens_in_equal_tokens_trained_plus_tokens_reported(**cycle):
    values.check_tokens(**cycle)


def test_the_pieces_that_drop_last_leaves_are_counted_and_reported(caplog):
    stream = raysplit.iter_torch_batches(
        [pa.table({"input_ids": [list(range(1, 41))]})], batch_size=3, packing=raysplit.Packing(8), drop_last=True
    )
    assert sum(batch["input_ids"].count_nonzero() for batch in stream) == 24
    assert stream.stats.dropped_tokens == 16 and "What was dropped held 16 tokens" in caplog.text


def transformed(make):
    """What comes out for each of 40 rows, when the transform gives `make(rows)` and the run stops twice."""
    batches, _ = one_epoch(
        LEGS,
        lambda leg: leg.shards(40, lambda rows, _: pa.table({"id": list(rows)})),
        transform=lambda rows: {"id": rows["id"], "x": make(rows["id"].tolist())},
    )
    found = [pair for batch in batches for pair in zip(batch["id"].tolist(), batch["x"], strict=True)]
    assert sorted(row for row, _ in found) == list(range(40))
    return found


@pytest.mark.parametrize("gather", [np.stack, list, lambda rows: torch.from_numpy(np.stack(rows))])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((80, 300), "float32"), ((3, 8, 8), "uint8"), ((2, 2), "bool"), ((3,), "complex64")]
)
def test_a_transforms_arrays_keep_their_bits(gather, shape, dtype):
    def noise(row):  # for floats, it holds NaNs with every kind of payload
        data = np.random.default_rng(row).bytes(np.prod(shape) * np.dtype(dtype).itemsize)
        return (np.frombuffer(data, "uint8") > 127 if dtype == "bool" else np.frombuffer(data, dtype)).reshape(shape)

    for row, got in transformed(lambda rows: gather([noise(row) for row in rows])):
        assert (got.numpy().dtype, got.shape, got.numpy().tobytes()) == (dtype, shape, noise(row).tobytes())


def test_a_transform_may_fill_the_same_buffer_on_every_call():
    buffer = np.zeros((128, 2, 2))

    def fill(rows):
        buffer[: len(rows["id"])] = rows["id"][:, None, None]
        return {"id": rows["id"], "x": buffer[: len(rows["id"])]}

    for batch in raysplit.iter_torch_batches([pa.table({"id": range(900)})], batch_size=300, transform=fill):
        assert batch["x"][:, 0, 0].tolist() == batch["id"].tolist()


def paletted(row):
    image = Image.fromarray(picture(row, (2, 3), "uint8")).convert("P")
    image.putpalette(list(range(row, row + 180)))
    return image


ODD = {
    "tool calls": lambda row: [{"name": "add", "arguments": {"a": 2} if row % 2 else {"a": 2.5, "b": None}}],
    "mixed": lambda row: [row, "text", b"bytes", None, 2**70, {1: 2}][row % 6],
    "text and bytes": lambda row: "a" if row % 2 else b"a",
    "zones": lambda row: dt.datetime(2024, 5, 1, tzinfo=zoneinfo.ZoneInfo("Asia/Tokyo" if row % 2 else "UTC")),
    "nanoseconds": lambda row: pd.Timestamp(row + 1),
    "inside a dict": lambda row: {
        "at": pd.Timestamp(row + 1),
        "id": uuid.UUID(int=row),
        "cost": decimal.Decimal("1.50"),
    },
    "arrays in a dict": lambda row: {"array": picture(row, (row % 3, 2), "float32"), "rate": np.int16(8000)},
}


@pytest.mark.parametrize("kind", ODD)
def test_python_values_that_no_arrow_type_holds_come_back_the_same(kind):
    for row, got in transformed(lambda rows: list(map(ODD[kind], rows))):
        wanted = ODD[kind](row)
        assert repr(got.item() if torch.is_tensor(got) else got) == repr(wanted) or (kind, got) == ("zones", wanted)
        assert kind != "zones" or got.utcoffset() == wanted.utcoffset()


def test_pictures_keep_their_pixels_their_mode_and_their_palette():
    def make(row):
        return paletted(row) if row % 2 else Image.fromarray(picture(row, (2 + row, 4, 3), "uint8"))

    assert all(got == make(row) for row, got in transformed(lambda rows: list(map(make, rows))))


def test_dicts_of_one_block_do_not_gain_the_keys_of_another():
    rows = [{"a": 2}] * 5 + [{"a": 2.5, "b": "x"}] * 5 + [{"a": 3}] * 90
    shard = [pa.table({"call": rows[start : start + 5]}) for start in range(0, 100, 5)]
    assert repr([row for batch in raysplit.iter_torch_batches(shard, batch_size=3) for row in batch["call"]]) == repr(
        rows
    )


def test_rays_odd_columns_and_pandas_categories():
    words, lists = np.array([["a", "bb"], ["c", "d"]]), [[np.ones((2, 2))], [np.zeros((1, 3))] * 2]
    block = BlockAccessor.batch_to_block({"words": words, "lists": lists})
    block = block.append_column("kind", pa.array(pd.Categorical(["cat", "dog"])))
    first, second = run([[block], []], list, batch_size=1)
    for name, wanted in {"words": words, "lists": lists, "kind": ["cat", "dog"]}.items():
        assert values.plain([*second[0][name], *first[0][name]]) == values.plain(wanted)


def test_an_arrow_tensor_with_permuted_axes_keeps_its_order():
    rows = picture(0, (4, 2, 3), "int64").transpose(0, 2, 1)
    (batch,) = raysplit.iter_torch_batches([pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(rows)})])
    assert batch["x"].tolist() == rows.tolist()


UNION = pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])])


@pytest.mark.parametrize(
    ("shard", "transform"),
    [
        ([pa.table({"id": [1]})], lambda rows: {"odd": [threading.Lock()]}),
        ([pa.table({"id": [1]})], lambda rows: {"odd": torch.ones(1, 2, dtype=torch.bfloat16)}),
        ([pa.table({"odd": UNION})], None),
        ([pa.table([[1], [2]], names=["odd", "odd"])], None),
        ([pa.table({"odd": [2]}), pa.table({"odd": ["two"]})], None),
    ],
)
def test_what_cannot_be_carried_is_named_on_every_rank(shard, transform):
    for error in outcomes([[], shard], list, transform=transform):
        assert isinstance(error, raysplit.RaysplitError) and isinstance(error, ValueError) and "'odd'" in str(error)


@pytest.mark.parametrize("case", MIXED)
def test_version_1_ledgers_know_their_rows_whatever_their_neighbours_were(case):
    sample = torch.load(SAMPLES / "stream_values_v1.pt", weights_only=True)[case]
    blocks, arguments = MIXED[case]
    seen, state = list(sample["yielded"]), sample["state"]
    assert state["version"] == 1
    for last in (2, None):  # the first resume saves in the new format
        stream = raysplit.iter_torch_batches(blocks[::-1], batch_size=5, **arguments)
        stream.load_state_dict(state)
        for count, batch in enumerate(stream):
            seen += batch["row"].tolist()
            if count == last:
                break
        state = stream.state_dict()
    assert Counter(seen) == Counter(row for block in blocks for row in block["row"].to_pylist())


@pytest.mark.parametrize("arguments", [{}, {"local_shuffle_buffer_size": 3000}], ids=["resumed", "shuffled"])
def test_rows_that_are_skipped_or_buffered_do_not_swell_what_is_transformed_at_once(arguments):
    shard, sizes = [pa.table({"id": range(9000)})], []

    def load(rows):
        sizes.append(len(rows["id"]))
        return {"pixels": np.zeros((len(rows["id"]), ROUND_BYTES // 16), np.uint8)}

    stream = raysplit.iter_torch_batches(shard, batch_size=4, transform=load, **arguments)
    if not arguments:
        first = raysplit.iter_torch_batches(
            [shard[0][:3000]], batch_size=100, transform=lambda rows: {"pixels": rows["id"][:, None]}
        )
        next(batch for batch in first if first.step.index == 28)
        stream.load_state_dict(first.state_dict())
    for _ in stream:
        if sum(sizes) > 30:
            break
    assert sum(sizes) < 100


def test_a_collator_that_never_returns_ends_at_the_timeout():
    release = threading.Event()
    stream = raysplit.iter_torch_batches(
        [pa.table({"id": range(9)})], batch_size=1, timeout=0.5, collate_fn=lambda r: r["id"] and release.wait(20)
    )
    with pytest.raises(raysplit.RaysplitError, match="The collator did not return in 0.5 s"):
        list(stream)
    release.set()


@pytest.mark.ray
def test_leaving_python_with_a_half_read_iterator_is_quiet():
    code = """
import pyarrow, ray.data, raysplit
tables = iter(raysplit.iter_torch_batches([pyarrow.table({"id": range(99)})], batch_size=1, collate_fn=dict))
next(tables)
with raysplit.local_cluster():
    split = iter(raysplit.iter_torch_batches(ray.data.range(99).streaming_split(1)[0], batch_size=1))
    next(split)
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200)
    assert ended.returncode == 0 and "Exception ignored" not in ended.stderr, ended.stderr


@pytest.mark.ray
def test_a_stream_whose_cluster_stops_while_it_waits_for_a_block_is_quiet_and_never_seems_to_have_ended():
    code = """
import time, pytest, ray.data, raysplit
def slow(batch):
    time.sleep(0 if batch["id"][0] < 200 else 1)
    return batch
with raysplit.local_cluster():
    rows = ray.data.range(9900, override_num_blocks=99).map_batches(slow, batch_size=None)
    batches = iter(raysplit.iter_torch_batches(rows.streaming_split(1)[0], batch_size=50))
    next(batches)
with pytest.raises(raysplit.RaysplitError, match="Ray has stopped"):
    list(batches)
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200)
    assert ended.returncode == 0 and "ActorDiedError" not in ended.stderr, ended.stderr


@pytest.mark.ray
def test_no_thread_is_still_fetching_a_block_when_ray_stops():
    """One that came back into a stopped Ray would end the process with status 1."""
    code = """
import sys, time, traceback, ray.data, raysplit
stop = ray.shutdown
def shutdown(*arguments, **keywords):
    files = [line.filename for frame in sys._current_frames().values() for line in traceback.extract_stack(frame)]
    print("fetching:", [name for name in files if name.endswith(("iter_batches.py", "stream_split_iterator.py"))])
    stop(*arguments, **keywords)
def slow(batch):
    time.sleep(0.5)
    return batch
with raysplit.local_cluster():
    ray.shutdown = shutdown
    rows = ray.data.range(9900, override_num_blocks=99).map_batches(slow, batch_size=None, concurrency=1)
    next(iter(raysplit.iter_torch_batches(rows.streaming_split(1)[0], batch_size=1)))
    kept = iter(raysplit.iter_torch_batches(rows.streaming_split(1)[0], batch_size=1))
    next(kept)
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200)
    assert ended.returncode == 0, ended.stderr
    assert "fetching: []" in ended.stdout


@pytest.mark.ray
def test_a_half_read_stream_says_that_ray_has_been_shut_down():
    code = """
import pytest, ray.data, raysplit
with raysplit.local_cluster():
    batches = iter(raysplit.iter_torch_batches(ray.data.range(10**6).streaming_split(1)[0], batch_size=50))
    next(batches)
    ray.shutdown()
    with pytest.raises(raysplit.RaysplitError, match="Ray has stopped"):
        list(batches)
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200)
    assert ended.returncode == 0 and "Traceback" not in ended.stderr, ended.stderr
