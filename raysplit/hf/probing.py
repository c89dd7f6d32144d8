"""Running a model outside its steps, so that equal inputs give equal outputs and the run is left as it was."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from raysplit.hf.replacing import replacing


@contextlib.contextmanager
def as_for_a_probe(model: torch.nn.Module) -> Iterator[None]:
    """Inside, a token's outputs depend on the other tokens of its batch only if the model lets it see them."""
    gpus = {each.device for each in model.parameters() if each.is_cuda}
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng(list(gpus)))
        # A compiled model that met a probe's shapes would be compiled for any shape from then on.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for name, module in model.named_modules():
            is_4_bit = type(module).__name__ == "Linear4bit"  # on CPUs it would repack itself for inference, for good
            stack.enter_context(replacing(module, training=is_4_bit))
            if type(module).__name__ == "Linear8bitLt" and hasattr(module, "state"):
                # LLM.int8 picks its outlier columns over the whole batch.
                stack.enter_context(replacing(module.state, threshold=0.0))
            if name.rpartition(".")[2] == "experts":
                for experts in module if isinstance(module, torch.nn.ModuleList) else [module]:
                    stack.enter_context(experts.register_forward_hook(_zeros))
        yield


def _zeros(module: Any, arguments: Any, outputs: Any) -> Any:
    """An expert works on each token alone, but how it rounds depends on how many it gets. So it is left out."""
    return tree_map_only(torch.Tensor, torch.zeros_like, outputs)
