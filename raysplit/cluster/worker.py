"""What a worker has to work with."""

import os

from raysplit.cluster import compat


def is_cpu_worker() -> bool:
    """A Ray worker with no GPU of its own still sees those of its node."""
    import torch

    if compat.in_train_worker():
        from ray.train.torch import get_device

        return get_device().type == "cpu"
    return torch.distributed.is_initialized() and not torch.accelerator.is_available()


def use_own_share_of_cores() -> None:
    """Ray gives a GPU worker one thread, on which an offloaded optimizer would run. A number that was set holds."""
    if not compat.in_train_worker() or is_cpu_worker():
        return
    import ray.train
    import torch

    is_set = "OMP_NUM_THREADS" in ray.get_runtime_context().runtime_env.get("env_vars", {})
    if not is_set and torch.get_num_threads() == 1:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // ray.train.get_context().get_local_world_size()))
