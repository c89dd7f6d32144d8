"""What a user's subclass does in its own way: loading data, whose place a stream takes, and the loss."""

from typing import Any

from raysplit.errors import InputError
from raysplit.hf.fold.models import without_adapters
from raysplit.hf.trl.trainers import Kind

_KNOWN_LIBRARIES = ("raysplit", "transformers", "trl", "sentence_transformers")  # a stream does what theirs do
_ANY_SET = ("_get_dataloader",)
_FOR_THE_LOSS = ("compute_loss", "_compute_loss")
FOR_TRAINING = ("get_train_dataloader", "_get_train_sampler", "get_batch_samples", *_ANY_SET)
FOR_EVALUATION = ("get_eval_dataloader", "get_test_dataloader", "_get_eval_sampler", *_ANY_SET)


def _is_of(thing: Any, libraries: tuple[str, ...]) -> bool:
    return thing.__module__.partition(".")[0] in libraries


def overrides_of(trainer: Any, methods: tuple[str, ...], but_in: tuple[str, ...] = _KNOWN_LIBRARIES) -> list[str]:
    """Returns those of these methods that a class from outside these libraries defines, each with that class's name."""
    own = [kind for kind in type(trainer).__mro__ if not _is_of(kind, but_in)]
    return [f"{kind.__name__}.{name}" for kind in own for name in methods if name in vars(kind)]


def has_own_loss(trainer: Any, kind: Kind) -> bool:
    """Whether code that raysplit does not know turns the model's states into the loss."""
    model = without_adapters(trainer.model)
    forward = type(model).forward
    return bool(
        overrides_of(trainer, _FOR_THE_LOSS)
        or vars(trainer).keys() & _FOR_THE_LOSS
        or trainer.compute_loss_func is not None
        or not kind.is_known
        or not (_is_of(forward, _KNOWN_LIBRARIES) or forward.__module__.startswith("transformers_modules."))
    )


def refuse_overrides(trainer: Any, methods: tuple[str, ...]) -> None:
    """Raises if a subclass defines one of these methods. Whatever it does to the rows would be left undone."""
    if names := overrides_of(trainer, methods):
        raise InputError(
            f"{' and '.join(names)} would never be called, because a stream makes the batches itself. Remove it, and "
            "do its work in Ray Data, in a map, in the collator or with raysplit.mix. Or keep the rows in memory."
        )


def check_batch_sampler(args: Any) -> None:
    """In-batch negatives are right only in the batches that the sampler would have made."""
    sampler = getattr(args, "batch_sampler", None)
    if sampler != "batch_sampler":
        raise InputError(
            f"batch_sampler={getattr(sampler, 'value', sampler)!r} decides which rows are trained together, and on a "
            "stream it would never be called. Remove it, and take duplicates out in Ray Data, or train on data in "
            "memory."
        )
