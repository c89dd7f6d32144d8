"""Versions 1 to 3 of `raysplit_state.pt`, as the values of today's. Their checkpoints have no manifest."""

from collections.abc import Mapping
from typing import Any

_LAST_OLD_VERSION = 3
_COUNTS = (
    *("steps", "rows", "tokens", "capacity", "moved", "dropped", "dropped_tokens", "truncated", "split", "filler"),
    *("skipped", "missing", "bad", "excluded", "empty", "waited_s", "waited_for_ray_s", "waited_for_ranks_s"),
)


def is_old(state: Mapping[str, Any]) -> bool:
    return state["version"] <= _LAST_OLD_VERSION


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the state with the fields that were added after its version."""
    if not is_old(state):
        return state
    stats = {**dict.fromkeys(_COUNTS, 0), "sources": {}, **(state.get("stats") or {})}
    progress = state.get("progress") and {"steady_total": None, **state["progress"]}
    return {"call": 0, "only_model": None, **state, "stats": stats, "progress": progress}


def settings_of(state: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the settings that a resume keeps of such a state. Unshuffled data was then trained in its order."""
    return {"may_shuffle": False} if state and is_old(state) else {}
