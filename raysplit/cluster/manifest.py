"""A checkpoint's manifest: which run it belongs to, what that run was told, and which files it has.

A *start* is one call of `train()`, be it the first of a run or a resume. Each leaves a manifest with no files in its
`output_dir`, which says that the checkpoints it has gone back past are no longer the run's.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from raysplit.errors import InputError
from raysplit.legacy import manifest as old_manifests

NAME = "raysplit_files.json"  # in a checkpoint
START_NAME = "_raysplit_start.json"  # in output_dir
VERSION = 3

Place = TypeVar("Place")


class DamagedManifestError(InputError):
    pass


@dataclass(frozen=True, kw_only=True)
class Manifest:
    step: int = 0
    output_dir: str = ""
    run: str | None = None  # its id. None for a checkpoint that does not say
    start: int = 0  # grows with each start
    parents: Sequence[Sequence[int]] = ()  # the start and the step of each checkpoint that the run was resumed from
    began_from: str | None = None  # where the last of those was
    fit: str | None = None  # Ray Train's id of the `fit()`
    stage: int | None = None  # which of its function's train() calls the run is
    identity: dict[str, Any] = field(default_factory=dict)  # the model that the run began from, its data and its seed
    is_last: bool = False  # the run ended with this step
    settings: dict[str, Any] = field(default_factory=dict)
    is_pushed: bool = False  # to the Hub, which gets the checkpoint without its record
    files: dict[str, int] | None = None  # every other file's size. None until all are written

    @staticmethod
    def parse(data: bytes, path: str) -> "Manifest":
        try:
            stored = old_manifests.upgraded(json.loads(data))
            version = stored["version"]
            if version <= VERSION:
                return Manifest(
                    step=stored["step"],
                    output_dir=stored["output_dir"],
                    run=stored["run"],
                    start=stored["start"],
                    parents=stored["parents"],
                    began_from=stored["began_from"],
                    fit=stored["fit"],
                    stage=stored["stage"],
                    identity=stored["identity"],
                    is_last=stored["is_last"],
                    settings=stored["settings"],
                    is_pushed=stored["is_pushed"],
                    files=stored["files"],
                )
        except (ValueError, TypeError, AttributeError, KeyError) as error:
            raise DamagedManifestError(f"{path} is truncated or damaged. Restore it, or name a checkpoint.") from error
        raise InputError(f"{path} has format version {version}, and this raysplit reads up to {VERSION}. Upgrade it.")

    def write(self, path: Path, writer: int) -> None:
        """Leaves the file whole or as it was. Several ranks may write one file, each as a `writer` of its own."""
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f".{path.name}-{writer}")
        stored = {
            "version": VERSION,
            "step": self.step,
            "output_dir": self.output_dir,
            "run": self.run,
            "start": self.start,
            "parents": self.parents,
            "began_from": self.began_from,
            "fit": self.fit,
            "stage": self.stage,
            "identity": self.identity,
            "is_last": self.is_last,
            "settings": self.settings,
            "is_pushed": self.is_pushed,
            "files": self.files,
        }
        unfinished.write_text(json.dumps(stored))
        unfinished.replace(path)

    @property
    def order(self) -> tuple[int, int]:
        """The latest checkpoint is the latest start's last."""
        return self.start, self.step

    def is_abandoned_by(self, start: "Manifest | None") -> bool:
        """Whether that start has gone back past this checkpoint, or has begun another run."""
        if start is None or self.start >= start.start:
            return False
        return not any(self.start == number and self.step <= step for number, step in start.parents)

    def settings_to_keep(self, start: "Manifest | None") -> dict[str, Any]:
        """Returns what the run was last told: a `start` from this checkpoint may have died before it saved one."""
        began_here = start is not None and start.parents and tuple(start.parents[-1]) == self.order
        return start.settings if start and began_here else self.settings


def latest_of(found: Iterable[tuple[Manifest, Place]], start: Manifest | None) -> tuple[Manifest, Place] | None:
    """Returns the checkpoint that a plain resume takes, given the latest `start`. Of equal ones it is the first."""
    own = [each for each in found if not each[0].is_abandoned_by(start)]
    return max(own, key=lambda each: each[0].order, default=None)
