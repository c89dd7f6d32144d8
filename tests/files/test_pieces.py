"""Reading files in pieces, in their order and shuffled. These run the read tasks here, with no Ray."""

import gzip
import json
import pickle

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import raysplit
from raysplit.files.delimited import Dialect
from raysplit.files.estimate import RowCurve
from raysplit.files.find import find_files
from raysplit.files.pieces import FileSet
from tests.helpers.collating import collated
from tests.helpers.shuffles import TOPICS, check_shuffled, sorted_by_topic


def opened(*paths, **arguments):
    return FileSet(find_files(list(map(str, paths))), Dialect(), **arguments)


def column(files, name="n", epoch=0, **arguments):
    batches = raysplit.iter_torch_batches(list(files.tables(epoch)), batch_size=4096, **arguments)
    return [
        value for batch in batches for value in (batch[name] if isinstance(batch[name], list) else batch[name].tolist())
    ]


@settings(max_examples=25)
@given(
    texts=st.lists(st.text("a多\u2028 ", max_size=30), min_size=1, max_size=40),
    ending=st.sampled_from(["\n", "\r\n", "\n\n"]),
    piece=st.integers(2, 90),
    last=st.booleans(),
)
def test_every_line_belongs_to_one_piece_wherever_the_cuts_fall(tmp_path_factory, texts, ending, piece, last):
    path = tmp_path_factory.mktemp("lines") / "a.jsonl"
    lines = [json.dumps({"n": n, "text": text}, ensure_ascii=False) for n, text in enumerate(texts)]
    path.write_bytes(("\ufeff" + ending.join(lines) + ending * last).encode())
    files = opened(path, seed=0, window=piece * 512)
    assert sorted(zip(column(files), column(files, "text"), strict=True)) == list(enumerate(texts))


def test_a_fault_deep_in_a_file_that_is_read_in_pieces_is_named_by_its_line(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"n": 1}\n' * 700 + '{"n": }\n' + '{"n": 1}\n' * 9)
    with pytest.raises(ValueError, match="a.jsonl, line 701 is not valid JSON"):
        column(opened(tmp_path / "a.jsonl", seed=0, window=100_000))


def test_a_json_array_is_read_an_item_at_a_time(tmp_path):
    rows = [{"n": n, "text": '\\"]}, ' * (n % 900)} for n in range(2000)]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    assert (tmp_path / "a.json").stat().st_size > 5 << 20
    assert column(opened(tmp_path / "a.json"), "text") == [row["text"] for row in rows]


CALLS = [{"id": 0, "call": {"a": 2}, "score": 1}, {"id": 1, "call": {"a": 2.5, "b": None}, "score": 0.5, "extra": [1]}]


def test_rows_come_back_exactly_as_the_file_has_them(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in CALLS))
    files = opened(tmp_path / "a.jsonl")
    assert repr(collated(raysplit.as_dataset(list(files.tables()), id_column="id"), tmp_path)) == repr(CALLS)
    assert repr(column(files, "call", id_column="id")) == repr([row["call"] for row in CALLS])
    assert column(files, "score", transform=lambda rows: {"score": rows["score"] * 2}) == [2, 1]


@pytest.mark.parametrize("beside", [None, "other.parquet", "other.jsonl"])
def test_parquet_with_json_columns_reads_as_datasets_reads_it(tmp_path, beside):
    features = datasets.Features(call=datasets.Json(), calls=datasets.List(datasets.Json()))
    rows = datasets.Dataset.from_list([{"call": row["call"], "calls": [row["call"]]} for row in CALLS], features)
    rows.to_parquet(tmp_path / "a.parquet")
    other = {"call": {"c": 1}, "calls": [{"d": "x"}]}
    pq.write_table(pa.Table.from_pylist([other]), tmp_path / "other.parquet")
    (tmp_path / "other.jsonl").write_text(json.dumps(other))
    files = opened(*(tmp_path / name for name in ("a.parquet", beside) if name))
    expected = [*rows, other][: 3 if beside else 2]
    assert repr(collated(raysplit.as_dataset(list(files.tables())), tmp_path)) == repr(expected)
    assert repr(column(files, "calls")) == repr([row["calls"] for row in expected])


def test_a_file_of_pickles_is_refused(tmp_path):
    from ray.data._internal.object_extensions.arrow import ArrowPythonObjectType

    pickles = pa.ExtensionArray.from_storage(ArrowPythonObjectType(), pa.array([pickle.dumps(1)], pa.large_binary()))
    pq.write_table(pa.table({"x": pickles}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="holds pickles in column 'x'"):
        opened(tmp_path / "a.parquet")


@pytest.fixture(scope="module")
def topics(tmp_path_factory):
    return sorted_by_topic(tmp_path_factory.mktemp("topics") / "rows.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize("windows", [1, 10])
def test_a_sorted_file_is_shuffled_well_also_at_ten_times_the_window(topics, windows):
    files = opened(topics, seed=1, window=topics.stat().st_size // windows + 1)
    assert len(files.tasks(0)) == windows
    check_shuffled(column(files))


def test_a_seed_repeats_and_epochs_differ(tmp_path):
    pq.write_table(pa.table({"n": range(5000)}), tmp_path / "a.parquet", row_group_size=50)
    first, again, later, other = (
        column(opened(tmp_path / "a.parquet", seed=seed, window=8000), epoch=epoch)
        for seed, epoch in ((1, 0), (1, 0), (1, 1), (2, 0))
    )
    assert first == again and len({tuple(first[:99]), tuple(later[:99]), tuple(other[:99])}) == 3
    assert sorted(first) == sorted(later) == list(range(5000))


@pytest.mark.slow
def test_compressed_files_larger_than_the_window_are_read_side_by_side(tmp_path):
    for topic in range(TOPICS):
        rows = (json.dumps({"n": topic, "text": f"{n:0200}"}) + "\n" for n in range(12_000))
        (tmp_path / f"{topic}.jsonl.gz").write_bytes(gzip.compress("".join(rows).encode(), 1))
    order = column(opened(tmp_path, seed=0, window=2 << 20))
    assert np.bincount(order).tolist() == [12_000] * TOPICS and np.bincount(order[:1000], minlength=TOPICS).min() > 150


@pytest.mark.slow
def test_one_large_file_is_read_by_many_tasks_and_its_rows_are_estimated(tmp_path):
    text = pa.array([f"{n:01000}" for n in range(40_000)])
    pq.write_table(pa.table({"text": text}), tmp_path / "a.parquet", row_group_size=2000)
    (tmp_path / "a.txt").write_text("\n".join(text.to_pylist()))
    for name, is_counted in (("a.parquet", True), ("a.txt", False)):
        files = opened(tmp_path / name)
        assert (len(files.tasks(0)), files.is_counted, files.rows) == (3, is_counted, pytest.approx(40_000, rel=0.01))
        assert column(files, "text") == text.to_pylist()


@given(st.lists(st.integers(0, 50), min_size=1, max_size=9), st.integers(-5, 500))
def test_the_rows_before_an_offset_are_read_off_the_whole_curve(sizes, offset):
    offsets = np.cumsum([0, *sizes]).tolist()
    rows = [3 * number for number in range(len(offsets))]
    assert RowCurve(offsets, rows).before(offset) == np.interp(offset, offsets, rows)
