"""Background threads that never keep a process alive."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class BackgroundThread:
    """Runs jobs in order of arrival. `ThreadPoolExecutor` would hang the exit on a block that never comes."""

    def __init__(self, name: str, threads: int = 1) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.threads = [threading.Thread(target=self._serve, name=name, daemon=True) for _ in range(threads)]
        for thread in self.threads:
            thread.start()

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
