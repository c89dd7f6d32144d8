"""The `data` and `eval_data` of a config: paths that make one data set, or named entries."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import PurePosixPath
from typing import Any

from raysplit.errors import InputError

TEMPLATES = ("text", "prompt", "completion", "chosen", "rejected")


@dataclass(frozen=True, kw_only=True)
class Entry:
    """What is None here is as the job says."""

    path: list[str]
    name: str = ""  # only a data set that stands alone has none
    weight: Any = None  # a number, or numbers by the update from which they hold
    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    drop_columns: list[str] | None = None
    separator: str | None = None
    quoting: bool | None = None
    header_line: int | None = None
    column_names: list[str] | None = None
    chat: bool | None = None
    dataset_config: str | None = None
    split: str | None = None


def read_entries(key: str, given: Any) -> list[Entry]:
    if isinstance(given, Mapping):  # one entry, or entries by name
        named = [
            {"name": name, **(each if isinstance(each, Mapping) else {"path": each})} for name, each in given.items()
        ]
        given = [given] if "path" in given else named
    if not any(isinstance(each, Mapping) for each in listed(given)):
        return [Entry(path=texts(key, given))] if given else []
    entries = [_entry(key, each) for each in given]
    if len({each.name for each in entries}) < len(entries):
        raise InputError(f"The entries of {key} have the names {[each.name for each in entries]}. Make them differ.")
    if key != "data" and any(each.weight is not None for each in entries):
        raise InputError(f"{key} takes no weights: every row of each set is scored. Take them out.")
    return entries


def _entry(key: str, given: Any) -> Entry:
    if not isinstance(given, Mapping) or not given.get("path"):
        raise InputError(f"{key} has entries, so each needs a `path:`, and {given!r} has none.")
    known = [each.name for each in fields(Entry)]
    if unknown := [name for name in given if name not in known]:
        raise InputError(f"An entry of {key} has the key {unknown[0]}. It may have {', '.join(known)}.")
    for name in (*TEMPLATES, "name", "separator", "dataset_config", "split", "drop_columns"):
        texts(name, given.get(name) or [])
    if not isinstance(given.get("chat"), bool | None):
        raise InputError(f"chat must be true or false, not {given['chat']!r}.")
    path = texts("path", given["path"])
    name = given.get("name") or re.sub(r"\W+", "_", PurePosixPath(path[0]).name.partition(".")[0]) or "data"
    if not re.fullmatch(r"[\w.-]+", name):
        raise InputError(f"The name {name!r} goes into the names of metrics. Use only letters, digits, _, - and dots.")
    dropped = given.get("drop_columns") and listed(given["drop_columns"])
    return Entry(**{**given, "path": path, "name": name, "drop_columns": dropped})


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def texts(key: str, value: Any) -> list[str]:
    if not all(isinstance(each, str) for each in listed(value)):
        raise InputError(f"{key} must be text, not {value!r}. In YAML, put it in double quotes.")
    return listed(value)


def weights_of(entries: list[Entry]) -> dict[int, dict[str, Any]]:
    """In stages, as `raysplit.mix` takes them."""
    if len(entries) > 1 and (missing := [each.name for each in entries if each.weight is None]):
        raise InputError(
            f"Source {missing[0]!r} has no weight. Give it one, or list plain paths to train on all their rows."
        )
    own = {
        each.name: each.weight if isinstance(each.weight, Mapping) else {0: 1 if each.weight is None else each.weight}
        for each in entries
    }
    if not all(0 in stages and all(type(step) is int for step in stages) for stages in own.values()):
        raise InputError("A weight that changes is keyed by whole updates, from 0, as in {0: 1, 500: 3}.")
    firsts = {first for stages in own.values() for first in stages}
    return {
        first: {name: stages[max(step for step in stages if step <= first)] for name, stages in own.items()}
        for first in firsts
    }
