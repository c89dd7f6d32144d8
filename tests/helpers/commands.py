"""Running the commands."""

import json
import subprocess
import sys

from raysplit.cli.main import main
from tests.helpers import tiny
from tests.helpers.places import ROOT

CONFIGS = ROOT / "configs"
ANSWERS = tiny.texts(300, longest=20) + tiny.texts(300, shortest=30, longest=90)


def planned(capsys, *words):
    assert main(["plan", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def command(*words, cwd, status=0):
    run = subprocess.run(
        [sys.executable, "-m", "raysplit", *map(str, words)], cwd=cwd, capture_output=True, text=True, timeout=300
    )
    assert run.returncode == status, run.stderr[-3000:]
    return run
