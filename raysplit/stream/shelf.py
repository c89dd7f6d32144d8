"""A place beside the stored state for the older parts of a large ledger, so that a save writes only what is new."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from raysplit.dist.meeting import Meeting
from raysplit.errors import InputError
from raysplit.stream.ledger import Buffer

FOLDER = "_raysplit_ledger"  # Trainer pushes nothing that starts with an underscore
PART_BYTES = 8 << 20  # a ledger is shelved whenever it has grown to this

_SENT_BYTES = 4 << 20  # to each rank at a time
_LOST = "{} is missing or damaged, so the checkpoint does not say which rows were trained. Resume from an earlier one."


@dataclass(frozen=True)
class Shelf:
    """Only rank 0 uses the folder. A part is named by its hash, and never changes."""

    folder: Path

    def put(self, meeting: Meeting, part: Buffer) -> str:
        """Collective. Every rank has the same `part`."""
        name = xxh3_128_hexdigest(part)
        with meeting.fail_together():
            if meeting.rank == 0:
                self.folder.mkdir(parents=True, exist_ok=True)
                (self.folder / name).unlink(missing_ok=True)  # a checkpoint may have a link to it
                (self.folder / name).write_bytes(part)
        return name

    def get(self, meeting: Meeting, name: str) -> bytes:
        """Collective."""
        with meeting.fail_together():
            self.check(meeting, [name])
            part = (self.folder / name).read_bytes() if meeting.rank == 0 else b""
            if meeting.rank == 0 and xxh3_128_hexdigest(part) != name:
                raise InputError(_LOST.format(f"{FOLDER}/{name}"))
        starts = range(0, int(meeting.gather([len(part)]).sum()), _SENT_BYTES)
        meeting.comm.pulse.note_progress()
        return b"".join(meeting.exchange([part[at : at + _SENT_BYTES]] * meeting.world)[0] for at in starts)

    def check(self, meeting: Meeting, names: Iterable[str]) -> None:
        for name in names if meeting.rank == 0 else ():
            if not (name.isalnum() and (self.folder / name).is_file()):
                raise InputError(_LOST.format(f"{FOLDER}/{name}"))

    def keep_only(self, meeting: Meeting, names: Collection[str]) -> None:
        for path in self.folder.glob("*") if meeting.rank == 0 else ():
            if path.name not in names:
                path.unlink()
