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
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.version import Version

from raysplit.cli import launch, tables
from raysplit.cli.config.reading import read_yaml
from raysplit.cli.config.settings import workers_range
from raysplit.cluster import storage
from raysplit.errors import InputError, RaysplitError, name_ranks
from raysplit.health.kernels import check_hub_kernels
from raysplit.health.seams import TESTED, check_seams, lost_features
from raysplit.hf.parallel.parallelism import Parallelism
from raysplit.hf.train.global_batch import sizes_for
from raysplit.zero.config import batch_sizes, read_config

_TIMEOUT_S = 180


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    fix: str | None = None


def run(flags: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):
        checks = examine(
            launch.cluster_address(flags.address), flags.workers, flags.use_gpu, flags.storage_path, flags.config
        )
    ok = all(check.ok for check in checks)
    if flags.json:
        print(json.dumps({"ok": ok, "checks": list(map(asdict, checks))}, indent=2))
    else:
        rows = [[check.name, "ok" if check.ok else "FAILED", check.detail] for check in checks]
        tables.show(["check", "result", "found"], rows, numeric=False)
        print("\n".join(f"To fix {each.name}: {each.fix}" for each in checks if not each.ok) or "All checks passed.")
    return 0 if ok else 1


def examine(
    address: str | None, count_or_range: Any, use_gpu: bool | None, storage_path: str | None, config: str | None = None
) -> list[Check]:
    checks = []
    settings = read_yaml(Path(config)) if config else None
    if count_or_range is None:
        count_or_range = (settings or {}).get("workers")
    asked, most = (None, None) if count_or_range is None else workers_range(count_or_range)
    try:
        with launch.cluster(address, asked):
            workers = launch.choose_workers(asked, use_gpu)
            checks.append(Check("cluster", True, f"{workers.count} {workers.kind} workers"))
            spare = f"{workers.spare_cpus:g} left for Ray Data"
            checks.append(Check("CPUs", workers.spare_cpus >= 1, spare, _error_of(workers.check)))
            if config and settings is not None:
                for count in sorted({workers.count, most or workers.count}):
                    checks.append(check_batches(settings, Path(config).parent, count))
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
    from raysplit.ranks.comm import shared_comm
    from raysplit.zero.comm import start_deepspeed

    device = ray.train.torch.get_device()
    has_deepspeed = importlib.util.find_spec("deepspeed") is not None
    PartialState(cpu=device.type == "cpu")
    if has_deepspeed:
        start_deepspeed()
    problem = _error_of(lambda: preflight({}, device, _TIMEOUT_S))
    sizes = ", ".join(f"{name} {size}" for name, size in world_sizes().items())
    checks = [
        Check("preflight", not problem, problem or f"world size: {sizes}", problem and problem.splitlines()[-1]),
        _check(
            "network",
            "raysplit's own group connects",
            lambda: shared_comm(_TIMEOUT_S).at("doctor", _TIMEOUT_S).gather(),
        ),
        check_versions(versions()),
        _check("seams", "the private names that every run relies on are there", check_seams),
        check_features(),
        check_compiler(has_deepspeed),
        _check("kernels", "transformers needs none that it cannot get", lambda: check_hub_kernels(device.type)),
    ]
    if with_storage:
        checks.append(_check("storage", "every worker can read and write it", storage.check_run_storage))
    ray.get(progress.tell.remote({ray.train.get_context().get_world_rank(): checks}), timeout=_TIMEOUT_S)


def check_batches(settings: Mapping[str, Any], folder: Path, workers: int) -> Check:
    """A config's DeepSpeed settings and groups, against the number of workers."""
    try:
        given = settings.get("deepspeed")
        config = given and read_config(folder / given if isinstance(given, str) else given)
        width = Parallelism.of(config, settings.get("parallelism_config")).data_parallel_size(workers)
        # Trainer's defaults, for what the config leaves out.
        batch = settings.get("per_device_train_batch_size", 8)
        accumulation = settings.get("gradient_accumulation_steps", 1)
        held = settings.get("global_batch_size")
        if held:
            batch, accumulation = sizes_for(held, width, batch, are_equal=False)
        full = batch_sizes(config or {}, width, batch, accumulation)["train_batch_size"]
    except InputError as error:
        detail, _, fix = str(error).partition(". ")
        return Check("batches", False, detail, fix)
    return Check("batches", True, f"data-parallel size {width}, so {held or full} rows or packs in an update")


def check_versions(installed: Mapping[str, str | None]) -> Check:
    required = map(Requirement, metadata.requires("raysplit") or ())
    allowed = {each.name: each.specifier for each in required if each.specifier}
    present = {name: version for name, version in installed.items() if version and name in TESTED}
    outside = {name: version for name, version in present.items() if not allowed[name].contains(version, True)}
    if not outside:
        kinds = {
            name: "tested" if Version(version).base_version in TESTED[name] else "untested"
            for name, version in present.items()
        }
        listed = {
            kind: [f"{name} {present[name]}" for name in present if kinds[name] == kind]
            for kind in sorted(set(kinds.values()))
        }
        return Check("versions", True, "; ".join(f"{kind}: {', '.join(names)}" for kind, names in listed.items()))
    wrong = ", ".join(f"{name} {version}" for name, version in outside.items())
    wanted = " ".join(f'"{name}{allowed[name]}"' for name in outside)
    return Check("versions", False, f"outside the allowed range: {wrong}", f"Run pip install {wanted} on every node.")


def check_features() -> Check:
    """It never fails: a run that needs a feature which is lost says so itself."""
    lost = "; ".join(f"{feature} ({release})" for feature, release in lost_features().items())
    return Check("features", True, f"not with these releases: {lost}" if lost else "all work with these releases")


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
