"""The commands that start Ray, as a user types them."""

import json
import re
import subprocess
import sys

import pytest
import transformers as hf

from tests.helpers.commands import CONFIGS, command, planned

pytestmark = pytest.mark.cluster


def test_the_demo_prints_little_and_saves_a_model_that_loads(models, tmp_path):
    run = command("demo", "--model", models / "llama", cwd=tmp_path)
    assert "2 CPU workers with ZeRO-3" in run.stdout or "GPU workers" in run.stdout
    assert re.search(r"all +\d+ +48 ", run.stdout) and str(tmp_path / "raysplit-demo") in run.stdout
    assert len([line for line in (run.stdout + run.stderr).splitlines() if "step" not in line]) < 50
    assert hf.AutoModelForCausalLM.from_pretrained(tmp_path / "raysplit-demo").num_parameters() > 0


def test_train_takes_the_steps_that_plan_said_and_resumes(cluster, settings, capsys, tmp_path):
    """On a running cluster: one epoch, and then a second from its last checkpoint."""
    import ray

    address = ray.get_runtime_context().gcs_address
    job = [CONFIGS / "ddp.yaml", *settings, "--address", address, "--eval_data", settings[1]]
    report = planned(capsys, *job[:-4])
    first = command("train", *job, cwd=tmp_path).stdout
    assert re.search(rf"all +{report['steps']} +600 +{report['trained_tokens']:,} ", first), first
    assert "1 rows with empty text were skipped" in first and "The evaluation loss is" in first
    second = command(
        "train", *job[:-2], "--resume_from_checkpoint", "true", "--num_train_epochs", 2, cwd=tmp_path
    ).stdout
    assert re.search(r"all +\d+ +600 ", second) and "(2.00 epochs)" in second


def test_doctor_runs_a_job_and_its_exit_status_says_whether_it_passed(cluster, tmp_path):
    import ray

    words = ["doctor", "--json", "--address", ray.get_runtime_context().gcs_address, "--workers"]
    report = json.loads(command(*words, 2, cwd=tmp_path).stdout)
    found = {check["name"]: check["detail"] for check in report["checks"]}
    assert report["ok"] and found["preflight"] == "world size: torch 2, Ray 2, accelerate 2, DeepSpeed 2"
    run = subprocess.run([sys.executable, "-m", "raysplit", *words, "999"], capture_output=True, text=True, timeout=99)
    assert run.returncode == 1 and not json.loads(run.stdout)["ok"]


def test_a_row_that_the_template_cannot_render_is_named_in_a_few_lines(cluster, models, tmp_path):
    import ray

    chat = [{"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "High."}]
    late = [chat[0], {"role": "assistant", "tool_calls": [{"function": {"name": "look_up", "arguments": "{}"}}]}]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in [chat] * 40 + [late]))
    words = ["--model", models / "llama", "--data", "a.jsonl", "--address", ray.get_runtime_context().gcs_address]
    said = command("train", *words, cwd=tmp_path, status=1).stderr
    assert said.count("a.jsonl, line 41: The chat template cannot render the call") == 1, said
    assert "Traceback" not in said and len(said.splitlines()) < 15, said
