"""A trainer's own ways of loading data, whose place a stream takes."""

from typing import Any

from raysplit.errors import InputError

_KNOWN_LIBRARIES = ("raysplit", "transformers", "trl", "sentence_transformers")  # a stream does what theirs do
_ANY_SET = ("_get_dataloader",)
FOR_TRAINING = ("get_train_dataloader", "_get_train_sampler", "get_batch_samples", *_ANY_SET)
FOR_EVALUATION = ("get_eval_dataloader", "get_test_dataloader", "_get_eval_sampler", *_ANY_SET)


def refuse_overrides(trainer: Any, methods: tuple[str, ...]) -> None:
    """Raises if a subclass defines one of these methods. Whatever it does to the rows would be left undone."""
    own = [kind for kind in type(trainer).__mro__ if kind.__module__.partition(".")[0] not in _KNOWN_LIBRARIES]
    if names := [f"{kind.__name__}.{name}" for kind in own for name in methods if name in vars(kind)]:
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
