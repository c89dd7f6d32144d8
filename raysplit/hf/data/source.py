"""A shard with its first row, fetched once by all ranks together, so that any rank can look at it at any time."""

import time
from concurrent.futures import wait
from typing import Any

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns
from raysplit.arrow.canonical import row_bytes
from raysplit.arrow.units import from_bytes, to_bytes
from raysplit.cluster.shard import checked, describe
from raysplit.errors import InputError, RaysplitError
from raysplit.files.rows import expanded
from raysplit.health.logs import warn_once
from raysplit.ranks.comm import shared_comm
from raysplit.ranks.meeting import POLL_S
from raysplit.record.notes import sift
from raysplit.stream.interface import Reader, ShardInput, SkipRules, no_data

BEFORE_THE_GROUP = (
    "as_dataset was called before the process group existed, so each rank would run on its own. Build the training "
    "arguments, or call torch.distributed.init_process_group, before it."
)


_HEAD_ROWS = 32
_HEAD_BYTES = 1 << 20


class PeekedShard:
    def __init__(
        self, shard: Any, num_rows: int | None, id_column: str | None, timeout: float, skip_rules: SkipRules
    ) -> None:
        self.skip_rules = skip_rules
        self.failure: Exception | None = None  # what went wrong while TRL was looking at the first row
        self.shard = checked(shard)
        self.id_column = id_column
        self.timeout = timeout
        self.comm = shared_comm(timeout)
        self._meeting = self.comm.at("the first row of as_dataset()", timeout)
        with self._meeting.fail_together():
            self.facts = describe(self.shard, self.comm.world, timeout)
        self.num_rows = None if self.facts.followed_steps else num_rows
        if num_rows != self.num_rows and self.comm.rank == 0:
            warn_once(
                "num_rows is not needed, and has no effect: raysplit follows these rows through Ray Data's steps."
            )
        self._reader: Reader | None = Reader(self.shard, keeps_envelopes=bool(self.facts.followed_steps))
        try:
            head, self._row_bytes = self._fetch_head(self._reader)
            readable, failures = sift(len(head), lambda rows: expanded(head.take(list(rows))))
            if readable is None:
                raise failures[0]
            self.head = head.replace_schema_metadata({**self.facts.metadata, **(head.schema.metadata or {})})
            self.names: list[str] = columns.visible(readable).column_names
        except BaseException:
            self._reader.close()
            raise

    def open(self) -> ShardInput:
        """The first stream to be opened carries on with the read that fetched the head."""
        reader = self._reader
        self._reader = None
        return ShardInput(self.shard, self.facts, reader, self._row_bytes)

    def keep_failure(self, error: Exception) -> None:
        """Keeps an error that TRL has met in the first row, until all ranks can raise it together."""
        self.failure = error

    def _first_rows(self, block: pa.Table) -> pa.Table:
        """Where rows may be passed over, the first may be one of those."""
        fitting = _HEAD_BYTES * len(block) // max(1, block.nbytes)
        count = min(len(block), _HEAD_ROWS, fitting) if self.skip_rules.passes_over_rows else 1
        return block.take(np.arange(max(1, count)))

    def _fetch_head(self, reader: Reader) -> tuple[pa.Table, float]:
        """Returns the first rows, and the bytes of a row in their block.

        It goes on as soon as any rank has a row: another may get none until the stream is consumed. Rows that come in
        one order start on rank 0, so there it waits for that.
        """
        block = reader.worker.submit(reader.first_rows)
        deadline = time.monotonic() + self.timeout
        while True:
            done = bool(wait([block], POLL_S).done)
            error = block.exception() if done else None
            has_row = done and error is None and block.result().num_rows > 0
            mine = [has_row, done, time.monotonic() > deadline]
            rows, ended, overdue = self._meeting.gather(mine, error).T
            if rows.any() and (ended[0] or not self.facts.block_rows):
                row = to_bytes(self._first_rows(block.result())) if has_row else b""
                first = self._meeting.gather_bytes(row)[rows.argmax()]
                size = self._meeting.gather([int(row_bytes(block.result())) if has_row else 0])[rows.argmax(), 0]
                return from_bytes(first), int(size)
            if ended.all():
                which = f'The data set "{self.facts.name}"' if self.facts.name else "The data set"
                raise InputError(f"{which} is empty. Check its path and its filters.")
            if overdue.any():
                raise RaysplitError(no_data(np.flatnonzero(ended == 0).tolist(), self.timeout))
