"""Balanced streams and groups of ranks, with ranks as threads."""

import math
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import raysplit
from raysplit import Packing
from tests.helpers.threads import deal, documents, outcomes, run

LENGTHS = np.random.default_rng(0).lognormal(2.5, 1, 700).astype(int).clip(1, 120).tolist()
ROWS = [{"id": n, "input_ids": [n + 1] * length, "size": length} for n, length in enumerate(LENGTHS)]


def steps_of(world, rows=ROWS, **arguments):
    """[step][rank]: the ids of the batch's rows or documents."""

    def body(stream):
        mine = []
        for batch in stream:
            ids = [each[0] - 1 for each in documents(batch)] if "packing" in arguments else batch["id"].tolist()
            mine.append([] if stream.step.is_filler else ids)
            assert "packing" in arguments or len(mine[-1]) == stream.step.size
            totals.append((stream.step.index, stream.step.total))
        assert stream.step.is_last
        return mine

    totals = []
    steps = list(zip(*run(deal(rows, world, [1, 37, 5]), body, **arguments), strict=True))
    assert "packing" in arguments or set(totals) == {(n, sum(map(len, step))) for n, step in enumerate(steps)}
    return steps


def updates(steps, accumulation):
    return [
        sorted(n for step in steps[at : at + accumulation] for ids in step for n in ids)
        for at in range(0, len(steps), accumulation)
    ]


def padded(ids):
    return len(ids) * max((LENGTHS[n] for n in ids), default=0)


def paid(steps):
    return sum(max(map(padded, step)) for step in steps)


@pytest.mark.slow
@pytest.mark.parametrize("length_column", [None, "size"])
@pytest.mark.parametrize("drop_last", [False, True])
def test_each_update_keeps_its_rows_and_costs_far_less(length_column, drop_last):
    settings = {"batch_size": 4, "steps_multiple_of": 3, "drop_last": drop_last}
    plain, balanced = steps_of(3, **settings), steps_of(3, **settings, balance="update", length_column=length_column)
    assert updates(balanced, 3) == updates(plain, 3) and paid(balanced) < 0.5 * paid(plain)
    assert balanced == steps_of(3, **settings, balance="update", length_column=length_column)


def test_a_window_groups_rows_of_like_length():
    plain, grouped = steps_of(2, batch_size=4), steps_of(2, batch_size=4, balance="window")
    assert updates(grouped, 999) == [list(range(700))] and len(grouped) == len(plain)
    assert paid(grouped) < 0.4 * paid(plain)


def measured_work():
    """The operations in a layer of torch's, 2,048 wide, by the length of the sequence, as torch counts them."""
    layer, counts = torch.nn.TransformerEncoderLayer(2048, 16, 8192, device="meta"), []
    for length in (1, 50, 100):
        with FlopCounterMode(display=False) as counter:
            layer(torch.empty(length, 1, 2048, device="meta"))
        counts.append(counter.get_total_flops())
    return np.polynomial.Polynomial.fit((1, 50, 100), counts, 2)


def test_an_updates_packs_are_dealt_so_that_ranks_wait_as_little_as_they_can():
    steps, work = steps_of(3, batch_size=1, packing=Packing(128), steps_multiple_of=4), measured_work()
    costs = np.array([[sum(work(LENGTHS[n]) for n in ids) for ids in step] for step in steps]).reshape(-1, 12)

    def waiting(by_update):
        by_step = by_update.reshape(-1, 3)
        return (by_step.max(axis=1, keepdims=True) - by_step).sum()

    assert updates(steps, 999) == [list(range(700))]
    by_chance = np.mean([waiting(np.random.default_rng(seed).permuted(costs, axis=1)) for seed in range(20)])
    assert waiting(costs) <= 1.02 * waiting(np.sort(costs)) < 0.8 * by_chance


def batches_in_turn(lengths, limit):
    """How many batches a plain loop makes, which closes one when the next row would take it past the limit."""
    count, batch = 1, []
    for length in lengths:
        if (len(batch) + 1) * max([*batch, length]) > limit:
            count, batch = count + 1, []
        batch.append(length)
    return count


@pytest.mark.parametrize("balance", [None, "update", "window"])
@pytest.mark.parametrize("count", [2, 700])
def test_max_tokens_fills_batches_and_keeps_the_steps_equal(balance, count):
    steps = steps_of(3, ROWS[:count], max_tokens=240, balance=balance, steps_multiple_of=2)
    sizes = [padded(ids) for step in steps for ids in step]
    assert updates(steps, 999) == [list(range(count))] and len(steps) % 2 == 0 and max(sizes) <= 240
    needed = batches_in_turn(sorted(LENGTHS[:count]) if balance == "window" else LENGTHS[:count], 240)
    assert len(steps) <= 2 * math.ceil(1.05 * needed / 6)


def test_max_tokens_is_capped_only_by_a_batch_size_that_was_given():
    shard = [pa.table({"input_ids": [[1]] * 1000})]
    for given, rows in (({}, 500), ({"batch_size": 256}, 256)):
        assert len(next(iter(raysplit.iter_torch_batches(shard, max_tokens=500, **given)))["input_ids"]) == rows


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"max_tokens": 50}, "more than max_tokens=50"),
        ({"balance": "update", "length_column": "tokens"}, "no column 'tokens'"),
        ({"balance": "sorted"}, "balance must be one of"),
        ({"length_column": "size"}, "would have no effect"),
        ({"max_tokens": 50, "packing": Packing(8)}, "Use one of them"),
        ({"balance": "window", "batch_size": None}, "cannot be packed or balanced"),
    ],
)
def test_what_cannot_be_balanced_stops_every_rank(arguments, words):
    assert all(words in str(error) for error in outcomes(deal(ROWS, 2, [50]), list, **arguments))


@pytest.mark.parametrize(
    "arguments", [{}, {"balance": "update"}, {"max_tokens": 240}, {"packing": Packing(128)}], ids=str
)
@pytest.mark.parametrize("leaders", [(0, 0, 2, 2), (0, 1, 0, 1), (0, 0, 0)])
def test_the_ranks_of_a_group_get_the_same_batches_and_each_row_counts_once(arguments, leaders):
    def body(stream, state=None):
        stream._stream.join_group(leaders[stream._stream._comm.rank])
        if state:
            stream.load_state_dict(state)
        mine = []
        for batch in stream:
            mine += [] if stream.step.is_filler else [[t for row in batch["input_ids"] for t in row.tolist() if t]]
            if stream.step.index == 2:
                break
        return mine, stream.stats.rows, stream.state_dict()

    shards = deal(ROWS[:101], len(leaders), [3, 20])
    first = run(shards, body, batch_size=2, **arguments)
    second = run(shards[::-1], lambda stream: body(stream, first[0][2]), batch_size=2, **arguments)
    for leg in (first, second):
        assert all(leg[rank][0] == leg[leader][0] for rank, leader in enumerate(leaders))
    seen = Counter(
        token for leg in (first, second) for rank in set(leaders) for batch in leg[rank][0] for token in batch
    )
    assert seen == {n + 1: LENGTHS[n] for n in range(101)} and sum(rows for _, rows, _ in first + second) == 101
