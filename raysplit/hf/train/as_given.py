"""Training arguments as the user gave them, before their constructor fitted them to its own process.

Arguments that were built on the driver have been fitted to a world of one, and to the driver's device.
"""

import os
from typing import Any

from raysplit.errors import InputError

# The fields that a constructor fills in from the number of workers or from the device.
_FITTED = ("generation_batch_size", "steps_per_generation", "pad_to_multiple_of", "dataloader_pin_memory")
_GIVEN = "_raysplit_given"
_PROCESS = "_raysplit_process"


def _this_process() -> str:
    return f"{os.uname().nodename} {os.getpid()}"


def remember(args: Any) -> None:
    """Notes those fields on the arguments. It runs before the constructor has changed them."""
    setattr(args, _GIVEN, {name: getattr(args, name) for name in _FITTED if hasattr(args, name)})
    setattr(args, _PROCESS, _this_process())


def given(args: Any) -> dict[str, Any]:
    """Returns those fields as the user gave them."""
    return dict(getattr(args, _GIVEN, {}))


def is_from_another_process(args: Any) -> bool:
    return getattr(args, _PROCESS, None) != _this_process()


def fit_again(args: Any, world: int) -> None:
    """Runs the constructor's own fitting again, in this process, from the values that the user gave."""
    at_first = given(args)
    values = dict(at_first)
    if hasattr(args, "steps_per_generation"):
        values |= _generation_sizes(args, at_first, world)
    if getattr(args, "pad_to_multiple_of", None):  # it may have been set since
        values.pop("pad_to_multiple_of", None)
    vars(args).update(values)
    vars(args).pop("_setup_devices", None)
    try:
        args.__post_init__()
    except ValueError as error:
        raise InputError(f"{type(args).__name__} refuses its settings on {world} workers: {error}") from error
    setattr(args, _GIVEN, at_first)


def _generation_sizes(args: Any, given: dict[str, Any], world: int) -> dict[str, Any]:
    """A config that generates takes one of two sizes, and works out the other. Returns the two to start from."""
    one_workers = args.per_device_train_batch_size * args.steps_per_generation
    if args.generation_batch_size == one_workers * world:
        return {"generation_batch_size": None, "steps_per_generation": args.steps_per_generation}
    if given and args.generation_batch_size == one_workers:
        return {}
    raise InputError(
        f"{type(args).__name__} has generation_batch_size={args.generation_batch_size} and steps_per_generation="
        f"{args.steps_per_generation}, which do not fit {world} workers. It was built before `import raysplit`, or "
        "changed afterwards. Build it inside the training function, with all its sizes."
    )
