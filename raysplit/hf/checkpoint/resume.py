"""Finding the checkpoint to resume from, and reading raysplit's part of it."""

import contextlib
import json
import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import TRAINER_STATE_NAME

from raysplit.cluster import reporting, storage
from raysplit.cluster.remote import reaching, retrying
from raysplit.errors import InputError
from raysplit.health.logs import logger
from raysplit.hf.checkpoint.intact import check_intact
from raysplit.hf.data.loader import is_streamed
from raysplit.hf.train.context import TrainerMixin
from raysplit.zero import universal

STATE_NAME = "raysplit_state.pt"
VERSION = 3


def is_complete(folder: Path) -> bool:
    """`Trainer` writes its state last."""
    try:
        return "global_step" in json.loads((folder / TRAINER_STATE_NAME).read_bytes())
    except (OSError, ValueError):
        return False


def latest_checkpoint(output_dir: str | Path) -> Path | None:
    """The newest checkpoint that was saved to its end."""
    steps = {path: path.name.removeprefix("checkpoint-") for path in Path(output_dir).glob("checkpoint-*")}
    complete = [path for path, step in steps.items() if step.isdecimal() and is_complete(path)]
    return max(complete, key=lambda path: int(steps[path]), default=None)


def read_state(folder: Path) -> dict[str, Any] | None:
    return load_versioned(folder / STATE_NAME, VERSION)


def load_versioned(path: Path, newest: int, mmap: bool = False) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        state = torch.load(path, weights_only=True, mmap=mmap)
        version = state["version"]
    except (OSError, RuntimeError, EOFError, KeyError, TypeError, pickle.UnpicklingError) as error:
        raise InputError(f"{path} is truncated or damaged. Resume from an earlier checkpoint.") from error
    if version > newest:
        raise InputError(f"{path} has format version {version}, and this raysplit reads up to {newest}. Upgrade it.")
    return state


@dataclass(frozen=True)
class Resume:
    folder: Path  # for `Trainer` to load
    step: int
    state: dict[str, Any] | None  # raysplit's own part
    source: str  # where it was found
    original: Path  # the folder before any conversion


def find_resume(trainer: TrainerMixin, asked: Any, call: int, rays: Any, stack: contextlib.ExitStack) -> Resume | None:
    """Collective. After a failure Ray's checkpoint is the newest, so it comes before the one that was `asked` for.

    `call` numbers this worker's train() calls. What is downloaded or converted lasts as long as `stack`.
    """
    context, comm, args = trainer.raysplit, trainer.raysplit.comm, trainer.args

    def find() -> Resume | None:
        if found := _rays_folder(rays, call, stack):
            return _read(trainer, found, "Ray's latest checkpoint")
        if asked is None:
            return None
        folder = _downloaded(asked, stack) if storage.is_uri(asked) else _asked_folder(asked, args.output_dir)
        return _read(trainer, folder, asked if storage.is_uri(asked) else str(folder))

    resume = context.at("fetching the checkpoint").transfer(lambda: None if asked is False else find())
    steps = context.at("finding the checkpoint").gather_json(resume and resume.step)
    if len(set(steps)) > 1:
        raise InputError(f"The ranks found checkpoints of different steps: {steps}. Name one that all can read.")
    if resume is None:
        return None
    logger.info("Resuming from step %d.", resume.step)
    latest = latest_checkpoint(args.output_dir) if comm.rank == 0 else None
    if latest and int(latest.name.rpartition("-")[2]) > resume.step:
        logger.warning(
            "This run goes back to step %d, and %s still holds %s, which a plain resume would take until the run has "
            "passed it. Delete the later checkpoints, unless you need them.",
            resume.step,
            args.output_dir,
            latest.name,
        )
    if trainer.is_deepspeed_enabled and universal.saved_world(resume.folder) not in (0, comm.world):
        if trainer.raysplit.parallelism.group_size > 1:
            saved = universal.saved_world(resume.folder)
            raise InputError(
                f"{resume.source} was saved by {saved} workers, and under tensor or sequence parallelism it is not "
                f"converted for another number. Resume with {saved} workers."
            )
        return replace(resume, folder=_converted(trainer, resume.folder, stack))
    return resume


def _rays_folder(checkpoint: Any, call: int, stack: contextlib.ExitStack) -> Path | None:
    if checkpoint is None:
        return None
    folder = _as_folder(checkpoint, stack) / reporting.FOLDER
    if not is_complete(folder):
        logger.warning("Ray's checkpoint is not a Trainer's, so training does not resume from it.")
        return None
    return folder if (read_state(folder) or {}).get("call", 0) == call else None


def _as_folder(checkpoint: Any, stack: contextlib.ExitStack) -> Path:
    with reaching(checkpoint.path):
        patient = type(checkpoint)(checkpoint.path, retrying(checkpoint.filesystem))
        return Path(stack.enter_context(patient.as_directory()))


def _downloaded(uri: str, stack: contextlib.ExitStack) -> Path:
    import ray.train

    # Version 1 left no list of its files, so such a checkpoint has to be named itself.
    _, found = storage.latest_stored(uri) or (0, uri)
    try:
        folder = _as_folder(ray.train.Checkpoint(found), stack)
    except OSError as error:
        raise InputError(f"There is no complete checkpoint at {uri}: {error}") from error
    if found is uri and any(folder.rglob(storage.MANIFEST)):
        raise InputError(f"The upload of the checkpoint at {uri} was cut short. Name another.")
    return _asked_folder(folder, None)


def _asked_folder(asked: Any, output_dir: str | None) -> Path:
    if asked is True:
        if latest := latest_checkpoint(output_dir or ""):
            return latest
        raise InputError(
            f"There is no complete checkpoint in {output_dir}. Check that this node has that folder, "
            "or start without resume_from_checkpoint."
        )
    for folder in (Path(asked), Path(asked) / reporting.FOLDER):
        if is_complete(folder):
            return folder
    raise InputError(f"{asked} is not a complete checkpoint: it has no whole {TRAINER_STATE_NAME}. Name another.")


def _read(trainer: TrainerMixin, folder: Path, source: str) -> Resume:
    state = read_state(folder)
    if is_streamed(trainer.train_dataset) and not (state and state["stream"]) and not trainer.args.ignore_data_skip:
        raise InputError(
            f"{folder} does not say which rows were trained: it was saved without raysplit, or with "
            "resumable=False. To start its epoch again from the first row, set ignore_data_skip=True."
        )
    check_intact(trainer, folder, (state or {}).get("only_model"))
    return Resume(folder, json.loads((folder / TRAINER_STATE_NAME).read_bytes())["global_step"], state, source, folder)


def _converted(trainer: TrainerMixin, folder: Path, stack: contextlib.ExitStack) -> Path:
    timeout = trainer.raysplit.timeout
    meeting = trainer.raysplit.comm.at("converting the ZeRO checkpoint", timeout + 60)  # the conversion gives up first
    with meeting.working():
        first_on_node = trainer.args.local_process_index == 0
        mine = str(stack.enter_context(universal.converted(folder, timeout))) if first_on_node else None
    made = meeting.gather_json(mine)
    trainer.accelerator.state.deepspeed_plugin.deepspeed_config.setdefault("checkpoint", {})["load_universal"] = True
    return next(Path(path) for path in made if path and Path(path).exists())
