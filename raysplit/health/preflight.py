"""What the ranks compare before the first step."""

import itertools
import json
import socket
import sys
from collections import Counter
from collections.abc import Mapping
from datetime import timedelta
from importlib import metadata
from typing import Any

import torch
import torch.distributed as dist

from raysplit.cluster import compat
from raysplit.errors import InputError, RaysplitError
from raysplit.health.agreement import differences
from raysplit.health.pulse import process_pulse
from raysplit.health.rendezvous import job_store, meet

LIBRARIES = ("raysplit", "ray", "torch", "transformers", "trl", "accelerate", "datasets", "deepspeed")

_COLLECTIVE_TIMEOUT_S = 120
_ordinals = itertools.count()
_checked_group: Any = None


def preflight(settings: Mapping[str, Any], device: torch.device, timeout: float) -> None:
    """Collective. Raises the same error on every rank unless they make one job and share `settings`."""
    worlds = {f"world size ({library})": size for library, size in world_sizes().items()}
    facts = {name: str(value) for name, value in {**worlds, **versions(), **settings}.items()}
    place = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else str(device)
    everyone: list[Any] = [[facts, f"{place} on {socket.gethostname()}" if device.type != "cpu" else None]]
    if dist.is_initialized():
        store = job_store(f"preflight/{next(_ordinals)}")
        message = json.dumps(everyone[0])
        posts = meet(
            store, dist.get_rank(), dist.get_world_size(), "the preflight check", timeout, message, process_pulse()
        )
        everyone = list(map(json.loads, posts))
    if problem := find_problem([facts for facts, _ in everyone], [place for _, place in everyone]):
        raise InputError(problem)
    check_network(device, timeout)


def check_network(device: torch.device, timeout: float) -> None:
    """Collective, once for a process group. It comes before the collectives of a model's loading, to explain theirs."""
    global _checked_group
    if dist.is_initialized() and dist.get_world_size() > 1 and _checked_group is not dist.group.WORLD:
        rank = dist.get_rank()
        world = dist.get_world_size()
        meet(job_store("network"), rank, world, "the network check", timeout, pulse=process_pulse())
        _try_collective(device, min(timeout, _COLLECTIVE_TIMEOUT_S))
        _checked_group = dist.group.WORLD


def find_problem(by_rank: list[dict[str, str]], devices: list[str | None]) -> str | None:
    worlds = [name for facts in by_rank for name in facts if name.startswith("world size")]
    fixes = []
    shown = []
    if len({facts[name] for facts in by_rank for name in worlds if name in facts}) > 1:
        shown += worlds
        fixes.append(
            "The libraries disagree on the world size, so workers would train alone. Run the job with Ray's "
            "TorchTrainer, and call raysplit.prepare_arguments(args) before the model and the trainer are built."
        )
    if any(count > 1 for device, count in Counter(devices).items() if device):
        by_rank = [{**facts, "device": str(device)} for facts, device in zip(by_rank, devices, strict=True)]
        shown.append("device")
        fixes.append("Two ranks share a device. Give each worker one GPU, with ScalingConfig(use_gpu=True).")
    if differences([{name: value for name, value in facts.items() if name not in shown} for facts in by_rank]):
        fixes.append("Give every rank the same settings, and install the same versions on every node.")
    return f"The preflight check failed:\n{differences(by_rank, shown)}\n{' '.join(fixes)}" if fixes else None


def world_sizes() -> dict[str, int]:
    """As each library that is in use sees it."""
    sizes = {"torch": dist.get_world_size() if dist.is_initialized() else 1}
    if compat.in_train_worker():
        sizes["Ray"] = sys.modules["ray.train"].get_context().get_world_size()
    if (state := sys.modules.get("accelerate.state")) and "num_processes" in state.PartialState._shared_state:
        sizes["accelerate"] = state.PartialState._shared_state["num_processes"]
    if (comm := sys.modules.get("deepspeed.comm")) and comm.is_initialized():
        sizes["DeepSpeed"] = comm.get_world_size()
    return sizes


def versions() -> dict[str, str | None]:
    return {name: next((found.version for found in metadata.distributions(name=name)), None) for name in LIBRARIES}


def _try_collective(device: torch.device, timeout: float) -> None:
    ones = torch.ones(1, device=device)
    try:
        dist.all_reduce(ones, async_op=True).wait(timedelta(seconds=timeout))
        if ones.item() != dist.get_world_size():
            raise RuntimeError(f"the sum of one from each rank came to {ones.item()}")
    except RuntimeError as error:
        raise RaysplitError(
            f"Every rank arrived, but a small all_reduce on {dist.get_backend()} failed: {error}. Check that the nodes "
            "reach each other, set NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME, and rerun with NCCL_DEBUG=INFO."
        ) from error
