"""Two ranks, over NCCL where there are two GPUs and over gloo where there is none, against one process."""

import importlib.util
import os
import time

import pytest
import torch
import torch.distributed as dist

from tests.helpers import tiny
from tests.helpers.devices import HAS_GPU

pytest.importorskip("trl")
from tests.helpers.trainers import RECIPES, Kit, outcome  # noqa: E402

SETTINGS = {"use_cpu": not HAS_GPU, "optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-3}
WAYS = {"ddp": None} | ({"zero3": tiny.zero(3)} if importlib.util.find_spec("deepspeed") else {})

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")


def rank_main(rank, models, output):
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "OMP_NUM_THREADS": 1}
    network = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0, "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update({name: str(value) for name, value in (places | network).items()})
    if HAS_GPU:
        torch.cuda.set_device(rank)
    dist.init_process_group("nccl" if HAS_GPU else "gloo", f"file://{output}/store", rank=rank, world_size=2)
    for way, deepspeed in WAYS.items():
        settings = {"deepspeed": deepspeed, "gradient_accumulation_steps": 4, **SETTINGS}
        weights = outcome(RECIPES["sft_packed"](Kit(models, output / way, True, settings)))["weights"]
        torch.save(weights, output / f"{way}.{rank}.pt")
    dist.barrier()


@pytest.fixture(scope="module")
def output(folder, tmp_path_factory):
    output = tmp_path_factory.mktemp("ranks")
    ranks = torch.multiprocessing.spawn(rank_main, (folder, output), 2, join=False)
    deadline = time.monotonic() + 300
    try:
        while not ranks.join(1):
            assert time.monotonic() < deadline, "the ranks hang"
    finally:
        for process in ranks.processes:
            process.kill()
    return output


@pytest.mark.parametrize("way", WAYS)
def test_two_ranks_train_what_one_process_does(folder, output, way):
    alone = outcome(RECIPES["sft_packed"](Kit(folder, output / "alone", False, SETTINGS | {"use_cpu": True})))
    assert alone["moved"] > 1e-3
    assert tiny.distance(torch.load(output / f"{way}.0.pt", "cpu"), alone["weights"]) < 1e-4
