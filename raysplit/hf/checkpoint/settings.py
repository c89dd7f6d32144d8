"""The settings that decide what is trained, and what becomes of each at a resume: it is kept, applied or refused."""

import json
import math
from collections.abc import Container, Mapping
from typing import Any

from raysplit.errors import InputError
from raysplit.hf.train.context import TrainerMixin
from raysplit.hf.train.global_batch import Asked, Sizes, held_batch
from raysplit.hf.train.run import Run

RATES = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
SCHEDULE = ("lr_scheduler_type", "warmup_steps")
PACKING = ("packing", "packing_strategy", "max_length")
BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps")
_LENGTH = ("num_train_epochs", "max_steps")
_ARGUMENTS = (*RATES, *SCHEDULE, *PACKING, *BATCH, *_LENGTH)
_TOLD_OF = (*RATES, *SCHEDULE, *PACKING, *BATCH, "global_batch", *_LENGTH, "num_rows")

TAKING_BACK = "To take exclusions back, resume with exclude=[], or with --exclude and a file that holds []."

Settings = dict[str, Any]


def settings_of(trainer: TrainerMixin, run: Run | None, earlier: Mapping[str, Any]) -> Settings:
    """Returns what this start has been told, as JSON has it. The `earlier` ones are those that it keeps."""
    args, context = trainer.args, trainer.raysplit
    settings = {name: getattr(args, name) for name in _ARGUMENTS if hasattr(args, name)}
    width = context.parallelism.data_parallel_size(context.comm.world)
    asked = Asked.of(args)
    settings |= dict(zip(BATCH, asked.sizes, strict=True))
    settings["global_batch"] = held_batch(args) or Sizes.of(args).on(width)
    settings["global_batch_size"] = asked.global_batch_size
    settings["generation_batch_size"] = getattr(args, "generation_batch_size", None)
    settings["data_parallel_size"] = width
    settings |= {"split": None, **context.of_the_command}
    if run:
        sources = run.stream.sources
        of_absent_sources = {
            name: each for name, each in earlier.get("exclude", {}).items() if name not in ("", *sources)
        }
        settings["exclude"] = of_absent_sources | dict(run.stream.exclusions)
        settings["num_rows"] = [source.expected_rows for source in sources.values()]
        settings["sizes"] = run.pace.sizes
        settings["may_shuffle"] = run.may_shuffle
    return json.loads(json.dumps(settings, default=str))


def has_new_schedule(stored: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    """Whether the learning rate is to follow another curve from here on."""
    return has_other_sizes(stored, given) or any(
        name in stored and stored[name] != given.get(name) for name in (*SCHEDULE, *_LENGTH, "num_rows")
    )


def has_other_sizes(stored: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    """Whether the data has grown or shrunk by more than an estimate of its rows might."""
    before, now = (sum(filter(None, each.get("sizes", ()))) for each in (stored, given))
    return bool(before and now) and not math.isclose(before, now, rel_tol=0.01)


def compare(stored: Mapping[str, Any], given: Mapping[str, Any], not_given: Container[str]) -> str:
    """Returns the log's line on the settings that are kept or applied. Raises for one that is refused.

    The command line has filled in those that were `not_given`.
    """
    if "split" in stored and stored["split"] != given["split"]:
        raise InputError(another_split(stored["split"]))
    kept = [f"{name} {given[name]}" for name in _ARGUMENTS if name in not_given]
    width = given["data_parallel_size"]
    if stored.get("global_batch") == given["global_batch"] and stored.get("data_parallel_size", width) != width:
        kept.append(f"global_batch {given['global_batch']}, now on {width} data-parallel ranks")
    if split := given["split"]:
        kept.append(f"eval_fraction {split['fraction']:g}")
    still_excluded = _excluded(stored) & _excluded(given)
    if still_excluded:
        kept.append(f"{len(still_excluded):,} lines of exclude")
    applied = differences(stored, given)
    said = [f"{how}: {', '.join(own)}." for how, own in (("Kept", kept), ("Applied", applied)) if own]
    return " ".join([*said, TAKING_BACK] if still_excluded else said)


def differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    """Returns a few words on each setting that is not what it was."""
    changed = [name for name in _TOLD_OF if name in stored and name in given and stored[name] != given[name]]
    found = [f"{name} {stored[name]} -> {given[name]}" for name in changed]
    before = _excluded(stored)
    now = _excluded(given)
    if now - before:
        found.append(f"{len(now - before):,} new lines of exclude")
    if before - now:
        found.append(f"{len(before - now):,} lines of exclude taken back")
    return found


def _excluded(settings: Mapping[str, Any]) -> set[tuple[Any, ...]]:
    """Each line without its source, which it gains when a single data set becomes part of a mix."""
    return {tuple(line[1:]) for lines in settings.get("exclude", {}).values() for line in lines}


def another_split(first: Mapping[str, Any] | None) -> str:
    if first is None:
        return (
            "eval_fraction is refused: the run began without it, so the rows that it would hold out may have been "
            "trained. Evaluate on other rows with --eval_data, or start a new run."
        )
    return (
        "The run began with another split, and would now train on rows that were held out. Resume it with "
        f"`raysplit train`. Pass --eval_fraction {first['fraction']:g}, or leave it out."
    )
