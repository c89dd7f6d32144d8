"""Files beside the stored state that hold the older keys of a large ledger, so that a save writes only the new ones."""

from collections.abc import Collection
from dataclasses import dataclass

import pyzstd
from xxhash import xxh3_128_hexdigest

from raysplit.errors import InputError
from raysplit.ranks.meeting import Meeting
from raysplit.record.parts import PartFolder
from raysplit.stream.position import Buffer

FOLDER = "_raysplit_ledger"  # Trainer pushes nothing that starts with an underscore
PART_BYTES = 4 << 20  # the most keys that a state holds, over all its sources

_SENT_BYTES = 4 << 20  # to each rank at a time
_COMPRESSED = ".zst"  # ends the name of a part of version 2. Scattered ids take 22 bytes each without it, and 8 with


@dataclass(frozen=True)
class LedgerParts:
    """A folder of parts, which only rank 0 uses. A part is named by its hash, and never changes."""

    folder: PartFolder
    sources: int  # that share it

    def is_due(self, keys: Buffer, is_read_by_key: bool) -> bool:
        """Whether these keys are to become a part. Those that even unchanged files are `read_by_key` stay longer."""
        return len(keys) >= (PART_BYTES if is_read_by_key else max(1, PART_BYTES // self.sources))

    def put(self, meeting: Meeting, part: Buffer) -> str:
        """Collective. Writes the `part`, which every rank has, and returns its name."""
        name = xxh3_128_hexdigest(part) + _COMPRESSED
        with meeting.fail_together():
            if meeting.rank == 0:
                path = self.folder.path / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.unlink(missing_ok=True)  # a checkpoint may have a link to it
                path.write_bytes(pyzstd.compress(part))
        return name

    def get(self, meeting: Meeting, name: str) -> bytes:
        """Collective. Returns the part of this name on every rank."""
        part = meeting.transfer(lambda: self._read(name) if meeting.rank == 0 else b"")
        size = int(meeting.gather([len(part)]).sum())
        meeting.comm.pulse.note_progress()
        received = []
        for start in range(0, size, _SENT_BYTES):
            from_each_rank = meeting.exchange([part[start : start + _SENT_BYTES]] * meeting.world)
            received.append(from_each_rank[0])
        return b"".join(received)

    def _read(self, name: str) -> bytes:
        digest = name.removesuffix(_COMPRESSED)
        part = self.folder.read(name) if digest.isalnum() else None
        try:
            part = pyzstd.decompress(part) if part and name != digest else part
        except pyzstd.ZstdError as error:
            raise _lost(name) from error
        if part is None or xxh3_128_hexdigest(part) != digest:
            raise _lost(name)
        return part

    def keep_only(self, rank: int, names: Collection[str]) -> None:
        if rank == 0:
            self.folder.keep_only(names)


def _lost(name: str) -> InputError:
    return InputError(
        f"{FOLDER}/{name} is missing or damaged, so the checkpoint does not say which rows were trained. Ray's "
        "checkpoints have such files in _raysplit_parts beside them. Put it back, or resume from an earlier one. "
        "A resume needs it unless the rows come from read_files, and the files are as they were."
    )
