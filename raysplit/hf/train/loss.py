"""Making ranks with uneven batches, or fillers, compute what one process would.

Each rank's loss is left to be the mean over its own batch, whoever wrote `compute_loss`. Multiplied by the batch's
part of the update's tokens or rows, and by the data-parallel size that DDP and ZeRO divide by, the gradients add up to
those of the mean over the whole update.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply

from raysplit.arrow.tokens import IGNORE_INDEX
from raysplit.errors import InputError
from raysplit.hf.replacing import replacing
from raysplit.hf.train.context import BatchWeight, TrainerMixin

_LABELS = ("labels", "shift_labels")


class Weighting(TrainerMixin):
    def batch_weight(self, batch: Any, size: int) -> int:
        """How many things the loss of a batch of `size` rows or packs is a mean over."""
        labels = batch.get("shift_labels", batch.get("labels")) if isinstance(batch, Mapping) else None
        countable = isinstance(labels, torch.Tensor) and not labels.is_floating_point()
        if self.raysplit.loss_weight == "tokens" and not countable:
            raise InputError('loss_weight="tokens" needs whole-number `labels` in each batch. Add them, or use "rows".')
        if not size or self.raysplit.loss_weight == "rows" or labels is None or not countable:
            return size
        return self._label_tokens(batch, labels)

    def _label_tokens(self, batch: Mapping[str, Any], labels: torch.Tensor) -> int:
        shifts = labels.ndim > 1 and "shift_labels" not in batch and (self._loss_shifts_labels or self._is_sft)
        return int((labels[..., 1:] if shifts else labels).ne(IGNORE_INDEX).sum())

    @property
    def _is_sft(self) -> bool:
        return self.raysplit.kind.mean_over == "labels"

    @contextlib.contextmanager
    def weighing(self, share: BatchWeight | None) -> Iterator[None]:
        """Inside, `Trainer` averages nothing over ranks or steps, and gathers leave fillers out."""
        if share is None:
            yield
            return
        with (
            replacing(self.raysplit, batch=share),
            replacing(self.args, average_tokens_across_devices=False),
            replacing(self, current_gradient_accumulation_steps=1),
        ):
            yield

    def _get_num_items_in_batch(self, batch_samples: list, device: torch.device) -> Any:
        count = super()._get_num_items_in_batch(batch_samples, device)
        if self.raysplit.batch is None or count is None:
            return count
        if self.raysplit.parallelism.group_size > 1:  # Trainer has divided by it, for a sum over ranks that it skipped
            count = sum(self._label_tokens(each, each.get("shift_labels", each["labels"])) for each in batch_samples)
        return torch.as_tensor(count, device=device).clamp(min=1)

    def compute_loss(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        share = self.raysplit.batch
        if share is not None and not share.weight and not self._is_sft and isinstance(inputs, Mapping):
            # A mean over no labels is NaN, also when multiplied by 0. SFTTrainer guards against that itself.
            masked = [name for name in _LABELS if isinstance(inputs.get(name), torch.Tensor)]
            inputs = {**inputs, **{name: inputs[name].masked_fill(inputs[name] == IGNORE_INDEX, 0) for name in masked}}
        result = super().compute_loss(model, inputs, *arguments, **keywords)
        if share is None or share.scale == 1:
            return result
        return (result[0] * share.scale, *result[1:]) if isinstance(result, tuple) else result * share.scale

    def gather_real(self, tensors: Any) -> Any:
        """Stands in for `accelerator.gather`, which needs one shape on all ranks and would count fillers."""
        share = self.raysplit.batch
        if share is None or len(set(share.sizes)) == 1:
            return Accelerator.gather(self.accelerator, tensors)
        return recursively_apply(self._gather_uneven, tensors, share.sizes)

    def _gather_uneven(self, tensor: torch.Tensor, sizes: list[int]) -> torch.Tensor:
        context = self.raysplit
        if tensor.ndim == 0:
            # RewardTrainer averages each rank's mean, which is right only if every row has one entry.
            is_mean = tensor.is_floating_point() and context.kind.gathers_means
            tensor = tensor.repeat(sizes[context.comm.rank] if is_mean else 1)
        lengths = context.at("gathering a metric").gather([len(tensor)])[:, 0].tolist()
        padded = torch.cat([tensor, tensor.new_zeros(max(lengths) - len(tensor), *tensor.shape[1:])])
        parts = Accelerator.gather(self.accelerator, padded.detach()).chunk(len(sizes))
        return torch.cat([part[:length] for part, length, size in zip(parts, lengths, sizes, strict=True) if size])
