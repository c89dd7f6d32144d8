"""The command line. Each command's module is imported only when it runs, so that `--help` is quick."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import raysplit
from raysplit.cli.config.settings import add_flags
from raysplit.errors import RaysplitError

_MODULES = {"train": "train.command", "plan": "plan.command", "rows": "rows.command"}
_ANY_FIELD = (
    "Any field of trl.ModelConfig and of the method's config, such as trl.SFTConfig, is a flag too: --use_peft, "
    "--max_length 1024. Flags override the config."
)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    words = list(argv)
    if words[:1] in (["train"], ["plan"]) and len(words) > 1 and words[1].startswith("-"):
        words.insert(1, "")  # no config, and the value of one of TRL's flags must not be taken for one
    flags, rest = parser.parse_known_args(words)
    if flags.command in ("train", "plan"):
        flags.rest = rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return flags


def main(argv: Sequence[str] | None = None) -> int:
    flags = parse(sys.argv[1:] if argv is None else argv)
    try:
        return importlib.import_module(f"raysplit.cli.{_MODULES.get(flags.command, flags.command)}").run(flags)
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
        each.add_argument("config", nargs="?", help="a YAML file of these flags and TRL's fields; give it first")
        add_flags(each)
    doctor.add_argument("config", nargs="?", help="a job's YAML file, whose batch sizes and groups are checked too")
    add_flags(doctor, ("workers", "address", "use_gpu", "storage_path"))
    for each in (plan, doctor):
        each.add_argument("--json", action="store_true", help="print only JSON")
    plan.add_argument("--plot", metavar="FILE.png", help="draw the lengths, the steps by rank and the useful share")
    plan.add_argument("--show", type=int, default=0, metavar="N", help="print N rows as the model will see them")

    rows = command("rows", "Say which rows a run trained in which update, and why it left others out.")
    rows.add_argument("output_dir", help="the run's, or one of its checkpoints")
    rows.add_argument("--update", nargs="+", default=[], metavar="N[-M]", help="the rows of these updates, from 1")
    rows.add_argument("--find", nargs="+", default=[], metavar="FILE:LINE", help="the updates that held these rows")
    rows.add_argument("--worst", type=int, metavar="K", help="the K rows that are furthest above the running loss")
    rows.add_argument("--json", action="store_true", help="print only JSON, which `raysplit train --exclude` takes")
    rows.add_argument("--plot", metavar="FILE.png", help="draw each source's loss, with the worst rows marked")
    return parser
