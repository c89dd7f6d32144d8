"""Reporting metrics and checkpoints to Ray Train, and getting back the checkpoint of a failed attempt."""

import itertools
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from raysplit.cluster import compat

FOLDER = "checkpoint"  # where Ray's own callback puts a Trainer's files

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
    return {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()}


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


def report(metrics: dict[str, Any], folder: Path | None, files: Sequence[str]) -> None:
    """Collective. Ray joins the ranks' files into one checkpoint, which counts once all have been uploaded."""
    import ray.train

    if folder is None or not files:
        ray.train.report(metrics)
        return
    with tempfile.TemporaryDirectory(prefix="raysplit-upload-") as staging:
        for name in files:
            link = Path(staging, FOLDER, name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to((folder / name).absolute())
        ray.train.report(metrics, checkpoint=ray.train.Checkpoint.from_directory(staging))
