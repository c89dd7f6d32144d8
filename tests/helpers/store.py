"""An S3 server on loopback that counts what it is asked, and may answer 503 for a while."""

import contextlib
import gzip
import re
import threading
import time

import pyarrow.fs
import pytest
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

LINES = "".join(f'{{"n": {n}}}\n' for n in range(5000)).encode()


class Store:
    down_until = 0.0
    requests = 0
    sent = 0  # bytes of ranges
    received = 0

    def __init__(self):
        self._app = DomainDispatcherApplication(create_backend_app)
        self._counting = threading.Lock()  # each request has a thread
        self.server = make_server("127.0.0.1", 0, self, threaded=True)

    def __call__(self, request, respond):
        with self._counting:
            self.requests += 1
            self.received += int(request.get("CONTENT_LENGTH") or 0)
            if span := re.findall(r"\d+", request.get("HTTP_RANGE", "")):
                self.sent += int(span[1]) - int(span[0]) + 1
        if time.monotonic() > self.down_until:
            return self._app(request, respond)
        respond("503 Service Unavailable", [("Content-Type", "application/xml")])
        return [b"<Error><Code>SlowDown</Code><Message>Busy</Message></Error>"]

    def put(self, name, content):
        with self.filesystem.open_output_stream(f"bucket/{name}", compression=None) as file:
            file.write(content)

    def uri(self, path):
        options = f"endpoint_override=127.0.0.1:{self.server.server_port}&scheme=http&region=us-east-1"
        return f"s3://me:secret@bucket/{path}?{options}&allow_bucket_creation=true"


@pytest.fixture
def store(monkeypatch):
    for name, value in {"EC2_METADATA_DISABLED": "true", "ACCESS_KEY_ID": "me", "SECRET_ACCESS_KEY": "secret"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    made = Store()
    threading.Thread(target=made.server.serve_forever, args=(0.02,), daemon=True).start()
    made.filesystem, _ = pyarrow.fs.FileSystem.from_uri(made.uri(""))
    made.filesystem.create_dir("bucket")
    for name, content in {"a.jsonl": LINES, "cut.jsonl.gz": gzip.compress(LINES)[:-99]}.items():
        made.put(name, content)
    with contextlib.closing(made.server.socket):
        yield made
        made.server.shutdown()
