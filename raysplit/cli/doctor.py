"""`raysplit doctor`: the checks that come before training, as a real job with no model."""

import argparse
import contextlib
import functools
import importlib.util
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any

from packaging.requirements import Requirement

from raysplit.cli import launch, tables
from raysplit.cluster import storage
from raysplit.core.errors import InputError, RaysplitError, name_ranks

_TIMEOUT_S = 180


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    fix: str | None = None


def run(flags: argparse.Namespace) -> int:
    if flags.workers is not None and flags.workers < 1:
        raise InputError(f"workers must be a whole number of at least 1, not {flags.workers}.")
    with contextlib.redirect_stdout(sys.stderr):
        checks = examine(launch.cluster_address(flags.address), flags.workers, flags.use_gpu, flags.storage_path)
    ok = all(check.ok for check in checks)
    if flags.json:
        print(json.dumps({"ok": ok, "checks": list(map(asdict, checks))}, indent=2))
    else:
        rows = [[check.name, "ok" if check.ok else "FAILED", check.detail] for check in checks]
        tables.show(["check", "result", "found"], rows, numeric=False)
        print("\n".join(f"To fix {each.name}: {each.fix}" for each in checks if not each.ok) or "All checks passed.")
    return 0 if ok else 1


def examine(address: str | None, asked: int | None, use_gpu: bool | None, storage_path: str | None) -> list[Check]:
    checks = []
    try:
        with launch.cluster(address, asked):
            workers = launch.choose_workers(asked, use_gpu)
            checks.append(Check("cluster", True, f"{workers.count} {workers.kind} workers"))
            spare = f"{workers.spare_cpus:g} left for Ray Data"
            checks.append(Check("CPUs", workers.spare_cpus >= 1, spare, _error_of(workers.check)))
            if workers.spare_cpus >= 0:
                checks += _on_workers(workers, storage_path)
    except RaysplitError as error:
        fix = "Check the address and the worker count with `ray status`, and that raysplit is installed on every node."
        checks.append(Check("cluster", False, str(error), fix))
    return checks


def _error_of(action: Any) -> str | None:
    try:
        action()
    except RaysplitError as error:
        return str(error)
    return None


def _check(name: str, found: str, action: Any) -> Check:
    problem = _error_of(action)
    return Check(
        name, not problem, problem.partition(". ")[0] if problem else found, problem and problem.partition(". ")[2]
    )


def _on_workers(workers: launch.Workers, storage_path: str | None) -> list[Check]:
    import ray

    needed = "GPU" if workers.use_gpu else "CPU"
    if (free := ray.available_resources().get(needed, 0)) < workers.count:
        return [Check("resources", False, f"{free:g} {needed}s are free", "Wait for other jobs, or use fewer workers.")]
    progress = launch.start_progress_actor()
    with tempfile.TemporaryDirectory(prefix="raysplit-doctor-") as folder:
        place = storage_path if storage.is_uri(storage_path) else os.path.abspath(storage_path or folder)
        launch.fit(functools.partial(_examine_worker, progress, bool(storage_path)), workers, {"storage_path": place})
    found = ray.get(progress.tell.remote({}), timeout=_TIMEOUT_S)
    by_rank = [found[rank] for rank in range(workers.count)]
    checks = []
    for same in zip(*by_rank, strict=True):
        failed = [rank for rank, check in enumerate(same) if not check.ok]
        check = same[failed[0]] if failed else same[0]
        partly = 0 < len(failed) < len(same)
        checks.append(
            Check(check.name, False, f"on {name_ranks(failed)}: {check.detail}", check.fix) if partly else check
        )
    return checks


def _examine_worker(progress: Any, with_storage: bool) -> None:
    import ray.train.torch
    from accelerate import PartialState

    from raysplit.health.preflight import preflight, versions, world_sizes
    from raysplit.stream.comm import shared_comm
    from raysplit.zero.comm import start_deepspeed

    device, has_deepspeed = ray.train.torch.get_device(), importlib.util.find_spec("deepspeed") is not None
    PartialState(cpu=device.type == "cpu")
    if has_deepspeed:
        start_deepspeed()
    problem = _error_of(lambda: preflight({}, device, _TIMEOUT_S))
    sizes = ", ".join(f"{name} {size}" for name, size in world_sizes().items())
    checks = [
        Check("preflight", not problem, problem or f"world size: {sizes}", problem and problem.splitlines()[-1]),
        _check(
            "network", "raysplit's own group connects", lambda: shared_comm(_TIMEOUT_S).gather("doctor", _TIMEOUT_S)
        ),
        check_versions(versions()),
        check_compiler(has_deepspeed),
    ]
    if with_storage:
        checks.append(_check("storage", "every worker can read and write it", storage.check_run_storage))
    ray.get(progress.tell.remote({ray.train.get_context().get_world_rank(): checks}), timeout=_TIMEOUT_S)


def check_versions(installed: Mapping[str, str | None]) -> Check:
    tested = {each.name: each.specifier for each in map(Requirement, metadata.requires("raysplit") or ())}
    present = {name: version for name, version in installed.items() if version and name in tested}
    outside = {name: version for name, version in present.items() if not tested[name].contains(version, True)}
    listed = ", ".join(f"{name} {version}" for name, version in (outside or present).items())
    if not outside:
        return Check("versions", True, listed)
    wanted = " ".join(f'"{name}{tested[name]}"' for name in outside)
    return Check("versions", False, f"outside the tested range: {listed}", f"Run pip install {wanted} on every node.")


def check_compiler(has_deepspeed: bool) -> Check:
    if not has_deepspeed:
        return Check("compiler", True, "not needed: DeepSpeed is not installed")
    tools = {name: shutil.which(name) for name in (os.environ.get("CXX", "c++"), "ninja")}
    if missing := [name for name, path in tools.items() if not path]:
        fix = (
            "DeepSpeed compiles its optimizers on first use. Install g++ and ninja, and start Ray with the virtual "
            "environment activated, so that both are on the workers' PATH."
        )
        return Check("compiler", False, f"{' and '.join(missing)} not found", fix)
    return Check("compiler", True, " and ".join(tools))
