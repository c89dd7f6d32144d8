"""The processes of `dataloader_num_workers`. They run the maps, which then do not hold the training thread's GIL."""

import fcntl
import multiprocessing
import os
import pickle
import random
import signal
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import numpy as np
import torch

from raysplit.errors import RaysplitError
from raysplit.health.logs import warn_once
from raysplit.turns import users_code

_UNSENDABLE = (pickle.PicklingError, TypeError, AttributeError)


class _Function:
    """Holds the function that a worker calls. Workers that are not forked get it by cloudpickle, for its lambdas."""

    of_this_worker: Callable[[Any], Any]

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __getstate__(self) -> bytes:
        from ray import cloudpickle

        return cloudpickle.dumps(self.function)

    def __setstate__(self, state: bytes) -> None:
        self.function = pickle.loads(state)


def _start_worker(given: _Function) -> None:
    _Function.of_this_worker = given.function
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer
    # The parent's end of this pipe closes when it dies. The kernel then sends SIGIO, which ends even a hung worker.
    parent = multiprocessing.parent_process()
    assert parent is not None
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)


def _call(argument: bytes, seed: int) -> bytes | None:
    """Runs on a worker. Returns the pickled result or error, or None if it cannot be pickled."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        result = _Function.of_this_worker(pickle.loads(argument))
    except Exception as error:
        error.add_note(f"In a loader worker:\n{traceback.format_exc()}")
        result = error
    try:
        return pickle.dumps(result)
    except _UNSENDABLE:
        return None


class LoaderWorkers:
    """Some processes, each with its own copy of one function."""

    def __init__(
        self, function: Callable[[Any], Any], count: int, context: str | None, timeout: float, seed: Sequence[int]
    ) -> None:
        """Each call gets a seed of its own, drawn from `seed`, so it does not matter which worker takes it."""
        self.count = count
        self._function = function
        self._timeout = timeout
        self._seeds = np.random.default_rng(seed)
        others = set(multiprocessing.active_children())
        self._pool = ProcessPoolExecutor(
            count, multiprocessing.get_context(context), _start_worker, (_Function(function),)
        )
        with users_code:  # a fork must not copy a tokenizer that another thread is using
            for _ in range(count):
                self._pool.submit(int)  # the pool starts its processes only when it has work
        self._processes = set(multiprocessing.active_children()) - others

    def map(self, arguments: Sequence[Any]) -> list[Any]:
        """Returns the function's results, in order, or raises its first error."""
        seeds = self._seeds.integers(1 << 32, size=len(arguments)).tolist()
        try:
            calls = [
                self._pool.submit(_call, pickle.dumps(each), seed) for each, seed in zip(arguments, seeds, strict=True)
            ]
            results = [pickle.loads(self._result(call)) for call in calls]
        except BrokenProcessPool as error:
            raise RaysplitError(
                "One of dataloader_num_workers' processes has died. If it left no error above, it was killed, perhaps "
                "for memory. Use fewer of them, or 0 to find a crash in a map."
            ) from error
        except _UNSENDABLE:
            warn_once("Some rows cannot be sent to dataloader_num_workers' processes, so they are mapped in this one.")
            return list(map(self._function, arguments))
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def _result(self, call: Future[Any]) -> bytes:
        try:
            return call.result(self._timeout)
        except TimeoutError as error:
            self.close()
            raise RaysplitError(
                f"A map did not return in {self._timeout:g} s, in one of dataloader_num_workers' processes. "
                "Look for what it waits on. If it is only slow, raise the timeout."
            ) from error

    def close(self) -> None:
        """Ends the processes at once. Python would wait at its exit for one that hangs."""
        self._pool.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.kill()
