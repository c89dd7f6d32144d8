"""Checkpoints in shared storage, and their way there."""

import json
import shutil
import subprocess
import time

import pytest

from raysplit import RaysplitError
from raysplit.cluster import manifest, reporting, storage
from tests.helpers.threads import each, new_comms


def test_a_checkpoint_counts_only_once_it_is_whole_and_only_for_its_own_run(tmp_path):
    for step, size, run in ((1, 5, "a"), (2, 5, "a"), (3, 4, "a"), (4, 5, "b")):
        (folder := tmp_path / f"run/{step}").mkdir(parents=True)
        (folder / "weights").write_bytes(bytes(size))
        (folder / manifest.NAME).write_text(json.dumps({"step": step, "output_dir": run, "files": {"weights": 5}}))
    assert storage.latest_stored(tmp_path.as_uri(), "a")[1] == (tmp_path / "run/2").as_uri()
    assert storage.latest_stored(tmp_path.as_uri())[0].step == 4
    assert storage.latest_stored(f"{tmp_path.as_uri()}/no") is None


def test_a_uri_keeps_its_options_at_its_end():
    assert storage.join("s3://bucket/out/?region=x", "ray") == "s3://bucket/out/ray?region=x"


def test_files_in_flight_outlive_the_rotation_of_their_checkpoint(tmp_path):
    (folder := tmp_path / "checkpoint-1").mkdir()
    (folder / "weights").write_text("abc")
    staged = reporting.staged(folder, ["weights"], {})
    shutil.rmtree(folder)
    assert (staged / reporting.FOLDER / "weights").read_text() == "abc"


@pytest.mark.slow
@pytest.mark.parametrize(("moving", "by"), [(True, "a thread"), (False, "a thread"), (True, "a child"), (False, "me")])
def test_a_transfer_may_outlast_the_timeout_only_while_bytes_move(tmp_path, moving, by):
    def download():
        if by == "a child":
            subprocess.run(["sh", "-c", "for n in $(seq 10); do head -c 2M /dev/zero >/dev/null; sleep 0.25; done"])
        for _ in range(0 if by == "a child" else 10):
            (tmp_path / "part").write_bytes(bytes(2 << 20) if moving else b"")
            time.sleep(0.25)
        return "whole"

    def rank_main(comm):
        if by == "a thread":
            return comm.at("fetching", 1.2).transfer(download if comm.rank else str)
        with comm.at("fetching", 1.2).working():
            return download() if comm.rank else ""

    results = each(rank_main, new_comms(2))
    if moving:
        assert results == ["", "whole"]
    else:
        assert all(isinstance(error, RaysplitError) and "rank 1 moved no data" in str(error) for error in results)
