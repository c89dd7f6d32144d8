"""Two things that have to happen while a trainer is being built, before `prepare_trainer` can see it."""

import functools
from collections.abc import Iterable
from typing import Any

import wrapt

from raysplit.core.errors import InputError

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


def _has_a_stream(values: Iterable[Any]) -> bool:
    return any(
        _has_a_stream(each.values()) if type(each) is dict else getattr(type(each), "is_raysplit_stream", False)
        for each in values
    )


@wrapt.when_imported("trl.trainer.base_trainer")
def _refuse_other_trainers_at_once(module: Any) -> None:
    """They would otherwise fail in their own ways, some while the other ranks wait at a barrier."""

    def new(kind: type, *arguments: Any, **keywords: Any) -> Any:
        if _has_a_stream([*arguments, *keywords.values()]):
            check_kind(kind)
        return object.__new__(kind)

    module._BaseTrainer.__new__ = new


@wrapt.when_imported("transformers.trainer")
def _allow_checkpoints_of_sharded_models(module: Any) -> None:
    """`Trainer` refuses them because it cannot resume from them. A prepared one can."""
    construct = module.Trainer.__init__

    @functools.wraps(construct)
    def init(trainer: Any, model: Any = None, args: Any = None, *rest: Any, **keywords: Any) -> None:
        if args is None or not is_sharded(model) or not _has_a_stream([*rest, *keywords.values()]):
            return construct(trainer, model, args, *rest, **keywords)
        wanted, args.save_only_model = args.save_only_model, True
        try:
            return construct(trainer, model, args, *rest, **keywords)
        finally:
            args.save_only_model = wanted

    module.Trainer.__init__ = init


def is_sharded(model: Any) -> bool:
    """With FSDP2, by `from_pretrained`."""
    return getattr(model, "is_distributed_loading_by_transformers", False)
