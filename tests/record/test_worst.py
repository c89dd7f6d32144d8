"""Which rows count as the worst, and `raysplit rows` on a record of many parts."""

import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from raysplit.cli.main import main
from raysplit.record import folder
from raysplit.record.parts import PartFolder
from tests.helpers.records import write_lines


def write_record(path, updates, losses, **more):
    count = len(updates)
    given = {"update": updates, "rank": np.zeros(count, int), "id": np.arange(count), "row_loss": losses, **more}
    schema = folder.TRAINED_LINES
    lines = pa.table({name: given.get(name, [None] * count) for name in schema.names}).cast(schema)
    folder.PartWriter(PartFolder(path, folder.FOLDER)).add(lines)


def rows(capsys, *words):
    capsys.readouterr()
    assert main(["rows", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("part_lines", [5, 37, 1000])
@pytest.mark.parametrize("planted", [(70, 180), (3, 399), (120, 300)])
def test_noise_is_found_while_the_loss_is_still_falling(tmp_path, capsys, monkeypatch, planted, part_lines):
    monkeypatch.setattr(folder, "_PART_LINES", part_lines)
    updates = np.arange(400) // 8 + 1
    losses = 1 + 7 * np.exp(-updates / 10) + np.random.default_rng(0).normal(0, 0.15, 400)
    losses[list(planted)] += 1.5
    write_record(tmp_path, updates, losses.astype(np.float32))
    assert sorted(line["id"] for line in rows(capsys, tmp_path, "--worst", 2)) == list(planted)
    assert [line["id"] for line in rows(capsys, tmp_path, "--update", "2,50")] == [*range(8, 16), *range(392, 400)]


def test_a_batch_that_lies_in_two_parts_is_ranked_and_shown_whole(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(folder, "_PART_LINES", 10)
    batches = np.arange(400) // 4
    write_record(tmp_path, batches // 2 + 1, [None] * 400, rank=batches % 2, loss=np.where(batches == 7, 3.0, 1.0))
    assert [line["id"] for line in rows(capsys, tmp_path, "--worst", 1)] == [28, 29, 30, 31]


def test_a_row_that_was_recorded_by_its_byte_is_found_by_its_line(tmp_path, capsys):
    path = write_lines(tmp_path / "a.jsonl", [{"text": "x" * n} for n in range(30)])
    starts = np.cumsum([0, *map(len, path.read_bytes().splitlines(True))])[:-1]
    write_record(tmp_path, np.arange(30) + 1, [1.0] * 30, place=[f"{path}, byte {start}" for start in starts])
    for line in (1, 13, 30):  # line 2 starts at byte 13
        (found,) = rows(capsys, tmp_path, "--find", f"a.jsonl:{line}")
        assert (found["update"], found["place"], found["text"]) == (line, f"{path}, line {line}", "x" * (line - 1))


@pytest.mark.slow
def test_a_large_record_is_never_in_memory_whole(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(folder, "_PART_LINES", 10_000)
    count = 1_000_000
    losses = np.random.default_rng(0).random(count, np.float32)
    losses[654_321] = 9
    write_record(tmp_path, np.arange(count) // 512 + 1, losses)
    read = folder.Lines._read
    held = []
    monkeypatch.setattr(folder.Lines, "_read", lambda *given: held.append(pa.total_allocated_bytes()) or read(*given))
    tracemalloc.start()
    (worst,) = rows(capsys, tmp_path, "--worst", 1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert worst["id"] == 654_321 and max(held) - held[0] + peak < 8 * count
