"""What a save uploads as the record and the ledger grow, and resumes from such checkpoints, moved or not."""

import shutil
from functools import partial

import pyarrow.fs
import pytest
import ray.train
from ray.train import CheckpointConfig

import raysplit
from raysplit.cluster import storage
from raysplit.record import folder as records
from raysplit.record import parts
from raysplit.stream.resume import ledger_parts
from tests.helpers.jobs import logged, run_cases
from tests.helpers.records import file_shard, write_lines
from tests.helpers.store import store  # noqa: F401
from tests.helpers.tagged import tagged_rows, train_tagged

pytestmark = pytest.mark.ray

ROWS, BATCH, STOP = 1000, 20, 20


def train(path, output, resume=None, stop=None, **settings):
    """Returns this rank's rows by update, the files that it uploaded, the parts that it read, and what was logged."""
    context = ray.train.get_context()
    shard = file_shard(path, context.get_world_rank(), context.get_world_size(), seed=0, block_rows=10)
    uploaded, read = [], []
    copy, fetch = storage.copy_files, parts.StoredPart.read

    def copying(folder, names, *arguments):
        uploaded.extend(names)
        copy(folder, names, *arguments)

    with pytest.MonkeyPatch.context() as patch, logged() as said:
        patch.setattr(records, "_PART_LINES", 50)
        patch.setattr(ledger_parts, "PART_BYTES", 400)
        patch.setattr(storage, "copy_files", copying)
        patch.setattr(parts.StoredPart, "read", lambda part: read.append(part.path) or fetch(part))
        data = raysplit.as_dataset(shard)
        try:
            tags = train_tagged(data, output, resume or False, stop, per_device_train_batch_size=BATCH, **settings).tags
        except ValueError as error:
            return str(error)
    return {"tags": tags, "uploaded": uploaded, "read": read, "said": said}


def rows_of(by_rank, after=0):
    return {n: sorted(sum((each["tags"][n] for each in by_rank), [])) for n in by_rank[0]["tags"] if n > after}


def test_each_part_is_uploaded_once_and_is_read_only_if_the_files_have_changed(cluster, store, tmp_path):
    path = write_lines(tmp_path / "rows.jsonl", tagged_rows(range(ROWS)))
    edited = write_lines(tmp_path / "edited.jsonl", tagged_rows(range(ROWS))[::-1])
    saving = {"save_strategy": "steps", "save_steps": 4}

    def job(name, cases):
        (tmp_path / name).mkdir()
        where = {"storage_path": "bucket/runs", "storage_filesystem": store.filesystem, "name": name}
        return run_cases(cases, tmp_path / name, 2, checkpoint_config=CheckpointConfig(1), seconds=300, **where)

    cases = {
        "whole": partial(train, path, tmp_path / "whole"),
        "first": partial(train, path, tmp_path / "out", stop=STOP, **saving),
    }
    results = job("first", cases)
    whole, first = results["whole"], results["first"]
    uploaded = [name for each in first for name in each["uploaded"]]
    apart = [name for name in uploaded if name.startswith(storage.PARTS)]
    inside = [name for name in uploaded if name not in apart and name.endswith((".parquet", ".zst"))]
    assert len(apart) == len(set(apart)) == 15 + 5 and len(inside) == 5
    assert len(raysplit.trained_rows(store.uri("runs/first"))) == 2 * BATCH * STOP

    # One copy of the checkpoint keeps the way to the parts. Another has lost it, as if the store were gone.
    _, uri = storage.latest_stored(store.uri("runs/first"))
    copy, cut_off = tmp_path / "elsewhere/copy", tmp_path / "elsewhere/cut off"
    for entry in store.filesystem.get_file_info(pyarrow.fs.FileSelector(storage.resolve(uri)[1], recursive=True)):
        if entry.is_file:
            (target := copy / entry.path.partition("/checkpoint/")[2]).parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(store.filesystem.open_input_file(entry.path).read())
    shutil.copytree(copy, cut_off)
    for index in cut_off.rglob(parts.INDEX):
        index.write_text(index.read_text().replace("runs/first", "runs/deleted"))

    cases = {
        "copy": partial(train, path, tmp_path / "a", copy, **saving),
        "changed": partial(train, edited, tmp_path / "b", store.uri("runs/first")),
        "cut off": partial(train, path, tmp_path / "c", cut_off),
        "cut off and changed": partial(train, edited, tmp_path / "d", cut_off),
    }
    results = job("second", cases)
    for name in ("copy", "cut off"):
        assert rows_of(results[name]) == rows_of(whole, after=STOP) and not results[name][0]["read"]
        assert any("will not know those updates" in each for each in results[name][0]["said"]) == (name == "cut off")
    assert sum(name.startswith(storage.PARTS) for name in results["copy"][0]["uploaded"]) < 8
    assert len(raysplit.trained_rows(store.uri("runs/second"))["key"].unique()) == ROWS
    assert sorted(sum([*rows_of(first).values(), *rows_of(results["changed"]).values()], [])) == list(range(ROWS))
    assert len(results["changed"][0]["read"]) == 5
    assert all("_raysplit_ledger/" in each and "is missing" in each for each in results["cut off and changed"])
