"""The command line's own settings. Each is declared here once, as a config key, a flag and a checked value."""

import argparse
import contextlib
import json
from collections.abc import Callable, Collection
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, NamedTuple

from raysplit.errors import InputError
from raysplit.health.limits import STARTUP_TIMEOUT_S, TIMEOUT_S


class ValueKind(NamedTuple):
    flag: dict[str, Any]  # for `add_argument`
    is_valid: Callable[[Any], bool] = lambda value: True  # the others are checked where they are used
    must_be: str = ""
    fix: str = ""


def _yes_or_no(word: str) -> bool:
    if word.lower() not in ("true", "false", "yes", "no"):
        raise argparse.ArgumentTypeError(f"{word!r} is neither true nor false")
    return word.lower() in ("true", "yes")


def number(word: str) -> float:
    return int(word) if word.isdecimal() else float(word)


def worker_count(word: str) -> int | list[int]:
    fewest, is_a_range, most = word.partition("-")
    return [int(fewest), int(most)] if is_a_range and fewest else int(word)


def workers_range(value: Any) -> tuple[int, int]:
    """Returns the fewest and the most workers that a flag or a config asks for."""
    with contextlib.suppress(ValueError):
        value = worker_count(value) if isinstance(value, str) else value
    if not _is_count_or_range(value):
        raise InputError(f"workers must be a whole number of at least 1, or a range such as 2-4, not {value}.")
    return (value[0], value[1]) if isinstance(value, list) else (value, value)


def _is_count_or_range(value: Any) -> bool:
    counts = value if isinstance(value, list) and len(value) == 2 else [value]
    return all(type(each) is int and each >= 1 for each in counts) and counts == sorted(counts)


def _is_text(value: Any) -> bool:
    return all(isinstance(each, str) for each in (value if isinstance(value, list) else [value]))


def _whole(least: int) -> ValueKind:
    return ValueKind(
        {"type": int}, lambda value: type(value) is int and value >= least, f"a whole number of at least {least}"
    )


_TEXT = ValueKind({}, _is_text, "text", " In YAML, put it in double quotes.")
_TEXTS = _TEXT._replace(flag={"nargs": "+"})
_PLACES = ValueKind({"nargs": "+"})
_SWITCH = ValueKind(
    {"nargs": "?", "const": True, "type": _yes_or_no}, lambda value: isinstance(value, bool), "true or false"
)
_SECONDS = ValueKind(
    {"type": float}, lambda value: isinstance(value, int | float) and 0 < value < 1e8, "a number of seconds above 0"
)
_SHARE = ValueKind(
    {"type": float}, lambda value: isinstance(value, float) and 0 < value < 1, "above 0 and below 1, such as 0.05"
)
_COUNT_OR_SHARE = ValueKind(
    {"type": number},
    lambda value: (type(value) is int and value >= 0) or (type(value) is float and 0 <= value < 1),
    "a whole number from 0, or a share below 1",
)


def _setting(kind: ValueKind, meaning: str, default: Any = None, also: str = "") -> Any:
    """`also` is TRL's name for it."""
    return field(default=default, metadata={"kind": kind, "meaning": meaning, "also": also})


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str = _setting(
        _TEXT, "a name on the Hugging Face Hub, or the folder of a model or an adapter", MISSING, "model_name_or_path"
    )
    data: Any = _setting(_PLACES, "files, folders, globs, URIs, or a data set on the Hub", MISSING, "dataset_name")
    method: str = _setting(_TEXT, "sft, dpo, reward, kto, grpo, rloo or distill", "sft")
    reward_funcs: list[str] | None = _setting(_TEXTS, "for grpo and rloo: names of TRL's rewards, or import paths")
    reward_model_name_or_path: str | None = _setting(_TEXT, "for grpo and rloo: a model that gives a reward")
    eval_data: Any = _setting(_PLACES, "like --data, to evaluate on")
    eval_fraction: float | None = _setting(_SHARE, "holds out this share of --data to evaluate on")
    dataset_config: str | None = _setting(_TEXT, "the subset of a data set on the Hub")
    dataset_train_split: str | None = _setting(_TEXT, "the split to train on (default: train), or all for every file")
    dataset_test_split: str | None = _setting(_TEXT, "the split to evaluate on, of --eval_data or else of --data")
    mix_by: str | None = _setting(
        ValueKind({"choices": ("rows", "tokens")}), "what a mix's weights count (default: rows)"
    )
    mix_stop: str | None = _setting(
        ValueKind({"choices": ("first", "all")}), "which sources end an epoch (default: first)"
    )
    shuffle_dataset: bool = _setting(_SWITCH, "shuffles across all files", True)
    text: str | None = _setting(_TEXT, 'builds the text from columns, as in "{question}\\n{answer}"')
    prompt: str | None = _setting(_TEXT, "like --text, for the part that has no loss")
    completion: str | None = _setting(_TEXT, "like --text, for the part that has loss")
    chosen: str | None = _setting(_TEXT, "like --text, for the better answer of a pair")
    rejected: str | None = _setting(_TEXT, "like --text, for the worse answer of a pair")
    chat: bool | None = _setting(
        ValueKind({"type": _yes_or_no}), "true makes --prompt a user's turn, and its answer the assistant's"
    )
    drop_columns: list[str] | None = _setting(_TEXTS, "columns, or keys of turns, that are meant to be left out")
    exclude: str | None = _setting(_TEXT, "a file of rows to leave out, as `raysplit rows --json` prints them")
    max_bad_rows: float = _setting(_COUNT_OR_SHARE, "how many rows that cannot be used are passed over in an epoch", 0)
    separator: str | None = _setting(ValueKind({}), "between the cells of CSV and TSV (default: worked out)")
    quoting: bool | None = _setting(
        ValueKind({"type": _yes_or_no}), "false if double quotes in CSV and TSV are plain text"
    )
    header_line: int | None = _setting(
        ValueKind({"type": int}), "the line of CSV and TSV that names the columns, from 1"
    )
    column_names: list[str] | None = _setting(_TEXTS, "those of CSV and TSV that have no header")
    merge_adapter: bool = _setting(_SWITCH, "with LoRA, also saves the merged model, in `merged` in output_dir", False)
    distributed_config: dict[str, Any] | None = _setting(
        ValueKind({"type": json.loads}), "shards the model with FSDP2, as in '{\"fsdp_size\": 8}'"
    )
    workers: Any = _setting(
        ValueKind({"type": worker_count}, _is_count_or_range, "a whole number of at least 1, or a range such as 2-4"),
        "a number, or a range such as 2-4 that follows the cluster (default: one for each GPU, or 2 on CPUs)",
    )
    global_batch_size: int | None = _setting(_whole(1), "rows or packs in an update, on any number of workers")
    max_tokens: int | None = _setting(_whole(1), "the most tokens that a worker computes in one step")
    fold: bool = _setting(_SWITCH, "computes no padding, and a prefix that rows share only once", True)
    address: str | None = _setting(_TEXT, "a running Ray cluster; without it, one starts on this machine")
    resume: bool | str | None = _setting(
        ValueKind({"nargs": "?", "const": True}), "from this checkpoint, or the latest in output_dir"
    )
    max_failures: int = _setting(_whole(-1), "how often to restart from the last checkpoint", 0)
    storage_path: str | None = _setting(_TEXT, "where Ray keeps checkpoints (default: _ray in output_dir)")
    use_gpu: bool = _setting(_SWITCH, "also if the cluster has none yet", False)
    timeout_s: float = _setting(_SECONDS, "the watchdog's limit without progress", TIMEOUT_S)
    startup_timeout_s: float = _setting(_SECONDS, "the same for the first update and saves", STARTUP_TIMEOUT_S)

    def __post_init__(self) -> None:
        for each in fields(Settings):
            kind = each.metadata["kind"]
            value = getattr(self, each.name)
            if not (value is None and each.default is None) and not kind.is_valid(value):
                raise InputError(f"{each.name} must be {kind.must_be}, not {value!r}.{kind.fix}")


NAMES = [each.name for each in fields(Settings)]
OTHER_NAMES = {each.metadata["also"]: each.name for each in fields(Settings) if each.metadata["also"]}


def as_typed(name: str, value: Any) -> Any:
    """Reads a config's value as its flag would be read, if it is in quotes. What cannot be read is refused later."""
    read = next(each for each in fields(Settings) if each.name == name).metadata["kind"].flag.get("type")
    with contextlib.suppress(ValueError, argparse.ArgumentTypeError):
        return read(value) if read and isinstance(value, str) else value
    return value


def add_flags(command: argparse.ArgumentParser, names: Collection[str] = NAMES) -> None:
    """A flag that is not given is None, so that the config's value holds."""
    for each in fields(Settings):
        if each.name in names:
            spellings = [f"--{name}" for name in (each.name, each.metadata["also"]) if name]
            default = "" if each.default in (None, MISSING) else f" (default: {str(each.default).lower()})"
            command.add_argument(*spellings, help=each.metadata["meaning"] + default, **each.metadata["kind"].flag)
