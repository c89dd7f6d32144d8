"""The commands, as a user types them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers as hf
import yaml

import raysplit
from raysplit.cli import doctor
from raysplit.cli.main import main
from tests import tiny

CONFIGS = Path(__file__).parents[1] / "configs"
ANSWERS = tiny.texts(300, longest=20) + tiny.texts(300, shortest=30, longest=90)


@pytest.fixture(scope="module")
def settings(models, tmp_path_factory):
    """Flags for a CSV of short rows and then long ones, and one row with no text."""
    path = tmp_path_factory.mktemp("my data") / "rows.csv"
    path.write_text("".join(["Question,Answer\n,\n", *(f"q,{answer}\n" for answer in ANSWERS)]))
    sizes = ["--workers", "2", "--max_length", "64", "--per_device_train_batch_size", "8"]
    return ["--data", str(path), "--model", str(models / "llama"), "--text", "{question}\\n{answer}", *sizes]


def planned(capsys, *words):
    assert main(["plan", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def command(*words, cwd):
    run = subprocess.run(
        [sys.executable, "-m", "raysplit", *map(str, words)], cwd=cwd, capture_output=True, text=True, timeout=300
    )
    assert run.returncode == 0, run.stderr[-3000:]
    return run


def test_plan_counts_what_the_rows_hold_and_draws_it(settings, capsys, tmp_path):
    report = planned(capsys, CONFIGS / "zero3.yaml", *settings, "--plot", tmp_path / "plan.png")
    lengths = [len(f"q\n{answer}") + 1 for answer in ANSWERS]
    assert (report["rows"], report["tokens"], report["empty_rows"]) == (600, sum(lengths), 1)
    assert report["truncated_tokens"] == sum(max(0, length - 64) for length in lengths)
    assert (report["lengths"]["min"], report["lengths"]["max"]) == (min(lengths), max(lengths))
    assert report["deepspeed"]["train_batch_size"] == 16
    assert report["per_worker"]["drift"] > 0 and report["per_worker"]["lost_tokens"] > 0
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_plan_prints_a_table_and_follows_the_packing_strategy(settings, capsys):
    assert main(["plan", *settings, "--packing_strategy", "bfd_split"]) == 0
    shown = capsys.readouterr().out
    assert re.search(rf"rows split +{sum(len(answer) + 3 > 64 for answer in ANSWERS)}\b", shown)
    assert re.search(r"tokens truncated +0\b", shown)


@pytest.mark.parametrize("name", ["train", "plan"])
@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        ({"lerning_rate": 1}, [], "Did you mean learning_rate?"),
        ({}, ["--max_lenght", "5"], "Did you mean --max_length?"),
        ({"max_length": "long"}, [], "max_length: 'long', which is not a value for it"),
        ({}, ["--text", "{problem}"], "no column 'problem'. The columns are ['Question', 'Answer']"),
        ({}, ["--data", "gone.csv"], "There is no file at gone.csv"),
        ({}, ["--workers", "0"], "workers must be a whole number of at least 1"),
        ({"deepspeed": "gone.json"}, [], "gone.json' cannot be read"),
    ],
)
def test_mistakes_are_named_before_any_model_loads(settings, tmp_path, capsys, name, config, flags, words):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(config))
    assert main([name, str(tmp_path / "job.yaml"), *settings, "--model", str(tmp_path / "none"), *flags]) == 1
    assert words in capsys.readouterr().err


def test_the_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"raysplit {raysplit.__version__}\n"


def test_doctor_gives_a_fix_for_a_version_and_a_missing_compiler(monkeypatch):
    assert '"trl<2,>=1.20"' in doctor.check_versions({"trl": "0.9.0", "torch": "2.13.0+cpu"}).fix
    monkeypatch.setenv("PATH", "")
    assert "Install g++ and ninja" in doctor.check_compiler(has_deepspeed=True).fix


@pytest.mark.cluster
def test_the_demo_prints_little_and_saves_a_model_that_loads(models, tmp_path):
    run = command("demo", "--model", models / "llama", cwd=tmp_path)
    assert "2 CPU workers with ZeRO-3" in run.stdout or "GPU workers" in run.stdout
    assert re.search(r"all +\d+ +48 ", run.stdout) and str(tmp_path / "raysplit-demo") in run.stdout
    assert len([line for line in (run.stdout + run.stderr).splitlines() if "step" not in line]) < 50
    assert hf.AutoModelForCausalLM.from_pretrained(tmp_path / "raysplit-demo").num_parameters() > 0


@pytest.mark.cluster
def test_train_takes_the_steps_that_plan_said_and_resumes(cluster, settings, capsys, tmp_path):
    """On a running cluster: one epoch, and then a second from its last checkpoint."""
    import ray

    address = ray.get_runtime_context().gcs_address
    job = [CONFIGS / "ddp.yaml", *settings, "--address", address, "--eval_data", settings[1]]
    report = planned(capsys, *job[:-4])
    first = command("train", *job, cwd=tmp_path).stdout
    assert re.search(rf"all +{report['steps']} +600 +{report['trained_tokens']:,} ", first), first
    assert "1 rows with empty text were skipped" in first and "The evaluation loss is" in first
    second = command("train", *job[:-2], "--resume", "--num_train_epochs", 2, cwd=tmp_path).stdout
    assert re.search(r"all +\d+ +600 ", second) and "(2.00 epochs)" in second


@pytest.mark.cluster
def test_doctor_runs_a_job_and_its_exit_status_says_whether_it_passed(cluster, tmp_path):
    import ray

    words = ["doctor", "--json", "--address", ray.get_runtime_context().gcs_address, "--workers"]
    report = json.loads(command(*words, 2, cwd=tmp_path).stdout)
    found = {check["name"]: check["detail"] for check in report["checks"]}
    assert report["ok"] and found["preflight"] == "world size: torch 2, Ray 2, accelerate 2, DeepSpeed 2"
    run = subprocess.run([sys.executable, "-m", "raysplit", *words, "999"], capture_output=True, text=True, timeout=99)
    assert run.returncode == 1 and not json.loads(run.stdout)["ok"]
