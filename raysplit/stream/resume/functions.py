"""What a resume may make of rows that have met the user's functions: steps in Ray Data, and filters on a stream.

A row that they took out is recorded under a key that depends on those functions. So it stays done while they are the
same, and goes through them again if they have changed. A changed filter then loses nothing.

Rows are *tied* to their order if one may depend on others: through a class, a `limit`, or a `map_batches` whose results
have no place. Such a pass can go on only as it began.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from raysplit.arrow.columns import BLOCK_KEY, FILE_KEY
from raysplit.cluster.facts import ShardFacts
from raysplit.errors import InputError, name_source
from raysplit.files import parcels
from raysplit.health.logs import logger
from raysplit.legacy.stream_state import OF_VERSION_4
from raysplit.ranks.meeting import Meeting
from raysplit.record.notes import DROPPED
from raysplit.stream.options import SourceOptions
from raysplit.stream.position import NOT_FOLLOWED, SourcePosition
from raysplit.stream.resume.ledger import Ledger
from raysplit.stream.transform import Made

_AGAIN = "Or start the epoch again with ignore_data_skip=True, or in a torch loop load no state."


def _salted(keys: np.ndarray, digest: str) -> np.ndarray:
    """Returns the keys under which rows are recorded that the functions with this hash took out."""
    return (keys.view(np.uint64) ^ np.uint64(xxh3_64_intdigest(digest.encode()))).view(keys.dtype)


class Functions:
    """Those of one source. The methods that take rows or keys run on the thread that prepares rows."""

    def __init__(self, name: str, facts: ShardFacts, own: SourceOptions, at: SourcePosition, rank: int) -> None:
        """Raises if the stored position cannot be gone on from."""
        self._source = name_source(name)
        self._rank = rank
        self._steps_before = at.ray_steps.removeprefix(OF_VERSION_4)
        self.steps = self._steps_from_now_on(facts.followed_steps, at, own.id_column)  # a hash of them
        self.has_envelopes = self.steps not in ("", NOT_FOLLOWED)
        self.id_column = None if self.has_envelopes else own.id_column  # that keys are made of
        self._was_tied = at.has_keys and at.is_tied
        self._is_tied = facts.is_tied or self._was_tied  # as far as this rank has seen
        self._check_steps(facts, at)

        before = list(at.filters) if at.has_keys else []
        self._have_filters_just_changed = bool(before) and before[-1] != own.filters
        is_new = self._have_filters_just_changed or (own.filters and not before)
        self.filters = [*before, own.filters] if is_new else before  # the hashes of all that its open passes have had
        self._salt_of_filters = "" if self.id_column else own.filters  # an id is recorded as it is
        self._check_filters()

        has_same_files = at.files is not None and at.files == facts.files
        # Rows that other functions took out do not turn up under those keys, and that is no sign of changed rows.
        self.misses_no_row = has_same_files and (self.has_envelopes or len(self.filters) > 1)

    def _steps_from_now_on(self, today: str, at: SourcePosition, id_column: str | None) -> str:
        """A pass that has begun keeps the kind of keys that it has."""
        if not at.has_keys or self._steps_before == today:
            return today
        had_envelopes = self._steps_before not in ("", NOT_FOLLOWED)
        if not had_envelopes and (self._steps_before == NOT_FOLLOWED or id_column):
            return NOT_FOLLOWED
        if not today and id_column:
            raise InputError(
                f"The rows of {self._source} were followed through Ray Data's steps, and now they are not, "
                f"so its ids do not say which were trained. Change the steps back. {_AGAIN}"
            )
        return today

    def _check_steps(self, facts: ShardFacts, at: SourcePosition) -> None:
        if self._was_tied and at.files != facts.files:
            raise self._refusal(
                "its files, their shuffle or a batch_size have changed, or it is shuffled or sampled with no seed"
            )
        is_of_version_4 = at.has_keys and at.ray_steps.startswith(OF_VERSION_4)
        if is_of_version_4 and self._steps_before != self.steps and self._rank == 0:
            said = "If Ray Data's steps on %s have changed, the rows that they took out come only in the next epoch."
            logger.warning(f"{said} A checkpoint of raysplit 0.2 does not tell those from trained rows.", self._source)

    def _check_filters(self) -> None:
        if not self._have_filters_just_changed:
            return
        said = f"The filters on {self._source} have changed"
        if self.id_column:
            raise InputError(
                f"{said}, and its ids do not tell the rows that they took out from those that were trained. Change "
                "them back, and leave rows out with exclude. Or start the epoch again with ignore_data_skip=True."
            )
        if self._rank == 0:
            logger.warning("%s. It is read again, and the rows that now pass are trained once.", said)

    def _refusal(self, why: str) -> InputError:
        return InputError(
            f"The rows of {self._source} depend on their order in Ray Data, through a class, a limit or a "
            f"map_batches that joins, sorts or counts them, and {why}. So rows would be lost or trained twice. Resume "
            f"with the same files, seed and steps, and leave rows out with exclude. {_AGAIN}"
        )

    def what_still_holds(self, at: SourcePosition) -> SourcePosition:
        """Under other filters, a row may have to be trained though its position is done."""
        if not self._have_filters_just_changed:
            return at
        records = {number: replace(each, positions=None, seek_point=None) for number, each in at.records.items()}
        return replace(at, records=records)

    def keys_of_empty(self, keys: np.ndarray) -> np.ndarray:
        """Returns the keys under which these rows of the files are recorded, if the steps have left nothing of them."""
        return _salted(keys, self.steps)

    def with_keys_of_dropped(self, made: Made) -> Made:
        """Takes what a transform has made, and gives the rows that its filters took out their keys to record."""
        if not self._salt_of_filters:
            return made
        dropped = [note.origin.key for note in made.notes if note.kind == DROPPED and note.origin.key is not None]
        is_dropped = np.isin(made.spent["key"].view(np.uint64), np.array(dropped, np.uint64))
        spent = made.spent.copy()
        spent["key"][is_dropped] = _salted(spent["key"][is_dropped], self._salt_of_filters)
        return made._replace(spent=spent)

    def as_recorded_by_steps(self, envelopes: pa.Table, stored: Ledger) -> np.ndarray:
        """Returns the key by which the ledger knows each of these, if it does."""
        own = envelopes[FILE_KEY].to_numpy()
        is_empty = np.bincount(parcels.contents_of(envelopes).parents, minlength=len(own)) == 0
        by_these = _salted(own, self.steps)
        by_those_before = _salted(own, self._steps_before)
        return stored.first_known(
            [(by_these, is_empty), (by_those_before, is_empty), (own, True), (by_these, True)], own
        )

    def as_recorded_by_filters(self, keys: np.ndarray, stored: Ledger) -> np.ndarray:
        if not self._salt_of_filters:
            return keys
        return stored.first_known([(keys, True), (_salted(keys, self._salt_of_filters), True)], keys)

    def note_rows(self, rows: pa.Table) -> None:
        self._is_tied |= _have_no_places(rows)

    def check_tied_rows(self, pulled: pa.Table, left: pa.Table, has_moved: bool) -> None:
        """Raises if tied rows do not come as they did. Those that are not done by their positions are `left`."""
        if BLOCK_KEY not in pulled.column_names:
            return
        kept_blocks = left[BLOCK_KEY].to_numpy()
        kept_blocks = kept_blocks[kept_blocks != 0]
        is_a_block_cut = np.isin(pulled[BLOCK_KEY].to_numpy(), kept_blocks).sum() > len(kept_blocks)
        if is_a_block_cut or (has_moved and (self._was_tied or _have_no_places(left))):
            raise self._refusal("they no longer come as they did before the resume")

    def is_tied(self, meeting: Meeting) -> bool:
        """Collective."""
        return bool(meeting.gather([self._is_tied]).any())


def _have_no_places(rows: pa.Table) -> bool:
    return BLOCK_KEY in rows.column_names and bool(rows[BLOCK_KEY].to_numpy().any())
