"""Reporting metrics and checkpoints to Ray Train, and getting back the checkpoint of a failed attempt."""

import itertools
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from raysplit.cluster import compat, storage

FOLDER = "checkpoint"  # where Ray's own callback puts a Trainer's files

_STAGING = "_raysplit-upload-"  # Trainer pushes nothing that starts with an underscore

_calls = itertools.count()
_inherited: Any = None


def is_active() -> bool:
    return compat.in_train_worker()


def begin_call() -> tuple[int, Any]:
    """Numbers this worker's train() calls, and gives the checkpoint that it started with.

    Later `ray.train.get_checkpoint()` gives what the worker itself reported, which no other call must resume from.
    """
    global _inherited
    if not is_active():
        return 0, None
    import ray.train

    if (call := next(_calls)) == 0:
        _inherited = ray.train.get_checkpoint()
    return call, _inherited


def list_files(folder: Path) -> dict[str, int]:
    return {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("[!.]*") if path.is_file()}


def assign_files(holdings: Sequence[Mapping[str, int]]) -> list[list[str]]:
    """Gives each file to one of the ranks that have it, so that their uploads are about equal in size."""
    sizes = {name: size for files in holdings for name, size in files.items()}
    assigned: list[list[str]] = [[] for _ in holdings]
    loads = [0] * len(holdings)
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        rank = min((rank for rank, files in enumerate(holdings) if name in files), key=loads.__getitem__)
        assigned[rank].append(name)
        loads[rank] += sizes[name]
    return assigned


class Uploads:
    """Reports to Ray Train, which uploads checkpoints in the background. One counts once all its files are up."""

    def __init__(self) -> None:
        self._in_flight: Path | None = None

    def report(self, metrics: dict[str, Any], folder: Path | None = None, files: Sequence[str] = ()) -> None:
        """Collective. Ray joins the ranks' files into one checkpoint."""
        import ray.train

        checkpoint = None
        if folder is not None and files:
            self._in_flight = _staged(folder, files)
            checkpoint = ray.train.Checkpoint.from_directory(self._in_flight)
        # Also with no files: a report of the other kind would wait for the uploads before it.
        mode = ray.train.CheckpointUploadMode.ASYNC
        ray.train.report(
            metrics,
            checkpoint,
            checkpoint_upload_mode=mode,
            checkpoint_upload_fn=_upload,
            delete_local_checkpoint_after_upload=True,
        )

    def wait(self) -> None:
        """For this rank's upload, after which Ray removes the staged files. It has no deadline of its own."""
        while self._in_flight is not None and self._in_flight.exists():
            time.sleep(0.01)

    def wait_until_counted(self, timeout: float) -> None:
        """Until Ray's controller knows of every report, so that a restart would begin from the last."""
        import ray.train

        ray.train.get_all_reported_checkpoints(ray.train.CheckpointConsistencyMode.COMMITTED, timeout_s=timeout)


def _upload(checkpoint: Any, name: str) -> Any:
    """Ray's own upload gives up after a few seconds of errors from the store."""
    import ray.train

    run = ray.train.get_context().get_storage()
    folder = run.build_checkpoint_path_from_name(name)
    storage.copy_files(Path(checkpoint.path), list_files(Path(checkpoint.path)), run.storage_filesystem, folder)
    return ray.train.Checkpoint(folder, run.storage_filesystem)


def _staged(folder: Path, files: Sequence[str]) -> Path:
    staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=folder.parent)).absolute()
    for name in files:
        storage.link(folder / name, staging / FOLDER / name)
    return staging


def remove_stale_uploads(output_dir: Path) -> None:
    """A worker that was killed leaves its staged files. Earlier releases began their folder's name with a dot."""
    for staging in output_dir.glob(f"[._]{_STAGING[1:]}*"):
        shutil.rmtree(staging, ignore_errors=True)
