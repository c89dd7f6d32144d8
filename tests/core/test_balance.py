"""The pure planners: where each unit goes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raysplit.core import mixing
from raysplit.core.balance import CostModel
from raysplit.core.plan import Holding, plan_round
from raysplit.core.strategy import Strategy
from tests.helpers.places import data_file


def last_round(count, world, batch_size):
    return plan_round([Holding(count, count, True)] + [Holding(0, 0, True)] * (world - 1), batch_size).sizes


@given(
    count=st.integers(1, 900),
    world=st.sampled_from([1, 2, 3, 8, 70]),
    batch_size=st.integers(1, 8),
    accumulation=st.integers(1, 4),
    packed=st.booleans(),
    width=st.sampled_from([None, 64]),
)
def test_an_update_keeps_its_units_and_no_batch_outgrows_the_memory(
    count, world, batch_size, accumulation, packed, width
):
    rng, sizes = np.random.default_rng(count), last_round(count, world, batch_size)
    lengths = rng.lognormal(3, 1.2, count).astype(int)
    strategy = Strategy(
        balance="update", batch_size=batch_size, update_steps=accumulation, packed=packed, model=CostModel(width)
    )
    places = strategy.plan(lengths, sizes, rng)
    before = np.array([step for rank in range(world) for step in range(len(sizes)) for _ in range(sizes[step, rank])])
    assert (places.step // accumulation == before // accumulation).all() and places.steps == len(sizes)
    assert (places.sizes(world) == 0).sum() == (sizes == 0).sum()
    for step, rank in set(zip(places.step, places.rank, strict=True)):
        batch = lengths[(places.step == step) & (places.rank == rank)]
        longest = lengths[before // accumulation == step // accumulation].max()
        assert len(batch) <= batch_size if packed else len(batch) * batch.max() <= batch_size * longest


def share_by_the_definition(lengths, places, world):
    batches = {}
    for length, step, rank in zip(lengths.tolist(), places.step.tolist(), places.rank.tolist(), strict=True):
        batches.setdefault(step, {}).setdefault(rank, []).append(length)
    return (
        lengths.sum() / world / sum(max(len(rows) * max(rows) for rows in step.values()) for step in batches.values())
    )


@pytest.mark.parametrize(
    ("balance", "world", "batch_size", "accumulation", "least"),
    [("update", 2, 8, 4, 0.82), ("update", 8, 8, 1, 0.70), ("update", 8, 4, 4, 0.84), ("window", 8, 8, 1, 0.94)],
)
def test_the_useful_share_on_real_lengths(balance, world, batch_size, accumulation, least):
    rng, sizes = np.random.default_rng(0), np.full((128, world), batch_size)
    lengths = rng.permutation(np.loadtxt(data_file("t0_lengths.txt"), np.int64).clip(max=2048))[: sizes.sum()]
    strategy = Strategy(balance=balance, batch_size=batch_size, update_steps=accumulation)
    share = share_by_the_definition(lengths, strategy.plan(lengths, sizes, rng), world)
    assert share >= least and strategy.useful_share(np.split(lengths, world), sizes) == pytest.approx(share)


def test_grouped_steps_neither_rise_nor_fall_in_length():
    rng, sizes = np.random.default_rng(0), np.full((128, 4), 4)
    places = Strategy(balance="window", batch_size=4).plan(lengths := np.arange(sizes.sum()), sizes, rng)
    assert abs(np.corrcoef(places.step, lengths)[0, 1]) < 0.25


def test_units_that_are_where_they_should_be_do_not_move():
    lengths, sizes = np.array([5, 5, 9, 9]), np.full((1, 2), 2)
    places = Strategy(balance="window", batch_size=2).plan(lengths, sizes, np.random.default_rng(0))
    assert places.rank.tolist() == [0, 0, 1, 1]


@given(weights=st.lists(st.integers(1, 50), min_size=1, max_size=6), seed=st.integers(0, 99))
def test_every_source_stays_within_a_few_rows_of_its_share(weights, seed):
    rng, weights = np.random.default_rng(seed), np.array(weights)
    waiting = [mixing.Waiting(rng.integers(1, 5 * 4 ** (n % 3), 300), None) for n in range(len(weights))]
    order, ends = mixing.choose(waiting, 0 * weights, weights, "first")
    amounts = np.zeros((len(order), len(weights)))
    for number, each in enumerate(waiting):
        amounts[order == number, number] = each.amounts[: (order == number).sum()]
    served = amounts.cumsum(axis=0)
    assert not ends and np.bincount(order).max() >= 300
    assert np.abs(served - served.sum(axis=1, keepdims=True) * weights / weights.sum()).max() <= 2 * amounts.max()
