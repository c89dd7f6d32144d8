"""`mix`: several sources and their weights, checked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

from raysplit.cluster import compat
from raysplit.errors import InputError
from raysplit.plan.mix import WHOLE


def mix(
    sources: Mapping[str, Any],
    *,
    weights: Mapping[Any, Any],
    by: Literal["rows", "tokens"] = "rows",
    stop: Literal["first", "all"] = "first",
) -> Any:
    """One stream from several, in exact shares. It goes wherever one of its sources could.

    Args:
        sources: By name: shards, or `as_dataset` values, each with its own `map` calls.
        weights: By name. For stages, such dicts by the step from which they hold, as in `{0: {...}, 1000: {...}}`.
        by: What the weights count, after the transform.
        stop: An epoch ends when the "first" source has been used whole, or when "all" have.
    """
    if not isinstance(sources, Mapping) or not sources or not all(isinstance(name, str) and name for name in sources):
        raise InputError('mix takes a dict of sources by name, as in mix({"math": shard, "chat": other}, weights=...).')
    if by not in ("rows", "tokens") or stop not in ("first", "all"):
        raise InputError(f'by must be "rows" or "tokens", and stop "first" or "all". They are {by!r} and {stop!r}.')
    if any(isinstance(each, Mix) or isinstance(getattr(each, "mix", None), Mix) for each in sources.values()):
        raise InputError("A mix cannot be a source of another. Give all the sources to one, and multiply the weights.")
    shards = [getattr(getattr(each, "source", None), "shard", each) for each in sources.values()]
    splits = [id(each) for each in shards if compat.is_split(each)]
    if len(splits) > len(set(splits)):
        raise InputError("Two sources of the mix are the same shard. Give Ray Train the data set under two names.")
    made = Mix(dict(sources), _stages(weights, list(sources)), by, stop)
    makers = [getattr(each, "mixed_as", None) for each in sources.values()]
    if any(makers) and not all(makers):
        raise InputError("Give mix either shards or as_dataset values, and not some of each.")
    return makers[0](made) if makers[0] else made


@dataclass(frozen=True)
class Mix:
    sources: dict[str, Any]
    stages: dict[int, tuple[int, ...]]  # by first step, in order: each source's weight, in parts of `WHOLE`
    by: str
    stop: str

    def settings(self) -> dict[str, Any]:
        shares = {first: [round(each / WHOLE, 9) for each in weights] for first, weights in self.stages.items()}
        return {"sources": list(self.sources), "weights": shares, "by": self.by, "stop": self.stop}


def _stages(weights: Any, names: list[str]) -> dict[int, tuple[int, ...]]:
    if not isinstance(weights, Mapping) or not weights:
        raise InputError(f"weights must be a dict with a number for each of {names}, not {weights!r}.")
    staged: Any = weights if all(isinstance(each, Mapping) for each in weights.values()) else {0: weights}
    if 0 not in staged or not all(isinstance(step, Integral) and int(step) >= 0 for step in staged):
        raise InputError(
            f"The stages of weights must be keyed by whole steps, one of them 0. They have {list(staged)}."
        )
    return {int(step): _parts(staged[step], names) for step in sorted(staged)}


def _parts(weights: Mapping[str, Any], names: list[str]) -> tuple[int, ...]:
    for name, weight in weights.items():
        if name not in names:
            raise InputError(f"weights has {name!r}, which is no source. The sources are {names}.")
        if isinstance(weight, bool) or not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise InputError(f"The weight of {name!r} must be a number of at least 0, not {weight!r}.")
    if missing := [name for name in names if name not in weights]:
        raise InputError(f"Source {missing[0]!r} has no weight. Give it one; with 0 it is left out.")
    if not (total := sum(map(float, weights.values()))):
        raise InputError("All the weights are 0. Give at least one source a weight above that.")
    parts = [round(float(weights[name]) / total * WHOLE) for name in names]
    return tuple(max(1, part) if weights[name] > 0 else 0 for name, part in zip(names, parts, strict=True))
