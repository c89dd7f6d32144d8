"""Files beside the stored state that hold the older keys of a large ledger, so that a save writes only the new ones."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from raysplit.dist.meeting import Meeting
from raysplit.errors import InputError
from raysplit.stream.resume.position import Buffer

FOLDER = "_raysplit_ledger"  # Trainer pushes nothing that starts with an underscore
PART_BYTES = 8 << 20  # the keys in a state become a part whenever they have grown to this

_SENT_BYTES = 4 << 20  # to each rank at a time


@dataclass(frozen=True)
class LedgerParts:
    """A folder of parts, which only rank 0 uses. A part is named by its hash, and never changes."""

    folder: Path

    def put(self, meeting: Meeting, part: Buffer) -> str:
        """Collective. Writes the `part`, which every rank has, and returns its name."""
        name = xxh3_128_hexdigest(part)
        with meeting.fail_together():
            if meeting.rank == 0:
                self.folder.mkdir(parents=True, exist_ok=True)
                (self.folder / name).unlink(missing_ok=True)  # a checkpoint may have a link to it
                (self.folder / name).write_bytes(part)
        return name

    def get(self, meeting: Meeting, name: str) -> bytes:
        """Collective. Returns the part of this name on every rank."""
        self.check(meeting, [name])
        part = b""
        with meeting.fail_together():
            if meeting.rank == 0:
                part = (self.folder / name).read_bytes()
                if xxh3_128_hexdigest(part) != name:
                    raise _lost(name)
        size = int(meeting.gather([len(part)]).sum())
        meeting.comm.pulse.note_progress()
        received = []
        for start in range(0, size, _SENT_BYTES):
            from_each_rank = meeting.exchange([part[start : start + _SENT_BYTES]] * meeting.world)
            received.append(from_each_rank[0])
        return b"".join(received)

    def check(self, meeting: Meeting, names: Iterable[str]) -> None:
        """Collective. Raises if one of these parts is missing."""
        with meeting.fail_together():
            if meeting.rank != 0:
                return
            for name in names:
                if not (name.isalnum() and (self.folder / name).is_file()):
                    raise _lost(name)

    def keep_only(self, rank: int, names: Collection[str]) -> None:
        if rank != 0:
            return
        for path in self.folder.glob("*"):
            if path.name not in names:
                path.unlink()


def _lost(name: str) -> InputError:
    return InputError(
        f"{FOLDER}/{name} is missing or damaged, so the checkpoint does not say which rows were trained. "
        "Resume from an earlier one."
    )
