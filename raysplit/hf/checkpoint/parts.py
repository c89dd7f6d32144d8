"""The record and the ledger in a run's checkpoints. Both grow with the rows, so a save uploads only their new parts."""

import shutil
from pathlib import Path

from raysplit.cluster import reporting
from raysplit.cluster.storage import Folder
from raysplit.health.logs import logger
from raysplit.ranks.meeting import Meeting
from raysplit.record import folder as record
from raysplit.record.parts import PartFolder
from raysplit.stream.interface import LEDGER_FOLDER

FOLDERS = (record.FOLDER, LEDGER_FOLDER)


def uploaded_apart(checkpoint: Path) -> set[str]:
    """Returns the files of a checkpoint that do not go into Ray's copy of it."""
    return {f"{name}/{part}" for name in FOLDERS for part in PartFolder(checkpoint, name).uploaded}


class GrowingFiles:
    """The two folders in `output_dir`, during one `train()`. Only rank 0 has them."""

    def __init__(self, output_dir: Path, rank: int) -> None:
        self.record = PartFolder(output_dir, record.FOLDER)
        self.ledger = PartFolder(output_dir, LEDGER_FOLDER)
        self._leads = rank == 0
        self._has_begun = False

    def begin(self, meeting: Meeting, checkpoint: Path | None, place: Folder | None, listed: set[str]) -> None:
        """Collective. They become those of a checkpoint, so that no update is in the record twice.

        It was found at `place`, and its manifest has `listed` these files.
        """
        meeting.transfer(lambda: self._begin(checkpoint, place, listed) if self._leads else None)

    def _begin(self, checkpoint: Path | None, place: Folder | None, listed: set[str]) -> None:
        self._has_begun = True
        run = reporting.run_folder()
        near = [*(place.parents() if place else ()), *([run] if run else ())]
        gone = self.record.start_from(checkpoint, near, will_upload=run is not None)
        self.ledger.start_from(checkpoint, near, will_upload=run is not None)
        prefix = f"{record.FOLDER}/"
        of_the_record = {name.removeprefix(prefix) for name in listed if name.startswith(prefix)}
        gone += [name for name in sorted(of_the_record) if not (self.record.path / name).exists()]
        if gone:
            logger.warning(
                "The record from before the resume lacks %d of its files, first %s. Training does not need them, but "
                "`raysplit rows` will not know those updates.",
                len(gone),
                prefix + gone[0],
            )

    def copy_into(self, checkpoint: Path, start: int) -> dict[str, Path]:
        """Returns the parts that must be uploaded before this checkpoint, by their paths in the run's storage."""
        if not self._leads:
            return {}
        new: dict[str, Path] = {}
        if run := reporting.run_folder():
            new |= self.record.note_upload(record.finished_parts(self.record.own_names()), start, run)
            new |= self.ledger.note_upload(self.ledger.own_names(), start, run)
        self.record.copy_into(checkpoint)
        if self.ledger.own_names() or self.ledger.uploaded:
            self.ledger.copy_into(checkpoint)
        return new

    def close(self) -> None:
        if self._has_begun:
            shutil.rmtree(self.ledger.path, ignore_errors=True)  # checkpoints have their own
