"""Background threads that never keep a process alive."""

import atexit
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_ENDING_S = 5  # how long the end of the process waits for jobs that are under way
_all: "weakref.WeakSet[BackgroundThread]" = weakref.WeakSet()


class BackgroundThread:
    """Runs jobs in order of arrival. `ThreadPoolExecutor` would hang the exit on a block that never comes."""

    def __init__(self, name: str, threads: int = 1) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.threads = [threading.Thread(target=self._serve, name=name, daemon=True) for _ in range(threads)]
        for thread in self.threads:
            thread.start()
        _all.add(self)

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, function, arguments))
        return future

    def stop(self) -> None:
        """The threads end after the jobs already given."""
        for _ in self.threads:
            self._jobs.put(None)

    def _serve(self) -> None:
        while job := self._jobs.get():
            _run(*job)
            del job  # frees the job's data while the thread is idle


@atexit.register
def _end_all() -> None:
    """A thread that comes back from torch or Arrow once Python has begun to end aborts the process."""
    deadline = time.monotonic() + _ENDING_S
    running = list(_all)
    for each in running:
        each.stop()
    for each in running:
        for thread in each.threads:
            thread.join(max(0, deadline - time.monotonic()))


def in_background(name: str, work: Callable[[], T]) -> Future[T]:
    """Runs one job on a thread of its own."""
    thread = BackgroundThread(name)
    job = thread.submit(work)
    thread.stop()
    return job


def _run(future: Future[Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    try:
        future.set_result(function(*arguments))
    except BaseException as error:
        future.set_exception(error)
