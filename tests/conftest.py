import contextlib
import os
import socket
import subprocess
import sys
import tempfile

import pytest
from hypothesis import settings

from tests.helpers.places import WORKER_ENVIRONMENT
from tests.helpers.site import warm

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A file's tests share a process, for their fixtures. Those that start Ray run in one lane for each four cores."""
    lanes = max(1, getattr(config, "workerinput", {}).get("workercount", 1) // 4)
    ray_files = sorted({item.path for item in items if item.get_closest_marker("ray")})
    for item in items:
        if item.get_closest_marker("ray"):
            item.add_marker(pytest.mark.cluster)
            item.add_marker(pytest.mark.xdist_group(f"ray {ray_files.index(item.path) % lanes}"))
            item.fixturenames.insert(0, "warm_python")
        elif not item.get_closest_marker("soak"):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name} {item.path.stem}"))
    items.sort(key=lambda item: item.get_closest_marker("cluster") is not None)


@pytest.fixture(scope="session")
def warm_python():
    """From here on, Ray's workers and the commands start with their slow imports done."""
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,  # which the test hosts see too
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
        pytest.MonkeyPatch.context() as patch,
    ):
        listener.bind(f"{folder}/socket")
        listener.listen(64)
        for name, value in (WORKER_ENVIRONMENT | {warm.VARIABLE: f"{folder}/socket"}).items():
            patch.setenv(name, value)
        words, environment = [sys.executable, "-u", "-m", "warm", str(listener.fileno())], {"HF_HUB_OFFLINE": "1"}
        with subprocess.Popen(words, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=os.environ | environment):
            listener.close()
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


@pytest.fixture(scope="module")
def kept_ranks(tmp_path_factory):
    """As `ranks`, but the tests of a module share the processes."""
    from tests.helpers.processes import KeptRanks

    with contextlib.closing(KeptRanks(tmp_path_factory.mktemp("ranks"))) as kept:
        yield kept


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
