"""Reading a job from its config file with the flags on top, and writing it back as a config."""

import argparse
import contextlib
import difflib
import json
import re
import sys
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import Any

import yaml

from raysplit.cli.config.job import Job
from raysplit.cli.config.settings import NAMES, OTHER_NAMES, as_typed
from raysplit.cli.data.entries import listed
from raysplit.errors import InputError
from raysplit.hf.trl.trainers import BY_METHOD, REFUSED, refusal
from raysplit.safe_text import without_secrets
from raysplit.zero.config import read_config

# Names that published configs have, and what transformers and TRL call those settings today.
_RENAMED = {
    "torch_dtype": "dtype",
    "warmup_ratio": "warmup_steps",
    "max_seq_length": "max_length",
    "evaluation_strategy": "eval_strategy",
    "group_by_length": "train_sampling_strategy",
    "lr": "learning_rate",
    "lora_rank": "lora_r",
    "epochs": "num_train_epochs",
    "batch_size": "per_device_train_batch_size",
}


def read_job(flags: argparse.Namespace) -> Job:
    config = flags.config
    written = read_yaml(Path(config)) if config else {}
    for other, name in OTHER_NAMES.items():
        if other in written and written.setdefault(name, written[other]) != written.pop(other):
            raise InputError(f"{config} has both {other} and {name}, which are one setting. Take one out.")
    own = {key: as_typed(key, value) for key in NAMES if (value := written.get(key)) is not None}
    own |= {key: value for key in NAMES if (value := getattr(flags, key, None)) is not None}
    method = own["method"] = _method(own.get("method", "sft"))
    training, loading = _trls_settings(method, config, written, flags.rest)
    if (checkpoint := training.pop("resume_from_checkpoint", None)) and str(checkpoint).lower() != "false":
        own.setdefault("resume", True if str(checkpoint).lower() == "true" else checkpoint)
    # TRL's parser also takes these, written with hyphens.
    own |= {"shuffle_dataset": training.pop("shuffle_dataset")} if "shuffle_dataset" in training else {}
    own |= {"model": loading.pop("model_name_or_path")} if "model_name_or_path" in loading else {}
    own.setdefault("shuffle_dataset", training.get("train_sampling_strategy") != "sequential" or method == "kto")
    for key in ("data", "model"):
        if not own.get(key):
            raise InputError(f"No {key} was given. Pass --{key}, or put `{key}:` in the config.")
    own |= {name: listed(own[name]) for name in ("drop_columns", "reward_funcs") if name in own}
    return with_defaults(Job(**own, training=training, loading=loading, typed=tuple(training)))


def _method(given: Any) -> str:
    if (method := str(given).lower()) in REFUSED:
        raise refusal(method.upper(), method)
    if method not in BY_METHOD:
        raise InputError(f"method must be one of {', '.join(BY_METHOD)}, not {given!r}.")
    return method


def with_defaults(job: Job) -> Job:
    """Returns the job with the command's own choices, for the settings that it does not have."""
    kind = job.kind
    training = {"output_dir": "raysplit-output", **job.training}
    slices = (training.get("parallelism_config") or {}).get("sp_size", 1) > 1  # Ulysses can neither pack nor rebalance
    if job.method == "sft" and "packing" not in training:
        training["packing"] = not slices and job.loader.takes_packs()
    if not (training.get("packing") or slices or kind.generates or kind.compares_rows(training.get("loss_type"))):
        training.setdefault("train_sampling_strategy", "batch_rebalance")
    return replace(job, training=training)


def _trls_settings(
    method: str, config: str, written: dict[str, Any], words: list[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What was given of the method's config, and of `ModelConfig`."""
    parser = _parser(method)
    actions = {action.dest: action for action in reversed(parser._actions)}
    known = [*NAMES, *actions]
    if keys := [str(key) for key in written if key not in known]:
        raise InputError("\n".join(_unknown(f"{config} has the key", "", key, method, known) for key in keys))
    try:
        typed, unknown = parser.parse_known_args(words)
    except argparse.ArgumentError as error:
        raise InputError(str(error)) from error
    if unknown and not unknown[0].startswith("-"):
        raise InputError(f"{unknown[0]} belongs to no flag. If it is the config, put it before the flags.")
    if unknown:
        flags = [word.partition("=")[0].lstrip("-") for word in unknown if word.startswith("--")] or unknown[:1]
        raise InputError("\n".join(_unknown("There is a flag", "--", flag, method, known) for flag in flags))
    given = {key: _typed(actions[key], value) for key, value in written.items() if key not in NAMES}
    if isinstance(given.get("deepspeed"), str):
        given["deepspeed"] = str(Path(config).parent / given["deepspeed"])
    given |= vars(typed)
    if given.get("deepspeed"):
        given["deepspeed"] = read_config(given["deepspeed"])
    for key in ("parallelism_config", "model_init_kwargs"):
        given |= {key: as_dict(key, given[key])} if given.get(key) is not None else {}
    of_the_model = {each.name for each in fields(parser.dataclass_types[1])}
    loading = {key: given.pop(key) for key in list(given) if key in of_the_model}
    return given, loading


def as_dict(key: str, value: Any) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise InputError(
            f"{key} must be keys with values, not {value!r}. As a flag, write it as JSON: '{{\"key\": 2}}'."
        )
    return value


def _parser(method: str) -> Any:
    """TRL's parser with no defaults, so that it gives only what was typed."""
    with contextlib.redirect_stdout(sys.stderr):
        import trl

        kinds = getattr(trl, f"{BY_METHOD[method].prefix}Config"), trl.ModelConfig
        parser = trl.TrlParser(kinds, add_help=False, allow_abbrev=False, exit_on_error=False)
    for action in parser._actions:
        action.default = argparse.SUPPRESS
        action.type = str if action.dest in ("parallelism_config", "model_init_kwargs") else action.type
    return parser


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        loaded = yaml.safe_load(path.read_bytes())
    except yaml.MarkedYAMLError as error:  # its own words quote the line, which may hold a token
        place = f"{path}, line {error.problem_mark.line + 1}," if error.problem_mark else path
        problem = re.sub(r"'[^']{4,}'", "'...'", error.problem or "")
        raise InputError(f"The config {place} cannot be read: {problem}. Put quotes around that value.") from None
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"The config {path} cannot be read: {error}") from error
    if not isinstance(loaded, dict | None):
        raise InputError(f"The config {path} must be lines of `key: value`. To name a data file, use --data.")
    return loaded or {}


def _typed(action: argparse.Action, value: Any) -> Any:
    """YAML reads 2e-5 as text and `no` as false, so values go through the type that the flag has."""
    if value is False and (action.dest.endswith("_strategy") or "no" in (action.choices or ())):
        return "no"
    if not callable(action.type) or not (isinstance(value, str) or action.type in (int, float)) or value is None:
        return value
    try:
        return value if isinstance(value, list) else action.type(str(value))
    except (ValueError, TypeError, argparse.ArgumentTypeError) as error:
        raise InputError(f"The config has {action.dest}: {value!r}, which is not a value for it ({error}).") from error


def _unknown(where: str, prefix: str, name: str, method: str, known: list[str]) -> str:
    if name.startswith("packing") and BY_METHOD[method].generates:
        from raysplit.hf.trl.prompts import EQUAL_SLICES

        return f"{name} cannot work with --method {method}: {EQUAL_SLICES}"
    owners = [other for other in BY_METHOD if any(action.dest == name for action in _parser(other)._actions)]
    nearest = difflib.get_close_matches(_RENAMED.get(name, name), known, n=1, cutoff=0.8)
    advice = f"Did you mean {prefix}{nearest[0]}?" if nearest else "See `raysplit train --help`."
    advice = f"It belongs to --method {owners[0]}." if owners else advice
    return f"{where} {prefix}{name}, which neither raysplit nor {BY_METHOD[method].prefix}Config has. {advice}"


def as_config(job: Job) -> str:
    """YAML that runs the job again from its start. It leaves out tokens, and the credentials in URIs."""
    defaults = {
        each.name: each.default for each in fields(Job) if each.default is not MISSING and each.name != "method"
    }
    own = {key: getattr(job, key) for key in NAMES if key != "resume" and getattr(job, key) != defaults.get(key)}
    plain = json.loads(json.dumps(own | job.loading | job.training)) | {"data": job.data}
    given = {key: value for key, value in without_secrets(plain).items() if value is not None}
    return yaml.safe_dump(given, sort_keys=False, allow_unicode=True)
