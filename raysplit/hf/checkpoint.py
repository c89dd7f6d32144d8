"""The stream's place in a trainer's checkpoints: saving it, finding the checkpoint to resume from, and loading it."""

import contextlib
import json
import pickle
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import TRAINER_STATE_NAME

from raysplit.cluster import reporting
from raysplit.core.errors import InputError
from raysplit.core.stats import Stats
from raysplit.health.logs import logger
from raysplit.health.pulse import pulse
from raysplit.hf.link import Linked
from raysplit.hf.loader import is_streamed
from raysplit.zero import universal

STATE_NAME = "raysplit_state.pt"
VERSION = 2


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
    path = folder / STATE_NAME
    if not path.exists():
        return None
    try:
        state = torch.load(path, weights_only=True)
        version = state["version"]
    except (OSError, RuntimeError, EOFError, KeyError, TypeError, pickle.UnpicklingError) as error:
        raise InputError(f"{path} is truncated or damaged. Resume from an earlier checkpoint.") from error
    if version > VERSION:
        raise InputError(f"{path} has format version {version}, and this raysplit reads up to {VERSION}. Upgrade it.")
    return state


class Checkpoints(Linked):
    _call = 0  # which of this worker's train() calls is running
    _reported = 0  # entries of the log history

    @contextlib.contextmanager
    def resuming(self, asked: Any) -> Iterator[str | None]:
        """The folder for `Trainer` to resume from, if any. After a failure Ray's is the newest, so it comes first."""
        link = self.raysplit
        self._call, rays = reporting.begin_call()
        self._reported, link.saved = 0, None
        with contextlib.ExitStack() as stack:
            with link.comm.together("finding the checkpoint", link.timeout):
                folder = None if asked is False else self._rays_folder(rays, stack) or self._asked_folder(asked)
                if folder is not None:
                    link.saved = read_state(folder)
                    self._check_saved(folder)
                step = folder and json.loads((folder / TRAINER_STATE_NAME).read_bytes())["global_step"]
            steps = link.comm.gather_json("finding the checkpoint", link.timeout, step)
            if len(set(steps)) > 1:
                raise InputError(
                    f"The ranks found checkpoints of different steps: {steps}. Name one that all can read."
                )
            if folder is not None:
                logger.info("Resuming from step %d.", step)
                if self.is_deepspeed_enabled and universal.saved_world(folder) not in (0, link.comm.world):
                    folder = self._converted(folder, stack)
            yield None if folder is None else str(folder)

    def _rays_folder(self, checkpoint: Any, stack: contextlib.ExitStack) -> Path | None:
        if checkpoint is None:
            return None
        folder = Path(stack.enter_context(checkpoint.as_directory())) / reporting.FOLDER
        if not is_complete(folder):
            logger.warning("Ray's checkpoint is not a Trainer's, so training does not resume from it.")
            return None
        return folder if (read_state(folder) or {}).get("call", 0) == self._call else None

    def _asked_folder(self, asked: Any) -> Path | None:
        if asked is None:
            return None
        if asked is True:
            if latest := latest_checkpoint(self.args.output_dir or ""):
                return latest
            raise InputError(
                f"There is no complete checkpoint in {self.args.output_dir}. Check that this node has that folder, "
                "or start without resume_from_checkpoint."
            )
        for folder in (Path(asked), Path(asked) / reporting.FOLDER):
            if is_complete(folder):
                return folder
        raise InputError(f"{asked} is not a complete checkpoint: it has no whole {TRAINER_STATE_NAME}. Name another.")

    def _check_saved(self, folder: Path) -> None:
        saved = self.raysplit.saved
        if is_streamed(self.train_dataset) and not (saved and saved["stream"]) and not self.args.ignore_data_skip:
            raise InputError(
                f"{folder} does not say which rows were trained: it was saved without raysplit, or with "
                "resumable=False. To start its epoch again from the first row, set ignore_data_skip=True."
            )

    def _converted(self, folder: Path, stack: contextlib.ExitStack) -> Path:
        link = self.raysplit
        with pulse.during("converting the ZeRO checkpoint", patient=True):
            with link.comm.together("converting the ZeRO checkpoint", link.timeout):
                first_on_node = self.args.local_process_index == 0
                mine = str(stack.enter_context(universal.converted(folder, link.timeout))) if first_on_node else None
            made = link.comm.gather_json("converting the ZeRO checkpoint", link.timeout, mine)
        self.accelerator.state.deepspeed_plugin.deepspeed_config.setdefault("checkpoint", {})["load_universal"] = True
        return next(Path(path) for path in made if path and Path(path).exists())

    def _prepare_for_training(self, *arguments: Any) -> Any:
        prepared = super()._prepare_for_training(*arguments)
        if self.is_deepspeed_enabled:
            universal.finish_loading(self.model_wrapped, self.accelerator.state.deepspeed_plugin.deepspeed_config)
        # The other ranks may still be reading a copy that this one would delete.
        self.raysplit.comm.gather("the start of training", self.raysplit.timeout)
        return prepared

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        link, label = self.raysplit, f"saving step {self.state.global_step}"
        folder = Path(self._get_output_dir(trial=trial)) / f"checkpoint-{self.state.global_step}"
        with pulse.during("saving", patient=True):
            state = self._state()
            with link.comm.together(label, link.timeout):
                if self.args.local_process_index == 0:
                    shutil.rmtree(folder, ignore_errors=True)  # an attempt that failed may have left other ranks' files
            with link.comm.together(label, link.timeout):
                folder.mkdir(parents=True, exist_ok=True)
                if self.args.should_save:
                    torch.save(state, folder / STATE_NAME)
            super()._save_checkpoint(model, trial)
            self.report(folder)

    def _save_rng_state(self, output_dir: str) -> None:
        """The last file that each rank writes. Rank 0 must not mark the checkpoint complete before all have."""
        with self.raysplit.comm.together("saving the random state", self.raysplit.timeout):
            super()._save_rng_state(output_dir)

    def save_model(self, *arguments: Any, **keywords: Any) -> None:
        with pulse.during("saving", patient=True):
            super().save_model(*arguments, **keywords)

    def _state(self) -> dict[str, Any]:
        link = self.raysplit
        return {
            "version": VERSION,
            "call": self._call,
            "stream": link.stream.state_dict() if link.stream and link.stream.options.resumable else None,
            "progress": link.progress and dict(vars(link.progress)),
            "stats": vars(Stats.total([link.earlier, *link.stats])),
        }

    def report(self, folder: Path | None) -> None:
        """Collective. Gives Ray Train the latest value of every metric, and the checkpoint in `folder`."""
        link, history = self.raysplit, self.state.log_history
        if not reporting.is_active() or (folder is None and len(history) == self._reported):
            return
        self._reported = len(history)
        metrics = {name: value for entry in history for name, value in entry.items()}
        metrics |= {"step": self.state.global_step, "epoch": self.state.epoch, **link.stream_metrics()}
        files = []
        if folder is not None:
            link.comm.gather("the end of a save", link.timeout)
            holdings = link.comm.gather_json("the end of a save", link.timeout, reporting.list_files(folder))
            files = reporting.assign_files(holdings)[link.comm.rank]
        reporting.report(metrics, folder, files)
