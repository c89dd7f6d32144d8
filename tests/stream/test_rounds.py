"""The round protocol, with ranks as threads."""

import threading
import time
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import raysplit
from raysplit import Packing, RaysplitError
from raysplit.stream.options import ROUND_BYTES
from tests.helpers.threads import deal, documents, new_comms, outcomes, run


def numbered(count):
    return [{"id": index} for index in range(count)]


def two_epochs(stream):
    return [[(batch, stream.step) for batch in stream] for _ in range(2)]


def check_epochs(results, expected, batch_size):
    for epoch in zip(*results, strict=True):
        assert len({len(steps) for steps in epoch}) == 1
        seen = Counter(
            i for steps in epoch for batch, step in steps if not step.is_filler for i in batch["id"].tolist()
        )
        assert seen == Counter(expected)
        for steps in epoch:
            assert all(1 <= len(batch["id"]) <= batch_size for batch, _ in steps)
            assert [step.index for _, step in steps] == list(range(len(steps)))
            assert [step.is_last for _, step in steps] == [False] * (len(steps) - 1) + [True]


@settings(max_examples=30)
@given(
    rows=st.integers(1, 200),
    world=st.integers(1, 4),
    batch_size=st.integers(1, 9),
    blocks=st.lists(st.integers(1, 150), min_size=1, max_size=3),
    multiple=st.integers(1, 3),
    buffer=st.none() | st.integers(0, 50),
    prefetch=st.integers(0, 2),
)
def test_equal_steps_and_every_row_once(rows, world, batch_size, blocks, multiple, buffer, prefetch):
    results = run(
        deal(numbered(rows), world, blocks),
        two_epochs,
        batch_size=batch_size,
        steps_multiple_of=multiple,
        local_shuffle_buffer_size=buffer,
        prefetch_batches=prefetch,
    )
    check_epochs(results, range(rows), batch_size)
    assert len(results[0][0]) == -(-rows // (world * batch_size * multiple)) * multiple


def test_transform_that_empties_some_ranks_and_multiplies_rows():
    shards = [[pa.table({"id": range(start, start + 40)})] for start in (0, 40, 80)]
    results = run(
        shards, two_epochs, batch_size=4, transform=lambda rows: {"id": np.repeat(rows["id"][rows["id"] < 31], 3)}
    )
    check_epochs(results, list(range(31)) * 3, 4)


def test_fewer_rows_than_ranks_gives_flagged_fillers():
    results = run(deal(numbered(2), 4, [2]), lambda s: (list(s), s.stats), batch_size=8)
    assert sorted((stats.rows, stats.filler) for _, stats in results) == [(0, 1), (0, 1), (1, 0), (1, 0)]


def test_drop_last_counts_what_it_drops(caplog):
    results = run(deal(numbered(53), 3, [7]), lambda s: (list(s), s.stats), batch_size=4, drop_last=True)
    assert {len(batch["id"]) for batches, _ in results for batch in batches} == {4}
    assert sum(stats.rows for _, stats in results) == 48
    assert sum(stats.dropped for _, stats in results) == 5
    assert caplog.text.count("5 rows were dropped") == 1


def test_whole_blocks():
    (batches,) = run(deal(numbered(30), 1, [3, 12]), list, batch_size=None)
    assert [len(batch["id"]) for batch in batches] == [3, 12, 3, 12]
    check_epochs(run(deal(numbered(30), 3, [30]), two_epochs, batch_size=None), range(30), 30)


@pytest.mark.parametrize("world", [1, 3])
def test_packed_stream_keeps_every_token(world):
    lengths = np.random.default_rng(0).integers(1, 90, 300)
    tokens = np.split(np.arange(1, lengths.sum() + 1), np.cumsum(lengths)[:-1])
    shards = deal([{"input_ids": row.tolist(), "note": "x"} for row in tokens], world, [1, 70])

    def body(stream):
        return [batch for batch in stream if not stream.step.is_filler], stream.stats

    results = run(shards, body, batch_size=2, packing=Packing(64))
    seen = sorted(piece for batches, _ in results for batch in batches for piece in documents(batch))
    assert seen == sorted(row[start : start + 64].tolist() for row in tokens for start in range(0, len(row), 64))
    assert len({stats.steps for _, stats in results}) == 1
    assert sum(stats.rows for _, stats in results) == 300
    assert sum(stats.tokens for _, stats in results) == lengths.sum()


def test_last_pack_is_opened_before_any_filler():
    shards = deal([{"input_ids": [1, 2]}] * 3, 3, [3])
    results = run(shards, lambda s: (list(s), s.stats), batch_size=1, packing=Packing(64))
    assert [(stats.rows, stats.filler) for _, stats in results] == [(1, 0)] * 3


def test_awkward_columns_survive_the_move():
    rows = [
        {
            "id": index,
            "text": None if index < 6 else f"多轮 {index} 🙂",
            "blob": bytes([index, 0, 255]),
            "ragged": list(range(index % 4 + 1)),
            "chat": [{"role": "user", "content": str(index)}] * (index % 2 + 1),
        }
        for index in range(24)
    ]
    shards = [deal(rows, 1, [6])[0], [], []]
    results = run(shards, lambda s: (list(s), s.stats), batch_size=3)
    seen = [
        {name: values[i].tolist() if torch.is_tensor(values[i]) else values[i] for name, values in batch.items()}
        for batches, _ in results
        for batch in batches
        for i in range(len(batch["id"]))
    ]
    assert sorted(seen, key=lambda row: row["id"]) == rows
    assert results[0][1].moved == 16


def test_seeded_runs_repeat_and_epochs_differ():
    def orders():
        results = run(
            deal(numbered(200), 2, [17]), two_epochs, batch_size=5, local_shuffle_buffer_size=40, local_shuffle_seed=1
        )
        return [[batch["id"].tolist() for batch, _ in epoch] for epoch in results[0]]

    first = orders()
    assert first == orders()
    assert first[0] != first[1]


def test_break_then_a_whole_epoch_and_no_thread_is_left():
    def feeds():
        return [thread for thread in threading.enumerate() if thread.name.startswith("raysplit")]

    def body(stream):
        for _ in stream:
            break
        return two_epochs(stream)

    before = set(feeds())
    check_epochs(run(deal(numbered(101), 3, [9]), body, batch_size=2, collate_fn=dict), range(101), 2)
    for thread in set(feeds()) - before:
        thread.join(5)
    assert not set(feeds()) - before


@pytest.mark.parametrize("argument", ["transform", "collate_fn"])
def test_one_ranks_exception_reaches_all(argument):
    def fragile(rows):
        if 77 in rows["id"]:
            raise KeyError("no such token")
        return rows

    shards = [[pa.table({"id": range(start, start + 50)})] for start in (0, 50, 100)]
    for error in outcomes(shards, list, batch_size=5, **{argument: fragile}):
        assert isinstance(error, RaysplitError)
        assert (
            "On rank 1" in str(error)
            and "The row {'id': 77}" in str(error)
            and "no such token" in str(error)
            and "in fragile" in str(error)
        )


@pytest.mark.parametrize(
    ("shards", "arguments", "message"),
    [
        ([[], []], {}, "data set is empty"),
        (deal(numbered(3), 2, [1]), {"drop_last": True}, "All 3 rows were dropped"),
        (deal(numbered(3), 2, [3]), {"packing": Packing(8)}, r"no column 'input_ids'. The columns are ['id']"),
        (deal(numbered(3), 2, [3]), {"dtypes": {"di": torch.int8}}, "no column 'di'"),
        (deal([{"a": "x"}], 2, [3]), {"dtypes": {"a": torch.int8}}, "cannot become torch.int8"),
        ([[pa.table({"a": [1] * 9})], [pa.table({"a": ["x"]})]], {}, "Blocks disagree"),
        (deal(numbered(3), 2, [3]), {"transform": lambda rows: [rows]}, "Return a dict of columns"),
    ],
)
def test_bad_data_is_one_clear_error_on_every_rank(shards, arguments, message):
    for error in outcomes(shards, list, **arguments):
        assert isinstance(error, ValueError) and message in str(error)


@pytest.mark.parametrize(
    "arguments",
    [
        {"batch_size": 0},
        {"batch_size": 2.5},
        {"prefetch_batches": -1},
        {"timeout": None},
        {"packing": 512},
        {"device": "abacus"},
        {"dtypes": "float32"},
        {"dtypes": torch.int8, "collate_fn": dict},
        {"batch_size": None, "local_shuffle_buffer_size": 4},
    ],
)
def test_bad_arguments_are_refused_by_name(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        raysplit.iter_torch_batches([], **arguments)


def test_ranks_with_different_arguments_get_a_table():
    def body(stream):
        if stream._stream._comm.rank == 2:
            object.__setattr__(stream._stream.batches, "batch_size", 9)
        return list(stream)

    for error in outcomes(deal(numbered(30), 3, [5]), body, batch_size=4):
        assert "ranks 0-1  4" in str(error) and "rank 2     9" in str(error)


def test_a_rank_that_breaks_alone_is_named():
    def body(stream):
        for _ in stream:
            if stream._stream._comm.rank == 1:
                return None
        return "finished"

    comms = new_comms(3)
    results = outcomes(deal(numbered(300), 3, [5]), body, comms, batch_size=4, timeout=0.7)
    assert all("for rank 1, which never came" in str(results[rank]) for rank in (0, 2))


def test_state_dict_on_one_rank_is_an_error_not_a_hang():
    def body(stream):
        for _ in stream:
            if stream._stream._comm.rank == 0:
                stream.state_dict()

    for error in outcomes(deal(numbered(300), 2, [5]), body, batch_size=4):
        assert "different places: rank 0 at state_dict()" in str(error)


def test_a_source_that_stalls_is_named():
    release = threading.Event()

    class Stalls:
        def __iter__(self):
            release.wait(20)
            yield pa.table({"id": [1]})

    errors = outcomes([[pa.table({"id": range(9)})], Stalls()], list, timeout=0.7)
    release.set()
    assert all("No data reached rank 1" in str(error) for error in errors)


def test_big_rows_are_read_within_the_byte_bound():
    read, megabyte = [], pa.array([bytes(1 << 20)])

    class Source:
        def __iter__(self):
            for index in range(80):
                read.append(index)
                yield pa.table({"blob": megabyte})

    stream, ahead = raysplit.iter_torch_batches(Source(), batch_size=1, resumable=False), []
    for _ in stream:
        time.sleep(0.002)
        ahead.append(len(read) - stream.stats.rows)
    assert len(ahead) == 80 and max(ahead) <= 2 * (ROUND_BYTES >> 20) + 2
