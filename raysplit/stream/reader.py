"""One epoch's read of a shard, on a thread of its own."""

import weakref
from concurrent.futures import Future, wait
from typing import Any

import pyarrow as pa

from raysplit.cluster import compat
from raysplit.cluster.shard import Pass
from raysplit.core import columns
from raysplit.core.errors import RaysplitError
from raysplit.stream.worker import Worker

_latest: weakref.WeakKeyDictionary[Any, "weakref.ref[Reader]"] = weakref.WeakKeyDictionary()


class Reader:
    """Call `peek` and `take` through `worker`: they block for as long as the source does."""

    def __init__(self, shard: Any) -> None:
        self._closing_before: Future[None] | None = None
        if compat.is_split(shard):  # Ray serves a split to one reader at a time
            if shard in _latest and (earlier := _latest[shard]()) is not None:
                self._closing_before = earlier.close()
            _latest[shard] = weakref.ref(self)
        self.worker = Worker("raysplit-feed")
        self.exhausted = False
        self._pass = Pass(shard)
        self._tables: Any = self._pass.tables()
        self._rest = columns.EMPTY
        self._closing: Future[None] | None = None
        weakref.finalize(self, self.worker.stop)

    @property
    def closed(self) -> bool:
        return self._closing is not None

    def check_open(self) -> None:
        if self.closed:
            raise RaysplitError("A newer iter() has taken over this shard. Read a shard with one loop at a time.")

    def peek(self) -> pa.Table:
        """What is left of the current block. It is empty only at the end of the shard."""
        if self._closing_before is not None:
            wait([self._closing_before], timeout=2)
            self._closing_before = None
        while not self._rest.num_rows and not self.exhausted:
            self.check_open()
            self._rest = next(self._tables, columns.EMPTY)
            self.exhausted = self._rest is columns.EMPTY
        return self._rest

    def take(self, rows: int, size: int, whole_blocks: bool) -> list[pa.Table]:
        """`rows` rows, or fewer if they come to `size` bytes or the shard ends."""
        parts = []
        while rows > 0 and size > 0 and (block := self.peek()).num_rows:
            part = block if whole_blocks else block.slice(0, rows)
            while not whole_blocks and part.num_rows > 1 and part.nbytes > size:
                part = part.slice(0, max(1, part.num_rows * size // part.nbytes))
            self._rest = block.slice(part.num_rows)
            parts.append(part)
            rows, size = rows - part.num_rows, size - part.nbytes
        return parts

    def close(self) -> Future[None]:
        if self._closing is None:
            self._closing = self.worker.submit(self._tables.close)
            self.worker.stop()
            self._pass.leave()
        return self._closing
