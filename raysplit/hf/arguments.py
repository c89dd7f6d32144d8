"""`prepare_arguments`: training arguments that are right for this worker."""

import os
from typing import TypeVar

import torch.distributed as dist
from accelerate.utils import DeepSpeedPlugin
from transformers import TrainingArguments
from transformers.integrations import deepspeed as integration

from raysplit.core.errors import InputError
from raysplit.hf.cpu import is_cpu_worker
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
