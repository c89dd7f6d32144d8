"""Holding the global batch, the rows or packs of an update, on any number of workers.

The per-device batch size that the user gave is a ceiling. The arguments get the sizes that this number of workers
needs, and keep a note of what was asked for.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from raysplit.errors import InputError
from raysplit.hf.parallel.parallelism import Parallelism
from raysplit.hf.train import as_given
from raysplit.hf.trl.trainers import KINDS

_NOTE = "_raysplit_sizes"  # of plain values, since the arguments are saved beside the model
_MAX_TOKENS = "_raysplit_max_tokens"


class Sizes(NamedTuple):
    per_device: int
    accumulation: int

    @staticmethod
    def of(args: Any) -> "Sizes":
        return Sizes(args.per_device_train_batch_size, args.gradient_accumulation_steps)

    def on(self, width: int) -> int:
        """Returns what an update holds if all batches are full, on so many data-parallel ranks."""
        return width * self.per_device * self.accumulation


class Asked(NamedTuple):
    """What the user has set."""

    sizes: Sizes
    global_batch_size: int | None = None

    @staticmethod
    def of(args: Any) -> "Asked":
        note = _note(args)
        return Asked(Sizes(*note["asked"]), note["global_batch_size"]) if note else Asked(Sizes.of(args))


def _note(args: Any) -> dict[str, Any] | None:
    """Sizes that have been changed since are the user's own."""
    note = getattr(args, _NOTE, None)
    return note if note and Sizes(*note["fitted"]) == Sizes.of(args) else None


def held_batch(args: Any) -> int | None:
    """Returns the global batch that the arguments have been fitted to, if any."""
    note = _note(args)
    return note["total"] if note else None


def ask_for_max_tokens(args: Any, max_tokens: Any) -> None:
    if type(max_tokens) is not int or max_tokens < 1:
        raise InputError(f"max_tokens must be a whole number of at least 1, not {max_tokens!r}.")
    setattr(args, _MAX_TOKENS, max_tokens)


def max_tokens_of(args: Any) -> int | None:
    return getattr(args, _MAX_TOKENS, None)


def sizes_for(total: int, width: int, ceiling: int, are_equal: bool) -> Sizes:
    """Returns the fewest steps that hold an update of `total`, and the largest batch in them."""
    if not are_equal:
        accumulation = math.ceil(total / (width * ceiling))
        return Sizes(math.ceil(total / (width * accumulation)), accumulation)
    per_device = max(size for size in range(1, ceiling + 1) if total // width % size == 0)
    return Sizes(per_device, total // width // per_device)


def ask_for(args: Any, global_batch_size: Any, groups: Parallelism, world: int) -> None:
    """Fits the arguments to a `global_batch_size`, or else to the one that they were given before."""
    asked = Asked.of(args)
    total = asked.global_batch_size if global_batch_size is None else global_batch_size
    if total is None:
        return
    if type(total) is not int or total < 1:
        raise InputError(f"global_batch_size must be a whole number of at least 1, not {total!r}.")
    if asked.sizes.accumulation != 1:
        raise InputError("With global_batch_size, raysplit chooses gradient_accumulation_steps. Remove one of the two.")
    _fit(args, Asked(asked.sizes, total), total, groups, world)


def _fit(args: Any, asked: Asked, total: int, groups: Parallelism, world: int, generation: int | None = None) -> None:
    width = groups.data_parallel_size(world)
    are_equal = groups.sequence > 1 or _generates(args)
    if are_equal and total % width:
        raise _does_not_divide(total, width, "this trainer needs batches of one size on all ranks")
    is_as_asked = asked.sizes.on(width) == total
    sizes = asked.sizes if is_as_asked else sizes_for(total, width, asked.sizes.per_device, are_equal)
    if hasattr(args, "steps_per_generation"):
        _fit_generations(args, total, width * sizes.per_device, width, generation)
    args.per_device_train_batch_size = sizes.per_device
    args.gradient_accumulation_steps = sizes.accumulation
    note = {"asked": [*asked.sizes], "global_batch_size": asked.global_batch_size, "fitted": [*sizes], "total": total}
    setattr(args, _NOTE, note)


def _generates(args: Any) -> bool:
    names = {each.__name__ for each in type(args).__mro__}
    return any(kind.generates and f"{kind.prefix}Config" in names for kind in KINDS)


def _fit_generations(args: Any, total: int, step_rows: int, width: int, kept: int | None) -> None:
    """A generation has the size that was given for it, or that it has had so far. By default it is one update."""
    given = as_given.given(args)
    by_steps = (given.get("steps_per_generation") or 0) * step_rows
    generation = given.get("generation_batch_size") or kept or by_steps or total
    if generation == total and total % args.num_generations:
        why = f"each prompt has {args.num_generations} completions, and all ranks need as many"
        raise _does_not_divide(total, math.lcm(width, args.num_generations), why)
    if generation % step_rows or generation % args.num_generations:
        raise InputError(
            f"A generation of {generation} completions does not divide into steps of {step_rows} and prompts of "
            f"{args.num_generations}. Make generation_batch_size a multiple of the global batch, {total}."
        )
    args.generation_batch_size = generation
    args.steps_per_generation = generation // step_rows


def _does_not_divide(total: int, unit: int, why: str) -> InputError:
    below = total - total % unit
    nearest = " or ".join(str(each) for each in (below, below + unit) if each)
    return InputError(
        f"A global batch of {total} is no multiple of {unit}, and {why}. Set global_batch_size to {nearest}, or change "
        "the number of workers."
    )


def hold(trainer: Any, stored: Mapping[str, Any], deals_any_batch: bool) -> None:
    """Fits a trainer that is about to train. `stored` are the settings of its checkpoint, if it has one.

    Only a stream that raysplit opens itself `deals_any_batch`. Other data keeps the sizes that it has been given.
    """
    args, context = trainer.args, trainer.raysplit
    asked = Asked.of(args)
    width = context.parallelism.data_parallel_size(context.comm.world)
    before = Sizes.of(args)
    if not deals_any_batch:
        if asked.global_batch_size not in (None, before.on(width)):
            why = "only as_dataset gives uneven batches"
            raise _does_not_divide(asked.global_batch_size or 0, width * before.accumulation, why)
        return
    total = asked.global_batch_size or asked.sizes.on(width)
    generation = None
    if _is_unchanged(asked, stored):
        total = stored["global_batch"]
        generation = stored.get("generation_batch_size") if total != before.on(width) else None
    if total == before.on(width) and not held_batch(args):
        return
    _fit(args, asked, total, context.parallelism, context.comm.world, generation)
    _tell_the_trainer(trainer, width)


def _is_unchanged(asked: Asked, stored: Mapping[str, Any]) -> bool:
    if "global_batch" not in stored:
        return False
    sizes = Sizes(stored["per_device_train_batch_size"], stored["gradient_accumulation_steps"])
    return asked.sizes == sizes and asked.global_batch_size in (None, stored["global_batch"])


def _tell_the_trainer(trainer: Any, width: int) -> None:
    """It has copied the sizes when it was built."""
    sizes = Sizes.of(trainer.args)
    trainer._train_batch_size = sizes.per_device
    if trainer.is_deepspeed_enabled:
        config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
        config["train_micro_batch_size_per_gpu"] = sizes.per_device
        config["gradient_accumulation_steps"] = sizes.accumulation
        config["train_batch_size"] = sizes.on(width) if trainer.raysplit.parallelism.group_size == 1 else "auto"
