"""Reporting metrics and checkpoints to Ray Train, and getting back the checkpoint of a failed attempt."""

import itertools
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from raysplit.cluster import compat, storage
from raysplit.cluster import manifest as manifests
from raysplit.cluster.remote import retrying

FOLDER = "checkpoint"  # where Ray's own callback puts a Trainer's files

_STAGING = "_raysplit-upload-"  # Trainer pushes nothing that starts with an underscore
_PASSING = (f".{manifests.NAME}", ".nfs")  # a manifest that is being written, and what NFS keeps of a deleted file
_LISTING_S = 30

_calls = itertools.count()


def is_active() -> bool:
    return compat.in_train_worker()


def run_folder() -> storage.Folder | None:
    """Returns the folder in which Ray keeps this run's checkpoints. None outside Ray Train."""
    if not is_active():
        return None
    import ray.train

    run = ray.train.get_context().get_storage()
    if run.storage_filesystem.type_name == "local":
        return storage.Folder.at(run.experiment_fs_path)
    given = compat.storage_path()  # beside a file system of the user's own, it is no URI
    place = storage.join(given, run.experiment_dir_name) if storage.is_uri(given) else None
    return storage.Folder(retrying(run.storage_filesystem), run.experiment_fs_path, place)


class Call(NamedTuple):
    """One of a worker's train() calls."""

    number: int = 0
    latest: Any = None  # the checkpoint that the worker started with
    earlier: Sequence[Any] = ()  # all that Ray had kept by then, the latest first


def begin_call() -> Call:
    """Later, Ray would give the checkpoints that this worker has reported, which no other call must resume from."""
    global _first_call
    if not is_active():
        return Call()
    import ray.train

    number = next(_calls)
    if number == 0 and (latest := ray.train.get_checkpoint()):
        _first_call = Call(0, latest, [each.checkpoint for each in reversed(_counted_reports(_LISTING_S))])
    return _first_call._replace(number=number)


_first_call = Call()


def _counted_reports(timeout: float) -> list[Any]:
    import ray.train

    return ray.train.get_all_reported_checkpoints(ray.train.CheckpointConsistencyMode.COMMITTED, timeout_s=timeout)


def list_files(folder: Path) -> dict[str, int]:
    paths = (path for path in folder.rglob("*") if not path.name.startswith(_PASSING) and path.is_file())
    return {str(path.relative_to(folder)): path.stat().st_size for path in paths}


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
        self._latest: str | None = None  # where this rank last uploaded to

    def report(self, metrics: dict[str, Any], staging: Path | None = None) -> None:
        """Collective. Ray joins the ranks' staged files into one checkpoint."""
        import ray.train

        checkpoint = None
        if staging is not None:
            self._in_flight = staging
            checkpoint = ray.train.Checkpoint.from_directory(staging)
        elif self._latest:  # Tune keeps a trial's last report, and is given the path only with a new checkpoint
            metrics = {**metrics, "checkpoint_path": self._latest}
        # Also with no files: a report of the other kind would wait for the uploads before it.
        mode = ray.train.CheckpointUploadMode.ASYNC
        ray.train.report(
            metrics,
            checkpoint,
            checkpoint_upload_mode=mode,
            checkpoint_upload_fn=self._upload,
            delete_local_checkpoint_after_upload=True,
        )

    def wait(self) -> None:
        """For this rank's upload, after which Ray removes the staged files. It has no deadline of its own."""
        while self._in_flight is not None and self._in_flight.exists():
            time.sleep(0.01)

    def wait_until_counted(self, timeout: float) -> None:
        """Until Ray's controller knows of every report, so that a restart would begin from the last."""
        _counted_reports(timeout)

    def _upload(self, checkpoint: Any, name: str) -> Any:
        """Ray's own upload gives up after a few seconds of errors from the store."""
        import ray.train

        run = ray.train.get_context().get_storage()
        self._latest = folder = run.build_checkpoint_path_from_name(name)
        staging = Path(checkpoint.path)
        names = list_files(staging)
        parts = {name for name in names if name.startswith(storage.PARTS)}
        storage.copy_files(staging, sorted(parts), run.storage_filesystem, run.experiment_fs_path)
        storage.copy_files(staging, [name for name in names if name not in parts], run.storage_filesystem, folder)
        return ray.train.Checkpoint(folder, run.storage_filesystem)


def staged(folder: Path, files: Sequence[str], parts: Mapping[str, Path]) -> Path | None:
    """Returns a folder with links to these files, which stay even if the checkpoint is rotated away.

    The `parts` go to their paths in the run's folder, and do so first. So a checkpoint that is whole has them too.
    """
    if not files:
        return None
    staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=folder.parent)).absolute()
    for name in files:
        storage.link(folder / name, staging / FOLDER / name)
    for name, path in parts.items():
        storage.link(path, staging / name)
    return staging


def remove_stale_uploads(output_dir: Path) -> None:
    """A worker that was killed leaves its staged files. Earlier releases began their folder's name with a dot."""
    for staging in output_dir.glob(f"[._]{_STAGING[1:]}*"):
        shutil.rmtree(staging, ignore_errors=True)
