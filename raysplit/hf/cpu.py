"""Makes `use_cpu` the default of training arguments that are built on a CPU worker.

Without it, accelerate takes each worker for a job of its own, and TRL's configs refuse their own default of bf16.
Both happen in the constructor, before any call of raysplit's can see the arguments.
"""

import functools
from typing import Any

import wrapt

from raysplit.cluster import compat


def is_cpu_worker() -> bool:
    import torch

    if compat.in_train_worker():
        from ray.train.torch import get_device

        return get_device().type == "cpu"
    return torch.distributed.is_initialized() and not torch.accelerator.is_available()


@wrapt.when_imported("transformers.training_args")
def _default_to_cpu(module: Any) -> None:
    construct = module.TrainingArguments.__post_init__

    @functools.wraps(construct)
    def post_init(args: Any) -> None:
        args.use_cpu = args.use_cpu or is_cpu_worker()
        construct(args)

    module.TrainingArguments.__post_init__ = post_init
