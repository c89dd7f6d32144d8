"""What the command line's checkpoints say of their run's settings, where they have no manifest that holds them."""

import json
from typing import Any

from raysplit.cluster import storage
from raysplit.errors import InputError

SPLIT_NAME = "raysplit_split.json"


def of(filesystem: Any, folder: str, eval_fraction: float | None) -> dict[str, Any]:
    """Returns the settings as a manifest has them. `eval_fraction` is the one that the resume has been given.

    Long rows were packed in TRL's default way. A checkpoint that does not say how it was split was split by row.
    """
    split = {"fraction": eval_fraction, "by": "row"} if eval_fraction else None
    if data := storage.read_if_there(filesystem, path := f"{folder}/{SPLIT_NAME}"):
        split = json.loads(data)
        if (version := split.pop("version")) > 1:
            raise InputError(f"{path} has format version {version}. Upgrade raysplit.")
    return {"split": split, "packing_strategy": "bfd"}
