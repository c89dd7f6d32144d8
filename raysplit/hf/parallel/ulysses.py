"""DeepSpeed's Ulysses sequence parallelism.

The stream gives all ranks of a group the same batch, and each keeps its slice of the sequence. So DeepSpeed's loader
adapter is not needed, and no rows are ever held in it.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from raysplit.arrow.tokens import IGNORE_INDEX
from raysplit.errors import InputError
from raysplit.hf.train.context import TrainerMixin
from raysplit.hf.train.overrides import overrides_of
from raysplit.plan.pack import Wrapping
from raysplit.stream.interface import BatchOptions

_LIBRARIES = ("raysplit", "transformers", "trl")


class Slicing(TrainerMixin):
    """Goes just before `Trainer`, whose own mean over a group has too large a gradient in older releases.

    None is needed: a slice's mean is weighted by its share of the update, like any other batch's.
    """

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **keywords: Any) -> Any:
        if not self.model.training:
            return super().compute_loss(model, inputs, return_outputs, **keywords)
        outputs = model(**inputs)
        loss = torch.where((inputs["shift_labels"] != IGNORE_INDEX).any(), outputs.loss, 0)
        # DeepSpeed adds a group's gradients up, but the logs average its losses. This raises the value alone.
        loss = loss + (self.raysplit.parallelism.sequence - 1) * loss.detach()
        return (loss, outputs) if return_outputs else loss


def fit_ulysses(trainer: Any) -> None:
    """Fills in what accelerate needs and can be known, and leaves the slicing to `sequence_slice`."""
    handler = trainer.accelerator.parallelism_config.sp_handler
    if trainer.raysplit.kind.row != "text":
        raise InputError("DPO, KTO and reward losses need whole sequences, and Ulysses slices them. Use ZeRO-3.")
    if changed := _changes_to_the_loss(trainer):
        raise InputError(f"Ulysses trains on the model's own loss, and would ignore {changed}. Use ZeRO-3 or FSDP2.")
    if not handler.sp_seq_length_is_variable or not handler.sp_disable_in_eval:
        raise InputError("On a stream, leave sp_seq_length_is_variable and sp_disable_in_eval at their default, True.")
    handler.sp_attn_implementation = handler.sp_attn_implementation or trainer.model.config._attn_implementation
    trainer.accelerator.deepspeed_ulysses_dl_adapter = lambda loader, model: loader


def _changes_to_the_loss(trainer: Any) -> str:
    found = {
        "this trainer's compute_loss": overrides_of(trainer, ("compute_loss",), but_in=_LIBRARIES),
        "compute_loss_func": trainer.compute_loss_func,
        "label_smoothing_factor": trainer.args.label_smoothing_factor,
        "loss_type": getattr(trainer.args, "loss_type", None) == "dft",
    }
    return " and ".join(name for name, is_set in found.items() if is_set)


def check_ulysses(options: BatchOptions) -> None:
    if (options.packing and not isinstance(options.packing, Wrapping)) or options.padding_free:
        raise InputError(
            "Under Ulysses packed documents would attend to each other, because DeepSpeed drops the attention mask. "
            'Turn packing and padding_free off, or accept it with packing_strategy="wrapped".'
        )
    if options.balance == "update" or options.max_tokens:
        raise InputError(
            "Ulysses needs batches of one size, and batch_rebalance and max_tokens vary it. "
            'Use train_sampling_strategy="group_by_length".'
        )


def check_right_padded(batch: Mapping[str, Any]) -> None:
    if isinstance(mask := batch.get("attention_mask"), torch.Tensor) and (mask[:, 1:] > mask[:, :-1]).any():
        raise InputError(
            'Ulysses drops the attention mask, so it needs padding on the right. Set padding_side="right".'
        )


def sequence_slice(batch: Mapping[str, Any], batch_size: int, part: int, parts: int) -> tuple[dict[str, Any], float]:
    """One of the equal `parts` of each row, and its share of the batch's labels.

    Rows and tokens with no loss make the batch up to its size.
    """
    ids = batch.get("input_ids")
    labels = batch.get("labels")
    if not isinstance(ids, torch.Tensor) or not isinstance(labels, torch.Tensor) or labels.shape != ids.shape:
        raise InputError("Ulysses is for causal language models: each batch needs input_ids, and labels of that shape.")
    check_right_padded(batch)
    rows, length = ids.shape
    width = -(-length // parts)
    whole = {"position_ids": torch.arange(length).expand(rows, length), **batch, "shift_labels": labels[:, 1:]}
    sliced = {}
    for name, value in whole.items():
        if isinstance(value, torch.Tensor) and value.ndim == 2 and len(value) == rows:
            more = (0, width * parts - value.shape[1], 0, batch_size - rows)
            padded = F.pad(value, more, value=IGNORE_INDEX if "labels" in name else 0)
            value = padded.chunk(parts, dim=1)[part].contiguous()
        sliced[name] = value
    mine, everyone = (int((each["shift_labels"] != IGNORE_INDEX).sum()) for each in (sliced, whole))
    return sliced | {"labels": sliced["shift_labels"]}, mine / max(1, everyone)
