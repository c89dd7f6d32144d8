"""A trainer's own ways of loading data, whose place a stream takes."""

from collections.abc import Iterator
from typing import Any

from transformers import Trainer

from raysplit.errors import InputError

_ANY_SET = ("_get_dataloader",)
FOR_TRAINING = ("get_train_dataloader", "_get_train_sampler", "get_batch_samples", *_ANY_SET)
FOR_EVALUATION = ("get_eval_dataloader", "get_test_dataloader", "_get_eval_sampler", *_ANY_SET)


def is_sentence_transformers(trainer: Any) -> bool:
    """Its collator takes every column for a text, and their order for their meaning."""
    return any(kind.__module__.startswith("sentence_transformers.") for kind in type(trainer).__mro__)


def passed_over(trainer: Any, methods: tuple[str, ...]) -> Iterator[str]:
    """Each of these methods that a subclass defines, with the class's name."""
    for kind in type(trainer).__mro__:
        if kind is not Trainer and not kind.__module__.startswith(("raysplit.", "trl.")):
            yield from (f"{kind.__name__}.{name}" for name in methods if name in vars(kind))


def check_batch_sampler(trainer: Any) -> None:
    """In-batch negatives are right only in the batches that the sampler would have made."""
    sampler = getattr(trainer.args, "batch_sampler", None)
    if is_sentence_transformers(trainer) and sampler != "batch_sampler":
        raise InputError(
            f"batch_sampler={getattr(sampler, 'value', sampler)!r} decides which rows are trained together, and on a "
            "stream it would never be called. Remove it, and take duplicates out in Ray Data, or train on data in "
            "memory."
        )
