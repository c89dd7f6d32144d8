"""Data sets that `datasets` has laid out: on the Hugging Face Hub, in a folder like the Hub's, or by `save_to_disk`.

`datasets` says which files make up a subset and a split. They are then read like any others, so nothing is converted.
"""

import os
import re
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raysplit.errors import InputError
from raysplit.health.logs import logger

_ON_THE_HUB = re.compile(r"(?:hf://datasets/)?(\w[\w.-]*/[\w.-]+)")
_IN_A_REPOSITORY = re.compile(
    r"hf://datasets/(?P<name>[^/@]+/[^/@]+)(@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?(?P<path>/.*|)"
)
_FILE_ENDING = re.compile(r"\.(parquet|pq|arrow|jsonl?|ndjson|[ct]sv|txt|gz|bz2|xz|zst|lz4)$", re.IGNORECASE)
_FOR_EVALUATION = ("validation", "test")


def hub_name(place: str) -> str | None:
    """`owner/name` is a path if there is a folder called `owner` here."""
    found = _ON_THE_HUB.fullmatch(place)
    is_path = _FILE_ENDING.search(place) or os.path.exists(place.partition("/")[0])
    return found[1] if found and not is_path else None


def at_its_commit(uri: str) -> str:
    """Returns the URI of files on the Hub with the commit that its branch has now. Any other stays as it is."""
    found = _IN_A_REPOSITORY.fullmatch(uri)
    if not found or re.fullmatch("[0-9a-f]{40}", found["revision"] or ""):
        return uri
    import huggingface_hub

    revision = found["revision"] and urllib.parse.unquote(found["revision"])
    commit = huggingface_hub.dataset_info(found["name"], revision=revision, timeout=30).sha
    return f"hf://datasets/{found['name']}@{commit}{found['path']}"


def data_files(place: str, split: str | None, subset: str | None, is_usual_split: bool) -> list[str] | None:
    """None for a place that holds plain files."""
    folder = Path(place).expanduser()
    name = hub_name(place)
    is_one_saved_split = all((folder / each).is_file() for each in ("state.json", "dataset_info.json"))
    is_saved = is_one_saved_split or (folder / "dataset_dict.json").is_file()
    is_chosen = subset is not None or not is_usual_split
    is_laid_out = folder.is_dir() and (is_chosen or _lists_subsets(folder / "README.md"))
    if not (name or is_saved or is_laid_out):
        if is_chosen:
            raise InputError(f"{place} has no subsets or named splits: it is no data set on the Hub, and no folder.")
        return None
    if is_saved and subset is not None:
        raise InputError(f"{place} was written by save_to_disk, which keeps no subsets. Leave {subset!r} out.")
    try:
        by_split = _saved(folder) if is_saved else _built(name or str(folder.absolute()), subset, bool(name))
    except Exception as error:  # the Hub's client has many kinds
        where = f"There is no file at {place}, and as a data set on the Hub it" if name else place
        raise InputError(f"{where} cannot be read: {error}") from error
    return _of_split(place, by_split, split, is_usual_split)


def _lists_subsets(card: Path) -> bool:
    return card.is_file() and bool(re.search(rb"(?m)^configs:", card.read_bytes()))


def _saved(folder: Path) -> dict[str | None, list[str]]:
    import datasets

    loaded = datasets.load_from_disk(str(folder), keep_in_memory=False)
    splits = loaded if isinstance(loaded, Mapping) else {None: loaded}
    return {name: [each["filename"] for each in rows.cache_files] for name, rows in splits.items()}


def _built(path: str, subset: str | None, on_the_hub: bool) -> dict[str | None, list[str]]:
    import datasets
    import huggingface_hub

    # One commit for the whole run, whatever is pushed meanwhile.
    revision = huggingface_hub.dataset_info(path, timeout=30).sha if on_the_hub else None
    if on_the_hub:
        logger.warning("%s is read from the Hugging Face Hub, at commit %s.", path, revision)
    by_split = datasets.load_dataset_builder(path, subset, revision=revision).config.data_files
    return {str(name): list(files) for name, files in by_split.items()}


def _of_split(place: str, by_split: Mapping[Any, list[str]], split: str | None, is_usual_split: bool) -> list[str]:
    if split is None or (None in by_split and is_usual_split):
        return [name for files in by_split.values() for name in files]
    for name in _FOR_EVALUATION if split == "validation" else [split]:
        if name in by_split:
            return by_split[name]
    raise InputError(
        f"{place} has no split {split!r}. Its splits are {list(filter(None, by_split))}. Name one of them."
    )
