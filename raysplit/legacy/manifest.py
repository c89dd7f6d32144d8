"""Version 1 of `raysplit_files.json`. Only uploaded checkpoints had it, with `step`, `output_dir` and `files`."""

from typing import Any


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the values of a manifest of any version with all of today's fields."""
    if stored.get("version", 1) > 1:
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
