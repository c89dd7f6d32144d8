"""One rank's shard of a source, and the way to start a read of it. It outlasts the epochs."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns
from raysplit.cluster import pipeline
from raysplit.cluster.facts import ShardFacts
from raysplit.cluster.shard import BlocksInTurn, checked, describe, is_in_memory, is_ray
from raysplit.plan.order import generator
from raysplit.ranks.meeting import Meeting
from raysplit.stream.prepare.chunks import BUFFER_BYTES
from raysplit.stream.source.reader import Reader

_BUFFER_ROWS = 8192  # of a shuffle that the user has not sized
_SLICE_ROWS = 8
_SLICES_AT_ONCE = 128


class ShardInput:
    """Starts reads of a shard, each of a given pass, and from a given row on.

    Ray knows nothing of passes. It counts a data set's reads, and seeds its shuffles by that count. So a stored state
    keeps `first_read`, the count at pass 0, and a restarted job sets the count to where it was.
    """

    def __init__(
        self, shard: Any, facts: ShardFacts | None = None, reader: Reader | None = None, row_bytes: float | None = None
    ) -> None:
        """After a look at its first rows, its `facts` and their `row_bytes` are known, and that `reader` goes on."""
        self._shard = checked(shard)
        self.facts = facts or ShardFacts()  # true once `describe` has been called
        self.is_in_memory = is_in_memory(shard)
        self.rows_in_memory: int | None = None  # over all ranks, once such tables have been shuffled
        self._is_described = facts is not None
        self._open_reader = reader
        self._row_bytes = row_bytes
        self._block_rows: int | None = None  # that Ray has last been told to cut
        self._seed: int | None = None  # that the files are to be shuffled by
        self._is_prepared = False  # Ray's next read would start in the middle, or shuffle the files
        self._keeps_envelopes = bool(self.facts.followed_steps)
        self._has_moved = False  # the stream has gone to a stored position since the last read began

    def describe(self, meeting: Meeting) -> ShardFacts:
        """Collective, the first time. Returns what is known of the shard without reading it."""
        if not self._is_described:
            with meeting.fail_together():
                self.facts = describe(self._shard, meeting.world, meeting.timeout)
            self._is_described = True
        return self.facts

    def count_in_footers(self, meeting: Meeting) -> tuple[int | None, bool]:
        """Collective. Returns the rows that Parquet's footers give, and whether that is exact. It takes seconds."""
        found = None
        with meeting.fail_together():
            if meeting.rank == 0 and is_ray(self._shard):
                found = pipeline.rows_by_footers(self._shard, meeting.timeout)
        rows, is_counted = meeting.gather_json(found)[0] or (None, False)
        return rows, is_counted

    def keep_envelopes(self, keeps: bool) -> None:
        """Says whether later reads give envelopes, or the rows in them."""
        if keeps == self._keeps_envelopes:
            return
        self._keeps_envelopes = keeps
        if self._open_reader:
            self._open_reader.close()
        self._open_reader = None

    def shuffle(self, seed: int) -> None:
        """Makes every later read shuffle its files, as `read_files` would have with this seed, or its tables."""
        self._seed = seed
        self.facts = self.facts.shuffled_by(seed)
        if isinstance(self._shard, BlocksInTurn):
            self._shard = self._shard.shuffled_by(seed)

    @property
    def buffer_rows(self) -> int:
        """The size of a shuffle buffer that fits in memory. It must not depend on the number of ranks."""
        if not self.facts.block_rows:
            return _BUFFER_ROWS  # such a buffer holds fewer when it finds them large
        if self._row_bytes is None:
            return 4 * self.facts.block_rows
        fitting = max(2, BUFFER_BYTES / max(1, self._row_bytes))
        return min(_BUFFER_ROWS, 2 ** int(math.log2(fitting)))

    def forget_preparations(self, timeout: float) -> None:
        """Makes Ray's later reads ordinary ones again. Call it once Ray has made its tasks, or the read is given up."""
        if self._is_prepared:
            self._is_prepared = False
            pipeline.forget_preparations(self._shard, timeout)

    def note_move(self) -> None:
        """Notes that the next read may be of any pass."""
        self._has_moved = True

    def read(
        self, meeting: Meeting, of_pass: int, first_read: int | None, block_rows: int | None, mark: int = 0
    ) -> tuple[Reader, int]:
        """Collective. Starts a pass at the row with this `mark`. Returns its reader, and `first_read`."""
        reader = self._open_reader
        self._open_reader = None
        may_be_any_pass = self._has_moved and first_read is not None
        self._has_moved = False
        if first_read is None and self.facts.is_seeded:  # an earlier stream on the shard must not change the order
            first_read = 0
            may_be_any_pass = True
        elif first_read is None:
            first_read = self.facts.reads - of_pass

        if isinstance(self._shard, BlocksInTurn):
            if reader:
                reader.close()
            return Reader(self._shard.of_pass(of_pass, block_rows, mark), self._keeps_envelopes), first_read

        if self.is_in_memory and self._seed is not None:
            if reader:
                reader.close()
            self.rows_in_memory = int(meeting.gather([sum(map(len, self._shard))]).sum())
            rng = generator("tables", self._seed, of_pass, meeting.rank)
            return Reader(_in_random_slices(self._shard, rng)), first_read

        reads = first_read + of_pass
        is_open_at_this_pass = reader is not None and reads == self.facts.reads
        needs_other_shuffle = may_be_any_pass and self.facts.shuffled and not is_open_at_this_pass
        needs_other_blocks = block_rows not in (None, self._block_rows or self.facts.block_rows)
        if mark or needs_other_shuffle or needs_other_blocks or self._seed is not None:
            if reader:
                reader.close()
            self._prepare(meeting, reads, block_rows, mark)
        if reader is None or reader.closed:
            reader = Reader(self._shard, self._keeps_envelopes)
        return reader, first_read

    def _prepare(self, meeting: Meeting, reads: int, block_rows: int | None, mark: int) -> None:
        meeting.gather()  # no rank may still be reading
        with meeting.fail_together():
            if meeting.rank == 0:
                pipeline.prepare_read(self._shard, reads, block_rows, mark, self._seed, meeting.timeout)
                self._is_prepared = bool(mark) or self._seed is not None
        self._block_rows = block_rows


def _in_random_slices(tables: Sequence[pa.Table], rng: np.random.Generator) -> Iterator[pa.Table]:
    """Gives a few neighbouring rows at a time, from anywhere in the tables, with no copy. A buffer parts them."""
    schemas: list[pa.Schema] = []
    for table in tables:
        if table.schema not in schemas:
            schemas.append(table.schema)
    kinds = [schemas.index(table.schema) for table in tables]
    slices_before = columns.offsets_of([-(-len(table) // _SLICE_ROWS) for table in tables])
    order = rng.permutation(slices_before[-1])
    for first in range(0, len(order), _SLICES_AT_ONCE):
        numbers = order[first : first + _SLICES_AT_ONCE]
        owners = np.searchsorted(slices_before, numbers, "right") - 1
        starts = (numbers - slices_before[owners]) * _SLICE_ROWS
        by_kind: dict[int, list[pa.Table]] = {}  # tables of different types stay apart until their rows are hashed
        for owner, start in zip(owners.tolist(), starts.tolist(), strict=True):
            by_kind.setdefault(kinds[owner], []).append(tables[owner].slice(start, _SLICE_ROWS))
        yield from map(pa.concat_tables, by_kind.values())
