"""Each row's own loss, taken from what the model has just computed for its batch.

It costs no second forward pass, and the values stay on the device until the record is written.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from raysplit.arrow import columns
from raysplit.arrow.tokens import IGNORE_INDEX
from raysplit.hf.fold.models import without_adapters
from raysplit.hf.train.overrides import has_own_loss
from raysplit.stream.interface import BatchOptions, Span

_CAUSAL = ("ForCausalLM", "LMHeadModel")
_CLASSIFIERS = ("ForSequenceClassification", "ForImageClassification", "ForAudioClassification")
_VOCABULARY_PARTS = 32


class RowLosses:
    """Gives, for the rows of one batch, a tensor of their summed losses and of the tokens that those are over."""

    def __init__(self, trainer: Any, batches: BatchOptions) -> None:
        self._model = _model_with_a_known_loss(trainer)
        self._is_classifier = type(self._model).__name__.endswith(_CLASSIFIERS)
        self._joins_rows = bool(batches.packing or batches.padding_free)
        self._is_sliced = trainer.raysplit.parallelism.sequence > 1

    @contextlib.contextmanager
    def watching(self, model: torch.nn.Module, inputs: Any, span: Span) -> Iterator[list[torch.Tensor]]:
        """Inside, `model` is called on `inputs`. The list then holds the tensor, or nothing if it cannot be had."""
        found: list[torch.Tensor] = []
        measure = self._measure(inputs, span)
        if measure is None:
            yield found
            return

        @torch.compiler.disable
        @torch.no_grad()
        def hook(module: Any, arguments: Any, outputs: Any) -> None:
            if not found and (losses := measure(outputs)) is not None:
                found.append(losses)

        with model.register_forward_hook(hook):
            yield found

    def _measure(self, inputs: Any, span: Span) -> Any:
        labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
        rows = span.stop - span.start
        if self._model is None or not isinstance(labels, torch.Tensor) or not rows:
            return None
        if self._is_classifier:
            return functools.partial(_of_a_classifier, self._model.config, labels) if len(labels) == rows else None
        if labels.ndim != 2 or (self._is_sliced and self._joins_rows):
            return None
        if self._is_sliced:  # the batch has been made up to its size, and its labels are shifted
            owners = np.minimum(np.arange(len(labels)), rows)[:, None].repeat(labels.shape[1], axis=1)
            return functools.partial(_of_tokens, _Targets(inputs["shift_labels"], owners, rows))
        found = _owners_in_packs(inputs, span) if self._joins_rows else _owners_in_rows(inputs, span)
        if found is None:
            return None
        return functools.partial(_of_tokens, _Targets(labels[:, 1:], found[:, 1:], rows))


def _model_with_a_known_loss(trainer: Any) -> Any:
    """Returns None unless the loss is the model's usual one."""
    args, kind = trainer.args, trainer.raysplit.kind
    model = without_adapters(trainer.model)
    is_changed = args.label_smoothing_factor or getattr(args, "loss_type", None) == "dft"
    if has_own_loss(trainer, kind) or is_changed or kind.row != "text":
        return None
    return model if kind.mean_over == "labels" or type(model).__name__.endswith((*_CAUSAL, *_CLASSIFIERS)) else None


class _Targets(NamedTuple):
    labels: torch.Tensor  # what each position predicts
    owners: np.ndarray  # the row that each of those belongs to. Padding has the number of rows
    rows: int


def _owners_in_rows(inputs: Mapping[str, Any], span: Span) -> np.ndarray | None:
    """Returns the row of each token. None if the collator has not left the rows as they were, as far as that shows."""
    count, width = inputs["labels"].shape
    lengths = span.labels["tokens"].to_numpy()
    if count != len(lengths):
        return None
    mask = _on_the_host(inputs.get("attention_mask"))
    if lengths.any() and mask is not None and mask.shape == (count, width):
        has_the_lengths = np.array_equal(mask.sum(axis=1), lengths.clip(max=width))
        if not has_the_lengths:
            return None
    return np.arange(count)[:, None].repeat(width, axis=1)


def _owners_in_packs(inputs: Mapping[str, Any], span: Span) -> np.ndarray | None:
    """Returns the row of each token where rows lie end to end: all in one line of the batch, or each pack in a line."""
    count, width = inputs["labels"].shape
    lengths = span.labels["tokens"].to_numpy()
    bounds = np.array([0, len(lengths)]) if count == 1 else span.unit_bounds
    filled = np.diff(columns.offsets_of(lengths)[bounds])
    if len(filled) != count or filled.max() > width:
        return None
    owners = np.full((count, width), len(lengths))
    is_real = np.arange(width) < filled[:, None]
    owners[is_real] = np.arange(len(lengths)).repeat(lengths)
    positions = _on_the_host(inputs.get("position_ids"))
    if positions is not None and positions.shape == owners.shape:
        starts_a_row = np.diff(owners, axis=1, prepend=-1) != 0
        if (is_real & (positions == 0) & ~starts_a_row).any():
            return None
    return owners


def _on_the_host(value: Any) -> np.ndarray | None:
    return value.numpy() if isinstance(value, torch.Tensor) and value.device.type == "cpu" else None


def _of_tokens(targets: _Targets, outputs: Any) -> torch.Tensor | None:
    width = targets.labels.shape[1]
    log_probs = getattr(outputs, "log_probs", None)  # TRL's, which builds no logits
    scores = getattr(outputs, "logits", None) if log_probs is None else log_probs
    if not isinstance(scores, torch.Tensor) or len(scores) != len(targets.labels):
        return None
    if scores.shape[1] not in (width, width + 1):  # the model has added tokens of its own
        return None
    labels = targets.labels.to(scores.device, non_blocking=True)
    scores = scores[:, :width]
    losses = _cross_entropy(scores, labels) if log_probs is None else -scores.float()
    has_loss = labels != IGNORE_INDEX
    values = torch.stack([torch.where(has_loss, losses, 0), has_loss.float()]).flatten(1)
    owners = torch.from_numpy(targets.owners.ravel()).to(scores.device, non_blocking=True)
    return values.new_zeros(2, targets.rows + 1).index_add_(1, owners, values)[:, :-1]


def _cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """It takes a part of the vocabulary at a time, so that it makes no second tensor of the logits' size."""
    parts = [part.float().logsumexp(-1) for part in logits.chunk(_VOCABULARY_PARTS, -1)]
    return torch.stack(parts).logsumexp(0) - logits.gather(-1, labels.clamp(min=0)[..., None])[..., 0].float()


def _of_a_classifier(config: Any, labels: torch.Tensor, outputs: Any) -> torch.Tensor | None:
    logits = getattr(outputs, "logits", None)
    if not isinstance(logits, torch.Tensor) or logits.ndim != 2:
        return None
    logits = logits.float()
    labels = labels.to(logits.device, non_blocking=True)
    counts = logits.new_ones(len(logits))
    if config.problem_type == "regression":
        losses = (logits - labels.view_as(logits)).square().mean(1)
    elif config.problem_type == "multi_label_classification":
        losses = F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none").mean(1)
    elif labels.numel() == len(logits) and not labels.is_floating_point():
        losses = F.cross_entropy(logits, labels.flatten(), reduction="none")
        counts = (labels.flatten() != IGNORE_INDEX).float()
    else:
        return None
    return torch.stack([losses, counts])
