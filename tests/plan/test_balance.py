"""The pure planners: where each unit goes."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raysplit.plan import deal, mix
from raysplit.plan.balance import CostModel
from tests.helpers.places import data_file
from tests.helpers.planning import plan_epoch


def steps_of(lengths, world, **settings):
    """[step][rank]: the rows of each batch. And the step after each update's last."""
    steps, ends = [], []
    for updates, dealt in plan_epoch(lengths, world, **settings):
        own = [[[] for _ in range(world)] for _ in dealt.sizes]
        for row, step, rank in zip(updates.bundles.items["slot"].tolist(), *dealt.items, strict=True):
            own[step][rank].append(row)
        assert [list(map(len, step)) for step in own] == dealt.sizes.tolist()
        ends += (len(steps) + dealt.update_ends).tolist()
        steps += own
    return steps, ends


def updates_of(steps, ends):
    return [sorted(row for step in steps[a:b] for batch in step for row in batch) for a, b in pairwise([0, *ends])]


@given(
    count=st.integers(1, 900),
    world=st.sampled_from([1, 2, 3, 8, 70]),
    batch_size=st.integers(1, 8),
    accumulation=st.integers(1, 4),
    joined=st.booleans(),
    width=st.sampled_from([None, 64]),
    any_ranks=st.booleans(),
)
def test_an_update_keeps_its_units_and_no_batch_outgrows_the_memory(
    count, world, batch_size, accumulation, joined, width, any_ranks
):
    lengths = np.random.default_rng(count).lognormal(3, 1.2, count).astype(int)
    settings = {"batch_size": batch_size, "accumulation": accumulation, "any_ranks": any_ranks}
    plain, ends = steps_of(lengths, world, **settings)
    steps, own_ends = steps_of(
        lengths, world, balance="update", padding_free=joined, cost_model=CostModel(width), **settings
    )
    assert own_ends == ends and updates_of(steps, ends) == updates_of(plain, ends)
    assert sum(updates_of(plain, ends), []) == list(range(count))
    fillers = [sum(not batch for step in each for batch in step) for each in (plain, steps)]
    assert fillers[0] == fillers[1] and (
        not fillers[0] or batch_size == 1 or count < 2 * world * batch_size * accumulation
    )
    for (first, last), rows in zip(pairwise([0, *ends]), updates_of(steps, ends), strict=True):
        for batch in (lengths[batch] for step in steps[first:last] for batch in step if batch):
            longest = max(1, lengths[rows].max())
            assert len(batch) <= batch_size if joined else len(batch) * batch.max() <= batch_size * longest


@pytest.mark.parametrize(
    ("balance", "world", "batch_size", "accumulation", "least"),
    [("update", 2, 8, 4, 0.82), ("update", 8, 8, 1, 0.70), ("update", 8, 4, 4, 0.84), ("window", 8, 8, 1, 0.94)],
)
def test_the_useful_share_on_real_lengths(balance, world, batch_size, accumulation, least):
    lengths = np.random.default_rng(0).permutation(np.loadtxt(data_file("t0_lengths.txt"), np.int64).clip(max=2048))
    lengths, settings = lengths[: 128 * world * batch_size], {"batch_size": batch_size, "accumulation": accumulation}
    steps, _ = steps_of(lengths, world, balance=balance, **settings)
    paid = world * sum(max(len(batch) * lengths[batch].max() for batch in step) for step in steps)
    rounds = plan_epoch(lengths, world, balance=balance, **settings)
    assert sum(deal.paid(each.bundles.items["length"], dealt.items, world, True) for each, dealt in rounds) == paid
    assert lengths.sum() / paid >= least


def test_grouped_steps_neither_rise_nor_fall_in_length():
    steps, _ = steps_of(np.arange(2048), 4, balance="window", batch_size=4)
    assert abs(np.corrcoef(range(128), [step[0][0] for step in steps])[0, 1]) < 0.25


def test_units_that_are_where_they_should_be_do_not_move():
    owners = np.array([0, 0, 1, 1])
    assert deal.give_to_ranks([[np.array([2, 3]), np.array([0, 1])]], 2, owners).rank.tolist() == [0, 0, 1, 1]
    assert deal.in_their_order(np.full((1, 2), 2), np.array([1, 0, 1, 1])).rank.tolist() == [1, 0, 1, 0]


@given(weights=st.lists(st.integers(1, 50), min_size=1, max_size=6), seed=st.integers(0, 99))
def test_every_source_stays_within_a_few_rows_of_its_share(weights, seed):
    rng, weights = np.random.default_rng(seed), np.array(weights)
    waiting = [mix.Waiting(rng.integers(1, 5 * 4 ** (n % 3), 300), None) for n in range(len(weights))]
    order, ends, _ = mix.choose(waiting, 0 * weights, weights, "first")
    amounts = np.zeros((len(order), len(weights)))
    for number, each in enumerate(waiting):
        amounts[order == number, number] = each.amounts[: (order == number).sum()]
    served = amounts.cumsum(axis=0)
    assert not ends and np.bincount(order).max() >= 299  # the last known row may be the last of all
    assert np.abs(served - served.sum(axis=1, keepdims=True) * weights / weights.sum()).max() <= 2 * amounts.max()
