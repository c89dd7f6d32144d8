"""One order and one plan, with ranks as threads. `test_everything.py` crosses these features at random."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch

import raysplit
from raysplit import Packing
from raysplit.cluster.facts import ShardFacts
from raysplit.cluster.shard import BlocksInTurn
from raysplit.files.delimited import Dialect
from raysplit.files.find import find_files
from raysplit.files.pieces import FileSet
from raysplit.plan.items import ITEM
from raysplit.plan.pack import Wrapping
from raysplit.ranks.comm import Comm
from tests.helpers import everything
from tests.helpers.everything import Job, Ranks, run_leg, train
from tests.helpers.mixes import SPAN, run_mix
from tests.helpers.places import SAMPLES
from tests.helpers.threads import documents, run

pytestmark = pytest.mark.slow

BUSY = Job(
    sizes=(70, 40, 7),
    shuffled=True,
    duplicates=True,
    transform="batched",
    buffer=20,
    packing=Packing(8),
    balance="window",
    weights=((1, 1, 0), (3, 1, 1)),
    by="tokens",
    stop="all",
    epochs=1,
)
JOBS = {
    "plain": Job(sizes=(77,), duplicates=True),
    "filtered and shuffled": Job(transform="filter", buffer=30, shuffled=True, balance="update", epochs=1),
    "wrapped": Job(sizes=(160,), packing=Wrapping(16), duplicates=True, transform="traced", epochs=1),
    "dropping": Job(packing=Packing(16), drop_last=True, transform="transform", epochs=1),
    "everything": BUSY,
}


@pytest.mark.parametrize("name", JOBS)
def test_one_to_six_ranks_train_the_same_updates_also_from_a_stop_at_every_update(name):
    job, others = JOBS[name], [Ranks(2, 3), Ranks(3, 2), Ranks(4, 1), Ranks(6, 2), Ranks(2, 2, group=2)]
    alone = train(job, [Ranks(1, 1)])
    everything.check_every_row_once(job, alone)
    assert all(train(job, [ranks]) == alone for ranks in others) and len(alone.updates) > 5
    for stop in range(1, min(len(alone.updates), 16)):
        assert train(job, [Ranks(1, 1, steps=stop), others[stop % 2]]) == alone, stop


def test_updates_are_the_rows_in_their_order_and_the_last_two_share_a_short_tail():
    updates = [
        sorted(row[0] // 100 for row in rows) for _, rows in train(Job((38,), epochs=1), [Ranks(3, 2)]).documents()
    ]
    assert updates == [list(range(*span)) for span in ((0, 12), (12, 24), (24, 32), (32, 38))]


def test_the_seed_and_the_epoch_change_the_order():
    def epochs(seed):
        stream = raysplit.iter_torch_batches(
            in_turn({"id": range(90)}, 1)[0], batch_size=9, local_shuffle_buffer_size=30, local_shuffle_seed=seed
        )
        return [[batch["id"].tolist() for batch in stream] for _ in range(2)], stream.repeatable

    (first, second), is_repeatable = epochs(0)
    assert is_repeatable and first != second and epochs(0)[0] == [first, second] != epochs(1)[0] and not epochs(None)[1]


@pytest.mark.parametrize("epoch", [0, 1])
def test_a_buffer_with_the_seed_of_the_files_shuffle_does_not_undo_it(tmp_path, epoch):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"id": {row}}}\n' for row in range(600)))
    files = FileSet(find_files([str(tmp_path / "rows.jsonl")]), Dialect(), seed=42)
    shard = BlocksInTurn(files.tables, ShardFacts(block_rows=files.block_rows))
    stream = raysplit.iter_torch_batches(shard, local_shuffle_buffer_size=1000, local_shuffle_seed=42)
    order = [torch.cat([batch["id"] for batch in stream]) for _ in range(2)][epoch]
    assert abs(np.corrcoef(order, range(600))[0, 1]) < 0.15


def tokens_by_epoch(updates):
    return sorted((epoch, token) for epoch, units in updates for unit in units for row in unit for token in row)


def test_the_stored_sample_of_a_plan_goes_on_with_the_tokens_that_are_left():
    sample = torch.load(SAMPLES / "repeatable_state_v3.pt")
    steps, _, _ = run_leg(BUSY, Ranks(3, 1), sample)
    resumed = tokens_by_epoch((epoch, units) for epoch, _, _, units in steps)
    assert resumed == tokens_by_epoch(train(BUSY, [Ranks(1, 1)]).updates[5:])


def in_turn(columns, world):
    return [BlocksInTurn(lambda _: [pa.table(columns)], ShardFacts(block_rows=8), rank, world) for rank in range(world)]


def packed_leg(rows, world, state=None, steps=None):
    def body(stream):
        stream.load_state_dict(state) if state else None
        seen = []
        for batch in stream:
            seen += [] if stream.step.is_filler else sum(documents(batch), [])
            if stream.step.index + 1 == steps:
                break
        return seen, stream.state_dict(), stream.repeatable

    seen, states, repeatable = zip(
        *run(in_turn({"input_ids": rows}, world), body, batch_size=6 // world, packing=Packing(16)), strict=True
    )
    return Counter(sum(seen, [])), states[0], repeatable[0]


ROWS = [[10**6 + 100 * row + place for place in range(1 + row * 7 % 23)] for row in range(120)]


@pytest.mark.parametrize("stop", [1, 4, 9])
def test_another_order_at_a_resume_is_named_and_loses_nothing(caplog, stop):
    first, state, _ = packed_leg(ROWS, 2, steps=stop)
    second, state, repeatable = packed_leg(ROWS[::-1], 3, state, stop + 2)
    assert not repeatable and caplog.text.count("does not come in the order that it had before the resume") == 1
    assert first + second + packed_leg(ROWS[50:] + ROWS[:50], 2, state)[0] == Counter(sum(ROWS, []))


def test_rows_that_were_deleted_or_edited_before_a_resume_are_not_trained_from_the_state():
    first, state, _ = packed_leg(ROWS, 2, steps=1)
    untouched = [row for row in ROWS if not any(token in first for token in row)]
    kept = [row for row in ROWS if row not in untouched[::3]]
    edited = [[token + 50 for token in row] if row in untouched[1::3] else row for row in kept]
    assert first + packed_leg(edited, 2, state)[0] == Counter(sum(edited, []))


@pytest.mark.parametrize("transform", [None, "filter", "traced"])
@pytest.mark.parametrize("block_rows", [8, None])
def test_the_state_holds_no_row_unless_a_transform_is_opaque(transform, block_rows):
    def stored_rows(transform):
        state = run_leg(replace(BUSY, transform=transform, block_rows=block_rows), Ranks(2, 1, steps=2), None)[2]
        return [each for _, source in state["sources"] for each in source["loose"] + source["held"]]

    assert not stored_rows(transform) and stored_rows("transform")


def test_grouping_by_length_ends_its_windows_at_a_stage_and_at_a_pass():
    stages = {0: {"a": 1, "b": 0}, 30: {"a": 0, "b": 1}}
    lengths = {"a": [1 + row % 30 for row in range(2000)], "b": [1 + row * 7 % 30 for row in range(100)]}
    ran = run_mix(lengths, {"weights": stages, "stop": "all"}, steps=80, epochs=9, batch_size=4, balance="window")
    assert [{token // SPAN for token in step} for step in ran.steps] == [{0}] * 30 + [{1}] * 50
    counts = np.cumsum(
        [np.bincount([t % SPAN // 1000 for t in step if t % 1000 == 1], minlength=100) for step in ran.steps[30:]], 0
    )
    assert (np.ptp(counts, axis=1) <= 1).all()


def test_under_stop_all_a_source_of_a_late_stage_is_trained_whole():
    stages = {0: {"a": 1, "b": 0}, 20: {"a": 1, "b": 1}}
    ran = run_mix({"a": [2] * 30, "b": [2] * 25}, {"weights": stages, "stop": "all"}, batch_size=2)
    assert sorted(ran.rows("b")) == list(range(25)) and len(ran.steps) > 20


def test_a_resume_that_changes_by_makes_up_for_nothing():
    lengths, weights = {"a": [90] * 400, "b": [2] * 400}, {"a": 1, "b": 1}
    first = run_mix(lengths, {"weights": weights, "by": "tokens"}, steps=20, batch_size=4)
    second = run_mix(lengths, {"weights": weights, "by": "rows"}, state=first.state, steps=10, batch_size=4)
    assert len(second.rows("a")) == len(second.rows("b")) == 40


def test_long_split_rows_never_crowd_out_a_source():
    lengths = {"a": [900] * 12, "b": [4] * 3000}
    ran = run_mix(lengths, {"weights": {"a": 1, "b": 1}, "by": "tokens"}, batch_size=1, packing=Packing(16))
    has_both = [
        len({token // SPAN for step in ran.steps[n : n + 3] for token in step}) == 2 for n in range(len(ran.steps) - 3)
    ]
    assert len(has_both) > 600 and all(has_both)


@pytest.mark.parametrize("arguments", [{}, {"balance": "update"}, {"packing": Packing(16)}], ids=str)
def test_a_resume_in_the_last_update_still_ends_on_a_last_batch(arguments):
    def body(stream, state=None):
        stream.load_state_dict(state) if state else None
        steps = [stream.step for _, _ in zip(range(3 if state else 1), stream, strict=False)]
        return steps, stream.state_dict()

    shards, settings = (
        [[pa.table({"input_ids": [[1], [2]]})], []],
        {"batch_size": 2, "steps_multiple_of": 3, **arguments},
    )
    state = run(shards, body, **settings)[0][1]
    steps = run(shards, lambda stream: body(stream, state), **settings)[0][0]
    assert [(step.index, step.is_last) for step in steps] == [(1, False), (2, True)]


def test_a_gather_does_not_grow_with_the_blocks(monkeypatch):
    for module in ("source.pool", "source.source", "schedule.reading"):
        monkeypatch.setattr(f"raysplit.stream.{module}.GATHERED_ROWS", 256)
    monkeypatch.setattr("raysplit.ranks.meeting._MOST_PADDING", 4096)
    sizes, all_gather = [], Comm.all_gather
    monkeypatch.setattr(Comm, "all_gather", lambda *given: sizes.append(4 * given[2].nbytes) or all_gather(*given))
    table = pa.table({"input_ids": [[row + 1] * (1 + row % 7) for row in range(9000)]})
    shards = [BlocksInTurn(lambda _: [table], ShardFacts(block_rows=2048), rank, 4) for rank in range(4)]
    by_rank = run(shards, lambda stream: sum(map(documents, stream), []), batch_size=8, packing=Packing(64))
    assert sorted(sum(by_rank, [])) == table["input_ids"].to_pylist()
    assert max(sizes) <= 256 * ITEM.itemsize + 4096
