"""Where the tests find their files, and what their workers are started with."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "tests" / "samples"
DATA = ROOT.parent / "shared" / "data"
# torch asks DNS for the name behind each connection to its store, even on 127.0.0.1, and a lost query stops the store
# for 5 s. That is enough to change who is late, so the ranks of a test send none.
WORKER_ENVIRONMENT = {
    "PYTHONPATH": f"{ROOT}:{ROOT}/tests/helpers/site",
    "OMP_NUM_THREADS": "1",
    "RES_OPTIONS": "attempts:0",
}


def data_file(name):
    if not (DATA / name).exists():
        pytest.skip(f"{name} is not in ../shared/data")
    return DATA / name
