"""`raysplit rows`, and bad and excluded rows on the command line."""

import json
import subprocess
import sys
import types

import pytest

import raysplit
from raysplit.cli.main import main
from raysplit.cli.train.reporter import ProgressReporter
from tests.helpers import tiny
from tests.helpers.commands import build, planned, work
from tests.helpers.records import line_numbers, write_lines
from tests.helpers.trainers import chat, pair

pytestmark = pytest.mark.cluster

ODD = "Zq#9!X\x1b[31m@7&Kp$%Wv"
ROWS = [{"text": f"{'ab' * (3 + n % 7)}", "n": n} for n in range(1, 121)]
ROWS[69], ROWS[4], ROWS[9] = {"text": ODD}, '{"text": "cut', {"text": ""}
FLAGS = ["--use_cpu", "--report_to", "none", "--logging_steps", 1, "--packing", "false", "--shuffle_dataset", "false"]


def rows(capsys, *words, status=0):
    assert main(["rows", *map(str, words)]) == status
    out, err = capsys.readouterr()
    return err if status else json.loads(out) if "--json" in words else out


def test_a_spike_is_found_and_left_out_with_two_commands(kept_ranks, models, tmp_path, capsys):
    path, out = write_lines(tmp_path / "rows.jsonl", ROWS), tmp_path / "out"
    flags = [*FLAGS, "--model", models / "llama", "--data", path, "--output_dir", out, "--max_bad_rows", 1]
    flags += ["--per_device_train_batch_size", 2, "--learning_rate", 0.02, "--num_train_epochs", 1, "--save_steps", 10]
    results = kept_ranks(work, *flags, world=2)[0]
    assert (results["metrics"]["stream/bad"], results["empty_rows"]) == (1, 1)

    worst = rows(capsys, out, "--worst", 1, "--json", "--plot", tmp_path / "loss.png")
    assert len(worst) <= 3 and ODD in [each["text"] for each in worst] and not any(each["note"] for each in worst)
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    (found,) = rows(capsys, out, "--find", "rows.jsonl:70", "--json")
    assert found in worst and found["update"] == 17
    shown = rows(capsys, out, "--update", 17)
    assert "rows.jsonl, line 70" in shown and "Zq#9!X\\x1b[31m" in shown and "\x1b" not in shown
    assert (
        "Not trained in epoch 0 (bad)" in (said := rows(capsys, out, "--find", f"{path}:5")) and '{"text": "cut' in said
    )
    assert "line 5 is not valid JSON" in rows(capsys, out) and "It has no text" in rows(
        capsys, out, "--find", f"{path}:10"
    )
    assert "ends at update 30" in rows(capsys, out, "--update", "29-31", status=1)
    assert "no row at" in rows(capsys, out, "--find", "rows.jsonl:500", status=1)
    (tmp_path / "empty").mkdir()
    assert "holds no record" in rows(capsys, tmp_path / "empty", status=1)

    (spike := tmp_path / "spike.json").write_text(json.dumps(three := rows(capsys, out, "--update", "16-18", "--json")))
    assert planned(capsys, *flags, "--exclude", spike)["excluded_rows"] == len(three) == 12
    results = kept_ranks(work, *flags, "--exclude", spike, "--resume", out / "checkpoint-10", world=2)[0]
    assert sorted(line_numbers(raysplit.trained_rows(out))) == [
        n for n in range(1, 121) if n not in (5, 10, *range(63, 75))
    ]
    assert results["metrics"]["stream/excluded"] == 12 and "(excluded)" in rows(capsys, out, "--find", "rows.jsonl:70")

    write_lines(path, ROWS[1:])
    assert all("has changed" in each["note"] for each in rows(capsys, out, "--update", 1, "--json"))
    check = f"from raysplit.cli.main import main; import sys; main(['rows', {str(out)!r}, '--update', '1']); "
    subprocess.run(
        [sys.executable, "-c", check + "assert not {'ray', 'transformers'} & set(sys.modules)"], check=True, timeout=120
    )


def test_plan_lists_every_bad_row_and_its_advice_works(models, tmp_path, capsys):
    lines = [chat(text) for text in tiny.texts(3000, 4, 8)]
    bad = {1: '{"messages": [', 3: {"messages": [{"role": "wizard", "content": "a"}]}, 2999: {"messages": "text"}}
    path = write_lines(tmp_path / "rows.jsonl", [bad.get(n, row) for n, row in enumerate(lines, 1)])
    flags = ["--model", str(models / "llama"), "--data", str(path)]
    assert main(["plan", *flags, "--json"]) == 1
    out, err = capsys.readouterr()
    found = json.loads(out)["bad_rows"]
    assert [each["place"] for each in found] == [f"{path}, line {n}" for n in bad] and "'wizard'" in found[1]["reason"]
    assert "pass --max_bad_rows 3" in err and planned(capsys, *flags, "--max_bad_rows", 3)["rows"] == 2997
    assert main(["plan", *flags, "--max_bad_rows", "0.0005"]) == 1 and "line 2999" in capsys.readouterr().out


def progress_lines(*words):
    (_, trainer), lines = build(*words), []
    actor = types.SimpleNamespace(
        say=types.SimpleNamespace(remote=lines.append), tell=types.SimpleNamespace(remote=dict)
    )
    trainer.add_callback(ProgressReporter(actor, trainer, in_lines=True))
    trainer.train()
    return lines, sum(each.tokens for each in trainer.raysplit_call.run.stats.by_rank)


def test_a_progress_line_of_dpo(kept_ranks, models, tmp_path):
    pairs = [pair(text) for text in tiny.texts(16, 6, 12)]
    flags = ["--method", "dpo", "--model", models / "llama", "--data", write_lines(tmp_path / "rows.jsonl", pairs)]
    flags += ["--output_dir", tmp_path / "out", "--per_device_train_batch_size", 2, "--num_train_epochs", 2]
    lines, tokens = kept_ranks(progress_lines, *flags, "--chat", "false", *FLAGS[:5], world=2)[0]
    assert lines[1].startswith("step 1/~8: loss") and lines[-1].startswith("step 8/8: loss")
    assert all(word in lines[-1] for word in ("grad_norm", "accuracy", "margin", "tokens/s", "00:00 left"))
    assert tokens == 2 * sum(len(each["prompt"] + each["chosen"]) + 1 for each in pairs)
