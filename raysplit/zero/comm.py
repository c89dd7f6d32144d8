"""Starting DeepSpeed's comm layer on the process group that Ray made."""

import functools
import importlib.util
import os
import threading
from typing import Any

import torch.distributed as dist
from packaging.version import Version

from raysplit.cluster.worker import is_cpu_worker, use_own_share_of_cores
from raysplit.errors import InputError
from raysplit.health.logs import current_rank, logger, show_libraries_warnings_once

_COMPILING_S = 8  # loading an operator that has been compiled takes less
_WAITS_FOR_EVERY_GATHER = Version("0.20.3")


def require_deepspeed() -> None:
    if importlib.util.find_spec("deepspeed") is None:
        raise InputError(
            "A DeepSpeed config was given, but DeepSpeed is not installed. Install raysplit's [deepspeed] extra."
        )


def start_deepspeed(use_cpu: bool = False) -> None:
    """Until this has run, `zero.Init` takes the world size for 1."""
    require_deepspeed()
    # Not on a driver, whose environment the GPU workers of a local cluster would inherit.
    if on_cpus := dist.is_initialized() and (use_cpu or is_cpu_worker()):
        os.environ["DS_ACCELERATOR"] = "cpu"  # DeepSpeed picks any GPU that it sees, as it is imported
    import deepspeed

    if on_cpus and (picked := deepspeed.get_accelerator().device_name()) != "cpu":
        raise InputError(
            f"This is a CPU worker, and DeepSpeed picked {picked} when it was imported. Import it inside the training "
            "function, after raysplit's first call, or set DS_ACCELERATOR=cpu in the workers' environment."
        )
    use_own_share_of_cores()
    show_libraries_warnings_once()
    _tell_of_compiling()
    if on_cpus and Version(deepspeed.__version__) < _WAITS_FOR_EVERY_GATHER:
        _gather_one_parameter_at_a_time()
    if dist.is_initialized() and not deepspeed.comm.is_initialized():
        # On CPUs DeepSpeed would first compile a shared-memory operator, for 90 s, that gloo does not need.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(dist_backend=dist.get_backend(), verbose=False)


@functools.cache
def _gather_one_parameter_at_a_time() -> None:
    """ZeRO-3 waits only for the last of several gathers. gloo ends them in any order, which leaves garbage weights."""
    from deepspeed.runtime.zero.partition_parameters import Init

    gather = Init._allgather_params_coalesced

    def in_turn(init: Any, parameters: list[Any], *arguments: Any, **keywords: Any) -> None:
        for parameter in parameters:
            gather(init, [parameter], *arguments, **keywords)

    Init._allgather_params_coalesced = in_turn


@functools.cache
def _tell_of_compiling() -> None:
    """DeepSpeed builds an operator at its first use, in silence."""
    from deepspeed.ops.op_builder.builder import OpBuilder

    load = OpBuilder.jit_load

    @functools.wraps(load)
    def jit_load(builder: Any, *arguments: Any, **keywords: Any) -> Any:
        said = f"DeepSpeed is compiling its {builder.name} operator. That takes a minute or two, once on each machine."
        notice = threading.Timer(_COMPILING_S, logger.warning, [said])
        if current_rank() == 0:
            notice.start()
        try:
            return load(builder, *arguments, **keywords)
        finally:
            notice.cancel()

    OpBuilder.jit_load = jit_load
