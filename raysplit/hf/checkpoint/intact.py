"""Checking that a checkpoint has all its files, and each whole. `Trainer` passes over a missing one in silence."""

import json
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from raysplit.cluster.manifest import Manifest
from raysplit.errors import InputError
from raysplit.health.logs import current_rank, logger
from raysplit.hf.checkpoint.parts import FOLDERS
from raysplit.hf.trl.trainers import is_sharded

SHARDED_NAME = "raysplit_sharded.pt"

_NO_ZIP = b"\x80"  # starts torch's older format, which DeepSpeed writes with `checkpoint_serialization: false`
_FIX = "Restore it, or resume from an earlier checkpoint."


def check_listed(folder: Path, manifest: Manifest, holdings: Sequence[Mapping[str, int]]) -> None:
    """Raises unless some node has each file of the manifest, at its size. `holdings` are each node's files.

    The record may be gone. So may a part of the ledger, which is refused only if it turns out to be needed.
    """
    for name, size in sorted((manifest.files or {}).items()):
        sizes = {files[name] for files in holdings if name in files}
        if not sizes and not name.startswith(FOLDERS):
            raise InputError(f"{folder} lacks {name}. {_FIX}")
        if sizes and size not in sizes and not _is_whole_json(folder / name):
            raise InputError(f"{folder / name} is truncated or damaged. {_FIX}")


def _is_whole_json(path: Path) -> bool:
    """People edit a checkpoint's configs by hand."""
    try:
        return path.suffix == ".json" and json.loads(path.read_bytes()) is not None
    except (OSError, ValueError):
        return False


def check_intact(trainer: Any, folder: Path, only_model: bool | None) -> None:
    """`only_model` says whether it was saved with `save_only_model`. It is None if the checkpoint does not say."""
    for path in filter(Path.is_file, sorted(folder.rglob("*"))):
        if _is_cut(path):
            raise InputError(f"{path} is truncated or damaged. {_FIX}")
    for shards in {path.parent for path in folder.rglob("*.distcp")}:
        if not (shards / ".metadata").exists():
            raise InputError(f"{shards} lacks .metadata. {_FIX}")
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
    """These formats say where they end, so only their ends are read."""
    if path.suffix in (".pt", ".pth"):
        with path.open("rb") as file:
            return file.read(1) != _NO_ZIP and not zipfile.is_zipfile(file)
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
