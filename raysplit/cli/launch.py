"""Getting a cluster for a command, and running a Ray Train job on it without the noise."""

import contextlib
import gc
import importlib
import json
import logging
import os
import pickle
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from raysplit.cluster import compat, storage
from raysplit.cluster.local import local_cluster
from raysplit.errors import InputError, RaysplitError
from raysplit.safe_text import without_credentials

_AGREEING_S = 30
_GARBAGE_PACE = gc.get_threshold()[0]
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"

# Notices and progress bars go. Warnings and errors stay.
_QUIET = {
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_DATA_LOG_INTERNAL_STACK_TRACE_TO_STDOUT": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
}


@dataclass(frozen=True)
class Workers:
    count: int
    use_gpu: bool
    spare_cpus: float  # for Ray Data
    missing: int = 0  # that the cluster has no room for yet
    most: int | None = None  # if their number follows the cluster, from `count` up

    def growing_to(self, most: int) -> "Workers":
        return replace(self, most=most)

    @property
    def in_words(self) -> str:
        return f"{self.count} to {self.most}" if self.most else str(self.count)

    @property
    def kind(self) -> str:
        return "GPU" if self.use_gpu else "CPU"

    def check(self) -> None:
        if self.spare_cpus < 1 and not self.missing:
            raise InputError(
                f"{self.count} workers would leave Ray Data no CPU to read with, and wait for ever. "
                "Add CPUs to the cluster, or use fewer workers."
            )


def cluster_address(given: str | None) -> str | None:
    """Under `ray job submit`, the job's own cluster."""
    return given or (os.environ.get("RAY_ADDRESS", "auto") if _JOB_CONFIG in os.environ else None)


def quiet_variables() -> dict[str, str]:
    """Sets them here too. Ray Data reads them when it is imported, which finding a file by its URI does."""
    return {name: os.environ.setdefault(name, value) for name, value in _QUIET.items()}


@contextlib.contextmanager
def cluster(address: str | None, workers: int | None) -> Iterator[None]:
    # Ray refuses a driver that sets what its job has set already.
    jobs_own = json.loads(os.environ.get(_JOB_CONFIG, "{}")).get("runtime_env", {})
    variables = {
        name: value for name, value in quiet_variables().items() if name not in (jobs_own.get("env_vars") or {})
    }
    hook = {} if "worker_process_setup_hook" in jobs_own else {"worker_process_setup_hook": f"{__name__}.quieten"}
    runtime_env = {"env_vars": variables, **hook}
    if address is None:
        cores = os.cpu_count() or 1
        variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", str(max(1, cores // (workers or 2))))
        with local_cluster(runtime_env=runtime_env, num_cpus=max(cores, (workers or 2) + 6)):
            quieten()
            yield
        return
    import ray

    try:
        ray.init(address, runtime_env=runtime_env, logging_level=logging.WARNING)
    except ConnectionError as error:
        raise InputError(f"No Ray cluster answers at {address}: {error}") from error
    except (ValueError, RuntimeError) as error:
        raise InputError(f"Ray could not join the cluster at {address}: {error}") from error
    try:
        quieten()
        yield
    finally:
        ray.shutdown()


def quieten() -> None:
    """Runs in every Ray process of the job."""
    collect_garbage_less_often()
    compat.tame_state_queries()
    compat.ignore_disabled_progress_bars()
    logging.disable(logging.INFO)  # Ray sets its loggers' own levels again as its libraries load


def collect_garbage_less_often(less: bool = True) -> None:
    """At Python's own pace, that is a sixth of the time that torch and transformers take to import."""
    gc.set_threshold(50_000 if less else _GARBAGE_PACE)


def warm_up(module: str, processes: int) -> None:
    """Has Ray start some processes and import `module` there. Its reading would otherwise wait for each in turn."""
    import ray

    def load() -> None:
        importlib.import_module(module)

    for _ in range(processes):
        ray.remote(num_cpus=1)(load).remote()


def choose_workers(asked: int | None, use_gpu: bool | None = None, may_grow: bool = False) -> Workers:
    """With `use_gpu` None, by what the cluster has now. One that `may_grow` is asked for more than it has."""
    import ray

    return workers_for(ray.cluster_resources(), asked, use_gpu, may_grow)


def workers_for(resources: Mapping[str, float], asked: int | None, use_gpu: bool | None, may_grow: bool) -> Workers:
    gpus = int(resources.get("GPU", 0))
    cpus = resources.get("CPU", 0)
    use_gpu = gpus > 0 if use_gpu is None else use_gpu
    count = asked or (max(1, gpus) if use_gpu else 2)
    missing = max(0, count - (gpus if use_gpu else int(cpus)))
    if missing and use_gpu and not may_grow:
        fewer = f"--workers {gpus} or " if gpus else ""
        raise InputError(f"{count} workers need a GPU each, and there are {gpus}. Use {fewer}--use_cpu.")
    return Workers(count, use_gpu, cpus - (0 if use_gpu else count), missing if may_grow else 0)


def fit(function: Callable[[], None], workers: Workers, run: dict[str, Any], **trainer_arguments: Any) -> None:
    from ray import cloudpickle
    from ray.train import RunConfig, ScalingConfig, TrainingFailedError
    from ray.train.torch import TorchTrainer

    scaling = ScalingConfig(
        num_workers=(workers.count, workers.most) if workers.most else workers.count, use_gpu=workers.use_gpu
    )
    # A new name each time: under an old one, Ray would resume that run.
    run_config = RunConfig(name=f"run-{uuid.uuid4().hex[:8]}", **run | _without_a_password(run["storage_path"]))
    packed = cloudpickle.dumps(function)  # or each of Ray's own actors would import all that it needs
    storage.check_from_driver(run["storage_path"])
    try:
        # Ray would pass a config to a function that seems to take one.
        TorchTrainer(
            lambda: pickle.loads(packed)(), scaling_config=scaling, run_config=run_config, **trainer_arguments
        ).fit()
    except TrainingFailedError as error:
        failures = list(getattr(error, "worker_failures", {}).values())
        explained = [each for each in failures if isinstance(each, RaysplitError)]
        raise RaysplitError(str(explained[0] if explained else error)) from error


def _without_a_password(storage_path: str) -> dict[str, Any]:
    """Ray writes its storage_path to its logs, so credentials go to it inside a file system."""
    if without_credentials(storage_path) == storage_path:
        return {}
    filesystem, path = storage.resolve(storage_path)
    return {"storage_filesystem": filesystem, "storage_path": path}


class ProgressActor:
    """Keeps the latest of what the workers and the driver tell each other."""

    def __init__(self) -> None:
        self._latest: dict[Any, Any] = {}
        self._lines: list[str] = []

    def tell(self, progress: dict[Any, Any]) -> dict[Any, Any]:
        self._latest |= progress
        return self._latest

    def say(self, line: str) -> None:
        self._lines.append(line)

    def take_lines(self) -> list[str]:
        lines = self._lines
        self._lines = []
        return lines


def start_progress_actor() -> Any:
    """On the driver's node: any other may be lost while the job goes on."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=here)(ProgressActor).remote()


@contextlib.contextmanager
def telling_input_errors(progress: Any) -> Iterator[None]:
    """On a worker. An error that every rank has is left for the driver to print, once.

    If it ended the workers, Ray would log a traceback for each, and start them again to meet the same error.
    """
    import ray.train

    try:
        yield
    except InputError as error:
        context = ray.train.get_context()
        deadline = time.monotonic() + _AGREEING_S
        mine = {("failed", context.get_world_rank()): True}
        everyone = {("failed", rank) for rank in range(context.get_world_size())}
        while not everyone <= ray.get(progress.tell.remote(mine), timeout=_AGREEING_S).keys():
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
        ray.get(progress.tell.remote({"error": str(error)}), timeout=_AGREEING_S)
