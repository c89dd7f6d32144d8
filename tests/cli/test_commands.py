"""The commands, as a user types them."""

import re

import pytest
import torch
import yaml

import raysplit
from raysplit.cli import doctor
from raysplit.cli.data.corpus import Corpus, Reading
from raysplit.cli.main import main
from raysplit.hf.data.replay import RecipeTransform
from tests.helpers.commands import ANSWERS, CONFIGS, planned
from tests.helpers.places import SAMPLES
from tests.helpers.streams import make_stream


@pytest.mark.slow
def test_plan_counts_what_the_rows_hold_and_draws_it(settings, capsys, tmp_path):
    settings = [*settings, "--packing_strategy", "bfd"]
    report = planned(capsys, CONFIGS / "zero3.yaml", *settings, "--plot", tmp_path / "plan.png")
    lengths = [len(f"q\n{answer}") + 1 for answer in ANSWERS]
    assert (report["rows"], report["tokens"], report["empty_rows"]) == (600, sum(lengths), 1)
    assert report["truncated_tokens"] == sum(max(0, length - 64) for length in lengths)
    assert (report["lengths"]["min"], report["lengths"]["max"]) == (min(lengths), max(lengths))
    assert report["deepspeed"]["train_batch_size"] == 16
    alone = planned(capsys, *settings, "--shuffle_dataset", "false")["per_worker"]
    assert alone["drift"] > 0 and alone["lost_tokens"] > 0
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_plan_prints_a_table_and_by_default_truncates_nothing_that_is_packed(settings, capsys):
    assert main(["plan", *settings]) == 0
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


@pytest.mark.slow
def test_plan_follows_as_many_workers_as_it_says_with_no_thread_for_each(settings, capsys):
    report = planned(capsys, *settings, "--workers", 1024, "--packing_strategy", "bfd")
    assert (report["steps"], report["filler_batches"]) == (1, 1024 - 600)


def test_a_checkpoint_of_state_version_1_resumes_on_the_rows_that_are_left(tmp_path):
    for name, sample in torch.load(SAMPLES / "command_states_v1.pt", weights_only=True).items():
        (tmp_path / name).write_bytes(sample["file"].numpy().tobytes())
        corpus = Corpus.open([str(tmp_path / name)], Reading(templates=sample["templates"], seed=0, chat=False))
        tables = list(corpus.shard())
        recipe = corpus.examples.recipe(tables[0])
        transform = RecipeTransform(recipe, None)
        stream = make_stream(corpus.shard(), batch_size=4, transform=transform, legacy_rows=recipe.legacy_rows)
        stream.load_state_dict(sample["state"])
        rest = sum(stream.step.size for _ in stream)
        assert (sample["yielded"] + rest, stream.stats.missing) == (90, 0) and stream.stats.skipped > 0, name


def test_the_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"raysplit {raysplit.__version__}\n"


def test_doctor_gives_a_fix_for_a_version_and_a_missing_compiler(monkeypatch):
    assert '"trl<2,>=1.14"' in doctor.check_versions({"trl": "0.9.0", "torch": "2.13.0+cpu"}).fix
    monkeypatch.setenv("PATH", "")
    assert "Install g++ and ninja" in doctor.check_compiler(has_deepspeed=True).fix
