"""The reference model under `sync_ref_model`. It follows the trained one, and `Trainer`'s checkpoints lack it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from raysplit.errors import InputError
from raysplit.health.logs import logger

# Its tensors have the trained model's names, and a server such as vLLM loads every file that lies beside a model.
FOLDER = "_raysplit_reference"
NAME = "raysplit_reference-{:05}.safetensors"
VERSION = 1

_FILE_BYTES = 2 << 30  # rank 0 holds no more than this at a time


def is_synced(trainer: Any) -> bool:
    return getattr(trainer.args, "sync_ref_model", False) and getattr(trainer, "ref_model", None) is not None


def save(trainer: Any, folder: Path) -> None:
    """Collective."""
    for number, parameters in enumerate(_by_file(trainer)):
        with _gathered(parameters):
            if trainer.args.should_save:
                (folder / FOLDER).mkdir(exist_ok=True)
                path = folder / FOLDER / NAME.format(number)
                safetensors.torch.save_file(parameters, path, {"version": str(VERSION)})


@torch.no_grad()
def load(trainer: Any, folder: Path) -> None:
    """Collective."""
    home = folder if (folder / NAME.format(0)).exists() else folder / FOLDER  # older checkpoints have no such folder
    paths = [home / NAME.format(number) for number in range(len(_by_file(trainer)))]
    if not any(map(Path.exists, paths)):
        if trainer.is_world_process_zero():
            logger.warning("%s has no reference model, so sync_ref_model starts again from the original one.", folder)
        return
    for path, parameters in zip(paths, _by_file(trainer), strict=True):
        saved = safetensors.torch.load_file(path) if path.exists() else {}
        if saved.keys() != parameters.keys():
            raise InputError(f"{path} is missing, or is of another model. Resume from an earlier checkpoint.")
        with _gathered(parameters):
            for name, each in parameters.items():
                each.copy_(saved[name])


def _by_file(trainer: Any) -> list[dict[str, Any]]:
    files: dict[int, dict[str, Any]] = {}
    size = 0
    for name, each in trainer.accelerator.unwrap_model(trainer.ref_model).named_parameters():
        files.setdefault(size // _FILE_BYTES, {})[name] = each
        size += 4 * getattr(each, "ds_numel", each.numel())  # as fp32, so that the cuts do not depend on the dtype
    return list(files.values())


@contextlib.contextmanager
def _gathered(parameters: dict[str, Any]) -> Iterator[None]:
    """Under ZeRO-3 they are whole inside, and take rank 0's values afterwards."""
    if not any(hasattr(each, "ds_id") for each in parameters.values()):
        yield
        return
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(parameters.values()), modifier_rank=0):
        yield
