"""Tells which split a file belongs to by its name, and refuses where that would be a guess."""

import os
import re
from collections.abc import Sequence

from raysplit.errors import InputError
from raysplit.health.logs import logger

NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_TO_READ_ALL = "To read all of them, pass --dataset_train_split all, or split=None to read_files."


def by_split(paths: Sequence[str]) -> dict[str | None, list[str]]:
    """A split shows in a word of a file's name or of its folders', below the folder that all the files share."""
    shared = len(os.path.commonprefix(paths).rpartition("/")[0])
    found: dict[str | None, list[str]] = {}
    for path in paths:
        words = reversed(re.findall("[a-z]+", path[shared:].partition("?")[0].lower()))
        split = next((name for word in words for name, names in NAMES.items() if word in names), None)
        found.setdefault(split, []).append(path)
    return found


def of_split(place: str, paths: Sequence[str], split: str | None) -> Sequence[str]:
    """Returns the paths of one split, out of those that a folder or a glob has given."""
    groups = by_split(paths)
    if split is None or len(groups) < 2:
        return paths
    if None in groups:
        named = "; ".join(f"{name or 'none'}: {listed(group)}" for name, group in groups.items())
        raise InputError(
            f"The names in {place} suggest splits, but some files belong to none ({named}). Name the files to read, "
            f"and those to evaluate on with --eval_data. {_TO_READ_ALL}"
        )
    chosen = "test" if split == "validation" and split not in groups else split
    if chosen not in groups:
        raise InputError(f"{place} holds several splits, and none is {split}. Name the files to read.")
    left = [path for name, group in groups.items() if name != chosen for path in group]
    logger.warning("%s holds several splits, so only %s is read. Left out: %s.", place, chosen, listed(left))
    return groups[chosen]


def refuse_evaluation_files(paths: Sequence[str]) -> None:
    """Raises if some of the files to train on, and not all, are named like an evaluation set."""
    groups = by_split(paths)
    evaluation = groups.get("validation", []) + groups.get("test", [])
    if 0 < len(evaluation) < len(paths):
        raise InputError(
            f"{listed(evaluation)} would be trained on with the other files, and is named like an evaluation set. "
            f"Leave it out, or pass it as --eval_data. {_TO_READ_ALL}"
        )


def listed(paths: Sequence[str]) -> str:
    names = list(map(os.path.basename, paths))
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
