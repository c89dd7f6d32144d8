"""Taking rows from a shard's blocks, on a thread of its own."""

import weakref
from collections import deque
from concurrent.futures import Future, wait
from typing import Any

import pyarrow as pa

from raysplit.arrow import columns, join
from raysplit.arrow.canonical import canonical, row_bytes
from raysplit.background import BackgroundThread
from raysplit.cluster import compat
from raysplit.cluster.reading import Pass
from raysplit.errors import RaysplitError
from raysplit.files import parcels
from raysplit.stream.options import ROUND_BYTES, SMALL_BYTES
from raysplit.stream.position import BlockStart

_BLOCK_BYTES = 1 << 10  # what a block costs beside its rows

TAKEN_OVER = "A newer iter() has taken over this shard. Read a shard with one loop at a time."

_latest: weakref.WeakKeyDictionary[Any, "weakref.ref[Reader]"] = weakref.WeakKeyDictionary()  # by split


class Reader:
    """Takes rows from the front of a shard, in their canonical form.

    Call `peek` and `take` through `worker`: they block for as long as the shard does.
    """

    def __init__(self, shard: Any, keeps_envelopes: bool = False) -> None:
        """Rows that have gone through Ray's steps are taken out of their envelopes, unless it `keeps_envelopes`."""
        self._keeps_envelopes = keeps_envelopes
        self._looked_at: deque[pa.Table | None] = deque()  # blocks that `first_rows` has fetched early
        self._earlier_closing = self._take_over(shard)
        self.worker = BackgroundThread("raysplit-feed")
        self._pass = Pass(shard)
        self._tables: Any = self._pass.tables()
        self._ready = columns.EMPTY  # the next rows, which have their canonical form
        self._raw = columns.EMPTY  # the rest of their block
        self._piece_rows = 1  # how many of those are converted at a time
        self.exhausted = False
        self.first_blocks: list[pa.Table] = []  # all so far, or none once they are more than `SMALL_BYTES`
        self.size = 0  # their bytes. It stops counting once they are too many
        self.marked_blocks: list[BlockStart] = []  # from `read_files`. Their positions count only this rank's rows
        # For each block: this rank's rows before it, and the share of the files that had been read with its first row.
        self.shares: list[tuple[int, float]] = []
        self._rows = 0
        self._closing: Future[None] | None = None
        weakref.finalize(self, self.worker.stop)

    def _take_over(self, shard: Any) -> Future[None] | None:
        """Ray serves a split to one reader at a time, so this closes the one before."""
        if not compat.is_split(shard):
            return None
        earlier = _latest[shard]() if shard in _latest else None
        _latest[shard] = weakref.ref(self)
        return earlier.close() if earlier else None

    @property
    def closed(self) -> bool:
        return self._closing is not None

    def first_rows(self) -> pa.Table:
        """Returns the first rows that Ray's steps have left, if there are any, without taking them."""
        block: pa.Table | None = self.peek(whole_blocks=self._keeps_envelopes)
        bad = columns.EMPTY
        while block is not None and parcels.are_envelopes(block):
            if len(rows := parcels.placed_rows(parcels.contents_of(block))):
                return rows
            bad = bad if len(bad) else parcels.bad_rows(block)
            block = self._from_the_shard()
            self._looked_at.append(block)
        return bad if block is None else block

    def peek(self, whole_blocks: bool = False) -> pa.Table:
        """Returns the next rows, without taking them. There are none only at the end."""
        if whole_blocks and len(self._ready) and len(self._raw):  # an earlier peek converted a piece of the block
            self._ready = join.concat([self._ready, self._convert(len(self._raw))])
        while not len(self._ready) and not self.exhausted:
            if not len(self._raw):
                self._fetch()
            rows = len(self._raw) if whole_blocks else min(self._piece_rows, len(self._raw))
            self._ready = self._convert(rows)
        return self._ready

    def _fetch(self) -> None:
        block = self._looked_at.popleft() if self._looked_at else self._from_the_shard()
        self.exhausted = block is None
        self._raw = columns.EMPTY if block is None else block
        # A dictionary column can be far larger once it is written out.
        self._piece_rows = max(1, int(ROUND_BYTES / max(1, row_bytes(self._raw))))

    def _convert(self, rows: int) -> pa.Table:
        piece = canonical(self._raw.slice(0, rows))
        self._raw = self._raw.slice(rows)
        if len(piece) and self.size <= SMALL_BYTES:
            self.size += columns.without_places(piece).nbytes + _BLOCK_BYTES
            self.first_blocks = [*self.first_blocks, piece] if self.size <= SMALL_BYTES else []
        return piece

    def take(self, rows: int, size: int, whole_blocks: bool) -> list[pa.Table]:
        """Takes so many rows, or fewer if they come to `size` bytes or the blocks end."""
        parts = []
        while rows > 0 and size > 0:
            block = self.peek(whole_blocks)
            if not len(block):
                break
            part = block if whole_blocks else _within(block.slice(0, rows), size)
            self._ready = block.slice(len(part))
            parts.append(part)
            rows -= len(part)
            size -= part.nbytes
        return parts

    def _from_the_shard(self) -> pa.Table | None:
        if self._earlier_closing is not None:
            wait([self._earlier_closing], timeout=2)
            self._earlier_closing = None
        if self.closed:
            raise RaysplitError(TAKEN_OVER)
        block = next(self._tables, None)
        if block is not None and parcels.is_parcel(block):
            block = parcels.envelopes_in(block)
        if block is not None and parcels.are_envelopes(block) and not self._keeps_envelopes:
            return join.concat([parcels.bad_rows(block), parcels.placed_rows(parcels.contents_of(block))])
        if block is None:
            return None
        if len(block) and {columns.MARK, columns.AT} <= set(block.column_names):
            mark = block[columns.MARK][0].as_py()
            self.marked_blocks.append(BlockStart(self._rows, mark, block[columns.AT][0].as_py()))
        if len(block) and columns.SHARE in block.column_names:
            self.shares.append((self._rows, block[columns.SHARE][0].as_py() or 0.0))
        self._rows += len(block)
        return columns.without(block, (columns.MARK, columns.SHARE))

    def close(self) -> Future[None]:
        """Ends the read. It does not wait for the thread, which may be stuck on a block that never comes."""
        if self._closing is None:
            self._closing = self.worker.submit(self._tables.close)
            self.worker.stop()
            self._pass.leave()
        return self._closing


def _within(table: pa.Table, size: int) -> pa.Table:
    """Returns the first rows that fit so many bytes, and at least one."""
    while len(table) > 1 and table.nbytes > size:
        table = table.slice(0, max(1, len(table) * size // table.nbytes))
    return table
