import socket

import huggingface_hub
import pytest

import raysplit
from raysplit.cluster.remote import reaching
from raysplit.health.kernels import check_hub_kernels, naming_hub_kernels

kernels = pytest.importorskip("kernels")
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_hub(monkeypatch, tmp_path):
    """The Hub's address is a port of this test's own, on which nothing listens."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{unused.getsockname()[1]}")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
        yield


def test_a_failed_fetch_names_the_variable_and_no_other_error_does():
    with pytest.raises(raysplit.RaysplitError, match="USE_HUB_KERNELS=NO"), naming_hub_kernels(), reaching("a/model"):
        kernels.get_kernel("kernels-community/activation", version=1)
    with pytest.raises(ConnectionError), naming_hub_kernels():
        raise ConnectionError


def test_the_doctors_check_fails_only_where_a_model_would_need_the_hub(monkeypatch):
    check_hub_kernels("cpu")
    with pytest.raises(raysplit.RaysplitError, match="USE_HUB_KERNELS=NO"):
        check_hub_kernels("cuda")
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")
    check_hub_kernels("cuda")
