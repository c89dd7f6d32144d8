"""One epoch's read of a shard, on a thread of its own."""

import weakref
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import Any

import pyarrow as pa

from raysplit.arrow import columns, join
from raysplit.arrow.canonical import canonical, row_bytes
from raysplit.background import BackgroundThread
from raysplit.cluster import compat
from raysplit.cluster.shard import Pass
from raysplit.errors import RaysplitError

ROUND_BYTES = 8 << 20
SMALL_BYTES = 4 << 20  # over all ranks: a source of a mix that is no larger is kept in memory
_BLOCK_BYTES = 1 << 10  # what a block costs beside its rows

_latest: weakref.WeakKeyDictionary[Any, "weakref.ref[Reader]"] = weakref.WeakKeyDictionary()


class Cursor:
    """Takes rows from the front of a series of blocks."""

    def __init__(self, blocks: Iterator[pa.Table]) -> None:
        self.exhausted = False
        self._blocks = blocks
        self._block = columns.EMPTY  # the part of the current block that is still as it was read
        self._piece_rows = 1
        self._rest = columns.EMPTY  # the canonical rows before that
        self.first_blocks: list[pa.Table] = []  # all, for as long as they are small enough to keep
        self.size = 0  # their bytes

    def peek(self, whole_blocks: bool = False) -> pa.Table:
        """The next rows, in their canonical form. There are none only at the end of the shard."""
        if whole_blocks and self._rest.num_rows and self._block.num_rows:  # an earlier peek took a piece of it
            self._rest = join.concat([self._rest, self._next_piece(self._block.num_rows)])
        while not self._rest.num_rows and not self.exhausted:
            if not self._block.num_rows:
                block = self._next_block()
                self._block, self.exhausted = columns.EMPTY if block is None else block, block is None
                # A piece at a time, because a dictionary column can be far larger once it is written out.
                self._piece_rows = max(1, int(ROUND_BYTES / max(1, row_bytes(self._block))))
            rows = self._block.num_rows if whole_blocks else min(self._piece_rows, self._block.num_rows)
            self._rest = self._next_piece(rows)
        return self._rest

    def _next_piece(self, rows: int) -> pa.Table:
        piece, self._block = canonical(self._block.slice(0, rows)), self._block.slice(rows)
        if piece.num_rows and self.size <= SMALL_BYTES:
            self.size += columns.without_places(piece).nbytes + _BLOCK_BYTES
            self.first_blocks = [*self.first_blocks, piece] if self.size <= SMALL_BYTES else []
        return piece

    def take(self, rows: int, size: int, whole_blocks: bool) -> list[pa.Table]:
        """`rows` rows, or fewer if they come to `size` bytes or the shard ends."""
        parts = []
        while rows > 0 and size > 0 and (block := self.peek(whole_blocks)).num_rows:
            part = block if whole_blocks else block.slice(0, rows)
            while not whole_blocks and part.num_rows > 1 and part.nbytes > size:
                part = part.slice(0, max(1, part.num_rows * size // part.nbytes))
            self._rest = block.slice(part.num_rows)
            parts.append(part)
            rows, size = rows - part.num_rows, size - part.nbytes
        return parts

    def _next_block(self) -> pa.Table | None:
        return next(self._blocks, None)


class Reader(Cursor):
    """Call `peek` and `take` through `worker`: they block for as long as the source does."""

    def __init__(self, shard: Any) -> None:
        self._closing_before: Future[None] | None = None
        if compat.is_split(shard):  # Ray serves a split to one reader at a time
            if shard in _latest and (earlier := _latest[shard]()) is not None:
                self._closing_before = earlier.close()
            _latest[shard] = weakref.ref(self)
        self.worker = BackgroundThread("raysplit-feed")
        self._pass = Pass(shard)
        self._tables: Any = self._pass.tables()
        super().__init__(self._tables)
        self.marks: list[
            tuple[int, int, int]
        ] = []  # of each block: the rows before it, its first mark, and that row's line
        self.shares: list[tuple[int, float]] = []  # of each block: the rows before it, and its first row's `SHARE`
        self._rows = 0
        self._closing: Future[None] | None = None
        weakref.finalize(self, self.worker.stop)

    @property
    def closed(self) -> bool:
        return self._closing is not None

    def check_open(self) -> None:
        if self.closed:
            raise RaysplitError("A newer iter() has taken over this shard. Read a shard with one loop at a time.")

    def _next_block(self) -> pa.Table | None:
        if self._closing_before is not None:
            wait([self._closing_before], timeout=2)
            self._closing_before = None
        self.check_open()
        block = super()._next_block()
        if block is None or columns.MARK not in block.column_names:
            return block
        if len(block) and columns.AT in block.column_names:
            self.marks.append((self._rows, block[columns.MARK][0].as_py(), block[columns.AT][0].as_py()))
        if len(block) and columns.SHARE in block.column_names:
            self.shares.append((self._rows, block[columns.SHARE][0].as_py() or 0.0))
        self._rows += len(block)
        return columns.without(block, (columns.MARK, columns.SHARE))

    def close(self) -> Future[None]:
        if self._closing is None:
            self._closing = self.worker.submit(self._tables.close)
            self.worker.stop()
            self._pass.leave()
        return self._closing
