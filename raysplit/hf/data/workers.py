"""The processes of `dataloader_num_workers`. They run the maps, which then do not hold the training thread's GIL."""

import fcntl
import multiprocessing
import os
import pickle
import random
import signal
import threading
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any

import numpy as np
import torch

from raysplit.errors import RaysplitError
from raysplit.health.logs import warn_once
from raysplit.turns import users_code

_UNSENDABLE = (pickle.PicklingError, TypeError, AttributeError)
_LONGEST_POLL_S = 2e6  # the system call takes milliseconds in 32 bits


class _Function:
    """Holds the function that a worker calls. Workers that are not forked get it by cloudpickle, for its lambdas."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __getstate__(self) -> bytes:
        from ray import cloudpickle

        return cloudpickle.dumps(self.function)

    def __setstate__(self, state: bytes) -> None:
        self.function = pickle.loads(state)


def _work(given: _Function, pipe: Connection) -> None:
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer
    # The parent's end of this pipe closes when it dies. The kernel then sends SIGIO, which ends even a hung worker.
    parent = multiprocessing.parent_process()
    assert parent is not None
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    with suppress(EOFError, ConnectionError):
        while True:
            argument, seed = pipe.recv()
            pipe.send(_call(given.function, argument, seed))


def _call(function: Callable[[Any], Any], argument: bytes, seed: int) -> bytes | None:
    """Runs on a worker. Returns the pickled result or error, or None if it cannot be pickled."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        result = function(pickle.loads(argument))
    except Exception as error:
        error.add_note(f"In a loader worker:\n{traceback.format_exc()}")
        result = error
    try:
        return pickle.dumps(result)
    except _UNSENDABLE:
        return None


def _end(processes: list[BaseProcess]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.join()


class LoaderWorkers:
    """Some processes, each with its own copy of one function.

    Each has its own pipe, which ends when it dies. Those of a `ProcessPoolExecutor` share one: if one is killed as it
    sends, the pool's thread waits for the rest for ever, and Python waits for that thread at its exit.
    """

    def __init__(
        self, function: Callable[[Any], Any], count: int, context: str | None, timeout: float, seed: Sequence[int]
    ) -> None:
        """Each call gets a seed of its own, drawn from `seed`, so it does not matter which worker takes it."""
        self.count = count
        self._function = function
        self._timeout = min(timeout, _LONGEST_POLL_S)
        self._seeds = np.random.default_rng(seed)
        self._pipes: list[Connection] = []
        self._pipes_lock = threading.Lock()
        processes: list[BaseProcess] = []
        self._end = Finalize(self, _end, (processes,), exitpriority=0)  # at exit it runs before Python waits for them
        starter: Any = multiprocessing.get_context(context)
        with users_code:  # a fork must not copy a tokenizer that another thread is using
            for _ in range(count):
                ours, theirs = starter.Pipe()
                with theirs:
                    process = starter.Process(target=_work, args=(_Function(function), theirs))
                    process.start()
                processes.append(process)
                self._pipes.append(ours)

    def map(self, arguments: Sequence[Any]) -> list[Any]:
        """Returns the function's results, in order, or raises its first error."""
        seeds = self._seeds.integers(1 << 32, size=len(arguments)).tolist()
        try:
            calls = [(pickle.dumps(each), seed) for each, seed in zip(arguments, seeds, strict=True)]
            results = [pickle.loads(answer) for answer in self._answers(calls)]
        except _UNSENDABLE:
            warn_once("Some rows cannot be sent to dataloader_num_workers' processes, so they are mapped in this one.")
            return list(map(self._function, arguments))
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def _answers(self, calls: list[tuple[bytes, int]]) -> list[bytes]:
        with self._pipes_lock:
            try:
                return self._hand_out(calls)
            except (EOFError, OSError) as error:
                self.close()
                raise RaysplitError(
                    "One of dataloader_num_workers' processes has died. If it left no error above, it was killed, "
                    "perhaps for memory. Use fewer of them, or 0 to find a crash in a map."
                ) from error
            except BaseException:
                self.close()  # or the next map would take the answers that are still to come for its own
                raise

    def _hand_out(self, calls: list[tuple[bytes, int]]) -> list[bytes]:
        """Gives each call to a worker that is free."""
        answers = [b""] * len(calls)
        waiting = deque(range(len(calls)))
        busy: dict[Any, int] = {}
        while waiting or busy:
            for pipe in self._pipes:
                if waiting and pipe not in busy:
                    busy[pipe] = waiting.popleft()
                    pipe.send(calls[busy[pipe]])
            ready: list[Any] = wait(busy, self._timeout)
            if not ready:
                raise RaysplitError(
                    f"A map did not return in {self._timeout:g} s, in one of dataloader_num_workers' processes. "
                    "Look for what it waits on. If it is only slow, raise the timeout."
                )
            for pipe in ready:
                answers[busy.pop(pipe)] = pipe.recv()
        return answers

    def close(self) -> None:
        """Ends the processes at once, also those that hang."""
        self._end()
