"""Running a function on torch's loader workers, so that it does not hold the training thread's GIL."""

import pickle
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from raysplit.health.logs import warn_once

_UNSENDABLE = (pickle.PicklingError, TypeError, AttributeError)


class _Calls:
    """A data set whose indices are pickled arguments. torch's own pickling would lose an error, and wait for ever."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, argument: bytes) -> bytes | None:
        try:
            result = self._function(pickle.loads(argument))
        except Exception as error:
            error.add_note(f"In a loader worker:\n{traceback.format_exc()}")
            result = error
        try:
            return pickle.dumps(result)
        except _UNSENDABLE:
            return None

    def __reduce__(self) -> Any:
        """For workers that are not forked. The function may hold lambdas."""
        from ray import cloudpickle

        return _of_pickle, (cloudpickle.dumps(self._function),)


def _of_pickle(function: bytes) -> _Calls:
    return _Calls(pickle.loads(function))


def _hide_the_worker(_: int) -> None:
    """`datasets` would take the rows for a whole data set, and give all but the first worker none of them."""
    torch.utils.data._utils.worker._worker_info = None


def _as_it_is(result: Any) -> Any:
    return result


class Workers:
    def __init__(self, function: Callable[[Any], Any], count: int, context: str | None, timeout: float) -> None:
        """The processes start here, each with its own copy of `function`. They end when this is dropped."""
        self.count, self._function, self._arguments, self._turn = count, function, list[bytes](), threading.Lock()
        self._loader = DataLoader(
            _Calls(function),
            batch_size=None,
            sampler=self._arguments,
            num_workers=count,
            collate_fn=_as_it_is,
            timeout=timeout,
            worker_init_fn=_hide_the_worker,
            multiprocessing_context=context,
            generator=torch.Generator(),  # or it would draw from the model's random numbers
            persistent_workers=True,
        )
        self.map([])

    def map(self, arguments: Sequence[Any]) -> list[Any]:
        """The results, in order. The first error is raised."""
        with self._turn:
            try:
                self._arguments[:] = map(pickle.dumps, arguments)
                sent = list(self._loader)
                results = [pickle.loads(each) for each in sent]
            except _UNSENDABLE:
                warn_once(
                    "Some rows cannot be sent to dataloader_num_workers' processes, so they are mapped in this one."
                )
                return list(map(self._function, arguments))
        for error in (each for each in results if isinstance(each, Exception)):
            raise error
        return results
