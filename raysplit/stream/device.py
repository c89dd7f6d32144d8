"""Where batches go."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from raysplit.cluster import compat
from raysplit.core.errors import InputError


class Placement:
    def __init__(self, device: Any = "cpu", pin_memory: bool = False) -> None:
        if device == "auto" and compat.in_train_worker():
            from ray.train.torch import get_device

            device = get_device()
        try:
            self.device = torch.device("cpu" if device in ("auto", None) else device)
            torch.empty(0, device=self.device)
        except (RuntimeError, AssertionError, TypeError) as error:
            raise InputError(f"device={device!r} cannot be used here: {error}") from error
        if pin_memory and not torch.accelerator.is_available():
            raise InputError("pin_memory=True needs an accelerator, and this process has none. Set it to False.")
        self.pin_memory = pin_memory

    def pin(self, batch: Any) -> Any:
        return _each_tensor(batch, lambda tensor: tensor.pin_memory()) if self.pin_memory else batch

    def move(self, batch: Any) -> Any:
        if self.device.type == "cpu":
            return batch
        return _each_tensor(batch, lambda tensor: tensor.to(self.device, non_blocking=True))


def _each_tensor(value: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {name: _each_tensor(item, function) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_each_tensor(item, function) for item in value)
    return value
