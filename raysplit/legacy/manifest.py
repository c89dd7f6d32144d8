"""Versions 1 and 2 of `raysplit_files.json`. Only uploaded checkpoints had the first, with three fields."""

from typing import Any


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the values of a manifest of any version with all of today's fields."""
    if stored.get("version", 1) > 2:
        return stored
    stored = {"stage": None, "identity": {}, "is_last": False, **stored}
    if stored.get("version") == 2:
        return stored
    added: dict[str, Any] = {
        "run": None,
        "start": 0,
        "parents": (),
        "began_from": None,
        "fit": None,
        "settings": {},
        "is_pushed": False,
    }
    return {"version": 1, "output_dir": "", **added, **stored}
