"""Checking at the start of each epoch that all ranks have been given the same settings."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from raysplit.dist.groups import Groups
from raysplit.dist.meeting import Meeting
from raysplit.errors import InputError
from raysplit.health.agreement import require_agreement
from raysplit.stream.inputs import Inputs
from raysplit.stream.options import Options, SourceOptions
from raysplit.stream.resume.settings import fixed_settings

_OF_BATCHES = ("batch_size", "drop_last", "steps_multiple_of", "balance", "max_tokens", "step_room", "cost_model")


class Agreed(NamedTuple):
    groups: Groups  # of the ranks that get the same batches
    sources: dict[str, SourceOptions]  # each with rank 0's shuffle and filters


def agree(meeting: Meeting, inputs: Inputs, options: Options, more: Mapping[str, Any]) -> Agreed:
    """Collective. Raises if the ranks differ in a setting, or in one of the `more` values."""
    sources = {name: part.options for name, part in inputs.parts.items()}
    settings = {
        **{name: getattr(options.batches, name) for name in _OF_BATCHES},
        "resumable": options.resumable,
        **fixed_settings(options.batches, sources[inputs.first_name]),
        **(inputs.mix.settings() if inputs.mix else {}),
        "rows to pass over": [each.skip_rules.settings() for each in sources.values()],
        **more,
    }
    mine = {
        "settings": {name: str(value) for name, value in settings.items()},
        "leader": meeting.rank if options.leader is None else options.leader,
        "shuffles": {name: _shuffle_of(each) for name, each in sources.items()},
        "filters": {name: each.transform.filters if each.transform else "" for name, each in sources.items()},
    }
    everyone = meeting.gather_json(mine)
    fix = "Give every rank the same arguments, and load the same state on each."
    require_agreement([each["settings"] for each in everyone], fix)
    leaders = [each["leader"] for each in everyone]
    if any(leaders[leader] != leader for leader in leaders):
        raise InputError("The ranks disagree on their groups. Give each the process group that it belongs to.")
    for name, (size, seed) in everyone[0]["shuffles"].items():
        filters = everyone[0]["filters"][name]  # a filter may hold values of its own rank
        sources[name] = replace(sources[name], shuffle_buffer=size, shuffle_seed=seed, filters=filters)
    return Agreed(Groups(np.array(leaders)), sources)


def _shuffle_of(options: SourceOptions) -> tuple[int | None, int]:
    """Returns the buffer's size and its seed. With no seed it differs from run to run, as Ray's does."""
    size = None if options.shuffle_buffer is None else int(options.shuffle_buffer)
    seed = secrets.randbits(62) if options.is_unseeded else int(options.seed)
    return size, seed
