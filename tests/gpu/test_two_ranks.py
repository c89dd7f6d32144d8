"""Ranks in processes of their own, against one process: over NCCL on one GPU or two, and over gloo on none."""

import functools
import os
import socket
import time

import pytest
import torch
import torch.distributed as dist

from tests.helpers import tiny
from tests.helpers.devices import HAS_GPU
from tests.helpers.releases import skip_if_too_old_for

pytest.importorskip("trl")
from tests.helpers.trainers import RECIPES, Kit, outcome  # noqa: E402

ADAM = {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-3}
NAMES = ("sft_packed", "causal")
ENGINES = {"ddp": {}, "zero2": {"deepspeed": tiny.zero(2)}, "zero3": {"deepspeed": tiny.zero(3)}, "fsdp": {}}
# On CPUs, tests/hf and tests/fold have the others.
CASES = [*((each, 2) for each in ENGINES), ("zero2", 1), ("zero3", 1)] if HAS_GPU else [("zero3", 2), ("fsdp", 2)]


def join(rank, world, output):
    is_shared = 0 < torch.cuda.device_count() < world
    places = {"RANK": rank, "WORLD_SIZE": world, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": world, "OMP_NUM_THREADS": 1}
    network = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if is_shared:  # NCCL and the preflight check refuse two ranks on one GPU, unless each seems to be a host
        places |= {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "NCCL_HOSTID": f"rank-{rank}", "NCCL_IB_DISABLE": 1}
        socket.gethostname = lambda: f"rank-{rank}"
    os.environ.update({name: str(value) for name, value in (places | network).items()})
    if HAS_GPU:
        torch.cuda.set_device(places["LOCAL_RANK"])
    dist.init_process_group("nccl" if HAS_GPU else "gloo", f"file://{output}/store", rank=rank, world_size=world)


def on_the_host(model):
    return {name: each.float().cpu() for name, each in tiny.weights(model).items()}


def rank_main(rank, world, engine, models, output):
    join(rank, world, output)

    def trainer_of(name, fold=True, **settings):
        sizes = {"per_device_train_batch_size": 4 // world, "gradient_accumulation_steps": 2}
        settings |= {"use_cpu": not HAS_GPU, **sizes, **ADAM, **ENGINES[engine]}
        loading = {"distributed_config": {"fsdp_size": world}} if engine == "fsdp" else {}
        return RECIPES[name](Kit(models, output / name, True, settings, loading=loading, fold=fold))

    found = {}
    for name in NAMES:
        (unbroken := trainer_of(name, save_strategy="epoch")).train()
        found[name] = [on_the_host(unbroken.model)]
        (resumed := trainer_of(name)).train(str(output / name / "checkpoint-1"))
        found[name].append(on_the_host(resumed.model))
    for fold in (False, True):
        trainer = trainer_of("sft_chat", fold, bf16=True)
        found[fold] = trainer.train().metrics["stream/shared"], on_the_host(trainer.model)
    torch.save(found, output / f"{rank}.pt")
    dist.barrier()


@pytest.fixture(scope="module", params=CASES, ids=str)
def found(request, folder, tmp_path_factory):
    """DeepSpeed keeps its groups for the life of a process, so each case has new ones."""
    engine, world = request.param
    skip_if_too_old_for(engine)
    if "zero" in engine:
        pytest.importorskip("deepspeed")
    output = tmp_path_factory.mktemp("ranks")
    ranks = torch.multiprocessing.spawn(rank_main, (world, engine, folder, output), world, join=False)
    deadline = time.monotonic() + 300
    try:
        while not ranks.join(1):
            assert time.monotonic() < deadline, "the ranks hang"
    finally:
        for process in ranks.processes:
            process.kill()
    return torch.load(output / "0.pt")


@pytest.fixture(scope="module")
def alone(folder, tmp_path_factory):
    kit = Kit(folder, tmp_path_factory.mktemp("alone"), False, ADAM)
    return functools.cache(lambda name: outcome(RECIPES[name](kit)))


@pytest.mark.parametrize("name", NAMES)
def test_ranks_train_what_one_process_does_also_after_a_resume(found, alone, name):
    assert alone(name)["moved"] > 1e-3
    assert all(tiny.distance(each, alone(name)["weights"]) < 1e-4 for each in found[name])


def test_folded_ranks_in_bf16_are_as_near_to_one_process_in_fp32_as_unfolded_ones(found, alone):
    exact = alone("sft_chat")["weights"]
    (_, unfolded), (shared, folded) = found[False], found[True]
    errors = [torch.cat([(each[name] - exact[name]).flatten() for name in exact]).norm() for each in (folded, unfolded)]
    assert shared > 0 and errors[0] < 1.5 * errors[1]
