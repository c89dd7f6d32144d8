"""The packer."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raysplit.arrow import join, tokens
from raysplit.arrow.units import Units
from raysplit.plan.binpack import assign_in_order
from raysplit.plan.pack import Packing, Wrapping
from raysplit.stream.batch.collate import Collator
from raysplit.stream.batch.device import Placement
from raysplit.stream.inputs import Inputs
from raysplit.stream.options import BatchOptions, Options, SourceOptions
from raysplit.stream.stream import Stream
from tests.helpers.places import data_file
from tests.helpers.planning import plan_epoch


class AsUnits(Collator):
    def prepare(self, units):
        return units.slice


def pack_in_rounds(rounds, packing):
    options = Options(batches=BatchOptions(batch_size=1, packing=packing))
    stream = Stream(Inputs.of(rounds, SourceOptions()), options, AsUnits(), Placement())
    packs = [each.table for each in stream]
    return Units(join.concat(packs), np.cumsum([0, *map(len, packs)])), stream.stats


def pad_packs(packs, packing):
    return tokens.pad_packs(packs, packing.max_length)


def rounds_of(lengths):
    """Every token is unique, and its weight is its negative."""
    rows, tables, next_token = [], [], 1
    for group in lengths:
        made = []
        for length in group:
            made.append(list(range(next_token, next_token + length)))
            next_token += length
        rows += made
        tables.append(pa.table({"input_ids": made, "weight": [[-float(token) for token in row] for row in made]}))
    return rows, tables


LENGTHS = st.lists(st.lists(st.integers(0, 70), max_size=25), min_size=1, max_size=4).filter(lambda x: sum(map(sum, x)))


@given(lengths=LENGTHS, limit=st.integers(1, 50), overflow=st.sampled_from(["split", "truncate"]))
def test_packs_keep_documents_whole_and_columns_aligned(lengths, limit, overflow):
    rows, tables = rounds_of(lengths)
    packing = Packing(limit, overflow=overflow)
    packs, stats = pack_in_rounds(tables, packing)
    starts = (lambda row: range(0, len(row), limit)) if overflow == "split" else (lambda row: [0] if row else [])
    pieces = [row[start : start + limit] for row in rows for start in starts(row)]
    assert sorted(packs.table["input_ids"].to_pylist()) == sorted(pieces)
    assert stats.truncated == sum(map(len, rows)) - sum(map(len, pieces))
    assert stats.dropped == rows.count([])
    batch = pad_packs(packs, packing)
    real = batch["input_ids"] > 0
    assert batch["input_ids"].shape == (len(packs), limit) and real.sum() == sum(map(len, pieces))
    assert (batch["weight"] == -batch["input_ids"]).all()
    assert set(batch["input_ids"][real & (batch["position_ids"] == 0)]) == {piece[0] for piece in pieces}
    assert (batch["labels"] == np.where(real & (batch["position_ids"] > 0), batch["input_ids"], -100)).all()


@given(lengths=st.lists(st.integers(1, 30), max_size=80))
def test_packs_made_in_order_start_from_the_first_document_left_and_take_each_once(lengths):
    left = set(range(len(lengths)))
    for group in assign_in_order(lengths, 30):
        assert group[0] == min(left) and set(group) <= left and sum(lengths[index] for index in group) <= 30
        left -= set(group)
        assert not left or sum(lengths[index] for index in group) + lengths[min(left)] > 30
    assert not left


@given(lengths=LENGTHS, limit=st.integers(1, 50))
def test_wrapping_fills_every_pack_but_one(lengths, limit):
    rows, tables = rounds_of(lengths)
    tokens = pad_packs(pack_in_rounds(tables, Wrapping(limit))[0], Wrapping(limit))["input_ids"]
    assert sorted(tokens[tokens > 0]) == sum(rows, [])
    assert (tokens == 0).sum() < limit


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"input_ids": [[1] * 9]}, "9 tokens, more than max_length=8"),
        ({"input_ids": [[1, 2]], "labels": [[1]]}, "'labels' does not have one number for each token"),
        ({"input_ids": ["text"]}, "needs a list of numbers"),
    ],
)
def test_rows_that_cannot_be_packed_are_refused(table, message):
    with pytest.raises(ValueError, match=message):
        pack_in_rounds([pa.table(table)], Packing(8, overflow="error"))


def packs_of(lengths, limit, at_once=4096):
    rounds = plan_epoch(lengths, at_once=at_once, batch_size=1, packing=Packing(limit))
    return [
        each.bundles.slice(n, n + 1).items[["slot", "length"]].tolist()
        for each, _ in rounds
        for n in range(len(each.bundles))
    ]


def test_real_lengths_pack_within_half_a_percent_of_the_bound_however_they_arrive():
    lengths = np.random.default_rng(0).permutation(np.loadtxt(data_file("t0_lengths.txt"), np.int64))[:12288]
    packs = packs_of(lengths, 2048)
    assert sum(length for pack in packs for _, length in pack) == lengths.sum()
    assert lengths.sum() / 2048 / len(packs) >= 0.995 and packs == packs_of(lengths, 2048, at_once=777)
