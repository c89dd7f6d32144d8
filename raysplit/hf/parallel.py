"""Ranks that work on one batch together: DeepSpeed's AutoTP and its Ulysses sequence parallelism.

The stream gives all ranks of a group the same batch. Under Ulysses each then keeps its slice of the sequence, so
DeepSpeed's loader adapter is not needed, and no rows are ever held in it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from raysplit.core.errors import InputError
from raysplit.core.packing import IGNORE_INDEX, Wrapping
from raysplit.stream.options import Options
from raysplit.zero.config import data_parallel_size, tensor_parallel_size

_INSTEAD = "Use DeepSpeed's AutoTP (tensor_parallel.autotp_size) or Ulysses (sp_size), FSDP2 or ZeRO-3."


@dataclass(frozen=True)
class Parallelism:
    """Neighbouring ranks make a group."""

    tensor: int = 1
    sequence: int = 1

    @staticmethod
    def of(deepspeed: Mapping[str, Any] | None, parallelism_config: Any) -> "Parallelism":
        """The second is accelerate's `ParallelismConfig`, or a dict of its fields."""
        given = (
            parallelism_config
            if isinstance(parallelism_config, Mapping)
            else getattr(parallelism_config, "__dict__", {})
        )
        if (given.get("cp_size") or 1) > 1 or (given.get("tp_size") or 1) > 1:
            raise InputError(f"torch's own context and tensor parallelism are untested on a stream. {_INSTEAD}")
        found = Parallelism(tensor_parallel_size(deepspeed or {}), given.get("sp_size") or 1)
        if found.sequence > 1 and (found.tensor > 1 or deepspeed is None):
            raise InputError("Ulysses sequence parallelism needs a DeepSpeed config, and one without AutoTP.")
        return found

    @staticmethod
    def of_trainer(trainer: Any) -> "Parallelism":
        sharded = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
        if any((getattr(sharded, name, None) or 1) > 1 for name in ("tp_size", "pp_size", "ep_size")):
            raise InputError(
                f"transformers' own tensor, pipeline and expert parallelism are untested on a stream. {_INSTEAD}"
            )
        plugin = trainer.accelerator.state.deepspeed_plugin if trainer.is_deepspeed_enabled else None
        return Parallelism.of(plugin and plugin.deepspeed_config, trainer.accelerator.parallelism_config)

    @property
    def group_size(self) -> int:
        return self.tensor * self.sequence

    def data_parallel_size(self, world: int) -> int:
        """How many different batches a step has."""
        return data_parallel_size(world, self.group_size)

    def leader(self, rank: int, training: bool) -> int:
        """Ulysses does not slice sequences in evaluation, so there each rank has its own batch."""
        return rank - rank % (self.group_size if training else self.tensor)


def keep_head_whole(trainer: Any) -> None:
    """TRL multiplies by the output layer's weight itself. If AutoTP split that, the loss would be silently wrong."""
    trainer.accelerator.state.deepspeed_plugin.deepspeed_config["tensor_parallel"].setdefault(
        "vocab_parallel_lm_head", False
    )
    model = trainer.model.get_base_model() if hasattr(trainer.model, "get_base_model") else trainer.model
    heads = {name for name, module in model.named_modules() if module is model.get_output_embeddings()}
    if model.tp_plan:
        model.tp_plan.update(dict.fromkeys(heads, "replicated"))


def check_head_is_whole(trainer: Any) -> None:
    for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
        head = getattr(model, "module", model).get_output_embeddings()
        if head is not None and type(head).__module__.startswith("deepspeed."):
            raise InputError(
                "AutoTP has split a model's output layer, and TRL's loss needs the whole of it. Give tensor_parallel "
                "a partition_config that leaves lm_head out, and no vocab_parallel_lm_head. Or use ZeRO-3."
            )


def fit_ulysses(trainer: Any) -> None:
    """Fills in what accelerate needs and can be known, and leaves the slicing to `sequence_slice`."""
    handler = trainer.accelerator.parallelism_config.sp_handler
    if trainer.is_trl("DPOTrainer") or trainer.is_trl("RewardTrainer"):
        raise InputError("DPO and reward losses need whole sequences, and Ulysses slices them. Use AutoTP or ZeRO-3.")
    if not handler.sp_seq_length_is_variable or not handler.sp_disable_in_eval:
        raise InputError("On a stream, leave sp_seq_length_is_variable and sp_disable_in_eval at their default, True.")
    handler.sp_attn_implementation = handler.sp_attn_implementation or trainer.model.config._attn_implementation
    trainer.accelerator.deepspeed_ulysses_dl_adapter = lambda loader, model: loader


def check_ulysses(options: Options) -> None:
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


def sequence_slice(batch: Mapping[str, Any], batch_size: int, part: int, parts: int) -> dict[str, Any]:
    """One of the equal `parts` of each row. Rows and tokens with no loss make the batch up to its size."""
    ids, labels = batch.get("input_ids"), batch.get("labels")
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
            value = F.pad(value, more, value=IGNORE_INDEX if "labels" in name else 0)[
                :, part * width : (part + 1) * width
            ].contiguous()
        sliced[name] = value
    return sliced | {"labels": sliced["shift_labels"]}
