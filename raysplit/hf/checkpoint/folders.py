"""The checkpoints in an `output_dir`: which is the latest, and which to delete."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock
from transformers.trainer import TRAINER_STATE_NAME

from raysplit.cluster.manifest import DamagedManifestError, Manifest, latest_of
from raysplit.cluster.storage import latest_start, manifest_at
from raysplit.errors import InputError

_LOCK_NAME = ".raysplit.lock"
_LOCK_WAIT_S = 3  # for a trial that is being stopped


def saved_step(folder: Path) -> int | None:
    """Returns the step in `Trainer`'s own state, which it writes last."""
    try:
        return json.loads((folder / TRAINER_STATE_NAME).read_bytes())["global_step"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def manifest_of(folder: Path) -> Manifest | None:
    """Returns the manifest of a checkpoint that was saved to its end. For one that has none, it holds only the step."""
    if (step := saved_step(folder)) is None:
        return None
    if (manifest := manifest_at(folder)) is None:
        return Manifest(step=step)
    return None if manifest.files is None else manifest


def _numbered(output_dir: str | Path) -> Iterator[tuple[int, Path]]:
    for folder in Path(output_dir).glob("checkpoint-*"):
        if (step := folder.name.removeprefix("checkpoint-")).isdecimal() and folder.is_dir():
            yield int(step), folder


def checkpoints_in(output_dir: str | Path) -> list[tuple[Manifest, Path]]:
    """Returns those that were saved to their end, of any run."""
    return [(manifest, folder) for _, folder in _numbered(output_dir) if (manifest := manifest_of(folder))]


def latest_checkpoint(output_dir: str | Path) -> Path | None:
    latest = latest_of(checkpoints_in(output_dir), latest_start(output_dir))
    return latest[1] if latest else None


def no_checkpoint(output_dir: str, start: Manifest | None, fix: str) -> InputError:
    if start is None:
        return InputError(f"There is no complete checkpoint in {output_dir}. {fix}")
    began = f"from {start.began_from}" if start.began_from else "from step 0"
    return InputError(
        f"There is no complete checkpoint in {output_dir} of its latest run, which last started {began}. "
        f"Name the checkpoint to resume from. {fix}"
    )


def rotate(current: Manifest, folder: Path, limit: int | None, best: str | None) -> None:
    """Deletes checkpoints beyond the `limit`: first those that the run has abandoned, and then its oldest.

    `folder` has just been saved, with the `current` manifest.
    """
    if not limit or limit < 0:
        return

    def worth(numbered: tuple[int, Path]) -> tuple[bool, tuple[int, int]]:
        step, other = numbered
        try:
            manifest = manifest_at(other) or Manifest(step=step)
        except (DamagedManifestError, OSError):  # another node may be deleting it
            return False, (0, step)
        is_cut_short = manifest.run is not None and manifest.files is None
        return not (is_cut_short or manifest.is_abandoned_by(current)), manifest.order

    found = [each for _, each in sorted(_numbered(folder.parent), key=worth)]
    protected = {folder.name, Path(best or "").name}
    deletable = [each for each in found if each.name not in protected]
    for each in deletable[: max(0, len(found) - limit)]:
        shutil.rmtree(each, ignore_errors=True)


@contextlib.contextmanager
def locked(output_dir: Path, fit: str | None) -> Iterator[None]:
    """The system frees the lock when its process dies. A lost worker of the same `fit` may still have it."""
    output_dir.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(output_dir / _LOCK_NAME, timeout=_LOCK_WAIT_S)
    try:
        lock.acquire()
    except filelock.Timeout:
        start = latest_start(output_dir)
        if fit is None or start is None or start.fit != fit:
            raise InputError(
                f"Another run is training in {output_dir}, and the two would overwrite each other's checkpoints. Give "
                "each its own output_dir. Under Tune, put the trial's id in it."
            ) from None
    except (OSError, NotImplementedError):  # a bucket that is mounted as a folder has no locks
        pass
    try:
        yield
    finally:
        if lock.is_locked:
            Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()
