"""Which rows a batch is said to hold after a `transform`, and when users' functions run."""

import threading
import time
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

import raysplit
from raysplit.stream.prepare import chunks
from tests.helpers.records import file_shard, line_numbers, write_lines
from tests.helpers.threads import documents, run


def by_length(rows):
    order = np.argsort(list(map(len, rows["text"])), kind="stable")
    return {name: values[order] for name, values in rows.items()}


def as_tokens(rows):
    return {"input_ids": [[int(text.partition(" ")[0])] * 2 for text in rows["text"]]}


TRANSFORMS = {
    "in order": (as_tokens, True),
    "sorted, with its columns": (lambda rows: by_length(rows) | as_tokens(by_length(rows)), True),
    "sorted, with new columns alone": (lambda rows: as_tokens(by_length(rows)), False),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_step_rows_names_the_rows_of_the_batch_or_none(tmp_path, name):
    transform, is_followed = TRANSFORMS[name]
    path = write_lines(tmp_path / "a.jsonl", [{"text": f"{n} " + "x" * (n * 7 % 11)} for n in range(1, 401)])
    stream = raysplit.iter_torch_batches(file_shard(path, block_rows=50), batch_size=8, transform=transform)
    for batch in stream:
        if is_followed:
            assert line_numbers(stream.step.rows) == batch["input_ids"][:, 0].tolist()
        else:
            assert stream.step.rows["place"].null_count == stream.step.rows["key"].null_count == 8


def test_no_two_functions_of_the_user_run_at_once():
    running, most = set(), []

    def slow(rows):
        running.add(threading.get_ident())
        time.sleep(0.002)
        most.append(len(running))
        running.discard(threading.get_ident())
        return rows

    sources = {name: [pa.table({"id": range(600)})] for name in "ab"}
    mixed = raysplit.mix(sources, weights={"a": 1, "b": 1})
    batches = raysplit.iter_torch_batches(mixed, batch_size=8, transform=slow, collate_fn=slow, prefetch_batches=4)
    assert sum(len(batch["id"]) for batch in batches) == 1200 and max(most) == 1


@pytest.mark.parametrize("small", [1, 9, 100])
def test_a_packed_mix_finishes_a_pass_before_it_repeats_a_row(small):
    def table(first, count):
        return [pa.table({"input_ids": [[first + n] * (1 + (n + 1) * 37 % 70) for n in range(count)]})]

    mixed = raysplit.mix({"a": table(1, small), "b": table(1001, 900)}, weights={"a": 1, "b": 1}, stop="all")
    stream, counts = raysplit.iter_torch_batches(mixed, batch_size=1, packing=raysplit.Packing(128)), Counter()
    for batch in stream:
        counts.update(each[0] for each in documents(batch))
        assert np.ptp([counts[row] for row in range(1, small + 1)]) <= 1
    assert counts.total() == pytest.approx(1800, abs=2) and stream.stats.fill > 0.93


def test_packing_leaves_out_the_padding_that_an_attention_mask_marks():
    rows = pa.table({"input_ids": [[9, 1, 2], [3, 4, 9], [5, 6]], "attention_mask": [[0, 1, 1], [1, 1, 0], None]})
    (batch,) = raysplit.iter_torch_batches([rows], packing=raysplit.Packing(8))
    assert sorted(documents(batch)) == [[1, 2], [3, 4], [5, 6]]


def updates(path, world, multiple, state=None, stop=None, **settings):
    def body(stream):
        stream.load_state_dict(state) if state else None
        steps = []
        for batch in stream:
            assert stream.step.ends_update == ((stream.step.index + 1) % multiple == 0)
            steps.append(batch["id"].tolist()[: stream.step.size])
            if len(steps) == stop:
                break
        return steps, stream.state_dict()

    shards = [file_shard(path, rank, world, block_rows=50) for rank in range(world)]
    results = run(shards, body, batch_size=8 // world // multiple, steps_multiple_of=multiple, **settings)
    by_rank, states = zip(*results, strict=True)
    steps = [sum(each, []) for each in zip(*by_rank, strict=True)]
    return [sorted(sum(steps[at : at + multiple], [])) for at in range(0, len(steps), multiple)], states[0]


@pytest.mark.parametrize("balance", [None, "window"])
def test_a_loop_has_the_same_updates_whatever_its_steps_multiple_of(tmp_path, balance):
    path = write_lines(tmp_path / "a.jsonl", [{"id": n, "input_ids": [1] * (1 + n * 7 % 23)} for n in range(2400)])
    unbroken, _ = updates(path, 2, 1, balance=balance)
    assert updates(path, 1, 2, balance=balance)[0] == unbroken
    first, state = updates(path, 4, 1, stop=3, balance=balance)
    assert first + updates(path, 2, 2, state, balance=balance)[0] == unbroken


def test_a_shuffle_buffer_holds_fewer_rows_when_they_are_large(monkeypatch):
    monkeypatch.setattr(chunks, "BUFFER_BYTES", 50_000)
    pulled = []

    class Blocks:
        def __iter__(self):
            for n in range(100):
                pulled.append(n)
                yield pa.table({"id": range(10 * n, 10 * n + 10), "text": ["x" * 100_000] * 10})

    batches = iter(raysplit.iter_torch_batches(Blocks(), batch_size=4, local_shuffle_buffer_size=1000))
    seen = next(batches)["id"].tolist()
    assert len(pulled) < 30
    assert sorted(seen + [n for batch in batches for n in batch["id"].tolist()]) == list(range(1000))
