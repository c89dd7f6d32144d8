"""Notices when ranks run different modules under ZeRO.

ZeRO exchanges weights and gradients in the order in which modules run, and never checks whose they are. If a row
decides which layers run, the ranks would add up the gradients of different layers.
"""

import functools
import zlib
from typing import Any

from raysplit.errors import InputError, name_ranks
from raysplit.ranks.meeting import Meeting


class ModuleWatch:
    """Notes which of a model's modules run, on the host."""

    def __init__(self, model: Any, stage: int) -> None:
        from deepspeed.utils import z3_leaf_module

        self._ran: dict[str, None] = {}  # names, in the order of their first calls
        self._hooks = []
        # ZeRO-3 gathers a leaf module whole, so its parts may differ.
        leaves = tuple(f"{name}." for name, each in model.named_modules() if stage == 3 and z3_leaf_module(each))
        for name, module in model.named_modules():
            is_exchanged = any(stage == 3 or each.requires_grad for each in module.parameters(recurse=False))
            if is_exchanged and not name.startswith(leaves):
                self._hooks.append(module.register_forward_pre_hook(functools.partial(self._note, name)))

    def _note(self, name: str, *_: Any) -> None:
        self._ran[name] = None

    def begin(self) -> None:
        self._ran.clear()

    def check(self, meeting: Meeting) -> None:
        """Collective. Raises unless all ranks have run the same modules, in the same order, since `begin`."""
        hashes = meeting.gather([zlib.crc32(" ".join(self._ran).encode())])[:, 0]
        if (hashes == hashes[0]).all():
            return
        by_rank = meeting.gather_json(list(self._ran))
        found = "The ranks ran their modules in different orders"
        for name in (name for names in by_rank for name in names):
            if lacking := [rank for rank, names in enumerate(by_rank) if name not in names]:
                found = f"The module {name!r} did not run on {name_ranks(lacking)}, and did on others"
                break
        raise InputError(
            f"{found}. ZeRO would add up the gradients of different modules, so this update was not made. "
            "Run every module on every rank, if need be on a dummy input whose output you multiply by 0. Or use DDP."
        )

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
