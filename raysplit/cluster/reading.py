"""One read of a shard, and the end of all reads before their cluster stops."""

import atexit
import contextlib
import copy
import functools
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from raysplit.cluster import compat
from raysplit.cluster.shard import is_ray
from raysplit.errors import InputError, RaysplitError

_ENDING_S = 5  # how long the end of a cluster waits for blocks that are on their way
_CLUSTER_HAS_STOPPED = "Ray has stopped, so the rest of this stream cannot be read. Read it before Ray stops."

_on_ray: "weakref.WeakSet[Pass]" = weakref.WeakSet()
_fetching: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()  # Ray's threads, which may outlast their read


class Pass:
    """One read of a shard, block by block."""

    def __init__(self, shard: Any) -> None:
        # A split keeps its epoch in a field, which a read that ends late would clear for the read after it.
        self._shard = copy.copy(shard) if compat.is_split(shard) else shard
        self._in_ray = threading.Lock()  # held while a block is fetched
        self._is_cut_off = False
        self._tables: Any = None  # Ray's iterator
        if is_ray(shard):
            _on_ray.add(self)
            _end_reads_before_ray_stops()

    def tables(self) -> Iterator[pa.Table]:
        if is_ray(self._shard):
            yield from self._rays_tables()
            return
        for table in self._shard:
            if not isinstance(table, pa.Table):
                raise InputError(f"The shard gave a {type(table).__name__}. Give it pyarrow tables.")
            yield table

    def _rays_tables(self) -> Iterator[pa.Table]:
        compat.never_start_ray_unasked()
        self._tables = iter(self._shard.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0))
        try:
            while (table := self._fetch(self._tables)) is not None:
                yield table
        finally:
            self._close_rays_iterator()

    def _close_rays_iterator(self) -> None:
        with contextlib.suppress(Exception):  # its cluster may have gone, and then there is nothing left to end
            self._tables.close()
        self._tables = None

    def _fetch(self, tables: Iterator[pa.Table]) -> pa.Table | None:
        with self._in_ray:
            table = None if self._is_cut_off else self._next(tables)
        if self._is_cut_off:  # Ray ends a split that was left as if its rows had run out
            raise RaysplitError(_CLUSTER_HAS_STOPPED)
        return table

    def _next(self, tables: Iterator[pa.Table]) -> pa.Table | None:
        others = compat.fetching_threads()
        try:
            return next(tables, None)
        except Exception:
            self._is_cut_off |= not compat.is_ray_running()
            if not self._is_cut_off:
                raise
        finally:
            _fetching.update(compat.fetching_threads() - others)
        return None

    def leave(self) -> None:
        """Safe while another thread is waiting in `tables`."""
        if compat.is_split(self._shard):
            compat.end_split(self._shard)

    def cut_off(self, deadline: float) -> None:
        """Asks Ray for no more blocks, and waits until `deadline` for the one that was asked for."""
        self._is_cut_off = True
        with contextlib.suppress(Exception):  # it may be a read of an earlier cluster
            self.leave()
        if self._in_ray.acquire(timeout=max(0, deadline - time.monotonic())):
            self._close_rays_iterator()  # it reports to Ray as it ends
            self._in_ray.release()


def end_reads() -> None:
    """Call this before Ray stops. A thread that reads ahead into a stopping Ray can end the process with status 1."""
    deadline = time.monotonic() + _ENDING_S
    for read in list(_on_ray):
        read.cut_off(deadline)
    for thread in list(_fetching):  # closing Ray's iterator tells them to end, but does not wait for them
        _fetching.discard(thread)
        thread.join(max(0, deadline - time.monotonic()))


@functools.cache
def _end_reads_before_ray_stops() -> None:
    import ray

    atexit.register(end_reads)  # Ray has been imported before, so this runs before its own handler
    stop = ray.shutdown

    @functools.wraps(stop)
    def shutdown(*arguments: Any, **keywords: Any) -> Any:
        end_reads()
        return stop(*arguments, **keywords)

    ray.shutdown = shutdown
