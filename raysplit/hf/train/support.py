"""What a trainer must be like to run on a stream, checked before its first step."""

from collections.abc import Mapping
from typing import Any

from transformers import Trainer

from raysplit.cluster.shard import is_ray
from raysplit.errors import InputError
from raysplit.health.logs import current_rank, logger
from raysplit.hf.data.dataset import StreamDataset
from raysplit.hf.data.finishing import for_the_trainer
from raysplit.hf.data.opening import is_streamed
from raysplit.hf.parallel.parallelism import Parallelism, distributed_config_of
from raysplit.hf.train import overrides
from raysplit.hf.train.arguments import check_batch_sizes, check_output_dir
from raysplit.hf.train.effects import warnings
from raysplit.hf.train.global_batch import max_tokens_of
from raysplit.hf.trl.prompts import check_settings
from raysplit.hf.trl.trainers import Kind, check_kind, is_sharded
from raysplit.zero.config import read_config

_MUST_MATCH = (
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "num_train_epochs",
    "max_steps",
    "dataloader_drop_last",
    "logging_strategy",
    "logging_steps",
    "eval_strategy",
    "eval_steps",
    "save_strategy",
    "save_steps",
    "packing",
    "packing_strategy",
    "max_length",
    "generation_batch_size",
    "num_generations",
    "num_iterations",
    "train_sampling_strategy",
)


def settings(trainer: Trainer) -> dict[str, Any]:
    """What must be the same on every rank."""
    found = {name: getattr(trainer.args, name) for name in _MUST_MATCH if hasattr(trainer.args, name)}
    stage = trainer.accelerator.state.deepspeed_plugin.zero_stage if trainer.is_deepspeed_enabled else None
    groups = trainer.get_tp_size() * trainer.get_sp_size()
    found["data-parallel size"] = f"{trainer.args.world_size / groups:g}"
    found["max_tokens"] = max_tokens_of(trainer.args)
    return {**found, "ZeRO stage": stage, "world size (the arguments)": trainer.args.world_size}


def features(trainer: Trainer, kind: Kind, fold: bool) -> list[str]:
    """Returns the features that this trainer uses, by their names in `health/seams.py`."""
    of_arguments = ("packing", "push_to_hub", "neftune_noise_alpha", "enable_jit_checkpoint")
    is_used = {
        kind.prefix: kind.is_trls,
        "fold": fold,
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "Ulysses": trainer.get_sp_size() > 1,
        "FSDP2": distributed_config_of(trainer.model),  # `is_sharded` is False on the releases that cannot train it
        **{name: getattr(trainer.args, name, None) for name in of_arguments},
    }
    is_used["packing"] = is_used["packing"] or getattr(trainer.args, "eval_packing", None)
    return [name for name, value in is_used.items() if value]


def _sets(trainer: Trainer) -> list[Any]:
    evaluated = trainer.eval_dataset
    return [trainer.train_dataset, *(evaluated.values() if isinstance(evaluated, Mapping) else [evaluated])]


def has_streams(trainer: Trainer) -> bool:
    return any(map(is_streamed, _sets(trainer)))


def can_weigh_batches(trainer: Trainer, kind: Kind) -> bool:
    """Whether raysplit knows this trainer's loss and its ranks. One with no stream may be of any kind."""
    if has_streams(trainer):
        return True
    alone = trainer.get_tp_size() * trainer.get_sp_size() * trainer.get_cp_size() == 1 and trainer.args.n_gpu <= 1
    return alone and kind.is_known and not kind.generates


def check_trainer(trainer: Trainer, kind: Kind) -> None:
    check_output_dir(trainer.args)
    for data in _sets(trainer):
        _check_data(trainer, kind, data)
    if has_streams(trainer):
        _check_kind(trainer, kind)
    if max_tokens_of(trainer.args) and not isinstance(trainer.train_dataset, StreamDataset | None):
        raise InputError("max_tokens cuts the steps of raysplit.as_dataset only. Train on that, or remove max_tokens.")
    if is_streamed(trainer.train_dataset):
        if kind.reads_columns_in_order:
            overrides.check_batch_sampler(trainer.args)
        overrides.refuse_overrides(trainer, overrides.FOR_TRAINING)
    if any(map(is_streamed, _sets(trainer)[1:])):
        overrides.refuse_overrides(trainer, overrides.FOR_EVALUATION)
    if is_sharded(trainer.model) and getattr(trainer.args, "sync_ref_model", False):
        raise InputError("sync_ref_model fails at its first sync under FSDP2. Turn it off, or use ZeRO-3.")
    if isinstance(trainer.train_dataset, StreamDataset):
        _check_completions(trainer.args, trainer.train_dataset)
    if current_rank() == 0:
        for warning in warnings(trainer):
            logger.warning("%s", warning)
    if trainer.is_deepspeed_enabled:
        _check_deepspeed(trainer)
    elif trainer.args.deepspeed:
        raise InputError(
            "The arguments have a DeepSpeed config, but the trainer is not using it. "
            "Call args = raysplit.prepare_arguments(args) before the model and the trainer are built."
        )


def _check_data(trainer: Trainer, kind: Kind, data: Any) -> None:
    if isinstance(data, StreamDataset):
        for part in for_the_trainer(trainer, kind, data).parts.values():
            part.head()
    elif is_ray(data) or type(data).__module__.startswith("ray."):
        raise InputError(
            "The trainer was given Ray's own shard or iterator, whose ranks do not keep in step. "
            "Pass raysplit.as_dataset(shard) or raysplit.iter_torch_batches(shard, ...) instead."
        )


def _check_completions(args: Any, data: StreamDataset) -> None:
    labellings = [part.recipe.find("build_labels") for part in data.parts.values()]
    used = [each is None or "completion_mask" in each.keywords["fn_kwargs"]["mask_columns"] for each in labellings]
    if getattr(args, "completion_only_loss", None) and not any(used):
        raise InputError(
            "completion_only_loss is set, but the rows have no completion, so it would do nothing. Give them prompt "
            "and completion, or a completion_mask. For the answers in a chat, use assistant_only_loss."
        )


def _check_kind(trainer: Trainer, kind: Kind) -> None:
    check_kind(type(trainer))
    if kind.generates:
        check_settings(trainer)
    Parallelism.of_trainer(trainer).data_parallel_size(trainer.args.world_size)
    if trainer.args.n_gpu > 1:
        raise InputError(f"This process would use {trainer.args.n_gpu} GPUs. Start one worker for each GPU instead.")
    if trainer.args.auto_find_batch_size:
        raise InputError("auto_find_batch_size would restart one rank without the others. Set a batch size instead.")


def _check_deepspeed(trainer: Trainer) -> None:
    if trainer.args.deepspeed:
        check_batch_sizes(trainer.args, read_config(trainer.args.deepspeed))
    whole = trainer.model is not None and not any(hasattr(each, "ds_id") for each in trainer.model.parameters())
    if whole and trainer.accelerator.state.deepspeed_plugin.zero_stage == 3 and current_rank() == 0:
        logger.warning(
            "Every worker holds the whole model until ZeRO-3 shards it at the start of training. To shard it as it "
            "loads, move from_pretrained below raysplit.prepare_arguments."
        )
