"""What a resume may make of a source whose rows have gone through steps in Ray Data.

A row of the files that the steps took out is recorded under a key that depends on those steps. So it stays done while
they are the same, and goes through them again if they have changed. A changed filter then loses nothing.

Rows are *tied* to their order if one may depend on others: through a class, a `limit`, or a `map_batches` whose results
have no place. Such a pass can go on only as it began.
"""

import numpy as np
import pyarrow as pa

from raysplit.arrow.columns import BLOCK_KEY, FILE_KEY
from raysplit.cluster.shard import ShardFacts
from raysplit.dist.meeting import Meeting
from raysplit.errors import InputError, name_source
from raysplit.files import parcels
from raysplit.health.logs import logger
from raysplit.legacy.stream_state import OF_VERSION_4
from raysplit.stream.position import NOT_FOLLOWED, SourcePosition
from raysplit.stream.resume.filters import salted
from raysplit.stream.resume.ledger import Ledger

_AGAIN = "Or start the epoch again with ignore_data_skip=True, or in a torch loop load no state."


class RaySteps:
    """Those of one source. The constructor raises if the stored position cannot be gone on from."""

    def __init__(self, name: str, facts: ShardFacts, at: SourcePosition, id_column: str | None, rank: int) -> None:
        self._name = name
        self._before = at.ray_steps.removeprefix(OF_VERSION_4)
        self._was_tied = at.has_keys and at.is_tied
        self._is_tied = facts.is_tied or self._was_tied  # as far as this rank has seen
        self.digest = self._digest_from_now_on(facts.followed_steps, at, id_column)
        self.has_envelopes = self.digest not in ("", NOT_FOLLOWED)
        self.has_same_files = at.files is not None and at.files == facts.files
        known = (at.content, facts.content) if at.content else (at.files, facts.files)
        self.has_other_rows = all(known) and known[0] != known[1]
        if self._was_tied and at.files != facts.files:
            raise self._refusal(
                "its files, their shuffle or a batch_size have changed, or it is shuffled or sampled with no seed"
            )
        if at.has_keys and at.ray_steps.startswith(OF_VERSION_4) and self._before != self.digest and rank == 0:
            said = "If Ray Data's steps on %s have changed, the rows that they took out come only in the next epoch."
            logger.warning(
                f"{said} A checkpoint of raysplit 0.2 does not tell those from trained rows.", name_source(name)
            )

    def _digest_from_now_on(self, today: str, at: SourcePosition, id_column: str | None) -> str:
        """A pass that has begun keeps the kind of keys that it has."""
        if not at.has_keys or self._before == today:
            return today
        had_envelopes = self._before not in ("", NOT_FOLLOWED)
        if not had_envelopes and (self._before == NOT_FOLLOWED or id_column):
            return NOT_FOLLOWED
        if not today and id_column:
            raise InputError(
                f"The rows of {name_source(self._name)} were followed through Ray Data's steps, and now they are not, "
                f"so its ids do not say which were trained. Change the steps back. {_AGAIN}"
            )
        return today

    def _refusal(self, why: str) -> InputError:
        return InputError(
            f"The rows of {name_source(self._name)} depend on their order in Ray Data, through a class, a limit or a "
            f"map_batches that joins, sorts or counts them, and {why}. So rows would be lost or trained twice. Resume "
            f"with the same files, seed and steps, and leave rows out with exclude. {_AGAIN}"
        )

    def taken_out(self, keys: np.ndarray) -> np.ndarray:
        """Returns the keys under which these rows of the files are recorded, if the steps have left nothing of them."""
        return salted(keys, self.digest)

    def as_recorded(self, envelopes: pa.Table, stored: Ledger) -> np.ndarray:
        """Returns the key by which the ledger knows each of these, if it does. It runs on the preparing thread."""
        own = envelopes[FILE_KEY].to_numpy()
        contents = parcels.contents_of(envelopes)
        is_empty = np.bincount(contents.parents, minlength=len(own)) == 0
        by_these, by_those_before = (salted(own, digest) for digest in (self.digest, self._before))
        choices = [(by_these, is_empty), (by_those_before, is_empty), (own, True), (by_these, True)]
        return np.select(
            [stored.find(keys)[0] & may_be for keys, may_be in choices], [keys for keys, _ in choices], own
        )

    def check(self, rows: pa.Table, has_stranger: bool, is_partly_done: bool) -> None:
        """Sees all rows as they are pulled, on the preparing thread. Raises if tied ones do not come as they did."""
        if BLOCK_KEY not in rows.column_names:
            return
        has_no_places = bool(rows[BLOCK_KEY].to_numpy().any())
        self._is_tied |= has_no_places
        if (has_stranger and (has_no_places or self._was_tied)) or is_partly_done:
            raise self._refusal("they no longer come as they did before the resume")

    def is_tied(self, meeting: Meeting) -> bool:
        """Collective."""
        return bool(meeting.gather([self._is_tied]).any())
