"""The commands with grpo, rloo, kto and distill."""

import json
import re
from collections import Counter

import pytest

import raysplit
from raysplit.cli.main import main
from tests.helpers import tiny
from tests.helpers.commands import CONFIGS, command, planned, work, write_rows

pytestmark = pytest.mark.slow

QUESTIONS = [{"question": text, "answer": [1.5, "two", None][n % 3]} for n, text in enumerate(tiny.texts(13, 3, 9))]
REWARDS = """
import json
from helping import LETTERS


def letters(completions, question, answer, **_):
    with open(NOTES, "a") as file:
        file.writelines(json.dumps(each) + "\\n" for each in zip(question, answer))
    return [sum(map(text.count, LETTERS)) / 8 for text in completions]
"""


@pytest.fixture
def flags(models, tmp_path, monkeypatch):
    """The rewards are in a folder of their own, which only the driver starts in."""
    (folder := tmp_path / "work").mkdir()
    (folder / "own_rewards.py").write_text(f"NOTES = {str(tmp_path / 'seen.jsonl')!r}{REWARDS}")
    (folder / "helping.py").write_text("LETTERS = 'abcdefghijklmnopqrstuvwxyz'")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    data = ["--data", write_rows(tmp_path / "rows.jsonl", QUESTIONS), "--prompt", "Q: {question}\\n"]
    return [
        "--model",
        models / "llama",
        *data,
        "--output_dir",
        tmp_path / "out",
        "--max_completion_length",
        8,
        "--use_cpu",
    ]


GRPO = [
    "--reward_funcs",
    "own_rewards.letters",
    "--num_generations",
    3,
    "--workers",
    2,
    "--per_device_train_batch_size",
    3,
]


@pytest.mark.ray
def test_grpo_on_ray_takes_the_updates_that_plan_said_with_a_reward_from_the_working_directory(flags, tmp_path, capsys):
    words = [CONFIGS / "grpo.yaml", *flags, *GRPO, "--gradient_accumulation_steps", 2, "--num_iterations", 2]
    report = planned(capsys, *words, "--show", 1)
    assert [report[name] for name in ("prompts", "prompts_per_generation", "generations", "updates")] == [13, 4, 4, 8]
    assert (
        report["shown"][0]["spans"] == [{"text": f"Q: {QUESTIONS[0]['question']}\n", "loss": False}]
        and not report["left_out"]
    )
    assert re.search(
        r"step 8/8: loss .* left\n.*The reward went from", command("train", *words, cwd=".").stdout, re.DOTALL
    )
    seen = Counter((tmp_path / "seen.jsonl").read_text().splitlines())
    assert seen == {json.dumps(list(each.values())): 3 for each in QUESTIONS}


@pytest.mark.soak
@pytest.mark.ray
def test_the_reward_of_a_tiny_model_rises(flags, tmp_path):
    words = [*flags, *GRPO, "--num_generations", 8, "--per_device_train_batch_size", 16, "--learning_rate", 0.01]
    command(
        "train", CONFIGS / "grpo.yaml", *words, "--gradient_accumulation_steps", 1, "--num_train_epochs", 25, cwd="."
    )
    logs = json.loads((tmp_path / "out/raysplit_results.json").read_text())["log_history"]
    rewards = [each["reward"] for each in logs if "reward" in each]
    assert sum(rewards[:5]) / 5 < 0.25 and sum(rewards[-5:]) / 5 > 0.8


@pytest.mark.cluster
@pytest.mark.parametrize("method", ["rloo", "distill"])
def test_the_other_methods_that_generate_train_and_evaluate(kept_ranks, flags, models, tmp_path, capsys, method):
    own = ["--teacher_model_name_or_path", models / "teacher"] if method == "distill" else ["--num_generations", 2]
    own += ["--reward_funcs", "get_soft_overlong_punishment"] * (method == "rloo")
    words = [
        *flags,
        "--method",
        method,
        *own,
        "--workers",
        2,
        "--per_device_train_batch_size",
        2,
        "--eval_fraction",
        0.3,
    ]
    report, results = planned(capsys, *words), kept_ranks(work, *words, world=2)[0]
    assert results["updates"] == report["total_updates"] and "eval_loss" in results["metrics"]
    assert (
        len(raysplit.trained_rows(tmp_path / "out")) == 3 * report["prompts"] == 3 * (13 - report["eval_rows"]["eval"])
    )


@pytest.mark.cluster
@pytest.mark.parametrize("is_paired", [False, True])
def test_kto_takes_the_steps_that_plan_said(kept_ranks, models, tmp_path, capsys, is_paired):
    rows = [
        f"q{n} ,{text},{text[::-2] if is_paired else ['TRUE', 'no'][n % 2]}"
        for n, text in enumerate(tiny.texts(21, 4, 9))
    ]
    (path := tmp_path / "rows.csv").write_text(
        "\n".join(["prompt,chosen,rejected" if is_paired else "prompt,completion,label", *rows])
    )
    words = [
        "--method",
        "kto",
        "--model",
        models / "llama",
        "--data",
        path,
        "--output_dir",
        tmp_path / "out",
        "--use_cpu",
    ]
    words += ["--workers", 2, "--per_device_train_batch_size", 4, "--num_train_epochs", 1, "--logging_steps", 1]
    report, results = planned(capsys, *words), kept_ranks(work, *words, world=2)[0]
    assert (report["rows"], report["updates"]) == (
        21 * (1 + is_paired),
        results["updates"],
    ) and "rewards/margins" in results["metrics"]
    assert (results["metrics"]["stream/rows"], results["metrics"]["stream/tokens"]) == (
        report["rows"],
        report["trained_tokens"],
    )


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--method", "grpo"], "need --reward_funcs"),
        (["--method", "grpo", *GRPO, "--packing"], "packing cannot work with --method grpo: every rank needs"),
        (["--method", "grpo", *GRPO, "--train_sampling_strategy", "batch_rebalance"], "batch_rebalance cannot work"),
        (
            ["--method", "grpo", *GRPO, "--workers", 1, "--per_device_train_batch_size", 2],
            "divisible by num_generations",
        ),
        (["--method", "grpo", "--reward_funcs", "own_rewards.none"], "own_rewards.none cannot be imported"),
        (["--method", "grpo", "--reward_funcs", "luck"], "Name one of accuracy_reward"),
        (["--method", "distill"], "needs a teacher"),
        (["--method", "async_grpo"], "needs vLLM. The nearest that can is GRPOTrainer"),
        (
            ["--method", "gkd"],
            "get_batch_samples, whose place a stream takes. The nearest that can is DistillationTrainer",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(flags, capsys, words, said):
    assert main(["plan", *map(str, [*flags, *words])]) == 1 and said in capsys.readouterr().err
