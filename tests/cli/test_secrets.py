"""Secrets and escape codes are planted, and then looked for in all output and in every file."""

import contextlib
import re
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow.parquet as pq
import pytest
import trl

import raysplit
from raysplit.cli.config.reading import read_yaml
from raysplit.cli.main import main
from raysplit.cluster import remote, storage
from raysplit.files.delimited import Dialect
from raysplit.files.find import find_files
from raysplit.files.pieces import FileSet
from raysplit.safe_text import escaped, without_credentials, without_secrets
from tests.helpers import hub, tiny
from tests.helpers.commands import work, write_rows
from tests.helpers.jobs import my_part

SECRET = "PLANTED"


@pytest.mark.parametrize(
    "given, wanted",
    [
        ("s3://me:PLANTED@bucket/a?region=x&session=PLANTED fails", "s3://bucket/a?region=x fails"),
        ("s3://me:PL/AN+TED@bucket/a", "s3://bucket/a"),
        ("s3://me:12/PLANTED@bucket/a", "s3://bucket/a"),
        ("s3://me:PL@NTED@bucket/a", "s3://bucket/a"),
        ("at https://PLANTED@host/a.csv?sig=PLANTED&se=1, line 3", "at https://host/a.csv, line 3"),
        *(
            (each, each)
            for each in ("hf://datasets/a/b@main/c", "http://host:80/a@b", "abfs://c@a.net/x", "s3://b/?.pq")
        ),
    ],
)
def test_a_uri_loses_its_credentials_and_nothing_else(given, wanted):
    assert without_credentials(given) == wanted


@contextlib.contextmanager
def serving(body, failures):
    """Serves `body` under any name. `failures` are the statuses of the next requests."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            part = body[int(span[1]) : int(span[2]) + 1] if span else body
            status, part = (failures.pop(), b"") if failures else (206 if span else 200, part)
            self.send_response(status)
            self.send_header("Content-Length", len(part))
            if status == 206:
                self.send_header("Content-Range", f"bytes {span[1]}-{int(span[1]) + len(part) - 1}/{len(body)}")
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else part)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_reads_over_http_outlast_a_failing_server_and_errors_quote_no_secret(monkeypatch):
    monkeypatch.setattr(remote, "_FIRST_PAUSE_S", 0.0001)
    with serving(b'{"n": 1}\n' * 40_000, failures := [503] * 5) as host:
        files = FileSet(find_files([f"http://me:{SECRET}@{host}/a.jsonl?sig={SECRET}"]), Dialect())
        failures += [503] * 5
        assert sum(map(len, files.tables())) == 40_000 and not failures
        for status in (403, 503):
            failures[:] = [status] * 500
            with pytest.raises(raysplit.RaysplitError, match=f"http://{host}/a.jsonl") as caught:
                list(files.tables())
            assert SECRET not in "".join(traceback.format_exception(caught.value))


def run_with_secrets(address, home, *words):
    hub.use(address, home)
    work(*words)


def files_holding(folder, word):
    found = []
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        content = str(pq.read_table(path).to_pydict()).encode() if path.suffix == ".parquet" else path.read_bytes()
        found += [path] * (word.encode() in content)
    return found


@pytest.mark.cluster
def test_no_secret_is_stored_printed_or_pushed(ranks, models, tmp_path):
    body = b'{"text": "a private row"}\n' * 7 + b'{"text": "cut\n'
    with serving(body, []) as host, hub.serving(tmp_path, "town/tides") as served:
        words = ["--model", models / "llama", "--output_dir", tmp_path / "out", "--max_steps", 1, "--max_bad_rows", 1]
        words += ["--data", f"http://me:{SECRET}@{host}/rows.jsonl?sig={SECRET}", "--hub_token", f"hf_{SECRET}"]
        words += ["--model_init_kwargs", f'{{"token": "hf_{SECRET}"}}', "--push_to_hub", "--hub_strategy", "checkpoint"]
        ranks(run_with_secrets, served.address, tmp_path, *words, world=2)
    assert {"model.safetensors", "tokenizer.json", "last-checkpoint/training_args.bin"} <= served.pushed.keys()
    assert not [name for name, content in served.pushed.items() if SECRET.encode() in content]
    assert files_holding(tmp_path, host) and not files_holding(tmp_path, SECRET)  # the ranks' logs are there too


def push_completions(address, home, model):
    hub.use(address, home)
    sizes = {"num_generations": 2, "per_device_train_batch_size": 4, "max_completion_length": 2, "max_steps": 1}
    pushing = {"push_to_hub": True, "hub_token": "mock", "log_completions": True, "num_completions_to_print": 0}
    args = tiny.arguments(trl.GRPOConfig, home / "out", **sizes, **pushing)
    data = raysplit.as_dataset(my_part([{"prompt": "private"}] * 4))
    trainer = raysplit.prepare_trainer(trl.GRPOTrainer(model, lambda prompts, **_: [0.0] * len(prompts), args, data))
    (home / "out" / "notes.json").write_text("{}")
    trainer.train()
    trainer.save_model()


@pytest.mark.cluster
def test_only_what_belongs_to_the_model_is_pushed(ranks, models, tmp_path):
    with hub.serving(tmp_path, "town/tides") as served:
        ranks(push_completions, served.address, tmp_path, str(models / "llama"), world=1)
    assert list((tmp_path / "out" / "completions").iterdir())
    assert served.pushed.keys() == {"README.md", *(path.name for path in (models / "llama").iterdir())}


CODE = "\x1b]0;title\x07"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, rows",
    [
        ("a", [{"text": f"hello {CODE}", f"note{CODE}": "This is a whole sentence that is left out."}]),
        (f"a{CODE}", [{"text": "a"}, {"text": ["b"]}]),
        ("a", [{"messages": [{"role": "user", "content": "a"}, {"role": CODE, "content": "b"}]}]),
    ],
)
def test_no_escape_code_reaches_the_terminal(models, tmp_path, capsys, caplog, name, rows):
    path = write_rows(tmp_path / f"{name}.jsonl", rows)
    main(["plan", "--model", str(models / "llama"), "--data", str(path), "--show", "1"])
    said = "".join(capsys.readouterr()) + "".join(caplog.messages)
    assert "]0;title" in said and "\x1b]" not in said and "\x07" not in said


@pytest.mark.parametrize("secret", [f"ab/{SECRET}", f"12/{SECRET}", f"{SECRET}/+a/b"])
def test_a_secret_with_a_slash_reaches_the_store_whole(secret, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    uri = f"s3://me:{secret}@bucket/a?endpoint_override=127.0.0.1:9&scheme=http&region=us-east-1"
    filesystem, path = storage.resolve(uri)
    assert path == "bucket/a" and filesystem.__reduce__()[1][0]["secret_key"] == secret


def test_a_config_that_cannot_be_parsed_is_not_quoted(tmp_path):
    (tmp_path / "job.yaml").write_text(f"model: m\nhub_token: hf_{SECRET}: x\n")
    with pytest.raises(raysplit.RaysplitError, match="line 2") as caught:
        read_yaml(tmp_path / "job.yaml")
    assert SECRET not in "".join(traceback.format_exception(caught.value.with_traceback(None)))


def test_templates_and_rows_keep_their_addresses_and_lose_only_control_characters():
    text = "See https://me:you@shop.example/item?id={a} now"
    settings = {"data": [{"text": text}], "prompt": text, "chat_template_kwargs": {"policy": text}}
    assert without_secrets(settings) == settings
    assert escaped(f"{text}\u202e\u2066") == f"{text}\\u202e\\u2066"
