"""A resume that starts in the middle of its files, against the unbroken run."""

import os
import shutil
from collections import Counter

import pytest

import raysplit
from raysplit.files import pieces
from raysplit.hf.data.recipe import Call, Recipe
from raysplit.hf.data.replay import RecipeTransform
from raysplit.stream.resume import resumed, trained
from raysplit.stream.source import passes
from tests.helpers import threads
from tests.helpers.records import file_shard, write_lines
from tests.helpers.streams import make_stream

ROWS = [{"input_ids": [1 + n % 700] * (1 + n % 7)} for n in range(2100)]  # each row comes three times
KINDS = {
    "plain": {},
    "shuffled": {"local_shuffle_buffer_size": 50, "local_shuffle_seed": 1},
    "packed": {"packing": raysplit.Packing(max_length=16)},
    "grouped": {"balance": "window"},
    "transformed": {"transform": lambda rows: {"input_ids": rows["input_ids"][::2]}},
}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "_PIECES_IN_A_WINDOW", 8)
    return write_lines(tmp_path / "rows.jsonl", ROWS)


@pytest.fixture
def reads(monkeypatch):
    """The pieces of files that are read, and the ledgers that are opened."""
    counts, read, open_ledger = Counter(), pieces.PieceReader.tables, resumed.open_ledger

    def reading(reader, piece):
        counts["pieces"] += 1
        return read(reader, piece)

    def opening(id_column, record=b""):
        counts["ledgers"] += bool(len(record))
        return open_ledger(id_column, record)

    monkeypatch.setattr(pieces.PieceReader, "tables", reading)
    monkeypatch.setattr(resumed, "open_ledger", opening)
    return counts


def leg(make_shard, world, state=None, stop=None, **settings):
    """Each step's rows over all ranks; the state; and the rows that were skipped."""

    def body(stream):
        if state:
            stream.load_state_dict(state)
        steps = []
        for batch in stream:
            steps.append([] if stream.step.is_filler else [each.tolist() for each in batch["input_ids"]])
            if len(steps) == stop:
                break
        return steps, stream.state_dict(), stream.stats.skipped

    shards = [make_shard(rank, world) for rank in range(world)]
    steps, states, skipped = zip(*threads.run(shards, body, batch_size=6 // world, **settings), strict=True)
    return [sorted(sum(step, [])) for step in zip(*steps, strict=True)], states[0], sum(skipped)


def of(path):
    return lambda rank, world: file_shard(path, rank, world, seed=0, block_rows=16, window=8192)


@pytest.mark.parametrize("kind", KINDS)
def test_two_resumes_read_only_what_is_left_and_train_as_the_unbroken_run(path, reads, kind):
    whole, _, _ = leg(of(path), 1, **KINDS[kind])
    all_pieces, stops = reads["pieces"], (len(whole) // 2, len(whole) * 4 // 10)
    first, state, _ = leg(of(path), 2, stop=stops[0], **KINDS[kind])
    second, state, _ = leg(of(path), 3, state, stop=stops[1], **KINDS[kind])
    reads.clear()
    third, _, skipped = leg(of(path), 1, state, **KINDS[kind])
    assert first + second + third == whole and reads["ledgers"] == 0
    assert reads["pieces"] < all_pieces * (0.3 if kind in ("plain", "shuffled", "transformed") else 1)
    assert kind != "plain" or skipped == 6 * sum(stops)


def test_a_file_that_has_changed_is_read_whole_and_the_user_hears_how_far_that_has_got(
    path, reads, monkeypatch, caplog
):
    monkeypatch.setattr(resumed, "PROGRESS_INTERVAL_S", 0)
    first, state, _ = leg(of(path), 2, stop=100)
    second, state, _ = leg(of(path), 2, state, stop=100)
    write_lines(path, rows := [{"input_ids": [999]}, *ROWS[::-1]])
    rest, _, _ = leg(of(path), 3, state)
    assert sorted(sum(first + second + rest, [])) == sorted(each["input_ids"] for each in rows) and reads["ledgers"]
    assert "since its files or steps have changed: past " in caplog.text and "of the 1,200 trained rows" in caplog.text


def test_unchanged_files_that_were_copied_elsewhere_seek_too(path, tmp_path, reads):
    whole, _, _ = leg(of(path), 1)
    all_pieces = reads["pieces"]
    first, state, _ = leg(of(path), 2, stop=320)
    (tmp_path / "other").mkdir()
    reads.clear()
    assert first + leg(of(shutil.copy(path, tmp_path / "other")), 1, state)[0] == whole
    assert reads["pieces"] < all_pieces * 0.3 and not reads["ledgers"]


def test_a_change_that_keeps_the_size_and_the_date_loses_nothing(path):
    first, state, _ = leg(of(path), 2, stop=200)
    before = path.stat()
    os.utime(write_lines(path, sorted(ROWS, key=lambda row: len(row["input_ids"]))), ns=(0, before.st_mtime_ns))
    assert sorted(sum(first + leg(of(path), 2, state)[0], [])) == sorted(each["input_ids"] for each in ROWS)


def test_each_source_of_a_mix_skips_its_own_part(path, tmp_path, reads, monkeypatch):
    for module in (trained, passes):
        monkeypatch.setattr(module, "SMALL_BYTES", 1 << 16)
    paths = {
        "a": path,
        "b": write_lines(tmp_path / "b.jsonl", ROWS[:1200]),
        "c": write_lines(tmp_path / "c.jsonl", ROWS[:9]),
    }

    def mixed(rank, world):
        return raysplit.mix(
            {name: of(each)(rank, world) for name, each in paths.items()}, weights={"a": 3, "b": 3, "c": 1}, stop="all"
        )

    whole, _, _ = leg(mixed, 1)
    all_pieces = reads["pieces"]
    first, state, _ = leg(mixed, 2, stop=len(whole) * 9 // 10)
    reads.clear()
    assert first + leg(mixed, 3, state)[0] == whole and reads["pieces"] < all_pieces / 2


def test_a_filter_that_has_narrowed_repeats_nothing(path):
    def legs(state, stop, least):
        recipe = Recipe(calls=(Call.of("filter", function=lambda row: len(row["input_ids"]) >= least),))
        transform = RecipeTransform(recipe, None)
        stream = make_stream(of(path)(0, 1), batch_size=2, packing=raysplit.Packing(16), transform=transform)
        if state:
            stream.load_state_dict(state)
        steps = zip(range(stop), stream, strict=False)
        return [key for _ in steps for key in stream.step.rows["key"].to_pylist()], stream.state_dict()

    first, state = legs(None, 150, 1)
    rest, _ = legs(state, 10_000, 4)
    counts, long_rows = Counter(first + rest), set(legs(None, 10_000, 4)[0])
    assert max(counts.values()) == 3 and {counts[key] for key in long_rows} == {3}


def test_a_resume_between_two_passes_of_a_source_misses_nothing(path, tmp_path, monkeypatch, caplog):
    for module in (trained, passes):
        monkeypatch.setattr(module, "SMALL_BYTES", 0)
    paths = {"a": write_lines(tmp_path / "a.jsonl", ROWS[:300]), "b": write_lines(tmp_path / "b.jsonl", ROWS[:70])}

    def mixed(rank, world):
        return raysplit.mix(
            {name: of(each)(rank, world) for name, each in paths.items()}, weights={"a": 1, "b": 1}, stop="all"
        )

    whole, state, steps = leg(mixed, 1, **KINDS["packed"])[0], None, []
    while len(steps) < len(whole):
        more, state, _ = leg(mixed, 2, state, stop=7, **KINDS["packed"])
        steps += more
    assert steps == whole and not caplog.text
