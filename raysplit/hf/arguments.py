"""`prepare_arguments`: training arguments that are right for this worker."""

import functools
import os
from typing import TypeVar

import torch
import torch.distributed as dist
from accelerate.utils import DeepSpeedPlugin
from transformers import TrainingArguments
from transformers.integrations import deepspeed as integration

from raysplit.cluster import compat
from raysplit.core.errors import InputError
from raysplit.zero.comm import start_deepspeed
from raysplit.zero.config import batch_sizes, read_config

Arguments = TypeVar("Arguments", bound=TrainingArguments)


def prepare_arguments(args: Arguments) -> Arguments:
    """Fits `args` to this worker, in place, and returns them. Call it before the model is loaded.

    Arguments remember the device and the world size of the process that built them, which may have been the driver.
    This works both out again, and starts DeepSpeed's comm layer so that ZeRO-3 shards the model as it loads.
    """
    if not isinstance(args, TrainingArguments):
        raise InputError(f"prepare_arguments takes TrainingArguments or a TRL config, not a {type(args).__name__}.")
    config = read_config(args.deepspeed) if args.deepspeed else None
    if config is not None:
        check_batch_sizes(args, config)
        start_deepspeed()
    elif "ACCELERATE_CONFIG_DS_FIELDS" not in os.environ:  # `accelerate launch` sets it, and brings its own config
        # Arguments built earlier in this process leave DeepSpeed switched on for all later ones.
        args.deepspeed_plugin = None
        os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
        integration.unset_hf_deepspeed_config()
    if is_cpu_worker():
        args.use_cpu, args.dataloader_pin_memory = True, False
    vars(args).pop("_setup_devices", None)
    args.device  # noqa: B018 (reading it sets up accelerate's state)
    if config is not None:
        args.hf_deepspeed_config = integration.HfTrainerDeepSpeedConfig(config)
        args.hf_deepspeed_config.trainer_config_process(args)
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        args.deepspeed_plugin = DeepSpeedPlugin(hf_ds_config=args.hf_deepspeed_config)
    return args


def check_batch_sizes(args: TrainingArguments, config: dict) -> None:
    world = dist.get_world_size() if dist.is_initialized() else 1
    batch_sizes(config, world, args.per_device_train_batch_size, args.gradient_accumulation_steps)


def is_cpu_worker() -> bool:
    if compat.in_train_worker():
        from ray.train.torch import get_device

        return get_device().type == "cpu"
    return dist.is_initialized() and not torch.accelerator.is_available()


def _default_to_cpu_on_cpu_workers() -> None:
    """Without `use_cpu`, a TRL config fails on a CPU worker in its constructor, before `prepare_arguments` sees it."""
    construct = TrainingArguments.__post_init__

    @functools.wraps(construct)
    def post_init(args: TrainingArguments) -> None:
        args.use_cpu = args.use_cpu or is_cpu_worker()
        construct(args)

    TrainingArguments.__post_init__ = post_init


_default_to_cpu_on_cpu_workers()
