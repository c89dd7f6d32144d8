"""A data set laid out as the Hugging Face Hub's are, and a server on loopback that answers for it as the Hub does."""

import base64
import contextlib
import hashlib
import json
import os
import re
import threading
import urllib.parse
from dataclasses import dataclass, field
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


@dataclass
class Served:
    """What the server has been asked for and given."""

    address: str = ""
    requests: int = 0
    sent: int = 0  # bytes of files
    pushed: dict = field(default_factory=dict)  # each file's content, by its path in the repository

    def environment(self, home):
        """For a process that is to know of no other Hub, and of no token."""
        own = {name: os.environ[name] for name in os.environ if not re.search("^HF_|(?i:proxy)", name)}
        return own | {"HF_ENDPOINT": self.address, "HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"}


@contextlib.contextmanager
def serving(folder, name, token=None):
    """With a `token`, the data set is gated. Any model may be pushed."""
    served = Served()
    counting = threading.Lock()  # each request has a thread

    def described(path):
        kind = {"type": "directory"} if path.is_dir() else {"type": "file", "size": path.stat().st_size}
        return {**kind, "path": str(path.relative_to(folder)), "oid": hashlib.sha1(str(path).encode()).hexdigest()}

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            with counting:
                served.requests += 1
            url = urllib.parse.urlsplit(self.path)
            path, body = urllib.parse.unquote(url.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if (
                re.search("/resolve/|/auth-check", path)
                and token
                and token not in self.headers.get("Authorization", "")
            ):
                return self.send(401, b"{}", {"X-Error-Code": "GatedRepo"})
            if found := re.fullmatch(rf"/datasets/{name}/resolve/\w+/(.+)", path):
                return self.send_file(folder / found[1])
            if found := re.fullmatch(rf"/api/datasets/{name}/tree/\w+/?(.*)", path):
                below = (folder / found[1]).glob("**/*" if "recursive=true" in url.query.lower() else "*")
                is_there = (folder / found[1]).is_dir()
                return self.send_json(list(map(described, below))) if is_there else self.send_file(None)
            if re.fullmatch(rf"/api/datasets/{name}/paths-info/\w+", path):
                asked = urllib.parse.parse_qs(body.decode())["paths"]
                return self.send_json([described(folder / each) for each in asked if (folder / each).exists()])
            if re.fullmatch(rf"/api/datasets/{name}(/revision/\w+|/auth-check)?", path):
                return self.send_json({"id": name, "sha": COMMIT})
            return self.take_push(path, body)

        do_HEAD = do_POST = do_GET

        def take_push(self, path, body):
            if path == "/api/repos/create":
                return self.send_json({"url": f"{served.address}/town/{json.loads(body)['name']}"})
            if path == "/api/validate-yaml":
                return self.send_json({})
            if "/preupload/" in path:
                files = json.loads(body)["files"]
                return self.send_json(
                    {"files": [{**each, "uploadMode": "regular", "shouldIgnore": False} for each in files]}
                )
            if "/commit/" in path:
                files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
                served.pushed |= {each["path"]: base64.b64decode(each["content"]) for each in files}
                return self.send_json({"commitUrl": f"{served.address}/town/out/commit/{COMMIT}", "commitOid": COMMIT})
            return self.send(404, b"{}", {"X-Error-Code": "RepoNotFound"})

        def send_json(self, value):
            self.send(200, json.dumps(value).encode(), {})

        def send_file(self, path):
            if path is None or not path.is_file():
                return self.send(404, b"{}", {"X-Error-Code": "EntryNotFound"})
            span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            body = path.read_bytes()[int(span[1]) : int(span[2]) + 1] if span else path.read_bytes()
            with counting:
                served.sent += len(body) * (self.command != "HEAD")
            return self.send(206 if span else 200, body, {"ETag": described(path)["oid"]})

        def send(self, status, body, headers):
            self.send_response(status)
            for key, value in {**headers, "X-Repo-Commit": COMMIT, "Content-Length": len(body)}.items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        served.address = f"http://127.0.0.1:{server.server_port}"
        yield served
        server.shutdown()


def use(address, home):
    """Points this process, which must be one of its own, at the mock alone."""
    import datasets
    import huggingface_hub
    import transformers.utils.hub
    from huggingface_hub import constants

    os.environ.pop("HF_TOKEN", None)
    for name in [name for name in os.environ if "proxy" in name.lower()]:
        del os.environ[name]
    constants.ENDPOINT = huggingface_hub.hf_api.api.endpoint = datasets.config.HF_ENDPOINT = address
    constants.HUGGINGFACE_CO_URL_TEMPLATE = address + "/{repo_id}/resolve/{revision}/{filename}"
    constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = datasets.config.HF_DATASETS_OFFLINE = False
    constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_XET = True
    constants.HF_TOKEN_PATH, constants.HF_HUB_CACHE = str(home / "token"), str(home / "hub")
    transformers.utils.hub.hf_api().endpoint = address
