"""The command line. Each command's module is imported only when it runs, so that `--help` is quick."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import raysplit
from raysplit.core.errors import RaysplitError

_ANY_FIELD = "Any field of trl.SFTConfig is a flag too, such as --max_length 1024. Flags override the config."


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] in (["train"], ["plan"]) and len(words) > 1 and words[1].startswith("-"):
        words.insert(1, "")  # no config, and the value of an SFTConfig flag must not be taken for one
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
        each.add_argument("config", nargs="?", help="a YAML file of these flags and SFTConfig's fields; give it first")
        each.add_argument("--data", nargs="+", help="files, folders, globs or URIs: Parquet, JSON, CSV, TSV or text")
        each.add_argument("--model", help="a name on the Hugging Face Hub, or a folder")
        each.add_argument("--text", help='builds the text from columns, as in "{question}\\n{answer}"')
        each.add_argument("--prompt", help="like --text, for the part that has no loss")
        each.add_argument("--completion", help="like --text, for the part that has loss")
        each.add_argument("--drop_columns", nargs="+", help="columns to leave out, though they change what a row means")
        each.add_argument("--separator", help="between the cells of CSV and TSV (default: worked out)")
        each.add_argument("--quoting", type=_yes_or_no, help="false if double quotes in CSV and TSV are plain text")
        each.add_argument("--header_line", type=int, help="the line of CSV and TSV that names the columns, from 1")
    for each in (train, plan, doctor):
        each.add_argument("--workers", type=int, help="default: one for each GPU, or 2 on CPUs")
    for each in (train, doctor):
        each.add_argument("--address", help="a running Ray cluster; without it, one starts on this machine")
        each.add_argument("--use_gpu", nargs="?", const=True, type=_yes_or_no, help="also if the cluster has none yet")
        each.add_argument("--storage_path", help="where Ray keeps checkpoints (default: ray in output_dir)")
    for each in (plan, doctor):
        each.add_argument("--json", action="store_true", help="print only JSON")
    train.add_argument("--eval_data", nargs="+", help="files to evaluate on")
    train.add_argument("--resume", nargs="?", const=True, help="from this checkpoint, or the latest in output_dir")
    train.add_argument("--max_failures", type=int, help="how often to restart from the last checkpoint (default: 0)")
    train.add_argument("--timeout_s", type=float, help="the watchdog's limit without progress (default: 600)")
    train.add_argument(
        "--startup_timeout_s", type=float, help="the same for the first update and saves (default: 1500)"
    )
    plan.add_argument("--plot", metavar="FILE.png", help="draw the lengths and the steps by rank")
    plan.add_argument("--show", type=int, default=0, metavar="N", help="print N rows as the model will see them")
    return parser


def _yes_or_no(word: str) -> bool:
    if word.lower() not in ("true", "false", "yes", "no"):
        raise argparse.ArgumentTypeError(f"{word!r} is neither true nor false")
    return word.lower() in ("true", "yes")
