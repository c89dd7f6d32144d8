"""Checking that a checkpoint has all its files, and each whole. `Trainer` passes over a missing one in silence."""

import re
import zipfile
from pathlib import Path
from typing import Any

import safetensors
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from raysplit.errors import InputError
from raysplit.health.logs import current_rank, logger
from raysplit.hf.trl.trainers import is_sharded

SHARDED_NAME = "raysplit_sharded.pt"

_FIX = "Restore it, or resume from an earlier checkpoint."


def check_intact(trainer: Any, folder: Path, only_model: bool | None) -> None:
    """`only_model` says whether it was saved with `save_only_model`. It is None if the checkpoint does not say."""
    for path in filter(Path.is_file, sorted(folder.rglob("*"))):
        if _is_cut(path):
            raise InputError(f"{path} is truncated or damaged. {_FIX}")
    needed = _optimizer_files(trainer, folder)
    missing = [pattern for pattern in needed if not any(folder.glob(pattern))]
    if only_model is None:  # that setting leaves out the random state too
        only_model = missing == needed and not any(folder.glob("rng_state*"))
    if missing and not only_model:
        raise InputError(f"{folder} lacks {missing[0]}, so the optimizer and the warm-up would start again. {_FIX}")
    if missing and current_rank() == 0:
        logger.warning(
            "%s was saved with save_only_model, so the optimizer and the learning-rate schedule start again.", folder
        )


def _is_cut(path: Path) -> bool:
    """Both formats say where they end, so only their ends are read."""
    if path.suffix in (".pt", ".pth"):
        return not zipfile.is_zipfile(path)
    try:
        return path.suffix == ".safetensors" and not safetensors.safe_open(path, "pt")
    except safetensors.SafetensorError:
        return True


def _optimizer_files(trainer: Any, folder: Path) -> list[str]:
    """Patterns, each of which must match a file."""
    if trainer.is_deepspeed_enabled:
        return ["latest", "global_step*/*model_states.pt", *_zero_parts(trainer, folder)]
    if is_sharded(trainer.model):
        return [SHARDED_NAME, SCHEDULER_NAME]
    return ["optimizer*" if trainer.is_fsdp_enabled else OPTIMIZER_NAME, SCHEDULER_NAME]


def _zero_parts(trainer: Any, folder: Path) -> list[str]:
    """One part of the optimizer for each rank that saved its random state. The rest would pass for fewer workers."""
    if not trainer.accelerator.state.deepspeed_plugin.zero_stage:
        return []
    numbers = [int(found[1]) for path in folder.iterdir() if (found := re.fullmatch(r"rng_state_(\d+).pth", path.name))]
    groups = (max(numbers, default=0) + 1) // trainer.raysplit.parallelism.tensor
    return [f"global_step*/*zero_pp_rank_{rank}_*optim_states.pt" for rank in range(max(1, groups))]
