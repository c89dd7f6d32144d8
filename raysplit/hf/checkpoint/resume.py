"""Finding the checkpoint to resume from, and reading raysplit's part of it."""

import contextlib
import copy
import json
import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers.trainer import TRAINER_STATE_NAME

from raysplit.cluster import compat, reporting, storage
from raysplit.cluster import manifest as manifests
from raysplit.cluster.manifest import Manifest, latest_of
from raysplit.cluster.remote import reaching, retrying
from raysplit.cluster.reporting import Call
from raysplit.errors import InputError
from raysplit.health.logs import logger
from raysplit.hf.checkpoint import folders
from raysplit.hf.checkpoint.folders import latest_checkpoint, manifest_of
from raysplit.hf.checkpoint.intact import check_intact, check_listed
from raysplit.hf.data.opening import is_streamed
from raysplit.hf.train.context import TrainerMixin
from raysplit.legacy import trainer_state
from raysplit.zero import universal

STATE_NAME = "raysplit_state.pt"
VERSION = 4

_RAYS = "Ray's latest checkpoint"
_OF_AN_EARLIER_FIT = f"{_RAYS} under this RunConfig name. For a new run, choose another name"


def read_state(folder: Path) -> dict[str, Any] | None:
    state = load_versioned(folder / STATE_NAME, VERSION)
    return state and trainer_state.upgraded(state)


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
    manifest: Manifest
    state: dict[str, Any] | None  # raysplit's own part
    source: str  # where it was found
    original: Path  # the folder before any conversion
    kept: dict[str, Any]  # the settings that hold unless they are given again
    stored_at: str  # the path or the URI of that folder, before any download
    is_converted: bool = False  # for another number of workers
    has_later_stages: bool = False  # its function has gone on to another train()

    @property
    def step(self) -> int:
        return self.manifest.step

    @property
    def is_unasked(self) -> bool:
        return self.source == _OF_AN_EARLIER_FIT

    @property
    def is_a_retry(self) -> bool:
        """Whether this very `fit()` has saved it."""
        return self.manifest.fit is not None and self.manifest.fit == compat.fit_id() and self.source == _RAYS

    @property
    def is_over(self) -> bool:
        """Whether the run is only to be restored, for what the function does after it."""
        return self.manifest.is_last and (self.is_a_retry or self.has_later_stages)

    @property
    def ends_its_run(self) -> bool:
        """Whether it was saved after the last update that its run was to make."""
        return self.step >= json.loads((self.original / TRAINER_STATE_NAME).read_bytes())["max_steps"]


class _Found(NamedTuple):
    folder: Path
    source: str
    uri: str | None = None  # that it was downloaded from


def find_resume(trainer: TrainerMixin, asked: Any, call: Call, stack: contextlib.ExitStack) -> Resume | None:
    """Collective. Returns the checkpoint to resume from, given what was `asked` for, and those that Ray has.

    What is downloaded or converted lasts as long as `stack`.
    """
    context = trainer.raysplit
    comm = trainer.raysplit.comm
    args = trainer.args
    leads_its_node = args.local_process_index == 0

    def fetch() -> dict[str, Any] | None:
        found = _choose(asked, args.output_dir, call, stack) if leads_its_node else None
        if found is None:
            return None
        manifest = manifest_of(found.folder)
        assert manifest is not None
        files = reporting.list_files(found.folder)
        later = rays_manifest(call.latest) if found.source in (_RAYS, _OF_AN_EARLIER_FIT) else None
        return {
            "folder": str(found.folder),
            "source": found.source,
            "uri": found.uri,
            "order": manifest.order,
            "files": files,
            "has_later_stages": later is not None and (later.stage or 0) > call.number,
        }

    mine = context.at("fetching the checkpoint").transfer(fetch)
    everyone = context.at("finding the checkpoint").gather_json([leads_its_node, mine])
    by_node = [found for leads, found in everyone if leads]
    if len({found and tuple(found["order"]) for found in by_node}) > 1:
        steps = [found and found["order"][1] for found in by_node]
        raise InputError(f"The nodes found different checkpoints, of the steps {steps}. Name one that all can read.")
    if by_node[0] is None:
        return None
    own = next(found for leads, found in reversed(everyone[: comm.rank + 1]) if leads)
    with context.at("checking the checkpoint").working():
        holdings = [found["files"] for found in by_node]
        resume = _read(trainer, _Found(Path(own["folder"]), own["source"], own["uri"]), holdings)
        resume = replace(resume, has_later_stages=own["has_later_stages"])
        saved = universal.saved_world(resume.folder)
        if asked is True:
            last_told = resume.manifest.settings_to_keep(storage.latest_start(args.output_dir))
            resume = replace(resume, kept=trainer_state.settings_of(resume.state) | last_told)
    if resume.is_a_retry and call.number and _began_from_other_weights(trainer, resume):
        logger.warning("An earlier train() has been run again, to other weights. So this one starts again too.")
        return None
    resume = replace(resume, kept=_of_rank_0(trainer, resume.kept)) if asked is True else resume
    if trainer.is_deepspeed_enabled and saved not in (0, comm.world):
        if trainer.raysplit.parallelism.group_size > 1:
            raise InputError(
                f"{resume.source} was saved by {saved} workers, and under tensor or sequence parallelism it is not "
                f"converted for another number. Resume with {saved} workers."
            )
        return replace(resume, folder=_converted(trainer, resume.folder, stack), is_converted=True)
    return resume


def _of_rank_0(trainer: TrainerMixin, value: Any) -> Any:
    """Collective. Each node may have an `output_dir` of its own."""
    context = trainer.raysplit
    return context.at("checking the checkpoint").gather_json(value if context.comm.rank == 0 else None)[0]


def _began_from_other_weights(trainer: TrainerMixin, resume: Resume) -> bool:
    """Collective. The stage before gives this one its reference or base model, and may have had to run again."""
    weights = _of_rank_0(trainer, trainer.raysplit.began_from["weights"])
    needs_them = getattr(trainer, "ref_model", None) is not None or bool(getattr(trainer.model, "peft_config", None))
    return needs_them and weights != resume.manifest.identity["weights"]


def _choose(asked: Any, output_dir: str, call: Call, stack: contextlib.ExitStack) -> _Found | None:
    """After a failure within this `fit()`, Ray's checkpoint is the newest. Otherwise what was asked for comes first."""
    manifest, rays = _of_this_stage(call, output_dir)
    is_of_this_fit = manifest is not None and manifest.fit == compat.fit_id()
    if asked is False and not (manifest and is_of_this_fit and manifest.is_last):
        return None
    comes_first = rays and (is_of_this_fit or asked is None or (asked is True and _is_latest(manifest, output_dir)))
    if comes_first and (folder := _rays_folder(rays, call.number, stack)):
        return _Found(folder, _RAYS if is_of_this_fit or asked else _OF_AN_EARLIER_FIT)
    if asked is None:
        return None
    if storage.is_uri(asked):
        return _downloaded(asked, stack)
    folder = _asked_folder(asked, output_dir)
    return _Found(folder, str(folder))


def _of_this_stage(call: Call, output_dir: str) -> tuple[Manifest | None, Any]:
    """Returns the latest checkpoint of this train() call. Ray's very latest may be that of a later one."""
    latest = rays_manifest(call.latest)
    if latest is None or (latest.stage or 0) <= call.number:
        return latest, call.latest
    found = [(rays_manifest(each), each) for each in call.earlier]
    for folder in (Path(output_dir), *Path(output_dir).glob(f"{storage.EARLIER}/*")):  # Ray may have deleted its own
        found += folders.checkpoints_in(folder)
    own = [(each, place) for each, place in found if each and each.stage == call.number and each.fit == latest.fit]
    if not own and latest.fit == compat.fit_id():
        logger.warning("This train() had finished before the failure. No checkpoint of it is left, so it runs again.")
    return max(own, key=lambda each: each[0].order, default=(None, None))


def rays_manifest(checkpoint: Any) -> Manifest | None:
    return checkpoint and storage.manifest_in(checkpoint.filesystem, f"{checkpoint.path}/{reporting.FOLDER}")


def _is_latest(rays: Manifest | None, output_dir: str) -> bool:
    """Whether a plain resume takes Ray's checkpoint, and none in `output_dir`."""
    found = [(rays or Manifest(), None), *folders.checkpoints_in(output_dir)]
    latest = latest_of(found, storage.latest_start(output_dir))
    return latest is not None and latest[1] is None


def _rays_folder(checkpoint: Any, call: int, stack: contextlib.ExitStack) -> Path | None:
    folder = checkpoint if isinstance(checkpoint, Path) else as_folder(checkpoint, stack) / reporting.FOLDER
    if manifest_of(folder) is None:
        logger.warning("Ray's checkpoint is not a Trainer's, so training does not resume from it.")
        return None
    return folder if (read_state(folder) or {}).get("call", 0) == call else None


def as_folder(checkpoint: Any, stack: contextlib.ExitStack) -> Path:
    patient = copy.copy(checkpoint)  # a copy is downloaded to the same place, where a new one would have its own
    patient.filesystem = retrying(checkpoint.filesystem)
    with reaching(checkpoint.path):
        return Path(stack.enter_context(patient.as_directory()))


def _downloaded(uri: str, stack: contextlib.ExitStack) -> _Found:
    import ray.train

    # Version 1 left no list of its files, so such a checkpoint has to be named itself.
    _, found = storage.latest_stored(uri, start=storage.latest_start(uri)) or (None, uri)
    try:
        folder = as_folder(ray.train.Checkpoint(found), stack)
    except OSError as error:
        raise InputError(f"There is no complete checkpoint at {uri}: {error}") from error
    if found is uri and any(folder.rglob(manifests.NAME)) and not any(map(manifest_of, _with_rays_level(folder))):
        raise InputError(f"The upload of the checkpoint at {uri} was cut short. Name another.")
    own = _asked_folder(folder, "")
    return _Found(own, uri, found if own == folder else storage.join(found, reporting.FOLDER))


def _with_rays_level(folder: Path) -> tuple[Path, Path]:
    return folder, folder / reporting.FOLDER


def _asked_folder(asked: Any, output_dir: str) -> Path:
    if asked is True:
        if latest := latest_checkpoint(output_dir):
            return latest
        fix = "Check that this node has that folder, or start without resume_from_checkpoint."
        raise folders.no_checkpoint(output_dir, storage.latest_start(output_dir), fix)
    for folder in _with_rays_level(Path(asked)):
        if manifest_of(folder):
            return folder
    lacking = manifests.NAME if folders.saved_step(Path(asked)) else TRAINER_STATE_NAME
    raise InputError(f"{asked} is not a complete checkpoint: it has no whole {lacking}. Name another.")


def _read(trainer: TrainerMixin, found: _Found, holdings: list[dict[str, int]]) -> Resume:
    """`holdings` are the files that each node has of it."""
    folder = found.folder
    manifest = manifest_of(folder)
    assert manifest is not None
    check_listed(folder, manifest, holdings)
    state = read_state(folder)
    if state and not trainer_state.is_old(state) and manifest.files is None:
        raise InputError(f"{folder} lacks {manifests.NAME}. Restore it, or resume from an earlier checkpoint.")
    if is_streamed(trainer.train_dataset) and not (state and state["stream"]) and not trainer.args.ignore_data_skip:
        raise InputError(
            f"{folder} does not say which rows were trained: it was saved without raysplit, or with "
            "resumable=False. To start its epoch again from the first row, set ignore_data_skip=True."
        )
    check_intact(trainer, folder, (state or {}).get("only_model"))
    kept = trainer_state.settings_of(state) | manifest.settings
    return Resume(folder, manifest, state, found.source, folder, kept, found.uri or str(folder))


def _converted(trainer: TrainerMixin, folder: Path, stack: contextlib.ExitStack) -> Path:
    timeout = trainer.raysplit.timeout
    meeting = trainer.raysplit.comm.at("converting the ZeRO checkpoint", timeout + 60)  # the conversion gives up first
    with meeting.working():
        first_on_node = trainer.args.local_process_index == 0
        mine = str(stack.enter_context(universal.converted(folder, timeout))) if first_on_node else None
    made = meeting.gather_json(mine)
    trainer.accelerator.state.deepspeed_plugin.deepspeed_config.setdefault("checkpoint", {})["load_universal"] = True
    return next(Path(path) for path in made if path and Path(path).exists())
