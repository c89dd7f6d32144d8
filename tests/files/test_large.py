"""Files that are larger than a window, or than they look: their shuffle, their rows' number, and their limits."""

import csv
import gzip
import io
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raysplit
from raysplit.arrow.canonical import canonical
from raysplit.arrow.columns import AT
from raysplit.files import delimited, estimate, parquet, pieces
from raysplit.files.delimited import Dialect
from raysplit.files.features import Decoder
from raysplit.files.find import find_files
from raysplit.files.pieces import FileSet
from tests.helpers.records import write_lines

WINDOW = 1 << 17
ROWS = [
    {"n": f"{n:05}", "text": "".join(random.Random(n).choices(["é", '"', ",", "\n", "\r\n", " ", "word "], k=30))}
    for n in range(12_000)
]


def as_csv(path):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        file.write("A title\r\n\r\n")
        csv.writer(file).writerows([("n", "text"), *(row.values() for row in ROWS)])


def with_plain_quotes(path):
    path.write_text("n, text\n" + "".join(f'{n}, a 5" nail\n{n}, "two\n{n}, lines"\n' for n in range(20_000)))


WRITERS = {
    "a.csv": as_csv,
    "b.csv": with_plain_quotes,
    "a.json": lambda path: path.write_text(json.dumps(ROWS, ensure_ascii=False)),
    "b.json": lambda path: path.write_text(json.dumps({"data": ROWS}, indent=1), "utf-8-sig", newline="\r\n"),
    "a.parquet": lambda path: pq.write_table(pa.Table.from_pylist(ROWS), path),
}


def numbered_rows(files):
    tables = list(map(canonical, files.tables()))
    return [pair for table in tables for pair in zip(table[AT].to_pylist(), Decoder().rows(table), strict=True)]


@pytest.mark.parametrize("name", WRITERS)
def test_a_sorted_file_of_many_windows_is_shuffled_throughout_with_its_rows_unchanged(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    assert path.stat().st_size > 2 * WINDOW
    in_order = numbered_rows(FileSet(find_files([str(path)]), Dialect()))
    shuffled = numbered_rows(FileSet(find_files([str(path)]), Dialect(), 0, WINDOW))
    assert name == "b.csv" or [row for _, row in in_order] == ROWS
    assert sorted(shuffled, key=lambda pair: pair[0]) == in_order
    assert abs(np.corrcoef([number for number, _ in shuffled], range(len(shuffled)))[0, 1]) < 0.1


@pytest.fixture
def small_samples(monkeypatch):
    monkeypatch.setattr(estimate, "SAMPLE_CHARACTERS", 1 << 14)
    monkeypatch.setattr(estimate, "_LEAST_CHARACTERS", 1 << 14)


@pytest.mark.parametrize("counts_lines", [True, False])
@pytest.mark.parametrize("in_one_file", [True, False])
def test_rows_of_unlike_sizes_are_estimated_closely(tmp_path, small_samples, monkeypatch, in_one_file, counts_lines):
    monkeypatch.setattr(pieces, "_COUNTED_BYTES", counts_lines << 30)
    books, chats = [{"text": "x" * 20_000}] * 200, [{"text": "y" * 90}] * 20_000
    for name, rows in {"a": books + chats}.items() if in_one_file else {"a": books, "b": chats}.items():
        write_lines(tmp_path / f"{name}.jsonl", rows)
    files = FileSet(find_files([str(tmp_path)]), Dialect())
    assert not files.is_counted and files.rows == pytest.approx(20_200, rel=0.1)


@pytest.mark.parametrize("seed", [None, 0])
def test_a_wrong_estimate_is_corrected_by_the_bytes_that_are_read(tmp_path, small_samples, seed):
    rng = random.Random(0)
    rows = [{"text": rng.randbytes(2000 if n < 30 else 20).hex()} for n in range(60_000)]
    with gzip.open(path := tmp_path / "a.jsonl.gz", "wt") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    files = FileSet(find_files([str(path)]), Dialect(), seed)
    stream = raysplit.iter_torch_batches(files.shard(), batch_size=1000)
    totals = [1000 * (stream.step.index + 1) + stream._stream.forecast([files.rows], 0)[0] for _ in stream]
    assert files.rows < 6000 and totals[20:] == pytest.approx([60_000] * 40, rel=0.15)


def test_parquet_with_one_repeated_text_comes_in_small_tables_and_blocks(tmp_path):
    text = pa.DictionaryArray.from_arrays(np.zeros(100, np.int32), ["x" * 1_000_000])
    pq.write_table(pa.table({"text": text}), path := tmp_path / "a.parquet", store_schema=False)
    files = FileSet(find_files([str(path)]), Dialect())
    sizes = [table.nbytes for table in files.tables()]
    assert sum(sizes) > 100e6 and max(sizes) < 10e6 and files.block_rows < 20


def test_blocks_are_sized_for_the_longest_run_of_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "_MOST_BLOCK_BYTES", 1 << 20)
    monkeypatch.setattr(estimate, "SAMPLE_CHARACTERS", 1 << 14)
    write_lines(path := tmp_path / "a.jsonl", [{"text": "x"}] * 50_000 + [{"text": "x" * 100_000}] * 40)
    assert max(block.nbytes for block in FileSet(find_files([str(path)]), Dialect()).shard()) < 2 << 20


def read(path):
    return list(FileSet(find_files([str(path)]), Dialect()).tables())


def test_the_limits_on_a_row_hold_for_parquet_and_for_cells_of_many_lines(tmp_path, monkeypatch):
    for module in (parquet, delimited):
        monkeypatch.setattr(module, "MAX_ROW_SIZE", 1000)
    pq.write_table(pa.table({"chat": [[{"content": "x" * size}] * 2 for size in (400, 600)]}), tmp_path / "a.parquet")
    with pytest.raises(raysplit.RaysplitError, match="a.parquet, row 2 is over the limit"):
        read(tmp_path / "a.parquet")

    csv.writer(text := io.StringIO()).writerows([("text", "b"), ("short", "row"), ("line\n" * 150,) * 2])
    (tmp_path / "a.csv").write_text(text.getvalue())
    with pytest.raises(raysplit.RaysplitError, match="a.csv, line 3 is over the limit"):
        read(tmp_path / "a.csv")

    for name, size in {"by_its_footer": 3000, "among_others": 1500}.items():
        pq.write_table(pa.table({"ids": [[1], [1] * size]}), tmp_path / f"{name}.parquet")
    with pytest.raises(raysplit.RaysplitError, match="one of the rows 1 to 2, is over the limit"):
        FileSet(find_files([str(tmp_path / "by_its_footer.parquet")]), Dialect())
    with pytest.raises(raysplit.RaysplitError, match="row 2 is over the limit"):
        read(tmp_path / "among_others.parquet")

    nested = 1
    for _ in range(33):
        nested = {"a": nested}
    pq.write_table(pa.table({"deep": [nested]}), tmp_path / "b.parquet")
    with pytest.raises(raysplit.RaysplitError, match="'deep' of .* nested more than 32"):
        read(tmp_path / "b.parquet")


def test_a_wide_table_is_read_and_rows_with_keys_of_their_own_meet_a_limit(tmp_path):
    def first_batch(path):
        return next(iter(raysplit.iter_torch_batches(FileSet(find_files([str(path)]), Dialect()).shard())))

    write_lines(path := tmp_path / "wide.csv", [",".join(map(str, range(2000)))] * 3)
    assert first_batch(path)["1999"] == ["1999"] * 2
    with pytest.raises(raysplit.RaysplitError, match="the limit is 256 more than any one row has"):
        first_batch(write_lines(tmp_path / "a.jsonl", [{f"k{n}": 1} for n in range(1000)]))
