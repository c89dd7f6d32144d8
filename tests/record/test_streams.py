"""`step.rows`, `exclude`, `max_bad_rows` and the waiting warning, in a torch loop."""

import time

import pyarrow as pa
import pytest

import raysplit
from raysplit.errors import BadRowError
from raysplit.stream import stats as waiting
from tests.helpers import threads
from tests.helpers.records import file_shard, line_numbers, write_lines

BROKEN = {1: '{"n": 1, "input_i', 17: "[1, 2]", 18: "not json", 40: '{"n": 40, "input_ids": ["\\ud800"]}'}
GOOD = [n for n in range(1, 61) if n not in BROKEN]
KINDS = {
    "plain": {},
    "shuffled": {"local_shuffle_buffer_size": 10, "local_shuffle_seed": 1},
    "balanced": {"balance": "window"},
    "packed": {"packing": raysplit.Packing(max_length=12)},
}


@pytest.fixture
def path(tmp_path):
    """Each row's tokens are its line number."""
    rows = [BROKEN.get(n, {"n": n, "input_ids": [n] * (1 + n % 5)}) for n in range(1, 61)]
    return write_lines(tmp_path / "rows.jsonl", rows)


def shards(path, world=3, **keywords):
    return [file_shard(path, rank, world, **keywords) for rank in range(world)]


def in_batch(batch):
    return sorted({int(token) for row in batch["input_ids"] for token in row} - {0})


def epoch(stream, stop=None):
    """For each step, the rows by their tokens. They are those that `step.rows` names."""
    steps = []
    for batch in stream:
        steps.append([] if stream.step.is_filler else in_batch(batch))
        assert sorted(line_numbers(stream.step.rows)) == steps[-1]
        if len(steps) == stop:
            break
    return steps


def flat(by_rank):
    return sorted(n for steps in by_rank for step in steps for n in step)


@pytest.mark.parametrize("block_rows", [4, None])
@pytest.mark.parametrize("kind", KINDS)
def test_bad_and_excluded_rows_stay_out_of_every_epoch_and_the_others_come_once(path, kind, block_rows, caplog):
    settings = {"batch_size": 2, "max_bad_rows": 4, **KINDS[kind]}

    def first_lines(stream):
        return pa.concat_tables([stream.step.rows for _ in stream][:2])

    lines = pa.concat_tables(threads.run(shards(path, block_rows=block_rows), first_lines, **settings))
    assert len(lines) >= 12

    def twice(stream):
        return epoch(stream), epoch(stream), stream.stats, stream.bad_rows

    stranger = {"place": "other.jsonl, line 9", "key": "0" * 16}
    exclude = [*lines.to_pylist(), stranger]
    *epochs, stats, bad = zip(
        *threads.run(shards(path, 2, block_rows=block_rows), twice, exclude=exclude, **settings), strict=True
    )
    for by_rank in epochs:
        assert flat(by_rank) == sorted(set(GOOD) - set(line_numbers(lines))) and len(set(map(len, by_rank))) == 1
    assert (sum(each.bad for each in stats), sum(each.excluded for each in stats)) == (4, len(lines))
    assert sorted(n for each in bad for n in line_numbers(each)) == list(BROKEN)
    assert caplog.text.count("1 lines of exclude match no row, such as that of other.jsonl, line 9") == 1


@pytest.mark.parametrize("limit", [0, 3, 0.05])
def test_the_limit_counts_over_all_ranks_and_the_error_names_a_row_on_each(path, limit):
    errors = threads.outcomes(shards(path), epoch, batch_size=2, max_bad_rows=limit)
    assert all(isinstance(each, BadRowError) for each in errors) and len(set(map(str, errors))) == 1
    assert "rows.jsonl, line " in str(errors[0]) and f"max_bad_rows is {limit}" in str(errors[0])


def test_the_limit_counts_across_a_resume(tmp_path):
    rows = ["{" if n in (3, 2900) else {"input_ids": [n]} for n in range(1, 3001)]
    path, settings = write_lines(tmp_path / "rows.jsonl", rows), {"batch_size": 4, "prefetch_batches": 0}

    def begin(stream):
        return epoch(stream, stop=3), stream.state_dict()

    before, states = zip(*threads.run(shards(path), begin, max_bad_rows=1, **settings), strict=True)

    def go_on(stream):
        stream.load_state_dict(states[0])
        return epoch(stream)

    errors = threads.outcomes(shards(path, 2), go_on, max_bad_rows=1, **settings)
    assert all("line 2900" in str(each) and "2 bad rows" in str(each) for each in errors)
    after = threads.run(shards(path, 2), go_on, max_bad_rows=2, **settings)
    assert flat([*before, *after]) == [n for n in range(1, 3001) if n not in (3, 2900)]


def test_a_run_with_bad_rows_is_that_of_the_good_rows_on_any_number_of_ranks(path):
    for world in (1, 2, 3):
        by_rank = threads.run(shards(path, world), epoch, batch_size=6 // world, max_bad_rows=4)
        updates = [flat([step]) for step in zip(*by_rank, strict=True)]
        assert updates[:-2] == [GOOD[start : start + 6] for start in range(0, 48, 6)]


def failing(error, on):
    def transform(batch):
        if on in batch["n"]:
            raise error
        return batch

    return transform


@pytest.mark.parametrize(("id_column", "name"), [("n", "The row with id 7"), (None, "The row {'n': 7}")])
def test_one_row_that_breaks_a_transform_is_found_and_named(id_column, name):
    rows, settings = [{"n": n} for n in range(30)], {"transform": failing(ValueError("no"), 7), "id_column": id_column}

    def numbers(stream):
        return [int(n) for batch in stream if not stream.step.is_filler for n in batch["n"]]

    errors = threads.outcomes(threads.deal(rows, 2, [5]), numbers, **settings)
    assert all(f"{name}: ValueError: no" in str(each) for each in errors)
    found = threads.run(threads.deal(rows, 2, [5]), numbers, max_bad_rows=1, **settings)
    assert sorted(found[0] + found[1]) == [n for n in range(30) if n != 7]


@pytest.mark.parametrize(
    ("transform", "said"),
    [
        (failing(MemoryError("full"), 7), "full"),
        (failing(ConnectionError("the store is down"), 7), "the store is down"),
        (lambda batch: {"n": batch["m"]}, "There is no column 'm'"),
    ],
)
def test_what_is_wrong_with_the_job_is_never_passed_over(transform, said):
    rows = threads.deal([{"n": n} for n in range(30)], 2, [5])
    assert all(said in str(each) for each in threads.outcomes(rows, list, transform=transform, max_bad_rows=100))


@pytest.mark.parametrize(
    "wrong", [{"max_bad_rows": -1}, {"max_bad_rows": 1.5}, {"exclude": [{"update": 1}]}, {"exclude": 3}]
)
def test_settings_that_make_no_sense_are_refused(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        raysplit.iter_torch_batches([pa.table({"n": [1]})], **wrong)


@pytest.mark.parametrize("cause", ["Ray Data does not deliver", "this rank's own maps"])
def test_a_long_wait_is_warned_of_once_with_its_cause(cause, monkeypatch, caplog):
    monkeypatch.setattr(waiting, "WINDOW_S", 1.0)

    def slow(value, is_slow):
        time.sleep(0.001 * len(value["n"]) * is_slow)
        return value

    class Shard:
        def __iter__(self):
            return (slow(pa.table({"n": range(n, n + 64)}), "Ray" in cause) for n in range(0, 3200, 64))

    list(raysplit.iter_torch_batches(Shard(), batch_size=8, transform=lambda batch: slow(batch, "own" in cause)))
    assert caplog.text.count("went to waiting for data") == 1 and cause in caplog.text
