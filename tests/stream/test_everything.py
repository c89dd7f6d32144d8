"""All features at once. `make soak` has many more of these draws."""

import json
from dataclasses import replace

import pytest
from hypothesis import given

from raysplit import Packing
from tests.helpers import everything, revisions, traces, values
from tests.helpers.places import SAMPLES


@pytest.mark.slow
@values.cycles(60)
@given(**everything.CYCLES)
def test_every_promise_holds_on_any_ranks_and_through_stops(**cycle):
    everything.check(**cycle)


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("packing", [None, Packing(48)], ids=["rows", "packs"])
def test_a_mix_that_is_resumed_inside_an_epochs_last_update_finishes_that_update(packing, width):
    """The first step uses up the source of one row. Rows that come in any order leave no stored plan to go on with."""
    job = everything.Job(
        sizes=(250, 1, 101),
        block_rows=None,
        transform="filter",
        buffer=5,
        shuffled=True,
        packing=packing,
        is_trainer=False,
    )
    ranks = everything.Ranks(width, update_steps=2)
    first, _, state = everything.run_leg(job, replace(ranks, steps=1), None)
    rest, _, _ = everything.run_leg(job, ranks, state)
    assert [(step.index, step.is_last) for epoch, step, *_ in first + rest if epoch == 0] == [(0, False), (1, True)]


@pytest.mark.parametrize("steps", range(1, 7))
def test_a_map_that_drops_one_row_of_a_batch_and_splits_another_loses_none_at_a_resume(steps):
    job = everything.Job(sizes=(60,), block_rows=3, transform="batched", buffer=64, packing=Packing(16), epochs=1)
    ranks = everything.Ranks(2, 1)
    everything.check(job, [replace(ranks, steps=steps), ranks], ranks)


@pytest.mark.slow
@values.cycles(12)
@given(**revisions.CYCLES)
def test_each_row_is_trained_once_through_edits_new_settings_and_going_back(**cycle):
    revisions.check(**cycle)


@pytest.mark.slow
def test_a_seed_gives_the_updates_forecasts_states_and_warnings_that_it_gave_before():
    stored = json.loads((SAMPLES / "golden_traces.json").read_text())
    found = {seed: traces.digests(int(seed)) for seed in stored}
    assert len(stored) > 20 and found == stored


@pytest.mark.slow
def test_it_gives_them_also_where_items_are_gathered_a_few_at_a_time(monkeypatch):
    """As on a thousand ranks, where a gather takes only some of the blocks that have been prepared."""
    for module in ("pool", "source"):
        monkeypatch.setattr(f"raysplit.stream.source.{module}.GATHERED_ROWS", 3)
    monkeypatch.setattr("raysplit.ranks.meeting._MOST_PADDING", 0)
    stored = json.loads((SAMPLES / "golden_traces.json").read_text())
    repeatable = [seed for seed in stored if int(seed) < traces.FIRST_REVISED and traces.is_repeatable(int(seed))]
    assert len(repeatable) > 10
    assert {seed: traces.digests(int(seed))[0] for seed in repeatable} == {seed: stored[seed][0] for seed in repeatable}
