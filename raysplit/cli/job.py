"""What `train` and `plan` are asked to do: the config file with the flags on top, checked before anything loads."""

import argparse
import contextlib
import difflib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import yaml
from xxhash import xxh3_64_hexdigest

from raysplit.cli.data.corpus import Corpus, Reading
from raysplit.cli.data.layout import ALPACA
from raysplit.cluster.storage import is_uri
from raysplit.core.errors import InputError
from raysplit.files.delimited import Dialect
from raysplit.health.watchdog import STARTUP_TIMEOUT_S, TIMEOUT_S
from raysplit.stream.options import DEFAULT_TIMEOUT_S
from raysplit.zero.config import read_config

_LISTS = ("data", "eval_data", "drop_columns")


@dataclass(frozen=True, kw_only=True)
class Job:
    model: str
    data: list[str]
    eval_data: list[str] | None = None
    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    drop_columns: list[str] | None = None
    separator: str | None = None
    quoting: bool | None = None
    header_line: int | None = None
    workers: int | None = None
    address: str | None = None
    resume: bool | str | None = None
    max_failures: int = 0
    storage_path: str | None = None
    use_gpu: bool = False
    timeout_s: float = TIMEOUT_S
    startup_timeout_s: float = STARTUP_TIMEOUT_S
    sft: dict[str, Any] = field(default_factory=dict)  # the fields of SFTConfig that were given

    def __post_init__(self) -> None:
        for name, least in (("workers", 1), ("max_failures", -1)):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < least):
                raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
        for name in ("model", "text", "prompt", "completion", "address", "storage_path", *_LISTS):
            value = getattr(self, name)
            if not all(isinstance(each, str | None) for each in (value if name in _LISTS and value else [value])):
                raise InputError(f"{name} must be text, not {value!r}. In YAML, put it in double quotes.")
        for name in ("timeout_s", "startup_timeout_s"):
            if not isinstance(value := getattr(self, name), int | float) or not 0 < value < 1e8:
                raise InputError(f"{name} must be a number of seconds above 0, not {value!r}.")

    @property
    def collective_timeout_s(self) -> float:
        """Above the watchdog's limits, so that it is the watchdog that names a stall."""
        return max(DEFAULT_TIMEOUT_S, self.timeout_s + 300, self.startup_timeout_s + 300)

    @property
    def workers_folder(self) -> str:
        """What `Trainer` has for its output_dir. For a URI, each node writes to a temporary folder first."""
        output = self.sft["output_dir"]
        return f"/tmp/raysplit-output-{xxh3_64_hexdigest(output.encode())}" if is_uri(output) else output

    def corpus(self, places: list[str], training: bool = True) -> Corpus:
        seed = self.sft.get("seed", 42) if self.sft.get("data_seed") is None else self.sft["data_seed"]
        reading = Reading(
            templates={name: text for name in ("text", "prompt", "completion") if (text := getattr(self, name))},
            text_column=self.sft.get("dataset_text_field"),
            dialect=Dialect(self.separator and self.separator.replace("\\t", "\t"), self.quoting, self.header_line),
            drop_columns=self.drop_columns or (),
            split="train" if training else "validation",
            seed=seed if training and self.sft.get("shuffle_dataset") else None,
        )
        corpus = Corpus.open(places, reading)
        if corpus.examples.layout == ALPACA and (self.sft.get("chat_template_path") or self.tokenizer().chat_template):
            return Corpus.open(places, replace(reading, as_chat=True))
        return corpus

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        with model_errors(self.model):
            return AutoTokenizer.from_pretrained(self.model, trust_remote_code=self.sft.get("trust_remote_code", False))

    def sft_config(self, **overrides: Any) -> Any:
        import trl

        try:
            return trl.SFTConfig(
                **{**self.sft, "dataset_text_field": "text", "output_dir": self.workers_folder, **overrides}
            )
        except (ValueError, TypeError) as error:
            raise InputError(f"SFTConfig refuses these settings: {error}") from error

    def driver_config(self) -> Any:
        """The settings without what needs the workers' devices."""
        return self.sft_config(
            use_cpu=True,
            deepspeed=None,
            bf16=False,
            fp16=False,
            tf32=None,
            report_to="none",
            ddp_backend=None,
            bf16_full_eval=False,
            fp16_full_eval=False,
            enable_jit_checkpoint=False,
        )


_OWN = [each.name for each in fields(Job) if each.name != "sft"]


def read_job(flags: argparse.Namespace) -> Job:
    parser, config, rest = _sft_parser(), flags.config, flags.rest
    written = _read_yaml(Path(config)) if config else {}
    actions = {action.dest: action for action in reversed(parser._actions)}
    for key in written:
        if key not in _OWN and key not in actions:
            raise _unknown(f"{config} has the key", str(key), [*_OWN, *actions])
    try:
        given, unknown = parser.parse_known_args(rest)
    except argparse.ArgumentError as error:
        raise InputError(str(error)) from error
    if unknown and not unknown[0].startswith("-"):
        raise InputError(f"{unknown[0]} belongs to no flag. If it is the config, put it before the flags.")
    if unknown:
        raise _unknown("There is a flag", unknown[0].partition("=")[0], [f"--{name}" for name in [*_OWN, *actions]])
    sft = {key: _typed(actions[key], value) for key, value in written.items() if key not in _OWN}
    if isinstance(sft.get("deepspeed"), str):
        sft["deepspeed"] = str(Path(config).parent / sft["deepspeed"])
    sft = {"output_dir": "raysplit-output", "packing": True, **sft, **vars(given)}
    sft.setdefault("shuffle_dataset", sft.get("train_sampling_strategy") != "sequential")
    if not sft["shuffle_dataset"]:
        sft.setdefault("train_sampling_strategy", "sequential")
    if sft.get("deepspeed"):
        sft["deepspeed"] = read_config(sft["deepspeed"])
    own = {key: value for key in _OWN if (value := written.get(key)) is not None}
    own |= {key: value for key in _OWN if (value := getattr(flags, key, None)) is not None}
    if (checkpoint := sft.pop("resume_from_checkpoint", None)) and str(checkpoint).lower() != "false":
        own.setdefault("resume", True if str(checkpoint).lower() == "true" else checkpoint)
    for key in ("data", "model"):
        if not own.get(key):
            raise InputError(f"No {key} was given. Pass --{key}, or put `{key}:` in the config.")
    own |= {key: [own[key]] for key in _LISTS if key in own and not isinstance(own[key], list)}
    return Job(**own, sft=sft)


def _sft_parser() -> argparse.ArgumentParser:
    """It has no defaults, so that it gives only what was typed."""
    with contextlib.redirect_stdout(sys.stderr):
        import transformers
        import trl

        parser = transformers.HfArgumentParser(trl.SFTConfig, add_help=False, allow_abbrev=False, exit_on_error=False)
    for action in parser._actions:
        action.default = argparse.SUPPRESS
    return parser


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        loaded = yaml.safe_load(path.read_bytes())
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


def _unknown(where: str, name: str, known: list[str]) -> InputError:
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.5)
    advice = f"Did you mean {nearest[0]}?" if nearest else "See `raysplit train --help` and trl.SFTConfig."
    return InputError(f"{where} {name}, which neither raysplit nor SFTConfig has. {advice}")


@contextlib.contextmanager
def model_errors(model: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(f"The model {model} cannot be loaded. Check its name or folder. {error}") from error
