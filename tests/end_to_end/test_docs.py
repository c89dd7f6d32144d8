"""The examples in the README and the docs, as written but for a smaller model."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raysplit.cli.main import _parser
from tests.helpers.jobs import deadline
from tests.helpers.places import ROOT
from tests.helpers.site import warm

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = {"train": 41, "eval": 7}
# What the examples on a page leave behind, on each rank.
OUTCOMES = {
    "migration": "packs.stats.rows, trainer.state.log_history[-1]['stream/rows'], errors",
    "trainer": "sorted(by_id), trainer.state.epoch",
    "resume": "seen",
    "balancing": "batches.stats.rows",
    "mixing": "batches.stats.sources['eval'].rows, trainer.state.log_history[-1]",
    "troubleshooting": "step",
    "deepspeed": "engine.global_steps * 2 == packs.stats.steps > 0, trainer.state.epoch",
}
IMPORTS = "import ray.train.torch, raysplit, torch, transformers, trl, torch.distributed as dist"


def blocks(page, languages="python|diff"):
    """A diff counts as the code that it ends with."""
    found = re.findall(rf"^```({languages})\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [re.sub(r"^-.*\n|^[+ ]", "", code, flags=re.MULTILINE) if kind == "diff" else code for kind, code in found]


def test_links_lead_to_pages_and_headings_that_exist():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), (page, target)
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], page


def test_the_commands_parse_and_every_page_with_code_is_run():
    lines = [line for page in PAGES for code in blocks(page, "sh") for line in code.replace("\\\n", "").splitlines()]
    commands = [
        shlex.split(line.partition(" > ")[0], comments=True)[1:] for line in lines if line.startswith("raysplit ")
    ]
    rests = [_parser().parse_known_args(words)[1] for words in commands]
    assert len(rests) > 5 and not any(rests)
    assert {page.stem for page in PAGES if blocks(page)} == {*OUTCOMES, "README", "cluster"}


@pytest.mark.ray
def test_the_readmes_example_prints_what_the_readme_says(models, tmp_path):
    readme = ROOT / "README.md"
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    (tmp_path / "example.py").write_text(blocks(readme)[0].replace(MODEL, str(models / "llama")))
    environment = {**os.environ, "HOME": str(tmp_path), "OMP_NUM_THREADS": "1"}
    del environment[warm.VARIABLE]  # these workers import everything themselves, in the order that the example gives
    run = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600
    )
    assert run.returncode == 0, run.stderr[-3000:]
    counts = re.match(r"\d+ rows in \d+ epochs", blocks(readme, "text")[0])[0]  # steps depend on the tokenizer
    assert run.stdout.splitlines()[-1].startswith(counts)


@pytest.fixture(scope="module")
def outcomes(models, tmp_path_factory):
    """The script in cluster.md is the driver, and its workers run the examples of the other pages."""
    import raysplit

    folder = tmp_path_factory.mktemp("docs")
    shutil.copytree(ROOT / "configs", folder / "configs")
    for name, count in ROWS.items():
        (folder / name).mkdir()
        table = pa.table({"id": range(count), "text": [f"{n} squared is {n * n}." for n in range(count)]})
        pq.write_table(table, folder / name / "rows.parquet")
    pages = {name: blocks(ROOT / "docs" / f"{name}.md") for name in OUTCOMES}
    driver_diff = pages["migration"].pop(0)
    codes = {name: "\n".join([IMPORTS, *found]).replace(MODEL, str(models / "llama")) for name, found in pages.items()}
    wanted = dict(OUTCOMES)

    def train():
        import torch.distributed as dist

        os.chdir(folder)
        mine, by_rank = {}, [None, None]
        for name, code in codes.items():
            exec(code, names := {})
            mine[name] = eval(wanted[name], names)
        dist.all_gather_object(by_rank, mine)
        return by_rank

    with raysplit.local_cluster(), pytest.MonkeyPatch.context() as patch, deadline(600):
        patch.setenv("SHARED", str(folder))
        script = blocks(ROOT / "docs" / "cluster.md")[0].replace("max_failures=3", "max_failures=0")
        exec(script, names := {"train": train, "datasets": {}})
        exec(driver_diff, names)
    return {name: [rank[name] for rank in names["result"].return_value] for name in OUTCOMES}


@pytest.mark.ray
def test_the_examples_in_the_docs_do_what_they_say(outcomes):
    packed, trained, errors = zip(*outcomes["migration"], strict=True)
    assert sorted(errors[0]) == list(range(7)) and errors[0] == errors[1]
    assert (sum(packed), trained) == (41, (82, 82))
    assert outcomes["trainer"] == [(list(range(7)), 2)] * 2
    assert sorted(sum(outcomes["resume"], [])) == list(range(41))
    assert sum(outcomes["balancing"]) == 41
    small, logs = zip(*outcomes["mixing"], strict=True)
    assert sum(small) == logs[0]["stream/answers/rows"] == 7
    assert logs[0]["stream/answers/tokens"] / logs[0]["stream/tokens"] == pytest.approx(0.2, abs=0.03)
    assert outcomes["troubleshooting"] == [2, 2]
    assert outcomes["deepspeed"] == [(True, 3)] * 2
