"""The table that `make gpu-test` ends with."""

from collections import Counter, defaultdict
from importlib import metadata

import torch

import raysplit

LIBRARIES = ("torch", "transformers", "accelerate", "trl", "deepspeed", "flash-attn")
OUTCOMES = ("passed", "failed", "error", "skipped")


def table(reports_by_outcome):
    counts = defaultdict(Counter)
    for outcome in OUTCOMES:
        for report in reports_by_outcome.get(outcome, ()):
            check = report.nodeid.rpartition("::")[2].partition("[")[0].removeprefix("test_").replace("_", " ")
            counts[check][outcome] += 1
    devices = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
    first_on_the_path = {name: next(iter(metadata.distributions(name=name)), None) for name in LIBRARIES}
    versions = [f"{name} {found.version}" for name, found in first_on_the_path.items() if found]
    lines = [f"raysplit {raysplit.__version__} on {', '.join(devices) or 'no GPU'}", ", ".join(versions), ""]
    lines += ["| Check | Result |", "|---|---|"]
    for check, own in sorted(counts.items()):
        lines.append(f"| {check} | {', '.join(f'{count} {outcome}' for outcome, count in own.items())} |")
    return "\n".join(lines)
