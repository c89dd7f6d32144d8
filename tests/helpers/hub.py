"""A data set laid out as the Hugging Face Hub's are, and a server on loopback that answers for it as the Hub does."""

import contextlib
import hashlib
import json
import re
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

COMMIT, SUBSETS, SPLITS = "5" * 40, ("north", "south"), ("train", "held")


def rows(subset, split):
    return [f"{subset} {split} {number}" for number in range(5)]


def write_data_set(folder):
    for subset in SUBSETS:
        (folder / subset).mkdir(parents=True)
        for split in SPLITS:
            pq.write_table(pa.table({"text": rows(subset, split)}), folder / subset / f"{split}-00000-of-00001.parquet")
    configs = [
        {"config_name": subset, "data_files": [{"split": split, "path": f"{subset}/{split}-*"} for split in SPLITS]}
        for subset in SUBSETS
    ]
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")
    return folder


@contextlib.contextmanager
def serving(folder, name):
    def described(path):
        kind = {"type": "directory"} if path.is_dir() else {"type": "file", "size": path.stat().st_size}
        return {**kind, "path": str(path.relative_to(folder)), "oid": hashlib.sha1(str(path).encode()).hexdigest()}

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urllib.parse.urlsplit(self.path)
            path = urllib.parse.unquote(url.path)
            if found := re.fullmatch(rf"/datasets/{name}/resolve/\w+/(.+)", path):
                return self.send_file(folder / found[1])
            if found := re.fullmatch(rf"/api/datasets/{name}/tree/\w+/?(.*)", path):
                below = (folder / found[1]).glob("**/*" if "recursive=true" in url.query.lower() else "*")
                return (
                    self.send_json(list(map(described, below)))
                    if (folder / found[1]).is_dir()
                    else self.send_file(None)
                )
            if re.fullmatch(rf"/api/datasets/{name}/paths-info/\w+", path):
                asked = urllib.parse.parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
                return self.send_json([described(folder / each) for each in asked if (folder / each).exists()])
            if re.fullmatch(rf"/api/datasets/{name}(/revision/\w+)?", path):
                return self.send_json({"id": name, "sha": COMMIT})
            return self.send(404, b"{}", {"X-Error-Code": "RepoNotFound"})

        do_HEAD = do_POST = do_GET

        def send_json(self, value):
            self.send(200, json.dumps(value).encode(), {})

        def send_file(self, path):
            if path is None or not path.is_file():
                return self.send(404, b"{}", {"X-Error-Code": "EntryNotFound"})
            body, headers = path.read_bytes(), {"ETag": described(path)["oid"]}
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                return self.send(206, body[int(span[1]) : int(span[2]) + 1], headers)
            return self.send(200, body, headers)

        def send(self, status, body, headers):
            self.send_response(status)
            for key, value in {**headers, "X-Repo-Commit": COMMIT, "Content-Length": len(body)}.items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
