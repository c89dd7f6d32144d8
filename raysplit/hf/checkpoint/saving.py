"""Saving a trainer's checkpoints during one train(), and telling Ray Train of them."""

import contextlib
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from raysplit.cluster import compat, reporting, storage
from raysplit.cluster import manifest as manifests
from raysplit.cluster.manifest import Manifest
from raysplit.errors import InputError, RaysplitError
from raysplit.hf.checkpoint import reference
from raysplit.hf.checkpoint.folders import rotate
from raysplit.hf.checkpoint.parts import uploaded_apart
from raysplit.hf.checkpoint.resume import STATE_NAME, VERSION
from raysplit.hf.checkpoint.start import Start
from raysplit.hf.replacing import replacing
from raysplit.hf.train.context import TrainerMixin
from raysplit.hf.train.run import Run

# How the system, and then torch, say that a write found no room.
_NO_ROOM = re.compile("No space left|quota exceeded|unexpected pos|file write failed|iostream error", re.IGNORECASE)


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


def hold_back_rotation(args: Any) -> None:
    """Call it once the arguments are saved. `Trainer` would delete by date or step, before the new one is complete."""
    args.save_total_limit = None


def check_storage(trainer: TrainerMixin) -> None:
    """Collective, before the first save. Under Ray Train, raises unless checkpoints can be uploaded whole."""
    args, context = trainer.args, trainer.raysplit

    def check() -> None:
        if context.comm.world > 1 and compat.relaxes_collectives():
            raise InputError(
                "relax_collectives_on_preemption would commit a checkpoint without the files of the ranks that are "
                "lost. Remove it: raysplit saves a whole checkpoint as soon as a node is announced to be taken."
            )
        if args.save_strategy != "no":
            storage.check_run_storage()
        if args.local_process_index == 0:
            reporting.remove_stale_uploads(Path(args.output_dir))

    if reporting.is_active():
        context.at("checking the storage").transfer(check)


class Saving:
    def __init__(self, trainer: TrainerMixin, call: int, start: Start | None, run: Run | None) -> None:
        """`call` numbers this worker's train() calls. Before the first there is no `start`."""
        self._trainer = trainer
        self._call = call
        self._start = start
        self._run = run
        self._context = trainer.raysplit
        self._comm = trainer.raysplit.comm
        self._uploads = reporting.Uploads() if reporting.is_active() else None
        self._reported = 0  # entries of the log history
        self._is_holding_back = False  # the run's last checkpoint, until the last metrics are known
        self._staged: Path | None = None  # this rank's files of the checkpoint that is reported next
        self._new_parts: dict[str, Path] = {}  # of the record and the ledger, in the checkpoint being saved
        self.latest: Path | None = None

    @contextlib.contextmanager
    def around(self, folder: Path, is_last: bool) -> Iterator[None]:
        """Collective. `Trainer` writes its own files inside. It `is_last` if the run ends with this step."""
        trainer = self._trainer
        args, step = trainer.args, trainer.state.global_step
        manifest = replace(self._start.manifest if self._start else Manifest(), step=step, is_last=is_last)
        with self._comm.pulse.during("saving", patient=True):
            self._write_own_files(folder, manifest)
            limit = args.save_total_limit
            with replacing(args, save_total_limit=limit):  # see `hold_back_rotation`
                yield
            holdings = self._list_files(folder, manifest)
            self.latest = folder
            if args.push_to_hub:
                trainer._push_from_checkpoint(str(folder))
            if args.local_process_index == 0:
                rotate(manifest, folder, limit, trainer.state.best_model_checkpoint)
            if self._uploads is not None:
                self._upload(folder, holdings, is_last)

    def _upload(self, folder: Path, holdings: Sequence[dict[str, int]], is_last: bool) -> None:
        """Collective. Ray's `Result` has the metrics that came with the latest checkpoint."""
        self.finish_uploads()  # one at a time, or a slow store would fill the disk
        self._staged = reporting.staged(folder, reporting.assign_files(holdings)[self._comm.rank], self._new_parts)
        self._is_holding_back = is_last
        if not is_last:
            self._report()

    def _write_own_files(self, folder: Path, manifest: Manifest) -> None:
        """Collective. The manifest lists no files yet, which says that the checkpoint is not complete."""
        trainer, run = self._trainer, self._run
        args = trainer.args
        label = f"saving step {manifest.step}"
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
            if args.local_process_index == 0:
                manifest.write(folder / manifests.NAME, self._comm.rank)
            if args.should_save:
                torch.save(state, folder / STATE_NAME)
            if run:
                self._new_parts = run.files.copy_into(folder, manifest.start)
        if reference.is_synced(trainer):
            with self._context.at(label).working():
                reference.save(trainer, folder)

    def _list_files(self, folder: Path, manifest: Manifest) -> list[dict[str, int]]:
        """Collective. Completes the checkpoint by listing its files in its manifest. Returns those of each rank."""
        meeting = self._context.at("the end of a save")
        meeting.gather()
        apart = uploaded_apart(folder)
        holdings = meeting.gather_json(
            {name: size for name, size in reporting.list_files(folder).items() if name not in apart}
        )
        # With save_on_each_node, copies may differ. The first rank's counts.
        sizes = {name: size for own in reversed(holdings) for name, size in own.items() if name != manifests.NAME}
        with meeting.fail_together():
            if self._trainer.args.local_process_index == 0:
                replace(manifest, files=sizes).write(folder / manifests.NAME, self._comm.rank)
        holdings = [{name: size for name, size in own.items() if sizes.get(name) == size} for own in holdings]
        holdings[0][manifests.NAME] = 0
        return holdings

    def report_metrics(self) -> None:
        """Collective. Gives Ray Train the latest value of every metric, if one is new."""
        is_new = len(self._trainer.state.log_history) != self._reported
        if self._uploads is not None and is_new and not self._is_holding_back:
            self._report()

    def _report(self) -> None:
        assert self._uploads is not None
        state, run = self._trainer.state, self._run
        self._reported = len(state.log_history)
        metrics = {name: value for entry in state.log_history for name, value in entry.items()}
        metrics |= {"step": state.global_step, "epoch": state.epoch, **(run.stats.metrics() if run else {})}
        self._uploads.report(metrics, self._staged)
        self._staged = None
        self._is_holding_back = False

    def finish_uploads(self, until_counted: bool = False) -> None:
        """Collective."""
        if self._is_holding_back:
            self._report()
        if self._uploads is not None:
            self._context.at("uploading a checkpoint").transfer(self._uploads.wait)
            if until_counted:
                self._uploads.wait_until_counted(self._context.timeout)
