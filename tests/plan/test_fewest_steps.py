"""Cutting updates into as few steps as fit."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raysplit.plan import balance, deal
from raysplit.plan.deal import StepRoom
from tests.helpers.places import data_file
from tests.helpers.planning import plan_epoch

LENGTHS = st.lists(st.integers(1, 20) | st.integers(1, 300), min_size=1, max_size=120)


@given(LENGTHS, st.integers(1, 5), st.integers(1, 6), st.sampled_from([1, 4]), st.booleans())
def test_every_row_is_in_one_batch_that_fits_and_there_are_no_more_steps_than_before(
    lengths, world, batch_size, factor, are_pairs
):
    tokens = np.array(lengths)
    padded = tokens + tokens * 7 % (tokens + 1) if are_pairs else tokens
    room = batch_size * int(padded.max())
    steps = balance.deal_by_tokens(tokens, padded, world, room, factor * room)
    batches = [batch for step in steps for batch in step]
    assert sorted(np.concatenate(batches)) == list(range(len(tokens))) and {*map(len, steps)} == {world}
    assert all(tokens[each].sum() <= room for each in batches)
    assert all(len(each) * padded[each].max(initial=0) <= factor * room for each in batches)
    assert len(steps) <= -(-len(tokens) // (world * batch_size))


@given(LENGTHS, st.integers(1, 9))
def test_one_step_is_as_even_as_giving_each_row_in_turn_to_the_emptiest_rank(lengths, world):
    loads = [0] * world
    for length in sorted(lengths, reverse=True):
        loads[loads.index(min(loads))] += length
    tokens = np.array(lengths)
    (step,) = balance.deal_by_tokens(tokens, tokens, world, 10**6, 10**9)
    assert sorted(tokens[each].sum() for each in step) == sorted(loads)


@given(LENGTHS, st.integers(1, 4), st.sampled_from([None, 300]), st.booleans(), st.sampled_from([7, 4096]))
def test_the_updates_stay_and_the_steps_do_not_depend_on_how_far_was_read(lengths, world, most, is_folded, at_once):
    def plan(at_once, room):
        by_update = []
        for updates, dealt in plan_epoch(lengths, world, at_once, batch_size=2, accumulation=3, step_room=room):
            ends = np.append(0, dealt.update_ends)
            slots = updates.bundles.items["slot"]
            for first, last in zip(ends, ends[1:], strict=False):
                own = (dealt.items.step >= first) & (dealt.items.step < last)
                by_update.append(
                    sorted(zip(slots[own], dealt.items.step[own] - first, dealt.items.rank[own], strict=True))
                )
        return by_update

    room = StepRoom(max_tokens=most, is_folded=is_folded, padded_factor=4)
    fitted = plan(at_once, room)
    assert fitted == plan(1, room)
    assert [[row for row, *_ in each] for each in fitted] == [[row for row, *_ in each] for each in plan(1, None)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "batch_size", "accumulation", "share"), [(2, 8, 4, 0.98), (8, 4, 4, 0.98), (8, 8, 1, 0.95)]
)
def test_the_t0_lengths_fill_their_steps(world, batch_size, accumulation, share):
    lengths = np.random.default_rng(1).permutation(np.loadtxt(data_file("t0_lengths.txt"), np.int64)).clip(max=2048)
    sizes = {"batch_size": batch_size, "accumulation": accumulation, "step_room": StepRoom(padded_factor=4)}
    paid = longest = 0
    for updates, dealt in plan_epoch(lengths[:25_600], world, **sizes):
        own = updates.bundles.items["length"]
        paid += deal.paid(own, dealt.items, world, padded=False)
        for rows, steps in zip(np.split(own, updates.edges[1:-1]), np.diff(dealt.update_ends, prepend=0), strict=True):
            longest = max(longest, rows.max())
            assert steps <= -(-rows.sum() // (world * batch_size * longest)) + 1
    assert lengths[:25_600].sum() / paid >= share
