"""Ranks that work on one batch together: the groups of DeepSpeed's AutoTP and Ulysses, and what AutoTP needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raysplit.errors import InputError
from raysplit.hf.fold.models import without_adapters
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
        if (deepspeed or {}).get("expert_parallel", {}).get("enabled"):
            raise InputError(
                "DeepSpeed's AutoEP cannot run on a stream: only the first rank's experts would be saved. "
                "Take expert_parallel out of the DeepSpeed config, and use ZeRO-3 or FSDP2."
            )
        found = Parallelism(tensor_parallel_size(deepspeed or {}), given.get("sp_size") or 1)
        if found.sequence > 1 and (found.tensor > 1 or deepspeed is None):
            raise InputError("Ulysses sequence parallelism needs a DeepSpeed config, and one without AutoTP.")
        return found

    @staticmethod
    def of_trainer(trainer: Any) -> "Parallelism":
        sharded = distributed_config_of(trainer.model)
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


def distributed_config_of(model: Any) -> Any:
    """Returns the `distributed_config` that the model was loaded with, or None."""
    return getattr(getattr(model, "config", None), "distributed_config", None)


def keep_head_whole(trainer: Any) -> None:
    """TRL multiplies by the output layer's weight itself. If AutoTP split that, the loss would be silently wrong."""
    from deepspeed.runtime.tensor_parallel.config import TPTrainingConfig

    settings = trainer.accelerator.state.deepspeed_plugin.deepspeed_config["tensor_parallel"]
    if "vocab_parallel_lm_head" in TPTrainingConfig.model_fields:  # a release without it cannot split the head so
        settings.setdefault("vocab_parallel_lm_head", False)
    model = without_adapters(trainer.model)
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
