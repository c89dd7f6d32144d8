import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

DATA = Path(__file__).parents[2] / "shared" / "data"
# torch asks DNS for the name behind each connection to its store, even on 127.0.0.1, and a lost query stops the store
# for 5 s. That is enough to change who is late, so the ranks of a test send none.
WORKER_ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1", "RES_OPTIONS": "attempts:0"}


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("cluster") is not None)


@pytest.fixture(scope="session", autouse=True)
def compiled_optimizer(request):
    """DeepSpeed compiles CPUAdam for 80 s on first use. This does it on the core that the quick tests leave idle."""
    if not any(item.path.name == "test_jobs.py" for item in request.session.items):
        yield
        return
    code = "from deepspeed.ops.op_builder import CPUAdamBuilder; CPUAdamBuilder().load(verbose=False)"
    with subprocess.Popen([sys.executable, "-c", code], env={**os.environ, "MAX_JOBS": "1"}):
        yield


def data_file(name):
    if not (DATA / name).exists():
        pytest.skip(f"{name} is not in ../shared/data")
    return DATA / name


@pytest.fixture(scope="session")
def gsm8k():
    return [json.loads(line) for line in data_file("gsm8k_train.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def cluster():
    import raysplit

    with raysplit.local_cluster(runtime_env={"env_vars": WORKER_ENVIRONMENT}):
        yield


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder of tiny models with random weights."""
    from tests.tiny import save_models

    return save_models(tmp_path_factory.mktemp("models"))
