"""Where the command's rows come from: mixes, held-out rows, preference files and published data sets."""

import json
import subprocess
import sys

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from raysplit.cli import doctor
from raysplit.cli.data.layout import candidates
from raysplit.cli.main import main
from tests.helpers import hub, tiny
from tests.helpers.commands import CONFIGS, job_of, planned, write_rows
from tests.helpers.trainers import chat, pair

TEXTS = tiny.texts(400, shortest=8)


@pytest.fixture
def model(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return "--model", models / "llama"


def examples(corpus):
    return [row for table in corpus.shard() for row in corpus.examples_in(table)[0]]


def texts(*words):
    return [
        sorted(row["text"] for each in sets.values() for row in examples(each)) for sets in job_of("", *words).corpora()
    ]


@pytest.mark.slow
def test_plan_shows_each_sources_share_and_warns_of_many_passes(model, tmp_path, capsys, caplog):
    write_rows(tmp_path / "math.jsonl", [{"question": text[:5], "answer": text} for text in TEXTS])
    write_rows(tmp_path / "chats.jsonl", map(chat, TEXTS[:12]))
    words = CONFIGS / "mix.yaml", *model, "--max_length", 128, "--mix_stop", "all", "--eval_fraction", 0.25
    report = planned(capsys, *words)
    math, chats = report["sources"].values()
    assert (math["share"], math["passes"]) == (pytest.approx(0.7, abs=0.01), 1)
    assert math["rows"] + report["eval_rows"]["math"] == 400 and chats["rows"] + report["eval_rows"]["chat"] == 12
    assert chats["passes"] == pytest.approx(math["tokens"] * 3 / 7 / chats["tokens"], rel=0.05)
    assert "Source 'chat' would be trained on" in caplog.text and "Source 'math'" not in caplog.text
    assert report["steps"] == pytest.approx(report["trained_tokens"] / 128 / 2, abs=2)
    assert main(["plan", *map(str, words), "--plot", "plan.png"]) == 0 and "passes an epoch" in capsys.readouterr().out


def test_held_out_rows_depend_on_their_content_alone(model, tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"id": n, "text": text} for n, text in enumerate(TEXTS * 2)])
    pq.write_table(pa.table({"text": TEXTS[::-1] * 2}), tmp_path / "b.parquet")
    trained, held = texts(*model, "--data", "a.jsonl", "--eval_fraction", 0.2)
    assert sorted(trained + held) == sorted(TEXTS * 2) and not set(trained) & set(held) and 120 < len(held) < 200
    assert texts(*model, "--data", "b.parquet", "--eval_fraction", 0.2, "--seed", 1) == [trained, held]


@pytest.mark.parametrize("method", ["dpo", "reward"])
def test_plan_takes_pairs_and_every_flag_of_train_and_shows_what_balancing_gains(model, tmp_path, capsys, method):
    write_rows(tmp_path / "a.jsonl", map(pair, TEXTS))
    write_rows(tmp_path / "b.jsonl", (pair(text + "?") for text in TEXTS))
    flags = (
        "--eval_data",
        "b.jsonl",
        *("--chat", "false"),
        "--resume",
        "--max_failures",
        2,
        "--address",
        "auto",
        "--timeout_s",
        9,
        "--use_peft",
    )
    report = planned(capsys, *model, "--data", "a.jsonl", "--method", method, "--show", 1, *flags)
    assert (report["rows"], report["tokens"]) == (400, sum(2 + len(text) + 1 for text in TEXTS))
    assert (report["steps"], report["strategy"], report["eval_rows"]) == (25, "batch_rebalance", {"eval": 400})
    useful = planned(capsys, *model, "--data", "a.jsonl", "--method", method, "--fold", "false", "--chat", "false")[
        "useful_share"
    ]
    assert useful["unbalanced"] < useful["batch_rebalance"] < useful["group_by_length"] < 1
    assert report["useful_share"]["unbalanced"] > useful["batch_rebalance"]
    assert report["shown"][1]["spans"][-1]["text"].endswith(TEXTS[0][::-2] + "<eos>")


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        ({}, [], "use --method dpo"),
        ({"method": "dpo"}, [], 'pass --prompt "{question}\\n"'),
        ({"method": "orpo"}, [], "ORPO cannot run on a stream"),
        ({"method": "dpo", "packing": True}, [], "It belongs to --method sft"),
        (
            {"method": "dpo", "prompt": "{question} "},
            ["--lora_r", "4"],
            "lora_r is for training an adapter. Add --use_peft",
        ),
        ({"method": "dpo", "prompt": "{question} "}, ["--eval_fraction", "1e-9"], "eval_fraction leaves no row"),
        ({"text": "{chosen}", "lr_scheduler_type": "warmup_stable_decay"}, [], "needs the number of steps in advance"),
        ({"text": "{chosen}", "use_peft": True, "load_in_4bit": True}, [], "Run pip install bitsandbytes"),
        ({"text": "{chosen}", "deepspeed": {"tensor_parallel": {"autotp_size": 2}}}, ["--workers", "3"], "groups of 2"),
        ({"data": [{"path": "a.jsonl", "weight": -1}]}, [], "weight of 'a' must be a number of at least 0"),
        ({"data": [{"path": "a.jsonl", "weight": 1}, {"path": "a.jsonl", "name": "b"}]}, [], "'b' has no weight"),
        ({"data": [{"path": "a.jsonl", "wieght": 1}]}, [], "has the key wieght"),
        ({"mix_by": "tokens"}, [], "are for a mix"),
        ({"dataset_config": "en"}, [], "has no subsets"),
    ],
)
def test_mistakes_are_named_once_before_a_cluster_starts(model, tmp_path, capsys, monkeypatch, config, flags, words):
    monkeypatch.delattr("raysplit.cli.launch.cluster")
    if "bitsandbytes" in words:
        monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    write_rows(tmp_path / "a.jsonl", [{"question": "Why?", "chosen": "So.", "rejected": "No."}] * 3)
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({"data": "a.jsonl", **config}))
    assert main(["train", "job.yaml", *map(str, model), *flags]) == 1
    assert capsys.readouterr().err.count(words) == 1


def test_without_peft_there_is_a_one_line_fix(model, tmp_path, capsys, monkeypatch):
    write_rows(tmp_path / "a.jsonl", [{"text": "a"}])
    monkeypatch.setitem(sys.modules, "peft", None)
    assert main(["train", str(CONFIGS / "lora.yaml"), *map(str, model), "--data", "a.jsonl"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert 'pip install ".[peft]"' in line


def test_plan_and_doctor_use_the_data_parallel_size(model, tmp_path, capsys):
    write_rows(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS])
    config = {"deepspeed": {**tiny.zero(2), "train_batch_size": 16}, "parallelism_config": {"sp_size": 2}, "workers": 4}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(config))
    report = planned(capsys, "job.yaml", *model, "--data", "a.jsonl")
    assert (report["data_parallel_size"], report["steps"], report["deepspeed"]["train_batch_size"]) == (2, 25, 16)
    assert "data-parallel size 2, so 16" in doctor.check_batches(config, tmp_path, 4).detail
    assert not doctor.check_batches(config, tmp_path, 6).ok
    assert "so 21 rows" in doctor.check_batches({"global_batch_size": 21}, tmp_path, 2).detail
    assert (
        doctor.check_versions({"trl": "1.20.0", "ray": "2.59.0"}).detail == "tested: trl 1.20.0; untested: ray 2.59.0"
    )


def test_a_folder_laid_out_like_the_hubs_gives_the_subset_and_split_that_are_named(model, tmp_path, capsys):
    folder = hub.write_data_set(tmp_path / "tides")
    assert texts(*model, "--data", folder, "--dataset_config", "south", "--dataset_test_split", "held") == [
        hub.rows("south", "train"),
        hub.rows("south", "held"),
    ]
    words = ["plan", *map(str, model), "--data", str(folder)]
    assert main(words) == 1 and "['north', 'south']" in capsys.readouterr().err
    assert main([*words, "--dataset_config", "north", "--dataset_train_split", "other"]) == 1
    assert "Its splits are ['train', 'held']" in capsys.readouterr().err


def test_a_save_to_disk_folder_is_read_with_its_splits_and_its_selection(model, tmp_path):
    rows = datasets.Dataset.from_dict({"text": TEXTS * 6})
    datasets.DatasetDict(train=rows.select(range(5, 2300)), test=rows.select(range(5))).save_to_disk("both")
    rows.save_to_disk("one", num_shards=3)
    assert texts(*model, "--data", "both", "--eval_data", "both") == [sorted((TEXTS * 6)[5:2300]), sorted(TEXTS[:5])]
    assert texts(*model, "--data", "one") == [sorted(TEXTS * 6), []]


READ = """
import json
from raysplit.cli.data.corpus import Corpus, Reading
corpus = Corpus.open(["town/tides"], Reading(subset="south", split="held"))
print(json.dumps([row["text"] for table in corpus.shard() for row in corpus.examples_in(table)[0]]))
Corpus.open(["town/typo"], Reading())
"""


@pytest.mark.cluster
def test_a_data_set_on_a_mock_hub(tmp_path):
    with hub.serving(hub.write_data_set(tmp_path / "tides"), "town/tides") as served:
        own = served.environment(tmp_path / "cache")
        run = subprocess.run([sys.executable, "-c", READ], env=own, capture_output=True, text=True, timeout=120)
    assert json.loads(run.stdout or "null") == hub.rows("south", "held"), run.stderr[-3000:]
    assert "There is no file at town/typo, and as a data set on the Hub it cannot be read" in run.stderr


def test_an_empty_margin_is_0_and_one_that_is_not_finite_is_refused():
    layout, row = candidates({}, None, "reward")[0], {"prompt": "a", "chosen": "b", "rejected": "c"}
    assert [layout.example({**row, "margin": cell}, False)["margin"] for cell in ("1.5", "", None)] == [1.5, 0, 0]
    with pytest.raises(ValueError, match="margin is 'NaN', which is not a number"):
        layout.example({**row, "margin": "NaN"}, False)


@pytest.mark.parametrize("prompt", [{}, {"prompt": "Why?"}])
def test_a_system_column_starts_both_sides_of_a_pair_of_whole_chats(model, tmp_path, prompt):
    question, system = {"role": "user", "content": "Why?"}, {"role": "system", "content": "Be brief."}
    sides = {name: [question, {"role": "assistant", "content": name}] for name in ("chosen", "rejected")}
    path = write_rows(tmp_path / "pairs.jsonl", [{"system": "Be brief.", **prompt, **sides}])
    corpus = job_of("", *model, "--data", path, "--method", "dpo").corpora()[0][""]
    assert examples(corpus) == [{name: [system, *turns] for name, turns in sides.items()}]
