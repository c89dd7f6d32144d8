"""The commands that start Ray, as a user types them."""

import json
import re
import subprocess
import sys

import pytest
import transformers as hf

from tests.helpers import tiny
from tests.helpers.commands import CONFIGS, command, planned, write_rows
from tests.helpers.trainers import chat

pytestmark = pytest.mark.ray

ALARMING = "Warning|WARNING|Traceback|deprecated|mismatch|remainder"


@pytest.mark.soak
def test_the_demo_prints_little_and_saves_a_model_that_loads(models, tmp_path):
    run = command("demo", "--model", models / "llama", cwd=tmp_path)
    assert "2 CPU workers with ZeRO-3" in run.stdout or "GPU workers" in run.stdout
    assert re.search(r"all +\d+ +48 ", run.stdout) and str(tmp_path / "raysplit-demo") in run.stdout
    assert len([line for line in (run.stdout + run.stderr).splitlines() if "step" not in line]) < 50
    assert not re.search(ALARMING, run.stdout + run.stderr)
    assert hf.AutoModelForCausalLM.from_pretrained(tmp_path / "raysplit-demo").num_parameters() > 0


def test_train_takes_the_steps_that_plan_said_and_resumes(cluster, settings, capsys, tmp_path):
    """On a running cluster: one epoch, and then a second from its last checkpoint."""
    import ray

    address = ray.get_runtime_context().gcs_address
    (tmp_path / "eval.csv").write_text("Question,Answer\nwhy,because\nhow,like this\nwhen,now\n")
    job = [CONFIGS / "ddp.yaml", *settings, "--address", address, "--eval_data", tmp_path / "eval.csv"]
    report = planned(capsys, *job)
    run = command("train", *job, cwd=tmp_path)
    first = run.stdout
    assert not re.search(ALARMING, first + run.stderr), run.stderr
    assert re.search(rf"all +{report['steps']} +600 +{report['trained_tokens']:,} ", first), first
    assert "1 rows with empty text were skipped" in first and "The evaluation loss is" in first
    second = command(
        "train", *job[:-2], "--resume_from_checkpoint", "true", "--num_train_epochs", 2, cwd=tmp_path
    ).stdout
    assert re.search(r"all +\d+ +600 ", second) and "checkpoint-" in second.partition("Resuming from")[2]
    later = int(re.search(r"all +(\d+) +600 ", second)[1])  # each epoch is shuffled, and so packed, anew
    assert f"1,200 rows in {report['updates'] + later} updates (2.00 epochs)" in second, second
    assert abs(later - report["updates"]) <= 1
    assert f"step {report['updates'] + 1}/" in second and "step 1/" not in second


def test_the_mix_in_configs_trains_an_adapter_on_a_group_that_shares_its_sequences(cluster, models, tmp_path):
    import ray

    write_rows(tmp_path / "math.jsonl", [{"question": text, "answer": text[::-1]} for text in tiny.texts(60, 9, 30)])
    write_rows(tmp_path / "chats.jsonl", map(chat, tiny.texts(90, 9, 30)))
    (tmp_path / "zero.json").write_text(json.dumps(tiny.zero(2)))
    job = [CONFIGS / "mix.yaml", "--model", models / "llama", "--use_peft", "--merge_adapter", "--eval_fraction", 0.2]
    job += ["--deepspeed", "zero.json", "--parallelism_config", '{"sp_size": 2}', "--packing", "false"]
    job += ["--per_device_train_batch_size", 8, "--workers", 2, "--address", ray.get_runtime_context().gcs_address]
    said = command("train", *job, cwd=tmp_path).stdout
    metrics = json.loads((tmp_path / "raysplit-output" / "raysplit_results.json").read_text())["metrics"]
    assert "Ulysses in groups of 2" in said and "loss on math" in said and "loss on chat" in said, said
    assert metrics["stream/math/tokens"] / metrics["stream/tokens"] == pytest.approx(0.7, abs=0.02)
    merged, start = (
        tiny.weights(hf.AutoModelForCausalLM.from_pretrained(each))
        for each in (tmp_path / "raysplit-output" / "merged", models / "llama")
    )
    assert 0 < tiny.distance(merged, start) < 0.1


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
