"""Files on web servers and in S3: the requests and the bytes that they take, and edits to them."""

import contextlib
import csv
import functools
import gzip
import http.server
import json
import os
import random
import re
import threading
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import raysplit
from raysplit.arrow.columns import MARK
from raysplit.errors import InputError
from raysplit.files import contents, parquet, pieces, ranges
from tests.files.test_pieces import column, opened
from tests.helpers.records import file_shard, write_lines
from tests.helpers.store import store  # noqa: F401

pytestmark = pytest.mark.slow

ROWS = [{"n": str(n), "text": random.Random(n).randbytes(150).hex()} for n in range(12_000)]
NUMBERS = sorted(row["n"] for row in ROWS)
TABLE = pa.Table.from_pylist(ROWS)


def as_csv(path):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("n", "text"), *(row.values() for row in ROWS)])


def as_a_stream(path, table=TABLE):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 200)


WRITERS = {
    "a.jsonl": lambda path: write_lines(path, ROWS),
    "a.json": lambda path: path.write_text(json.dumps(ROWS)),
    "a.csv": as_csv,
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress("\n".join(map(json.dumps, ROWS)).encode())),
    "a.parquet": lambda path: pq.write_table(TABLE, path, row_group_size=30),
    "a.arrow": as_a_stream,
    "coded.arrow": lambda path: as_a_stream(path, TABLE.set_column(0, "n", TABLE["n"].dictionary_encode())),
    "a.feather": lambda path: pa.feather.write_feather(TABLE, path, chunksize=200),
}


class Plain(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def web_server(folder, has_ranges=True, has_etags=True):
    seen = Counter()

    class Ranges(Plain):
        def do_HEAD(self):
            seen["HEAD"] += 1
            super().do_HEAD()

        def do_GET(self):
            data = (folder / self.path[1:]).read_bytes()
            start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            part = data[start : last + 1]
            seen.update(GET=1, bytes=len(part))
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{start + len(part) - 1}/{len(data)}")
            self.send_header("Content-Length", len(part))
            if has_etags:
                self.send_header("ETag", f'"{hash(data)}"')
            self.end_headers()
            self.wfile.write(part)

    handler = functools.partial(Ranges if has_ranges else Plain, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.handle_error = lambda *_: None  # a client may hang up
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", seen
        server.shutdown()


@pytest.mark.parametrize("name", WRITERS)
def test_an_epoch_over_http_takes_a_few_large_requests(tmp_path, name):
    WRITERS[name](tmp_path / name)
    with web_server(tmp_path) as (address, seen):
        files = opened(f"{address}/{name}", seed=0)
        seen.clear()
        assert sorted(column(files)) == NUMBERS
    assert seen["GET"] <= (2 if "json" in name or "csv" in name else 6) and not seen["HEAD"]
    assert seen["bytes"] < 1.1 * (tmp_path / name).stat().st_size


@pytest.mark.parametrize("name", WRITERS)
def test_a_shuffled_epoch_downloads_each_byte_of_a_store_about_once(store, tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    store.put(name, path.read_bytes())
    files = opened(store.uri(name), seed=0)
    parquet._metadata_slot.cache_clear()  # as in a read task's own process
    store.sent = store.requests = 0
    assert sorted(column(files)) == NUMBERS
    assert store.sent < 1.2 * path.stat().st_size and store.requests < 150


def test_a_server_with_no_ranges_gives_small_files_and_is_named_for_large_ones(tmp_path, monkeypatch):
    write_lines(tmp_path / "a.jsonl", ROWS)
    with web_server(tmp_path, has_ranges=False) as (address, _):
        assert sorted(column(opened(f"{address}/a.jsonl", seed=0))) == NUMBERS
        with pytest.raises(InputError, match="b.jsonl cannot be read: 404"):
            opened(f"{address}/b.jsonl")
        monkeypatch.setattr(ranges, "REQUEST_BYTES", 1 << 20)
        with pytest.raises(InputError, match="does not send parts of a file.*nginx"):
            opened(f"{address}/a.jsonl")


def lines_of(numbers):
    return "".join(json.dumps({"n": f"{n:06}", "text": "x" * 470}) + "\n" for n in numbers).encode()


@pytest.mark.parametrize("has_etags", [True, False])
@pytest.mark.parametrize("later", [range(4100), range(1, 4001)], ids=["more rows", "the same size"])
def test_a_file_on_a_web_server_that_changes_in_mid_job_stops_it(tmp_path, later, has_etags):
    (tmp_path / "a.jsonl").write_bytes(lines_of(range(4000)))
    with web_server(tmp_path, has_etags=has_etags) as (address, _):
        files = opened(f"{address}/a.jsonl", seed=0)
        assert len(column(files)) == 4000
        (tmp_path / "a.jsonl").write_bytes(lines_of(later))
        with pytest.raises(InputError, match="has changed or gone"):
            column(files)


def through_an_edit(place, put):
    """A trained row of a file's middle is deleted, and a new one is added after the stop, so the size stays."""
    stream = raysplit.iter_torch_batches(file_shard(place, block_rows=50), batch_size=100)
    seen = []
    for batch in stream:
        seen += batch["n"]
        if len(seen) == 500:
            break
    state = stream.state_dict()
    listed_before = opened(place)
    put(2, [*range(400, 450), *range(451, 550), 999_999, *range(550, 600)])
    with pytest.raises(InputError, match="2.jsonl.* has changed or gone"):
        next(listed_before.marked_tables(0, 1))
    with pytest.raises(InputError, match="2.jsonl.* has changed or gone"):
        column(listed_before)
    stream = raysplit.iter_torch_batches(file_shard(place, block_rows=50), batch_size=100)
    stream.load_state_dict(state)
    assert sorted(map(int, seen + [n for batch in stream for n in batch["n"]])) == [*range(1000), 999_999]


@pytest.mark.parametrize("most_etags", [0, 64], ids=["by dates", "by ETags"])
def test_an_edit_that_keeps_a_stored_files_size_loses_no_row(store, monkeypatch, most_etags):
    monkeypatch.setattr(contents, "_MOST_ETAGS", most_etags)

    def put(number, rows):
        store.put(f"edited{most_etags}/{number}.jsonl", lines_of(rows))

    for number in range(5):
        put(number, range(200 * number, 200 * number + 200))
    through_an_edit(store.uri(f"edited{most_etags}"), put)


def test_nor_does_one_between_the_sampled_spots_of_large_local_files(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "_COUNTED_BYTES", 0)
    monkeypatch.setattr(contents, "_SPOTS", 2)

    def put(number, rows):
        (tmp_path / f"{number}.jsonl").write_bytes(lines_of(rows))

    for number in range(5):
        put(number, range(200 * number, 200 * number + 200))
    through_an_edit(tmp_path, put)


def test_a_nodes_own_copy_of_a_large_file_may_have_another_date(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "_COUNTED_BYTES", 0)
    files = opened(write_lines(tmp_path / "a.jsonl", ROWS))
    os.utime(tmp_path / "a.jsonl", (1e9, 1e9))
    assert sorted(column(files)) == NUMBERS


def test_a_resume_makes_no_request_for_each_stored_file(store):
    for number in range(300):
        store.put(f"many/{number:03}.jsonl", b'{"n": 1}\n{"n": 2}\n')
    store.requests = 0
    files = opened(store.uri("many"))
    assert store.requests < 140  # 64 files are sampled at most
    store.requests = 0
    assert len(next(files.marked_tables(0, 1))) == 1 and store.requests <= 4


@pytest.mark.parametrize("windows", [3, 40])
def test_a_sorted_compressed_file_is_shuffled_throughout(tmp_path, windows):
    text = "".join(json.dumps({"n": n, "text": "word " * 60}) + "\n" for n in range(20_000)).encode()
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(text))
    files = opened(tmp_path / "a.jsonl.gz", seed=0, window=len(text) // windows)
    order = column(files)
    assert sorted(order) == list(range(20_000)) and abs(np.corrcoef(order, range(20_000))[0, 1]) < 0.1
    marks = pa.concat_tables(files.marked_tables(0, 0))[MARK].to_pylist()
    assert pa.concat_tables(files.marked_tables(0, marks[15_000]))[MARK].to_pylist() == marks[15_000:]
