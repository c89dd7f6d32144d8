"""Gathering what the ranks have computed of their batches, which may differ in size or be fillers."""

import weakref
from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from raysplit.errors import InputError
from raysplit.ranks.meeting import Meeting


class Gathering:
    """Serves one epoch of one stream."""

    of_the_latest_loop: "Callable[[], Gathering | None]" = staticmethod(lambda: None)

    def __init__(self, meeting: Meeting, is_leader: bool, is_a_loops: bool) -> None:
        """Only the first of the ranks that share a batch `is_leader`. A trainer gathers for itself."""
        self._meeting = meeting.at("stream.gather")
        self._is_leader = is_leader
        self._size = 0  # of this rank's latest batch
        self._has_been_uneven = False
        Gathering.of_the_latest_loop = weakref.ref(self) if is_a_loops else staticmethod(lambda: None)

    def note_step(self, size: int, is_even: bool) -> None:
        self._size = size
        self._has_been_uneven |= not is_even

    def gather(self, values: Any) -> Any:
        """Collective. Returns all ranks' values, joined along the first dimension and without fillers."""
        tensors, structure = tree_flatten(values)
        with self._meeting.fail_together():
            if others := [each for each in tensors if not isinstance(each, torch.Tensor)]:
                raise InputError(f"gather takes tensors, or a tuple or dict of them, not a {type(others[0]).__name__}.")
            own = [torch.atleast_1d(each.detach()).to("cpu", copy=True).contiguous() for each in tensors]
            payload = safetensors.torch.save({str(number): each for number, each in enumerate(own)})
        payloads = self._meeting.gather_bytes(payload if self._is_leader and self._size else b"")
        by_rank = [safetensors.torch.load(bytes(each)) for each in payloads if each]
        joined = []
        for number, tensor in enumerate(tensors):
            parts = [each[str(number)] for each in by_rank] or [own[number][:0]]
            if len(shapes := {tuple(each.shape[1:]) for each in parts}) > 1:
                raise InputError(f"The ranks' values have rows of the shapes {sorted(shapes)}. Pad them to one shape.")
            joined.append(torch.cat(parts).to(tensor.device))
        return tree_unflatten(joined, structure)

    def in_place_of(self, gather: Callable[[Any], Any], values: Any) -> Any:
        """Collective. Calls accelerate's `gather` where that is right. It needs one shape, and would count fillers."""
        if not self._has_been_uneven:
            return gather(values)
        lengths = [len(each) if each.ndim else -1 for each in tree_leaves(values) if isinstance(each, torch.Tensor)]
        everyone = self._meeting.gather_json([lengths, set(lengths) == {max(1, self._size)}])
        if all(is_by_row for _, is_by_row in everyone):
            return self.gather(values)
        if any(theirs != lengths for theirs, _ in everyone):
            raise InputError(
                "The ranks' last batches differ in size, and accelerate can gather only values of one shape. Call "
                "batches.gather(values) on raysplit's stream instead, once for each batch."
            )
        return gather(values)
