"""NEFTune for batches whose rows hold several documents.

`Trainer` scales the noise by the length of the whole row, so a packed document would get far less than it does alone.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from raysplit.hf.replacing import replacing


def document_lengths(position_ids: torch.Tensor) -> torch.Tensor:
    """Returns, for each token, the length of its document. It reads nothing from the device."""
    documents = (position_ids == 0).cumsum(dim=1)
    counts = documents.new_zeros(len(documents), documents.shape[1] + 1)
    counts.scatter_add_(1, documents, torch.ones_like(documents))
    return counts.gather(1, documents)


@contextlib.contextmanager
def noise_by_document(model: Any, position_ids: torch.Tensor) -> Iterator[None]:
    """Inside, each document of this batch gets the noise that it would get as a row of its own."""
    embeddings = model.get_input_embeddings()
    alpha = embeddings.neftune_noise_alpha

    def add_noise(module: Any, _: Any, output: torch.Tensor) -> torch.Tensor:
        if not module.training:
            return output
        lengths = document_lengths(position_ids.to(output.device, non_blocking=True))
        bounds = alpha * (lengths.view(output.shape[:2]) * output.shape[2]).rsqrt()  # a fold joins the lines
        return output + torch.empty_like(output).uniform_(-1, 1) * bounds[..., None].to(output.dtype)

    with replacing(embeddings, neftune_noise_alpha=0.0), embeddings.register_forward_hook(add_noise):
        yield  # Trainer's own hook adds nothing meanwhile
