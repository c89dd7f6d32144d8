"""A loss that is the user's own may read what a fold does not compute: the padding, or the inside of the decoder."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from raysplit.hf.fold.decoder import Batch
from raysplit.hf.fold.layout import NotFoldable

_LIBRARIES = ("raysplit", "torch", "transformers", "accelerate", "deepspeed", "peft", "trl")


class OwnLoss:
    """Padded batches stay as they are until the gradients of one have shown that the loss passes over its padding."""

    def __init__(self, decoder: torch.nn.Module) -> None:
        self._decoder = decoder
        self._ignores_padding = False
        self._reads_padding = False

    def look_again(self) -> None:
        self._ignores_padding = False

    def allows(self, batch: Batch, is_trained: bool, step: contextlib.ExitStack) -> bool:
        """Whether this batch may be folded. It raises if none may. Any hook that it sets lasts for the `step`."""
        if any(map(_has_users_hooks, list(self._decoder.modules())[1:])):
            raise NotFoldable("the loss is your own, and so is a hook inside the decoder")
        if batch.mask is None or batch.mask.all():
            return True
        if self._reads_padding:
            raise NotFoldable("its loss is taken on padding too")
        if is_trained and not self._ignores_padding:
            self._watch(batch, step)
        return self._ignores_padding

    def _watch(self, batch: Batch, step: contextlib.ExitStack) -> None:
        assert batch.mask is not None
        is_computed = batch.mask if batch.is_scored is None else batch.mask | batch.is_scored

        def note(gradient: torch.Tensor) -> None:
            is_read = gradient.nan_to_num(0, 0, 0).reshape(*is_computed.shape, -1).any(dim=2).cpu().numpy()
            self._reads_padding |= bool(np.any(is_read & ~is_computed))
            self._ignores_padding |= bool(is_read.any())  # a filler's gradient is all zeros, and shows nothing

        def on_outputs(module: Any, arguments: Any, outputs: Any) -> None:
            hook.remove()
            for each in tree_leaves(outputs):
                if isinstance(each, torch.Tensor) and each.requires_grad:
                    each.register_hook(note)

        hook = self._decoder.register_forward_hook(on_outputs)
        step.callback(hook.remove)


def _has_users_hooks(module: torch.nn.Module) -> bool:
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    functions = (getattr(each, "func", each) for each in hooks)  # of a partial
    return any(str(getattr(each, "__module__", "")).partition(".")[0] not in _LIBRARIES for each in functions)
