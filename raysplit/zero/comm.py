"""Starting DeepSpeed's comm layer on the process group that Ray made."""

import importlib.util

import torch.distributed as dist

from raysplit.core.errors import InputError


def require_deepspeed() -> None:
    if importlib.util.find_spec("deepspeed") is None:
        raise InputError(
            "A DeepSpeed config was given, but DeepSpeed is not installed. Install raysplit's [deepspeed] extra."
        )


def start_deepspeed() -> None:
    """Until this has run, `zero.Init` takes the world size for 1."""
    require_deepspeed()
    import deepspeed

    if dist.is_initialized() and not deepspeed.comm.is_initialized():
        # On CPUs DeepSpeed would first compile a shared-memory operator, for 90 s, that gloo does not need.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(dist_backend=dist.get_backend(), verbose=False)
