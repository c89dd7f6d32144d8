"""`prepare_arguments`: training arguments that are right for this worker."""

import dataclasses
import os
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from accelerate.utils import DeepSpeedPlugin
from transformers import TrainingArguments
from transformers.integrations import deepspeed as integration

from raysplit.cluster import compat
from raysplit.cluster.storage import is_uri
from raysplit.cluster.worker import is_cpu_worker
from raysplit.errors import InputError
from raysplit.health.logs import current_rank, logger
from raysplit.health.preflight import check_network
from raysplit.health.watchdog import STARTUP_TIMEOUT_S
from raysplit.hf.parallel.parallelism import Parallelism
from raysplit.hf.train import as_given, global_batch
from raysplit.zero.comm import start_deepspeed
from raysplit.zero.config import batch_sizes, read_config

Arguments = TypeVar("Arguments", bound=TrainingArguments)


def prepare_arguments(
    args: Arguments, global_batch_size: int | None = None, max_tokens: int | None = None
) -> Arguments:
    """Fits `args` to this worker, in place, and returns them. Call it on every rank, before the model is loaded.

    Arguments remember the device and the world size of the process that built them, which may have been the driver.
    This works out again all that depends on those, and starts DeepSpeed's comm layer so that ZeRO-3 shards the model
    as it loads.

    Args:
        args: `TrainingArguments`, or one of TRL's configs.
        global_batch_size: The rows or packs in each update, on any number of workers. It need not divide.
            `per_device_train_batch_size` is then a ceiling, and raysplit chooses the accumulation.
        max_tokens: The most tokens that a rank computes in one step. It changes no update. By default it is the batch
            size times the longest row so far.
    """
    if not isinstance(args, TrainingArguments):
        raise InputError(f"prepare_arguments takes TrainingArguments or a TRL config, not a {type(args).__name__}.")
    check_output_dir(args)
    if max_tokens is not None:
        global_batch.ask_for_max_tokens(args, max_tokens)
    config = read_config(args.deepspeed) if args.deepspeed else None
    if global_batch_size is not None or global_batch.held_batch(args):
        global_batch.ask_for(args, global_batch_size, Parallelism.of(config, args.parallelism_config), _world())
    if config is not None:
        check_batch_sizes(args, config)
        _fit_groups(args, config)
        start_deepspeed(args.use_cpu and not compat.in_train_worker())
    elif "ACCELERATE_CONFIG_DS_FIELDS" not in os.environ:  # `accelerate launch` sets it, and brings its own config
        # Arguments built earlier in this process leave DeepSpeed switched on for all later ones.
        args.deepspeed_plugin = None
        os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
        integration.unset_hf_deepspeed_config()
    is_foreign = as_given.is_from_another_process(args)
    if is_cpu_worker():
        args.use_cpu = True
        args.dataloader_pin_memory = False
    elif args.use_cpu and compat.in_train_worker() and is_foreign:
        # A driver with no GPU cannot build TRL's arguments without it.
        logger.warning("use_cpu was set where the arguments were built. This worker has a GPU, so it is turned off.")
        args.use_cpu = False
        args.dataloader_pin_memory = True
    if is_foreign:
        as_given.fit_again(args, _world())
    if args.fsdp and args.use_cpu and current_rank() == 0:
        logger.warning(
            "On CPUs fsdp=True shards nothing: each worker holds the whole model. To shard it, load it with "
            "from_pretrained(..., distributed_config={'fsdp_size': workers})."
        )
    vars(args).pop("_setup_devices", None)
    check_network(args.device, STARTUP_TIMEOUT_S)  # reading the device sets up accelerate's state
    if args.device.type == "cpu":  # accelerate says "cpu:0", which torch cannot load an optimizer's state to
        vars(args)["_setup_devices"] = torch.device("cpu")
    if dist.is_initialized() and args.ddp_timeout != TrainingArguments.ddp_timeout:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=args.ddp_timeout))  # Ray made the group before
    if config is not None:
        args.hf_deepspeed_config = integration.HfTrainerDeepSpeedConfig(config)
        args.hf_deepspeed_config.trainer_config_process(args)
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        args.deepspeed_plugin = DeepSpeedPlugin(hf_ds_config=args.hf_deepspeed_config)
    return args


def check_output_dir(args: TrainingArguments) -> None:
    if is_uri(args.output_dir):
        raise InputError(
            f"output_dir is {args.output_dir}, but Trainer writes only to folders. Give it a local one, and pass the "
            "URI as RunConfig(storage_path=...): checkpoints are uploaded there."
        )


def check_batch_sizes(args: TrainingArguments, config: dict) -> None:
    width = Parallelism.of(config, args.parallelism_config).data_parallel_size(_world())
    batch_sizes(config, width, args.per_device_train_batch_size, args.gradient_accumulation_steps)


def _world() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def _fit_groups(args: TrainingArguments, config: dict) -> None:
    groups = Parallelism.of(config, args.parallelism_config)
    given = args.parallelism_config
    if groups.group_size > 1:
        config["train_batch_size"] = "auto"  # it has been checked, and transformers would check it against all ranks
    if groups.sequence > 1 and given.dp_replicate_size * given.dp_shard_size == 1:
        args.parallelism_config = dataclasses.replace(given, dp_replicate_size=groups.data_parallel_size(_world()))
