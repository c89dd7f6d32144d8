"""`python -m benchmarks [SECTION ...]` prints a Markdown table for each section."""

import argparse
import contextlib
import importlib
import sys

from raysplit.cli import launch

WITHOUT_RAY = ("balance", "trainer_path", "scale", "record")
SECTIONS = ("throughput", "overlap", "packing", "memory", "ledger", "mixing", "repeatable", "resume", "peers")
SECTIONS += WITHOUT_RAY


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    names = parser.parse_args().sections or SECTIONS
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()}")
    missed = False
    launch.quiet_variables()  # Ray Data reads them at its import
    from benchmarks.data import MissingData

    for name in names:
        print(f"\n## {name}\n\n| measure | result | target |\n|---|---|---|", flush=True)
        with contextlib.nullcontext() if name in WITHOUT_RAY else launch.cluster(None, 8):
            try:
                for figure in importlib.import_module(f"benchmarks.{name}").measure():
                    print(figure, flush=True)
                    missed |= not figure.met
            except MissingData as error:
                print(f"Skipped: {error}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
