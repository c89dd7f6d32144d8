"""An S3 server on loopback that answers 503 for a while, or for good."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pyarrow.fs
import pytest

from raysplit.cli.config.job import Job
from raysplit.cluster import remote, storage
from raysplit.errors import InputError, StoreError
from tests.files.test_pieces import column, opened
from tests.helpers.store import store  # noqa: F401

pytestmark = pytest.mark.slow


def test_reads_listings_and_uploads_outlast_eight_seconds_of_503(store, tmp_path):
    files = opened(store.uri("a.jsonl"), seed=0, window=4 << 20)
    (tmp_path / "weights").write_bytes(b"abc")
    store.down_until = time.monotonic() + 8
    with ThreadPoolExecutor() as pool:
        read, listed = pool.submit(column, files), pool.submit(opened, store.uri("a.jsonl"))
        pool.submit(storage.upload, tmp_path, store.uri("out")).result()
    assert time.monotonic() > store.down_until
    assert sorted(read.result()) == list(range(5000)) and listed.result().rows == 5000
    filesystem, path = pyarrow.fs.FileSystem.from_uri(store.uri("out/weights"))
    assert filesystem.open_input_file(path).read() == b"abc"


def test_a_shuffled_read_task_makes_one_client_for_all_its_pieces(store, monkeypatch):
    (task,) = opened(store.uri("a.jsonl"), seed=0, window=1 << 17).tasks(0)
    sent = pickle.loads(pickle.dumps(task))
    clients = []
    strategy = pyarrow.fs.AwsDefaultS3RetryStrategy
    monkeypatch.setattr(pyarrow.fs, "AwsDefaultS3RetryStrategy", lambda n: clients.append(n) or strategy(n))
    before = store.requests
    assert sum(map(len, sent())) == 5000
    assert store.requests - before > 100 and len(clients) == 1


def test_an_outage_that_lasts_is_no_fault_of_the_input_and_a_cut_file_is(store, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="cannot be read as JSON"):
        opened(store.uri("cut.jsonl.gz"))
    monkeypatch.setattr(remote, "RETRIES", 1)
    files, store.down_until = opened(store.uri("a.jsonl")), float("inf")
    (tmp_path / "weights").write_bytes(b"abc")
    for work in (
        lambda: list(files.tables()),
        lambda: opened(store.uri("a.jsonl")),
        lambda: storage.upload(tmp_path, store.uri("out")),
        lambda: storage.latest_stored(store.uri("out")),
    ):
        with pytest.raises(StoreError, match="kept failing.*max_failures") as caught:
            work()
        assert not isinstance(caught.value, InputError) and "secret" not in str(caught.value)


def test_checkpoints_for_a_uri_go_to_the_nodes_own_temporary_folder(monkeypatch, tmp_path):
    job = Job(model="m", data=["d"], training={"output_dir": "s3://bucket/out"})
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert job.workers_folder == str(tmp_path / job.folder_name)
