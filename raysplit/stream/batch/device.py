"""Where batches go."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from raysplit.cluster import compat
from raysplit.errors import InputError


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
        return _call_on_each(batch, "pin_memory") if self.pin_memory else batch

    def move(self, batch: Any) -> Any:
        return batch if self.device.type == "cpu" else _call_on_each(batch, "to", self.device, non_blocking=True)


def _call_on_each(value: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
    """Calls a tensor's `method` on all that `value` holds, and keeps the containers' types."""

    def changed(item: Any) -> Any:
        return _call_on_each(item, method, *arguments, **keywords)

    if isinstance(value, Mapping):
        made = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for name, item in value.items():
            made[name] = changed(item)
        return made
    if isinstance(value, torch.Tensor | PackedSequence):  # the second keeps its batch sizes on the host
        return getattr(value, method)(*arguments, **keywords)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(changed, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [each.name for each in dataclasses.fields(value) if each.init]
        return dataclasses.replace(value, **{name: changed(getattr(value, name)) for name in fields})
    return type(value)(map(changed, value)) if type(value) in (list, tuple) else value
