import os

import pytest
import torch.distributed as dist
from accelerate.state import AcceleratorState

from tests.gpu import report
from tests.helpers import tiny
from tests.helpers.devices import HAS_GPU


def pytest_terminal_summary(terminalreporter):
    if "REQUIRE_GPU" in os.environ:
        terminalreporter.write_line(report.table(terminalreporter.stats))


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    assert HAS_GPU or "REQUIRE_GPU" not in os.environ, "there is no GPU here"
    return tiny.save_models(tmp_path_factory.mktemp("models"))


@pytest.fixture
def group(monkeypatch):
    """NCCL is the job's group, as under Ray on GPUs."""
    job = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in {**job, "GLOO_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, value)
    dist.init_process_group("nccl" if HAS_GPU else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
    AcceleratorState._reset_state(reset_partial_state=True)
