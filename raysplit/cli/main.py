"""The command line. Each command's module is imported only when it runs, so that `--help` is quick."""

import argparse
import importlib
import json
import sys
from collections.abc import Sequence
from typing import Any

import raysplit
from raysplit.core.errors import RaysplitError

_ANY_FIELD = (
    "Any field of trl.ModelConfig and of the method's config, such as trl.SFTConfig, is a flag too: --use_peft, "
    "--max_length 1024. Flags override the config."
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] in (["train"], ["plan"]) and len(words) > 1 and words[1].startswith("-"):
        words.insert(1, "")  # no config, and the value of one of TRL's flags must not be taken for one
    flags, rest = parser.parse_known_args(words)
    if flags.command in ("train", "plan"):
        flags.rest = rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        return importlib.import_module(f"raysplit.cli.{flags.command}").run(flags)
    except RaysplitError as error:
        print(f"raysplit {flags.command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        return getattr(interrupt, "status", 130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="raysplit", description=raysplit.__doc__)
    parser.add_argument("--version", action="version", version=f"raysplit {raysplit.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose, epilog=epilog, allow_abbrev=False)

    demo = command("demo", "Fine-tune a small model on generated rows, with two workers, packing and ZeRO-3.")
    demo.add_argument("--output_dir", default="raysplit-demo", help="where the model goes (default: %(default)s)")
    demo.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")

    train = command("train", "Fine-tune a model on your files.", _ANY_FIELD)
    plan = command("plan", "Say what a run would do, without loading weights.", _ANY_FIELD)
    doctor = command("doctor", "Check that workers on this machine or a cluster can train together.")
    for each in (train, plan):
        _add_data_flags(each)
        _add_run_flags(each)
    doctor.add_argument("config", nargs="?", help="a job's YAML file, whose batch sizes and groups are checked too")
    for each in (train, plan, doctor):
        each.add_argument("--workers", type=int, help="default: one for each GPU, or 2 on CPUs")
        each.add_argument("--address", help="a running Ray cluster; without it, one starts on this machine")
        each.add_argument("--use_gpu", **_SWITCH, help="also if the cluster has none yet")
        each.add_argument("--storage_path", help="where Ray keeps checkpoints (default: _ray in output_dir)")
    for each in (plan, doctor):
        each.add_argument("--json", action="store_true", help="print only JSON")
    plan.add_argument("--plot", metavar="FILE.png", help="draw the lengths, the steps by rank and the useful share")
    plan.add_argument("--show", type=int, default=0, metavar="N", help="print N rows as the model will see them")
    return parser


def _add_data_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("config", nargs="?", help="a YAML file of these flags and TRL's fields; give it first")
    add("--data", "--dataset_name", nargs="+", help="files, folders, globs, URIs, or a data set on the Hub")
    add("--dataset_config", help="the subset of a data set on the Hub")
    add("--dataset_train_split", help="the split to train on (default: train)")
    add("--dataset_test_split", help="the split to evaluate on, of --eval_data or else of --data")
    add("--eval_data", nargs="+", help="like --data, to evaluate on")
    add("--eval_fraction", type=float, help="holds out this share of --data to evaluate on")
    add("--mix_by", choices=("rows", "tokens"), help="what the weights of a config's data count (default: rows)")
    add("--mix_stop", choices=("first", "all"), help="which of a mix's sources end an epoch (default: first)")
    add("--shuffle_dataset", **_SWITCH, help="default: true")
    add("--text", help='builds the text from columns, as in "{question}\\n{answer}"')
    add("--prompt", help="like --text, for the part that has no loss")
    add("--completion", help="like --text, for the part that has loss")
    add("--chosen", help="like --text, for the better answer of a pair")
    add("--rejected", help="like --text, for the worse answer of a pair")
    add("--drop_columns", nargs="+", help="columns to leave out, though they change what a row means")
    add("--separator", help="between the cells of CSV and TSV (default: worked out)")
    add("--quoting", type=_yes_or_no, help="false if double quotes in CSV and TSV are plain text")
    add("--header_line", type=int, help="the line of CSV and TSV that names the columns, from 1")


def _add_run_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "--model", "--model_name_or_path", help="a name on the Hugging Face Hub, or the folder of a model or an adapter"
    )
    add("--method", help="sft, dpo or reward (default: sft)")
    add("--merge_adapter", **_SWITCH, help="with LoRA, also saves the merged model, in `merged` in output_dir")
    add("--distributed_config", type=json.loads, help="shards the model with FSDP2, as in '{\"fsdp_size\": 8}'")
    add("--resume", nargs="?", const=True, help="from this checkpoint, or the latest in output_dir")
    add("--max_failures", type=int, help="how often to restart from the last checkpoint (default: 0)")
    add("--timeout_s", type=float, help="the watchdog's limit without progress (default: 600)")
    add("--startup_timeout_s", type=float, help="the same for the first update and saves (default: 1500)")


def _yes_or_no(word: str) -> bool:
    if word.lower() not in ("true", "false", "yes", "no"):
        raise argparse.ArgumentTypeError(f"{word!r} is neither true nor false")
    return word.lower() in ("true", "yes")


_SWITCH: dict[str, Any] = {"nargs": "?", "const": True, "type": _yes_or_no}
