"""Mixes, with ranks as threads."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given

import raysplit
from raysplit import Packing
from tests.helpers import mixes, values
from tests.helpers.mixes import NAMES, SPAN, run_mix
from tests.helpers.places import SAMPLES
from tests.helpers.threads import each, shared_comms
from tests.stream.test_resume import CASES

EVEN = {"weights": {"a": 1, "b": 1}}


@pytest.mark.slow
@values.cycles(20)
@given(**mixes.MIX_CYCLES)
def test_each_source_is_exact_through_stops_resumes_and_new_weights(**cycle):
    mixes.check_mix(**cycle)


def amounts(steps, by):
    """[step, source]"""
    counted = [[token // SPAN for token in step if by == "tokens" or token % 1000 == 1] for step in steps]
    return np.array([np.bincount(step, minlength=3) for step in counted])


@pytest.mark.slow
@pytest.mark.parametrize("by", ["rows", "tokens"])
@pytest.mark.parametrize("balance", [None, "update", "window"])
@pytest.mark.parametrize("packing", [None, Packing(256)])
def test_the_running_shares_are_within_a_point_though_one_sources_rows_are_20_times_longer(by, balance, packing):
    rng, shares = np.random.default_rng(0), np.array([0.6, 0.3, 0.1])
    lengths = {"a": rng.integers(4, 12, 9000), "b": rng.integers(80, 240, 900), "c": rng.integers(4, 30, 900)}
    mixing = {"weights": dict(zip(NAMES, shares, strict=False)), "by": by}
    sizes = {"batch_size": 1, "packing": packing} if packing else {"batch_size": 4}
    steps = run_mix(lengths, mixing, 3, blocks=(200,), balance=balance, steps_multiple_of=2, **sizes).steps
    served = amounts(steps, by).cumsum(axis=0)
    settled = served[1::2][100 // 6 if packing else 1000 // 24 :]  # after each update
    totals = settled.sum(axis=1, keepdims=True)
    # A step of like rows may be all of one source.
    slack = amounts(steps, by).max() if balance == "window" else 0
    assert len(settled) > 25 and (np.abs(settled - shares * totals) < 0.01 * totals + slack).all()
    for share, own in zip(shares, amounts(steps, by).T, strict=True):  # no source is left out for two updates' worth
        longest_wait = np.diff(served.sum(axis=1)[own > 0]).max()
        assert share * longest_wait <= 2 * (1 + (balance == "window")) * amounts(steps, by).sum(axis=1).max()


def test_the_first_source_to_run_out_ends_the_epoch_and_the_others_go_on_where_they_stopped():
    ran = run_mix({"a": [3] * 20, "b": [3] * 50}, EVEN, epochs=5, batch_size=1)
    for epoch in range(5):
        assert sorted(ran.rows("a", epoch)) == list(range(20)) and abs(len(ran.rows("b", epoch)) - 20) <= 1
    assert sorted(ran.rows("b")[:50]) == list(range(50)) and len(set(ran.rows("b")[50:])) == len(ran.rows("b")) - 50
    assert [each.sources["b"].passes for each in ran.stats] == [1, 1, 2, 2, 2]


@pytest.mark.slow
def test_stop_all_repeats_small_sources_also_one_with_fewer_rows_than_ranks():
    ran = run_mix({"a": [5] * 2, "b": [3] * 60}, {**EVEN, "stop": "all"}, world=4, batch_size=2)
    assert sorted(ran.rows("b")) == list(range(60)) and Counter(ran.rows("a")) == {0: 30, 1: 30}
    assert {name: tuple(vars(own).values()) for name, own in ran.stats[0].sources.items()} == {
        "a": (60, 300, 30),
        "b": (60, 180, 1),
    }


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"batch_size": 5}, {"batch_size": 1, "packing": Packing(20)}], ids=["rows", "packs"])
def test_weights_change_in_stages_also_in_a_later_epoch(sizes):
    stages = {0: {"a": 1, "b": 0, "c": 0}, 7: {"a": 0, "b": 1, "c": 0}, 25: {"a": 1, "b": 0, "c": 4}}
    lengths = dict.fromkeys("abc", [4] * 130)
    by_step = amounts(run_mix(lengths, {"weights": stages}, steps=40, epochs=9, **sizes).steps, "rows")
    assert (by_step[:25] > 0).tolist() == [[True, False, False]] * 7 + [[False, True, False]] * 18
    assert np.abs(by_step[25:].sum(axis=0) - [30, 0, 120]).max() <= 3


@pytest.mark.slow
def test_a_resume_follows_new_weights_and_sources_from_its_first_step(caplog):
    lengths = dict.fromkeys("abc", [2] * 400)

    def leg(weights, state, world):
        return run_mix(
            {name: lengths[name] for name in weights}, {"weights": weights}, world, state, 8, batch_size=12 // world
        )

    first = leg({"a": 1, "b": 1}, None, 2)
    second = leg({"c": 1, "b": 3}, first.state, 3)
    third = leg({"a": 2, "c": 1}, second.state, 1)
    for ran, wanted in ((first, [6, 6, 0]), (second, [0, 9, 3]), (third, [8, 0, 4])):
        assert amounts(ran.steps, "rows").tolist() == [wanted] * 8
    for name in lengths:
        assert max(Counter(first.rows(name) + second.rows(name) + third.rows(name)).values()) == 1
    assert "['c'] are new" in caplog.text and "['a'] are no longer" in caplog.text


def test_a_resume_on_fewer_ranks_finishes_a_pass_before_the_next_that_was_read_ahead():
    lengths, mixing = {"a": [1] * 400, "b": [1] * 90}, {**EVEN, "stop": "all"}
    first = run_mix(lengths, mixing, 4, steps=6, blocks=(6,), batch_size=6)
    rows = first.rows("b") + run_mix(lengths, mixing, 1, first.state, batch_size=2).rows("b")
    assert all(sorted(rows[start : start + 90]) == list(range(90)) for start in range(0, 360, 90))


def test_a_break_loses_no_row_and_runs_repeat():
    def epochs():
        shards = {name: [pa.table({name: range(60)})] for name in "ab"}
        stream, seen = raysplit.iter_torch_batches(raysplit.mix(shards, **EVEN, stop="all"), batch_size=4), []
        for stop in (2, 5, None):
            for batch in stream:
                seen += [row for row in batch["a"].tolist() if row == row]
                if stream.step.index == stop:
                    break
            stream.close()
        return seen

    assert epochs() == epochs() and sorted(epochs()) == list(range(60))


@pytest.mark.parametrize("case", ["duplicates", "ids", "packing"])
def test_a_released_state_resumes_as_the_first_source_of_a_mix(case):
    sample, (rows, arguments, expected) = torch.load(SAMPLES / "stream_states_v1.pt")[case], CASES[case]
    other = pa.table({"id": range(900), "input_ids": [[10**6]] * 900, "value": [10**6] * 900})
    mixed = raysplit.mix({"old": [pa.Table.from_pylist(rows)], "new": [other]}, weights={"old": 1, "new": 1})
    stream = raysplit.iter_torch_batches(mixed, batch_size=2, **arguments)
    stream.load_state_dict(sample["state"])
    seen = Counter(
        each for batch in stream for each in batch["input_ids" if case == "packing" else "value"].flatten().tolist()
    )
    assert seen.pop(10**6) and (case != "packing" or seen.pop(0))
    assert seen + Counter(sample["yielded"]) == Counter(expected)


@pytest.mark.parametrize("version", [2, 3])
def test_the_stored_sample_of_a_mix_resumes(version):
    sample = torch.load(SAMPLES / f"mix_state_v{version}.pt")
    rest = run_mix({"a": [3] * 90, "b": [5] * 70}, EVEN, 3, sample["state"], batch_size=1, packing=Packing(16))
    assert rest.steps and sorted(sample["b"] + rest.rows("b")) == list(range(70))


def test_a_source_without_labels_has_loss_on_all_its_tokens():
    shards = {
        "a": [pa.table({"input_ids": [[1, 2, 3]], "labels": [[-100, -100, 3]]})],
        "b": [pa.table({"input_ids": [[4, 5]]})],
    }
    (batch,) = raysplit.iter_torch_batches(raysplit.mix(shards, **EVEN, stop="all"), packing=Packing(5))
    assert dict(zip(batch["input_ids"][0].tolist(), batch["labels"][0].tolist(), strict=True)) == {
        1: -100,
        2: -100,
        3: 3,
        4: -100,
        5: 5,
    }


class Unread:
    def __iter__(self):
        raise AssertionError("a row was read")


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ({"a": 1, "b": -1}, "at least 0, not -1"),
        ({"a": 1, "b": float("nan")}, "at least 0, not nan"),
        ({"a": 0, "b": 0}, "All the weights are 0"),
        ({"a": 1, "b": 1, "c": 1}, "'c', which is no source"),
        ({"a": 1}, "'b' has no weight"),
        ({5: {"a": 1, "b": 1}}, "one of them 0"),
        ([1, 1], "must be a dict"),
    ],
)
def test_bad_weights_are_refused(weights, words):
    with pytest.raises(raysplit.RaysplitError, match=words):
        raysplit.mix({"a": Unread(), "b": Unread()}, weights=weights)


def errors(sources, weights=lambda rank: EVEN["weights"], **mixing):
    def rank_main(comm):
        stream = raysplit.iter_torch_batches(raysplit.mix(sources, weights=weights(comm.rank), **mixing), timeout=20)
        stream._stream._comm = comm
        return next(iter(stream))

    (message,) = set(map(str, each(rank_main, shared_comms(2))))
    return message


def test_ranks_that_disagree_an_empty_source_and_one_with_no_tokens_are_named():
    assert "weights" in errors({"a": Unread(), "b": Unread()}, lambda rank: {"a": 1, "b": 1 + rank})
    tokens, text = [pa.table({"input_ids": [[1]] * 9})], [pa.table({"text": ["x"]})]
    assert "Source 'b' of the mix is empty" in errors({"a": tokens, "b": []})
    assert "tokens of source 'b' cannot be counted" in errors({"a": tokens, "b": text}, by="tokens")
