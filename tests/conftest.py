import os
import subprocess
import sys

import pytest
from hypothesis import settings

from tests.helpers.places import WORKER_ENVIRONMENT

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("cluster") is not None)


@pytest.fixture(scope="session", autouse=True)
def compiled_optimizer(request):
    """DeepSpeed compiles CPUAdam for 80 s on first use. This does it on the core that the quick tests leave idle."""
    if not any(item.path.name in ("test_set_up.py", "test_trainers.py") for item in request.session.items):
        yield
        return
    code = "from deepspeed.ops.op_builder import CPUAdamBuilder; CPUAdamBuilder().load(verbose=False)"
    with subprocess.Popen([sys.executable, "-c", code], env={**os.environ, "MAX_JOBS": "1"}):
        yield


@pytest.fixture(scope="module")
def cluster():
    import raysplit

    with raysplit.local_cluster(runtime_env={"env_vars": WORKER_ENVIRONMENT}):
        yield


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder of tiny models with random weights."""
    from tests.helpers.tiny import save_models

    return save_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session", name="settings")
def command_settings(models, tmp_path_factory):
    """Flags for a CSV of short rows and then long ones, and one row with no text."""
    from tests.helpers.commands import ANSWERS

    path = tmp_path_factory.mktemp("my data") / "rows.csv"
    path.write_text("".join(["Question,Answer\n,\n", *(f"q,{answer}\n" for answer in ANSWERS)]))
    sizes = ["--workers", "2", "--max_length", "64", "--per_device_train_batch_size", "8"]
    return ["--data", str(path), "--model", str(models / "llama"), "--text", "{question}\\n{answer}", *sizes]


@pytest.fixture
def ranks(tmp_path):
    """Runs a function on ranks that are plain processes."""
    from tests.helpers.processes import Ranks

    return Ranks(tmp_path)


@pytest.fixture
def kit(models, tmp_path):
    """Builds trainers on streams."""
    from tests.helpers.trainers import Kit

    return Kit(models, tmp_path / "out", True)


@pytest.fixture(scope="session")
def alone(models, tmp_path_factory):
    """Builds the stock trainers, on rows in memory."""
    from tests.helpers.trainers import Kit

    return Kit(models, tmp_path_factory.mktemp("alone"), False)
