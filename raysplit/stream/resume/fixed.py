"""The settings that a state is stored with, and which of them must not change in mid-epoch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from raysplit.errors import InputError
from raysplit.stream.options import BatchOptions, SourceOptions
from raysplit.stream.position import Position
from raysplit.stream.resume.state import packing_values

MULTIPLE, EXCLUDED = "steps_multiple_of", "exclude"  # the names of two more settings, which may change


def fixed_settings(batches: BatchOptions, source: SourceOptions) -> dict[str, Any]:
    """Returns what must stay the same for a stored state to mean the same."""
    has_transform = source.transform is not None
    return {
        "id_column": source.id_column,
        "transform": has_transform,
        "packing": packing_values(batches.packing),
        "batch_size=None": has_transform and batches.whole_blocks,
    }


def check_unchanged(position: Position, stored: Mapping[str, Any], today: Mapping[str, Any], is_mixed: bool) -> None:
    """Raises if one of today's fixed settings differs from the stored one, unless no pass has been begun."""
    was_mixed = any(position.sources)
    is_in_mid_epoch = position.step and not position.finished
    if not (was_mixed or is_in_mid_epoch):  # a mix's sources may be in mid-pass at the end of an epoch too
        return
    of_each_source = ("id_column", "transform") if was_mixed or is_mixed else ()
    or_wait = "" if was_mixed else ", or resume from the end of an epoch"
    for name, value in today.items():
        if stored[name] != value and name not in of_each_source:
            raise InputError(
                f"The state was saved in mid-epoch with {name}: {stored[name]!r}, and now it is {value!r}, so rows "
                f"would be lost or repeated. Change it back{or_wait}."
            )


def in_todays_steps(position: Position, stored_multiple: int | None, multiple: int) -> Position:
    """Returns the position with its step renumbered, so that a loop that updates on every `multiple` steps is right."""
    updates, further_steps = divmod(position.step, stored_multiple or multiple)
    return position if further_steps else replace(position, step=updates * multiple)
