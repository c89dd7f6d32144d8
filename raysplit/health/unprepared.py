"""Catching a `Trainer` that was given raysplit's data and was never prepared."""

import itertools
import sys
import traceback

from raysplit.errors import RaysplitError

FORGOT_TO_PREPARE = (
    "This trainer has raysplit's data but has not been prepared, so its ranks would hang or skip rows. "
    "Call trainer = raysplit.prepare_trainer(trainer) before train(), evaluate() or predict()."
)


def refuse_length(owner: object) -> int:
    """`__len__` for what has none. It is where an unprepared `Trainer` first touches its data, so it is told here."""
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe(2)), 8):  # data loaders may lie between
        if frame.f_globals.get("__name__") == "transformers.trainer":
            if frame.f_code.co_name == "_validate_args":
                return 0  # the constructor would ask for max_steps, which a prepared trainer does not need
            if not hasattr(frame.f_locals.get("self"), "raysplit"):
                raise RaysplitError(FORGOT_TO_PREPARE)
            break
    raise TypeError(f"A {type(owner).__name__} has no length: its steps are known only as its rows arrive.")
