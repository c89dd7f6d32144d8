"""Getting a cluster for a command, and running a Ray Train job on it without the noise."""

import contextlib
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from raysplit.cluster import compat
from raysplit.cluster.local import local_cluster
from raysplit.core.errors import InputError, RaysplitError

_AGREEING_S = 30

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

    def check(self) -> None:
        if self.spare_cpus < 1:
            raise InputError(
                f"{self.count} workers would leave Ray Data no CPU to read with, and wait for ever. "
                "Add CPUs to the cluster, or use fewer workers."
            )


@contextlib.contextmanager
def cluster(address: str | None, workers: int | None) -> Iterator[None]:
    variables = {name: os.environ.setdefault(name, value) for name, value in _QUIET.items()}
    runtime_env = {"env_vars": variables, "worker_process_setup_hook": f"{__name__}.quieten"}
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
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(f"No Ray cluster answers at {address}: {error}") from error
    try:
        quieten()
        yield
    finally:
        ray.shutdown()


def quieten() -> None:
    """Runs in every Ray process of the job."""
    compat.ignore_missing_dashboard()
    compat.ignore_disabled_progress_bars()
    logging.disable(logging.INFO)  # Ray sets its loggers' own levels again as its libraries load


def choose_workers(asked: int | None, use_cpu: bool = False) -> Workers:
    import ray

    resources = ray.cluster_resources()
    gpus = 0 if use_cpu else int(resources.get("GPU", 0))
    count = asked or gpus or 2
    if 0 < gpus < count:
        raise InputError(f"{count} workers need a GPU each, and there are {gpus}. Use --workers {gpus} or --use_cpu.")
    return Workers(count, gpus > 0, resources.get("CPU", 0) - (0 if gpus else count))


def fit(function: Callable[[], None], workers: Workers, run: dict[str, Any], **trainer_arguments: Any) -> None:
    from ray.train import RunConfig, ScalingConfig, TrainingFailedError
    from ray.train.torch import TorchTrainer

    scaling = ScalingConfig(num_workers=workers.count, use_gpu=workers.use_gpu)
    # A new name each time: under an old one, Ray would resume that run.
    run_config = RunConfig(name=f"run-{uuid.uuid4().hex[:8]}", **run)
    try:
        # Ray would pass a config to a function that seems to take one.
        TorchTrainer(lambda: function(), scaling_config=scaling, run_config=run_config, **trainer_arguments).fit()
    except TrainingFailedError as error:
        failures = list(getattr(error, "worker_failures", {}).values())
        explained = [each for each in failures if isinstance(each, RaysplitError)]
        raise RaysplitError(str(explained[0] if explained else error)) from error


class News:
    """An actor that keeps the latest of what the workers tell it."""

    def __init__(self) -> None:
        self._latest: dict[Any, Any] = {}

    def tell(self, news: dict[Any, Any]) -> dict[Any, Any]:
        self._latest |= news
        return self._latest


def start_news() -> Any:
    import ray

    return ray.remote(num_cpus=0)(News).remote()


@contextlib.contextmanager
def telling_input_errors(news: Any) -> Iterator[None]:
    """On a worker. An error that every rank has is left for the driver to print, once.

    If it ended the workers, Ray would log a traceback for each, and start them again to meet the same error.
    """
    import ray.train

    try:
        yield
    except InputError as error:
        context, deadline = ray.train.get_context(), time.monotonic() + _AGREEING_S
        mine = {("failed", context.get_world_rank()): True}
        everyone = {("failed", rank) for rank in range(context.get_world_size())}
        while not everyone <= ray.get(news.tell.remote(mine), timeout=_AGREEING_S).keys():
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
        ray.get(news.tell.remote({"error": str(error)}), timeout=_AGREEING_S)
