"""Columns of every kind, with the values that must come out of a stream, and the cycle that checks them."""

import datetime as dt
import decimal
import io
import random
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from hypothesis import HealthCheck, Phase, assume, settings
from hypothesis import strategies as st
from ray.data.block import BlockAccessor

from raysplit import Packing
from raysplit.plan.pack import Wrapping
from tests.helpers.threads import run

UNITS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


def cycles(count):
    """Shrinking a failure would take minutes."""
    return settings(max_examples=count, suppress_health_check=list(HealthCheck), phases=[Phase.generate])


def plain(value):
    """A value in a form that compares exactly, whichever library holds it. Ray's numpy format has NaN for a null."""
    if isinstance(value, torch.Tensor):
        value = value.numpy()
    if isinstance(value, dt.datetime | dt.date | np.datetime64):
        return None if pd.isna(value) else ("moment", pd.Timestamp(value).as_unit("ns").value)
    if isinstance(value, dt.time):
        value = dt.datetime.combine(dt.date.min, value) - dt.datetime.min
    if isinstance(value, dt.timedelta | np.timedelta64):
        return None if pd.isna(value) else ("span", pd.Timedelta(value).as_unit("ns").value)
    if isinstance(value, np.ndarray):
        return [plain(each) for each in value] if value.ndim else plain(value[()])
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    value = value.item() if isinstance(value, np.generic) else value
    return None if value != value else value


def picture(row, shape, dtype):
    return (np.arange(np.prod(shape)).reshape(shape) * 3 + row).astype(dtype)


def fixed_size_lists(values):
    if values.ndim == 1:
        return pa.array(values)
    return pa.FixedSizeListArray.from_arrays(fixed_size_lists(values.reshape(-1, *values.shape[2:])), values.shape[1])


@dataclass(frozen=True)
class Tensors:
    form: str
    shape: tuple
    dtype: str
    every: int  # the first axis changes after this many rows

    def value(self, row):
        return picture(row, (self.shape[0] + row // self.every % 3, *self.shape[1:]), self.dtype)

    def block(self, rows, rng):
        values = [self.value(row) for row in rows]
        if self.form == "ray" or len({each.shape for each in values}) > 1:
            ragged = np.fromiter(values, object, len(values))
            return BlockAccessor.batch_to_block({"x": ragged})["x"]
        return pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack(values))


@dataclass(frozen=True)
class NestedLists:
    shape: tuple
    dtype: str

    def value(self, row):
        return picture(row, self.shape, self.dtype)

    def block(self, rows, rng):
        return fixed_size_lists(np.stack([self.value(row) for row in [0, *rows]]))[1:]


@dataclass(frozen=True)
class Times:
    """Each block takes any unit that is fine enough."""

    kind: str
    unit: str

    def count(self, row):
        return (row * 1_001 + 1) * UNITS[self.unit] % (86_400 * 10**9)

    def value(self, row):
        return (np.datetime64 if self.kind in ("naive", "zoned") else np.timedelta64)(self.count(row), "ns")

    def block(self, rows, rng):
        unit = rng.choice([name for name, size in UNITS.items() if size <= UNITS[self.unit]])
        time = pa.time32 if unit in ("s", "ms") else pa.time64
        kinds = {"naive": pa.timestamp(unit), "zoned": pa.timestamp(unit, "+09:00"), "duration": pa.duration(unit)}
        return pa.array([self.count(row) // UNITS[unit] for row in rows], kinds.get(self.kind) or time(unit))


@dataclass(frozen=True)
class Inferred:
    """Each block has the type that Arrow finds for its values."""

    kind: str

    def value(self, row):
        return {
            "decimals": decimal.Decimal(row * 125 - 500).scaleb(-(row // 7 % 4)),
            "numbers": row if row // 9 % 2 else row + 0.5,
            "late": None if row < 12 else [f"{row}"],
            "big": None if row % 5 == 0 else 2**62 + row,
        }[self.kind]

    def block(self, rows, rng):
        return pa.array([self.value(row) for row in rows])


@dataclass(frozen=True)
class Typed:
    """Any nested type, with nulls at every level. Each block may be encoded in its own way."""

    kind: pa.DataType

    def value(self, row):
        return draw_value(self.kind, random.Random(row))

    def block(self, rows, rng):
        array = pa.array([self.value(row) for row in [0, *rows]], self.kind)
        if self.kind in (pa.string(), pa.binary(), pa.int64()):
            array = rng.choice([pa.Array.dictionary_encode, pc.run_end_encode, lambda same: same])(array)
        return array[1:]


def draw_value(kind, rng):
    types = pa.types
    if rng.random() < 0.1:
        return None
    if types.is_struct(kind):
        return {field.name: draw_value(field.type, rng) for field in kind}
    if types.is_map(kind):
        return [(f"key {n}", draw_value(kind.item_type, rng)) for n in range(rng.randrange(3))]
    if types.is_nested(kind):
        return [draw_value(kind.value_type, rng) for _ in range(getattr(kind, "list_size", rng.randrange(3)))]
    text = rng.choice(["", "a\0b", "多 🙂", "a text too long to lie inside a view"]) + str(rng.randrange(9))
    return {
        pa.int64(): rng.choice([rng.randrange(9), -(2**63) + 5, 2**63 - 1]),
        pa.uint8(): rng.randrange(256),
        pa.float32(): rng.randrange(-99, 99) / 8,
        pa.float64(): rng.random(),
        pa.bool_(): rng.random() < 0.5,
        pa.date32(): dt.date(2024, 1, 1 + rng.randrange(28)),
        pa.decimal128(9, 2): decimal.Decimal(rng.randrange(-999, 999)).scaleb(-2),
        pa.binary(): text.encode(),
        pa.binary_view(): text.encode(),
    }.get(kind, text)


LEAVES = [pa.int64(), pa.uint8(), pa.float32(), pa.float64(), pa.bool_(), pa.date32(), pa.decimal128(9, 2)]
LEAVES += [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.binary_view()]
WRAPPERS = [pa.list_, pa.large_list, pa.list_view, lambda kind: pa.map_(pa.string(), kind)]
WRAPPERS += [lambda kind: pa.list_(kind, 2), lambda kind: pa.struct({"a": kind, "b": pa.string()})]
TYPES = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.builds(lambda wrap, kind: wrap(kind), st.sampled_from(WRAPPERS), inner),
    max_leaves=3,
)
SHAPES = st.lists(st.integers(1, 3), min_size=1, max_size=4).map(tuple)
DTYPES = st.sampled_from(["uint8", "int64", "float16", "float32"])
COLUMNS = st.one_of(
    st.builds(Typed, TYPES),
    st.builds(Typed, TYPES),
    st.builds(Tensors, st.sampled_from(["ray", "arrow"]), SHAPES, DTYPES, st.sampled_from([1, 10, 1000])),
    st.builds(NestedLists, SHAPES, DTYPES),
    st.builds(Times, st.sampled_from(["naive", "zoned", "duration", "time"]), st.sampled_from(list(UNITS))),
    st.builds(Inferred, st.sampled_from(["decimals", "numbers", "late", "big"])),
)


@dataclass(frozen=True)
class Leg:
    """A run from one resume to the next stop. Each cuts the rows into other blocks."""

    world: int
    blocks: list
    batch_size: int
    shuffle: int | None
    steps: int
    seed: int

    def shards(self, count, table_of):
        rng, shards, start = random.Random(self.seed), [[] for _ in range(self.world)], 0
        while start < count:
            rows = range(start, min(count, start + rng.choice(self.blocks)))
            rng.choice(shards).append(table_of(rows, rng))
            start = rows.stop
        for shard in shards:
            rng.shuffle(shard)
        return shards


LEGS = st.lists(
    st.builds(
        Leg,
        world=st.integers(1, 4),
        blocks=st.lists(st.integers(1, 40), min_size=1, max_size=3),
        batch_size=st.integers(1, 7),
        shuffle=st.none() | st.integers(0, 30),
        steps=st.integers(1, 8),
        seed=st.integers(0, 99),
    ),
    min_size=1,
    max_size=3,
)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def one_epoch(legs, shards_of, **arguments):
    """The real batches of an epoch that stops after each leg but the last, and the stats of every leg and rank."""
    batches, stats, state = [], [], None
    for leg in legs:

        def body(stream, leg=leg, state=state):
            if state:
                stream.load_state_dict(state)
            mine = []
            for count, batch in enumerate(stream, 1):
                mine += [] if stream.step.is_filler else [batch]
                if count == leg.steps and leg is not legs[-1]:
                    break
            return mine, stream.stats, stream.state_dict()

        shuffling = {"local_shuffle_buffer_size": leg.shuffle, "local_shuffle_seed": leg.seed}
        results = run(shards_of(leg), body, batch_size=leg.batch_size, **shuffling, **arguments)
        assert len({counts.steps for _, counts, _ in results}) == 1
        batches += [batch for mine, _, _ in results for batch in mine]
        state = through_a_file(results[0][2])
        ended = state["epoch"] or state["finished"]
        for _, counts, _ in results:
            assert counts.missing == 0
            stats.append(counts)
        if ended:
            break
    return batches, stats


BALANCING = st.fixed_dictionaries(
    {}, optional={"balance": st.sampled_from(["update", "window"]), "max_tokens": st.just(150)}
)
VALUE_CYCLES = {
    "kinds": st.lists(COLUMNS, min_size=1, max_size=3),
    "count": st.integers(30, 70),
    "legs": LEGS,
    "transform": st.booleans(),
    "ids": st.booleans(),
    "balancing": BALANCING,
}


def check_values(kinds, count, legs, transform, ids, balancing=(), **arguments):
    def table_of(rows, rng):
        return pa.table({"id": list(rows), **{f"c{n}": kind.block(rows, rng) for n, kind in enumerate(kinds)}})

    arguments |= {"transform": dict if transform else None, "id_column": "id" if ids else None}
    arguments |= balancing and {**balancing, "length_column": "id"}
    batches, _ = one_epoch(legs, lambda leg: leg.shards(count, table_of), **arguments)
    assert sorted(row for batch in batches for row in batch["id"].tolist()) == list(range(count))
    for batch in batches:
        for number, kind in enumerate(kinds):
            for row, got in zip(batch["id"].tolist(), batch[f"c{number}"], strict=True):
                assert plain(got) == plain(wanted := kind.value(row))
                if isinstance(wanted, np.ndarray):
                    assert got.numpy().dtype == wanted.dtype


TOKEN_CYCLES = {
    "lengths": st.lists(st.integers(1, 40), min_size=60, max_size=90),
    "legs": LEGS,
    "packing": st.sampled_from([None, Packing(16), Packing(16, overflow="truncate"), Packing(48), Wrapping(16)]),
    "drop_last": st.booleans(),
    "multiple": st.integers(1, 2),
    "balancing": BALANCING,
}


def check_tokens(lengths, legs, packing, drop_last, multiple, balancing, **arguments):
    """Every token is unique, and is trained once or reported."""
    rows = [list(range(100 * row + 1, 100 * row + 1 + length)) for row, length in enumerate(lengths)]

    def table_of(chosen, rng):
        tokens = [rows[row] for row in chosen]
        return pa.table({"input_ids": tokens, "weight": [[token / 2 for token in row] for row in tokens]})

    arguments |= {"packing": packing, "drop_last": drop_last, "steps_multiple_of": multiple}
    arguments |= {name: value for name, value in balancing.items() if not (packing and name == "max_tokens")}
    kept = 16 if packing and packing.overflow == "truncate" else None
    units = sum(len(row[:kept]) for row in rows) / packing.max_length if packing else len(rows)
    assume(not drop_last or units >= legs[0].world * legs[0].batch_size * multiple)
    batches, stats = one_epoch(legs, lambda leg: leg.shards(len(rows), table_of), **arguments)
    seen = Counter()
    for batch in batches:
        for tokens, weights in zip(batch["input_ids"], batch["weight"], strict=True):
            assert torch.equal(tokens.double() / 2, weights)
            seen.update(tokens[tokens > 0].tolist())
    assert seen <= Counter(token for row in rows for token in row[:kept])
    assert seen.total() == sum(each.tokens for each in stats)
    assert seen.total() + sum(each.truncated + each.dropped_tokens for each in stats) == sum(lengths)
    assert sum(each.rows + each.dropped for each in stats) == len(rows)
    assert drop_last or not any(each.dropped_tokens for each in stats)
