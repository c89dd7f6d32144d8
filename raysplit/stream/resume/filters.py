"""What a resume may make of the rows that the user's filters on a stream took out.

Such a row is recorded under a key that depends on the filters. So it stays done while they are the same, and goes
through them again if they have changed.
"""

from dataclasses import replace

import numpy as np
from xxhash import xxh3_64_intdigest

from raysplit.errors import InputError, name_source
from raysplit.health.logs import logger
from raysplit.record.notes import DROPPED
from raysplit.stream.position import SourcePosition
from raysplit.stream.resume.ledger import Ledger
from raysplit.stream.transform import Made


def salted(keys: np.ndarray, digest: str) -> np.ndarray:
    """Returns the keys under which rows are recorded that the functions with this hash took out."""
    return (keys.view(np.uint64) ^ np.uint64(xxh3_64_intdigest(digest.encode()))).view(keys.dtype)


class Filters:
    """Those of one source. The constructor raises if the stored position cannot be gone on from."""

    def __init__(self, name: str, digest: str, at: SourcePosition, id_column: str | None, rank: int) -> None:
        before = list(at.filters) if at.has_keys else []
        has_just_changed = bool(before) and before[-1] != digest
        self.digests = before + [digest] if has_just_changed or (digest and not before) else before
        self.have_changed = len(self.digests) > 1
        self._digest = "" if id_column else digest  # an id is recorded as it is
        self.position = at
        if not has_just_changed:
            return
        said = f"The filters on {name_source(name)} have changed"
        if id_column:
            raise InputError(
                f"{said}, and its ids do not tell the rows that they took out from those that were trained. Change "
                "them back, and leave rows out with exclude. Or start the epoch again with ignore_data_skip=True."
            )
        if rank == 0:
            logger.warning("%s. It is read again, and the rows that now pass are trained once.", said)
        records = {number: replace(each, positions=None, seek_point=None) for number, each in at.records.items()}
        self.position = replace(at, records=records)

    def with_keys_to_record(self, made: Made) -> Made:
        """Takes what a transform has made."""
        if not self._digest:
            return made
        dropped = [note.origin.key for note in made.notes if note.kind == DROPPED and note.origin.key is not None]
        is_dropped = np.isin(made.spent["key"].view(np.uint64), np.array(dropped, np.uint64))
        spent = made.spent.copy()
        spent["key"][is_dropped] = salted(spent["key"][is_dropped], self._digest)
        return made._replace(spent=spent)

    def as_recorded(self, keys: np.ndarray, stored: Ledger) -> np.ndarray:
        """Returns the key by which the ledger knows each of these rows, if it does."""
        if not self._digest:
            return keys
        if_dropped = salted(keys, self._digest)
        return np.where(stored.find(if_dropped)[0] & ~stored.find(keys)[0], if_dropped, keys)
