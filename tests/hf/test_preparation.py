"""Maps on loader workers, and the ledger's older parts beside the checkpoint's state."""

import os
import threading
from dataclasses import replace

import pytest
import pyzstd
import torch

import raysplit
from raysplit.record.folder import left_out_rows
from raysplit.stream.resume import ledger_parts
from tests.helpers import tiny
from tests.helpers.records import line_numbers, write_lines
from tests.record.test_trainers import CALLS, TEXTS, train

pytestmark = pytest.mark.slow


@pytest.fixture
def path(tmp_path):
    return write_lines(tmp_path / "rows.jsonl", [{"text": text} for text in [*TEXTS[:20], "fail", *TEXTS[20:]]])


@pytest.mark.parametrize("call", CALLS)
def test_workers_change_neither_the_run_nor_its_bad_rows(kit, path, tmp_path, call):
    def noting(row):
        (tmp_path / f"process-{os.getpid()}").touch()
        return row

    def run(workers):
        settings = {"dataloader_num_workers": workers, "num_train_epochs": 2, "skip_rules": {"max_bad_rows": 1}}
        weights, _ = train(kit, path, prepare=lambda data: CALLS[call](data.map(noting)), **settings)
        return weights, raysplit.trained_rows(kit.output), left_out_rows(kit.output)

    (weights, *lines), (wanted, *wanted_lines) = run(3), run(0)
    assert tiny.distance(weights, wanted) == 0 and lines == wanted_lines and line_numbers(lines[1]) == [21, 21]
    assert len(list(tmp_path.glob("process-*"))) >= 3  # this one peeks at the first row


def test_an_error_on_a_worker_names_its_row_and_keeps_its_traceback(kit, path):
    with pytest.raises(ValueError, match=r"(?s)line 21: ValueError: no shouting.*in shout"):
        train(kit, path, prepare=CALLS["map"], dataloader_num_workers=2)


def test_a_worker_that_dies_ends_the_run(kit, path):
    with pytest.raises(RuntimeError, match="One of dataloader_num_workers' processes has died"):
        train(
            kit,
            path,
            prepare=lambda data: data.map(lambda row: row["text"] == "fail" and os._exit(1) or row),
            dataloader_num_workers=2,
        )


def test_rows_that_cannot_be_sent_are_mapped_here(kit, path, caplog):
    train(kit, path, prepare=lambda data: data.map(lambda row: {"lock": threading.Lock()}), dataloader_num_workers=2)
    assert len(raysplit.trained_rows(kit.output)) == 41 and "so they are mapped in this one" in caplog.text


def shelving(kit, path, resume=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ledger_parts, "PART_BYTES", 90)
        patch.setattr(ledger_parts, "_SENT_BYTES", 40)
        return train(replace(kit, settings={"save_strategy": "steps", "save_steps": 1}), path, resume)[0]


@pytest.mark.cluster
def test_a_save_writes_only_the_new_part_of_the_ledger_and_a_resume_needs_all_only_if_files_changed(
    kept_ranks, kit, path
):
    whole = kept_ranks(shelving, kit, path, world=3)[0]
    early, late = (list((kit.output / f"checkpoint-{step}" / ledger_parts.FOLDER).iterdir()) for step in (2, 5))
    assert [len(pyzstd.decompress(each.read_bytes())) for each in late] == [96, 96] and early[0].stat().st_ino in [
        each.stat().st_ino for each in late
    ]
    stored = torch.load(kit.output / "checkpoint-5/raysplit_state.pt")["stream"]
    assert dict(dict(stored["sources"])[""]["records"])[0]["keys"] == {"bytes": 48}
    assert tiny.distance(kept_ranks(shelving, kit, path, str(kit.output / "checkpoint-3"), world=3)[0], whole) < 1e-6

    write_lines(path, path.read_text().splitlines()[::-1])
    kept_ranks(shelving, kit, path, str(kit.output / "checkpoint-5"), world=3)
    keys = raysplit.trained_rows(kit.output)["key"]
    assert len(keys) == len(keys.unique()) == 41
    late[0].write_bytes(b"")
    with pytest.raises(ValueError, match="is truncated or damaged"):
        shelving(kit, path, str(kit.output / "checkpoint-5"))
