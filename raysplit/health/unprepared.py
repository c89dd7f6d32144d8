"""What raysplit's data says to a `Trainer` that has not been prepared."""

from contextvars import ContextVar

FORGOT_TO_PREPARE = (
    "This trainer has raysplit's data but has not been prepared, so its ranks would hang or skip rows. "
    "Call trainer = raysplit.prepare_trainer(trainer) before train(), evaluate() or predict()."
)

# `hf/patches.py` sets these while the constructor of a `Trainer`, or the code of one of TRL's, is looking at the data.
is_building_a_trainer = ContextVar("is_building_a_trainer", default=False)
is_trl_looking = ContextVar("is_trl_looking", default=False)


def refuse_length(owner: object) -> int:
    """`__len__` for what has none."""
    if is_building_a_trainer.get():
        return 0  # the constructor would ask for max_steps, which a prepared trainer does not need
    raise TypeError(f"A {type(owner).__name__} has no length: its steps are known only as its rows arrive.")
