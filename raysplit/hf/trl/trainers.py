"""Which trainers can run on a stream, and what is special about their models."""

from typing import Any

from raysplit.errors import InputError

TRL_TRAINERS = ("SFTTrainer", "DPOTrainer", "RewardTrainer")


def other_trainer(name: str) -> InputError:
    return InputError(
        f"{name} cannot run on a stream: it samples, repeats or pairs rows in a way of its own, which needs "
        f"equal batches from its own loader. Of TRL's trainers, use {', '.join(TRL_TRAINERS)}."
    )


def unknown_trainer(kind: type) -> str | None:
    """The name of the trainer of TRL's that this one is or extends, if raysplit cannot run it on a stream."""
    from_trl = next((each.__name__ for each in kind.__mro__ if each.__module__.startswith("trl.")), None)
    return None if from_trl in TRL_TRAINERS else from_trl


def check_kind(kind: type) -> None:
    if name := unknown_trainer(kind):
        raise other_trainer(name)


def is_sharded(model: Any) -> bool:
    """Whether the model was sharded with FSDP2, by `from_pretrained`."""
    return getattr(model, "is_distributed_loading_by_transformers", False)
