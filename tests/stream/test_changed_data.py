"""Resumes on data that has changed. No row is lost or repeated, or else the run stops and says why."""

import json
import os
import random
import shutil
from collections import Counter

import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import raysplit
from raysplit.files import pieces
from raysplit.stream.resume import resumed
from raysplit.stream.resume.keys import RowKeys
from tests.helpers import threads, values
from tests.helpers.places import SAMPLES
from tests.helpers.records import file_shard, write_lines


def leg(shard_of, world, state=None, stop=None, column="id", **settings):
    """The values of `column` that were trained, the state, and the lines of the record."""

    def body(stream):
        if state:
            stream.load_state_dict(state)
        seen, lines = [], []
        for number, batch in enumerate(stream, 1):
            seen += batch[column][: stream.step.size].flatten().tolist()
            lines += stream.step.rows.to_pylist()
            if number == stop:
                break
        return seen, stream.state_dict(), lines

    seen, states, lines = zip(*threads.run([shard_of(n, world) for n in range(world)], body, **settings), strict=True)
    return sum(seen, []), states[0], sum(lines, [])


def of(path, **keywords):
    return lambda rank, world: file_shard(path, rank, world, **keywords)


def numbered(ids):
    return [{"id": each, "input_ids": [1] * (1 + each % 7)} for each in ids]


@pytest.fixture
def path(tmp_path):
    return write_lines(tmp_path / "rows.jsonl", numbered(range(1000, 1600)))


def test_a_deleted_line_a_new_batch_size_and_two_resumes(tmp_path):
    ids = list(range(18_000))
    shard = of(path := write_lines(tmp_path / "rows.jsonl", numbered(ids)), block_rows=256)
    first, state, _ = leg(shard, 1, stop=200, batch_size=64, balance="window")
    deleted = ids.pop(max(first) - 500)
    write_lines(path, numbered(ids))
    second, state, _ = leg(shard, 1, state, 2, batch_size=8, balance="window")
    third, _, _ = leg(shard, 1, state, batch_size=64, balance="window")
    assert sorted(each for each in first + second + third if each != deleted) == ids


CHANGES = {"reversed": range(1599, 999, -1), "shorter": range(1001, 1600), "longer": range(1000, 1700)}


@pytest.mark.parametrize("keeps_date", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_files_that_change_under_a_running_job_stop_it_and_a_new_job_goes_on(path, change, keeps_date):
    listed, date = [file_shard(path, rank, 2) for rank in range(2)], path.stat().st_mtime_ns
    first, state, _ = leg(lambda rank, _: listed[rank], 2, stop=20, batch_size=5)
    write_lines(path, numbered(CHANGES[change]))
    os.utime(path, ns=(0, date if keeps_date else date + 10**9))
    with pytest.raises(raysplit.RaysplitError, match="rows.jsonl has changed or gone since this job listed its files"):
        leg(lambda rank, _: listed[rank], 2, state, batch_size=5)
    assert sorted(first + leg(of(path), 3, state, batch_size=5)[0]) == sorted({*first, *CHANGES[change]})


def test_a_new_date_alone_does_not_stop_a_running_job(path):
    shard = file_shard(path)
    os.utime(path, ns=(0, 10**9))
    assert leg(lambda *_: shard, 1, batch_size=50)[0] == list(range(1000, 1600))


def test_large_files_are_told_apart_by_samples_and_dates(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "_COUNTED_BYTES", 0)
    rows = [{"id": each, "text": "x" * 500} for each in range(1000, 5000)]

    def signature(name, own, date):
        os.utime(path := write_lines(tmp_path / f"{name}.jsonl", own), (date, date))
        return file_shard(path).facts.signature

    first = signature("a", rows, 1000)
    assert first == signature("b", rows, 1000)
    assert first != signature("c", [*rows[:2000], *rows[:1999:-1]], 1000)
    assert first != signature("a", rows, 2000)  # the samples may miss an edit


JSON = st.recursive(
    st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def key_of(text):
    from raysplit.arrow import columns, objects

    return RowKeys().added_to(pa.table({columns.RECORD: objects.from_json([text])}))[columns.KEY][0].as_py()


@values.cycles(100)
@given(JSON, JSON)
def test_a_key_comes_from_a_rows_values_and_not_from_their_spelling(value, other):
    key = key_of(json.dumps({"b": value, "a": 1}))
    assert key == key_of(json.dumps({"a": 1.0, "b": value, "c": None}, ensure_ascii=False, separators=(",", ":")))
    assert value == other or key != key_of(json.dumps({"b": other, "a": 1}))


def noisy(count, share=1.0):
    """A source with a step that changes this share of its rows anew on each read."""
    reads = random.Random(0)

    def shard_of(rank, world):
        ids = range(rank, count, world)
        return [pa.table({"id": ids, "noise": [reads.random() * (each % 10 < 10 * share) for each in ids]})]

    return shard_of


@pytest.mark.parametrize(("count", "share"), [(80, 1), (80, 0.7), (60_000, 1)])
def test_a_random_step_stops_the_resume_before_its_first_batch(monkeypatch, count, share):
    monkeypatch.setattr(resumed, "MOST_HELD_BYTES", 1 << 16)
    shard_of = noisy(count, share)
    _, state, _ = leg(shard_of, 2, stop=8, batch_size=4)
    with pytest.raises(raysplit.RaysplitError, match="of the 64 rows that were trained before the resume.*id_column"):
        leg(shard_of, 2, state, stop=1, batch_size=4)


def test_with_ids_a_random_step_does_no_harm():
    first, state, _ = leg(shard_of := noisy(80), 2, stop=8, batch_size=4, id_column="id")
    assert sorted(first + leg(shard_of, 3, state, batch_size=4, id_column="id")[0]) == list(range(80))


@pytest.mark.parametrize("at", [5, 48])
@pytest.mark.parametrize(("multiple", "stop"), [(1, 11), (3, 9), (3, 11)])
def test_new_rows_are_trained_though_an_opaque_transform_had_read_to_the_end(path, multiple, stop, at):
    settings = {"transform": lambda rows: {"id": rows["id"]}, "batch_size": 4, "steps_multiple_of": multiple}
    ids = list(range(48))
    first, state, _ = leg(of(write_lines(path, numbered(ids))), 1, stop=stop, **settings)
    ids[at:at] = range(100, 140)
    assert sorted(first + leg(of(write_lines(path, numbered(ids))), 1, state, **settings)[0]) == sorted(ids)


def test_a_bad_line_counts_once_after_the_data_has_moved(path, tmp_path):
    write_lines(path, ['{"id": 50, "cut' if each == 50 else {"id": each} for each in range(600)])
    settings = {"batch_size": 10, "id_column": "id", "max_bad_rows": 1}
    first, state, _ = leg(of(path, block_rows=None), 1, stop=10, **settings)
    (tmp_path / "other").mkdir()
    rest, _, _ = leg(of(shutil.copy(path, tmp_path / "other"), block_rows=None), 1, state, **settings)
    assert first + rest == [each for each in range(600) if each != 50]


def test_a_line_with_a_place_excludes_that_copy_alone_until_the_row_has_moved(path):
    rows = [{"id": 7}] * 10 + [{"id": each} for each in range(10, 40)]
    third = leg(of(write_lines(path, rows)), 1, batch_size=4)[2][2]

    def copies(line):
        return leg(of(path), 2, batch_size=4, exclude=[line])[0].count(7)

    assert (copies(third), copies({"key": third["key"]})) == (9, 0)
    write_lines(path, rows[::-1])
    assert copies(third) == 0


def test_a_torch_loops_state_keeps_its_exclusions(path):
    first, state, _ = leg(of(path), 2, stop=3, batch_size=5, exclude=[{"place": f"{path}:500"}])
    assert sorted(first + leg(of(path), 1, state, batch_size=5)[0]) == [n for n in range(1000, 1600) if n != 1499]


OLD_ROWS = [{"input_ids": list(range(100 * (row % 30) + 1, 100 * (row % 30) + 4 + row % 30))} for row in range(90)]
OLD_SETTINGS = {"batch_size": 2, "packing": raysplit.Packing(16), "column": "input_ids"}


@pytest.mark.parametrize("version", [3, 4, 5])
def test_a_stored_state_of_a_file_resumes_twice_and_its_record_excludes_the_same_rows(path, version):
    sample = torch.load(SAMPLES / f"file_state_v{version}.pt")
    assert sample["state"]["version"] == version
    second, state, _ = leg(of(write_lines(path, OLD_ROWS)), 2, sample["state"], 4, **OLD_SETTINGS)
    seen = Counter(sample["yielded"] + second + leg(of(path), 1, state, **OLD_SETTINGS)[0])
    wanted = Counter(token for row in OLD_ROWS for token in row["input_ids"])
    assert +Counter({**seen, 0: 0}) == wanted

    line = sample["line"]
    gone = OLD_ROWS[int(line["place"].rpartition(" ")[2]) - 1]["input_ids"]
    assert wanted.keys() - set(leg(of(path), 1, exclude=[line], **OLD_SETTINGS)[0]) == set(gone)


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("id_column", [None, "id"])
def test_a_bad_line_that_has_moved_counts_once(path, id_column, copies):
    def written(first):
        lines = [f'{{"id": {number}}}' for number in range(first, 100)]
        for _ in range(copies):
            lines.insert(5 - first, '{"id": broken')
        path.write_text("\n".join(lines))
        return of(path)

    settings = {"batch_size": 5, "max_bad_rows": copies, "id_column": id_column}
    first, state, _ = leg(written(1), 2, stop=2, **settings)
    second, state, _ = leg(written(0), 2, state, 2, **settings)
    assert sorted(first + second + leg(written(-3), 1, state, **settings)[0]) == list(range(-3, 100))


def test_the_files_signature_is_that_of_release_0_2_0_in_a_later_one(path, monkeypatch):
    monkeypatch.setattr(raysplit, "__version__", "9.0.0")
    assert file_shard(write_lines(path, OLD_ROWS)).facts.signature == "bac929721e949429 None"
