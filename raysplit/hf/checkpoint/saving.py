"""Saving a trainer's checkpoints during one train(), and telling Ray Train of them."""

import contextlib
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import rotate_checkpoints

from raysplit.cluster import compat, reporting, storage
from raysplit.errors import InputError, RaysplitError
from raysplit.hf.checkpoint import reference
from raysplit.hf.checkpoint.resume import STATE_NAME, VERSION
from raysplit.hf.train.context import TrainerMixin

# How the system, and then torch, say that a write found no room.
_NO_ROOM = re.compile("No space left|quota exceeded|unexpected pos|file write failed", re.IGNORECASE)


@contextlib.contextmanager
def naming_a_full_disk(folder: Path) -> Iterator[None]:
    """Gives an error of a write that found no room its cause and its fix."""
    try:
        yield
    except Exception as error:
        if not _NO_ROOM.search(str(error)):
            raise
        rank = re.match(r"On rank \d+", str(error))
        raise RaysplitError(
            f"{f'{rank[0]}: ' if rank else ''}{folder} could not be written whole, because its disk is full. Free some "
            "space, lower save_total_limit or choose another output_dir. The earlier checkpoints are sound."
        ) from error


class Saving:
    def __init__(self, trainer: TrainerMixin, call: int) -> None:
        """Collective. `call` numbers this worker's train() calls."""
        self._trainer, self._call = trainer, call
        self._context, self._comm = trainer.raysplit, trainer.raysplit.comm
        self._uploads = reporting.Uploads() if reporting.is_active() else None
        self._reported = 0  # entries of the log history
        self.latest: Path | None = None
        if self._uploads is not None:
            self._context.at("checking the storage").transfer(self._check_storage)

    def _check_storage(self) -> None:
        args = self._trainer.args
        if self._comm.world > 1 and compat.relaxes_collectives():
            raise InputError(
                "relax_collectives_on_preemption would commit a checkpoint without the files of the ranks that are "
                "lost. Remove it: raysplit saves a whole checkpoint as soon as a node is announced to be taken."
            )
        if args.save_strategy != "no":
            storage.check_run_storage()
        if args.local_process_index == 0:
            reporting.remove_stale_uploads(Path(args.output_dir))

    @contextlib.contextmanager
    def around(self, folder: Path) -> Iterator[None]:
        """Collective. `Trainer` writes its own files inside."""
        trainer, comm, run = self._trainer, self._comm, self._trainer.raysplit.run
        args, label = trainer.args, f"saving step {trainer.state.global_step}"
        with comm.pulse.during("saving", patient=True):
            state: dict[str, Any] = {
                "version": VERSION,
                "call": self._call,
                "stream": None,
                "progress": None,
                "stats": {},
                "only_model": args.save_only_model,
            }
            if run:
                state |= run.state()
                run.write_record(wait=True)
            with self._context.at(label).fail_together():
                if args.local_process_index == 0:
                    shutil.rmtree(folder, ignore_errors=True)  # an attempt that failed may have left other ranks' files
            with self._context.at(label).fail_together():
                folder.mkdir(parents=True, exist_ok=True)
                if args.should_save:
                    torch.save(state, folder / STATE_NAME)
                    for name, text in self._context.own_files.items():
                        (folder / name).write_text(text)
                if run:
                    run.recorder.copy_into(folder)
            if reference.is_synced(trainer):
                with self._context.at(label).working():
                    reference.save(trainer, folder)
            yield
            self._context.at("the end of a save").gather()
            if args.local_process_index == 0 and not args.should_save:  # Trainer rotates on the first node only
                rotate_checkpoints(str(folder.parent), args.save_total_limit, trainer.state.best_model_checkpoint, True)
            self.latest = folder
            self.report(folder)

    def report(self, folder: Path | None = None) -> None:
        """Collective. Gives Ray Train the latest value of every metric, and the checkpoint in `folder`."""
        state, run = self._trainer.state, self._trainer.raysplit.run
        if self._uploads is None or (folder is None and len(state.log_history) == self._reported):
            return
        self._reported = len(state.log_history)
        metrics = {name: value for entry in state.log_history for name, value in entry.items()}
        metrics |= {"step": state.global_step, "epoch": state.epoch, **(run.metrics() if run else {})}
        self._uploads.report(metrics, folder, self._files_to_upload(folder) if folder else [])

    def _files_to_upload(self, folder: Path) -> list[str]:
        self.finish_uploads()  # one at a time, or a slow store would fill the disk
        holdings = self._context.at("the end of a save").gather_json(reporting.list_files(folder))
        files = reporting.assign_files(holdings)[self._comm.rank]
        if self._comm.rank > 0:
            return files
        sizes = {name: size for each in holdings for name, size in each.items()}
        manifest = {"version": 1, "step": self._trainer.state.global_step, "output_dir": self._trainer.args.output_dir}
        (folder / storage.MANIFEST).write_text(json.dumps({**manifest, "files": sizes}))
        return [*files, storage.MANIFEST]

    def finish_uploads(self, until_counted: bool = False) -> None:
        """Collective."""
        if self._uploads is not None:
            self._context.at("uploading a checkpoint").transfer(self._uploads.wait)
            if until_counted:
                self._uploads.wait_until_counted(self._context.timeout)
