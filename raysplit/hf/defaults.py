"""Fits transformers' constructors to a Ray worker. They run before any call of raysplit's can see their arguments.

On a CPU worker `use_cpu` becomes the default: without it, accelerate takes each worker for a job of its own, and TRL's
configs refuse their own default of bf16.
"""

import functools
import os
import threading
from typing import Any

import wrapt

from raysplit.cluster import compat
from raysplit.cluster.storage import find_relative
from raysplit.cluster.worker import is_cpu_worker


def this_process() -> str:
    return f"{os.uname().nodename} {os.getpid()}"


@wrapt.when_imported("transformers.training_args")
def _fit_arguments(module: Any) -> None:
    construct = module.TrainingArguments.__post_init__

    @functools.wraps(construct)
    def post_init(args: Any) -> None:
        args.use_cpu = args.use_cpu or is_cpu_worker()
        if compat.in_train_worker() and isinstance(args.deepspeed, str) and args.deepspeed.endswith(".json"):
            from raysplit.zero.config import read_config

            read_config(args.deepspeed)  # transformers would take a path that it cannot find for base64
            args.deepspeed = str(find_relative(args.deepspeed))
        if compat.in_train_worker() and args.deepspeed:
            from raysplit.zero.comm import start_deepspeed

            start_deepspeed()  # under ZeRO-3, the next model to be loaded asks DeepSpeed for the world size
        construct(args)
        args._raysplit_process = this_process()

    module.TrainingArguments.__post_init__ = post_init


@wrapt.when_imported("transformers.trainer_jit_checkpoint")
def _leave_signals_to_the_main_thread(module: Any) -> None:
    """Ray trains on another thread, where `enable_jit_checkpoint` could not set its handler, and would crash."""
    set_up = module.CheckpointManager.setup_signal_handler

    @functools.wraps(set_up)
    def on_the_main_thread(manager: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            set_up(manager)

    module.CheckpointManager.setup_signal_handler = on_the_main_thread
