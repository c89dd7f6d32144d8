"""DeepSpeed's config: reading it, and resolving "auto" for this world size."""

import copy
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from raysplit.cluster.storage import find_relative
from raysplit.errors import InputError
from raysplit.zero.comm import start_deepspeed

_TOTAL = "train_batch_size"
_MICRO = "train_micro_batch_size_per_gpu"
_ACCUMULATION = "gradient_accumulation_steps"


def deepspeed_config(
    config: Mapping[str, Any] | str | os.PathLike[str],
    *,
    model: Any = None,
    per_device_train_batch_size: int | None = None,
    gradient_accumulation_steps: int | None = None,
    learning_rate: float | None = None,
    weight_decay: float | None = None,
    adam_betas: tuple[float, float] | None = None,
    adam_epsilon: float | None = None,
    max_grad_norm: float | None = None,
    warmup_steps: int | None = None,
    max_steps: int | None = None,
    bf16: bool | None = None,
    fp16: bool | None = None,
) -> dict[str, Any]:
    """A copy of `config` for `deepspeed.initialize`, with every "auto" resolved. The keywords are `Trainer`'s.

    It also starts DeepSpeed's comm layer on the process group, so that `deepspeed.zero.Init` sees the world size.

    Args:
        config: A dict, or the path of a JSON file.
        model: A model or its config, whose hidden size gives the bucket sizes and whose dtype gives the precision.
    """
    resolved = read_config(config)
    world = dist.get_world_size() if dist.is_initialized() else 1
    world = data_parallel_size(world, tensor_parallel_size(resolved) * resolved.get("sequence_parallel_size", 1))
    resolved |= batch_sizes(resolved, world, per_device_train_batch_size, gradient_accumulation_steps)
    hidden = hidden_size(model)
    dtype = getattr(model, "dtype", None)
    if bf16 is None and fp16 is None and dtype is not None:
        bf16 = dtype == torch.bfloat16
        fp16 = dtype == torch.float16
    sources = {
        "gradient_clipping": ("max_grad_norm", max_grad_norm),
        "optimizer.params.lr": ("learning_rate", learning_rate),
        "optimizer.params.betas": ("adam_betas", adam_betas and list(adam_betas)),
        "optimizer.params.eps": ("adam_epsilon", adam_epsilon),
        "optimizer.params.weight_decay": ("weight_decay", weight_decay),
        "scheduler.params.warmup_min_lr": ("", 0),
        "scheduler.params.warmup_max_lr": ("learning_rate", learning_rate),
        "scheduler.params.warmup_num_steps": ("warmup_steps", warmup_steps),
        "scheduler.params.total_num_steps": ("max_steps", max_steps),
        "bf16.enabled": ("bf16", False if bf16 is None and fp16 is not None else bf16),
        "fp16.enabled": ("fp16", False if fp16 is None and bf16 is not None else fp16),
        # The sizes that Trainer picks.
        "zero_optimization.reduce_bucket_size": ("model", hidden and hidden * hidden),
        "zero_optimization.stage3_prefetch_bucket_size": ("model", hidden and int(0.9 * hidden * hidden)),
        "zero_optimization.stage3_param_persistence_threshold": ("model", hidden and 10 * hidden),
        _MICRO: ("per_device_train_batch_size", None),
        _TOTAL: ("per_device_train_batch_size", None),
    }
    unresolved = []
    for path, section, key in list(autos(resolved)):
        keyword, section[key] = sources.get(path, (None, None))
        if section[key] is None:
            unresolved.append(f"  {path}: " + (f"pass {keyword}=" if keyword else "write a value in the config"))
    if unresolved:
        raise InputError('These "auto" values could not be resolved:\n' + "\n".join(unresolved))
    if dist.is_initialized():
        start_deepspeed()
    return resolved


def read_config(config: Mapping[str, Any] | str | os.PathLike[str]) -> dict[str, Any]:
    if isinstance(config, Mapping):
        return copy.deepcopy(dict(config))
    try:
        loaded = json.loads(find_relative(config).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"The DeepSpeed config {os.fspath(config)!r} cannot be read from {Path.cwd()}: {error}. "
            "Send it with `ray job submit --working-dir`, give a full path that every worker has, or pass a dict."
        ) from error
    if not isinstance(loaded, dict):
        raise InputError(f"The DeepSpeed config {os.fspath(config)!r} must hold one JSON object.")
    return loaded


def autos(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, dict[str, Any], str]]:
    """The dotted path, the section and the key of each "auto"."""
    for key, value in section.items():
        if isinstance(value, dict):
            yield from autos(value, f"{prefix}{key}.")
        elif isinstance(value, str) and value == "auto":
            yield prefix + key, section, key


def batch_sizes(config: Mapping[str, Any], world: int, micro: int | None, accumulation: int | None) -> dict[str, Any]:
    """DeepSpeed's three batch settings, from those that the config fixes and those that the caller has.

    `world` is the data-parallel size.
    """
    fixed = {key: config[key] for key in (_TOTAL, _MICRO, _ACCUMULATION) if config.get(key, "auto") != "auto"}
    for key, value in fixed.items():
        if not isinstance(value, int) or value < 1:
            raise InputError(f'{key} in the DeepSpeed config must be "auto" or a whole number above 0, not {value!r}.')
    for key, given in ((_MICRO, micro), (_ACCUMULATION, accumulation)):
        if given is not None and fixed.setdefault(key, given) != given:
            raise InputError(
                f'The DeepSpeed config has {key}={fixed[key]}, but the arguments say {given}. Make it "auto".'
            )
    total = fixed.get(_TOTAL)
    micro = fixed.get(_MICRO)
    accumulation = fixed.get(_ACCUMULATION)
    accumulation = accumulation or (max(1, total // (micro * world)) if total and micro else 1)
    micro = micro or (total and max(1, total // (accumulation * world)))
    if not micro:
        return {_TOTAL: "auto", _MICRO: "auto", _ACCUMULATION: accumulation}
    product = micro * accumulation * world
    if total and total != product:
        each = total // world if total % world == 0 else 0
        pairs = [f"{size} x {each // size}" for size in range(1, min(each, 4096) + 1) if each % size == 0]
        keep = f"batch size x accumulation can be {', '.join(pairs)}" if pairs else "use a worker count that divides it"
        raise InputError(
            f"train_batch_size is {total} in the DeepSpeed config, but batch size {micro} x accumulation "
            f'{accumulation} x {world} workers = {product}. Set it to "auto" or {product}. To keep {total}, {keep}.'
        )
    return {_TOTAL: product, _MICRO: micro, _ACCUMULATION: accumulation}


def tensor_parallel_size(config: Mapping[str, Any]) -> int:
    return config.get("tensor_parallel", {}).get("autotp_size") or 1


def data_parallel_size(world: int, group_size: int) -> int:
    if type(group_size) is not int or group_size < 1 or world % group_size:
        raise InputError(
            f"{world} workers cannot make groups of {group_size!r} for tensor or sequence parallelism. "
            "Use a number of workers that it divides."
        )
    return world // group_size


def hidden_size(model: Any) -> int | None:
    config = getattr(model, "config", model)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    return getattr(config, "hidden_size", None) or max(getattr(config, "hidden_sizes", None) or [0]) or None
