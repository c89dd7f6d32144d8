"""An embedded Ray that talks to this machine only."""

import contextlib
import functools
import logging
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from raysplit.cluster import compat, reading
from raysplit.errors import InputError

# Ray's client library reads the token once in a process, so every cluster of this process shares one.
_TOKEN = secrets.token_hex(32)

# Logical CPUs. Workers that hold every CPU leave none to Ray Data, and then wait for it for ever.
_CPUS = max(8, os.cpu_count() or 1)


@contextlib.contextmanager
def local_cluster(**ray_init_arguments: Any) -> Iterator[Any]:
    """Starts Ray on this machine, and stops it on leaving. Keyword arguments go to `ray.init`.

    A default `ray.init()` routes towards a public resolver to find its address, reports usage and asks cloud
    metadata services where it runs. This does none of the three, and needs no root.
    """
    if "address" in ray_init_arguments:
        raise InputError("local_cluster() takes no address. To join a cluster, call ray.init(address=...) instead.")
    with contextlib.ExitStack() as afterwards, private_environment():
        import ray

        if ray.is_initialized():
            raise InputError("Ray is already running in this process. Use that cluster, or call ray.shutdown() first.")
        compat.reread_environment()
        afterwards.callback(compat.reread_environment)
        runtime_env = dict(ray_init_arguments.pop("runtime_env", None) or {})
        runtime_env["env_vars"] = {"HOME": str(Path.home()), **runtime_env.get("env_vars", {})}
        runtime_env.setdefault("worker_process_setup_hook", f"{compat.__name__}.tame_state_queries")
        defaults = {
            "num_cpus": _CPUS,
            "include_dashboard": False,
            "logging_level": logging.WARNING,
        }
        try:
            with daemon_home():
                context = ray.init("local", runtime_env=runtime_env, **{**defaults, **ray_init_arguments})
            yield context
        finally:
            reading.end_reads()
            ray.shutdown()


@contextlib.contextmanager
def private_environment() -> Iterator[None]:
    """Sets what Ray's processes inherit."""
    forced = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        # Ray keeps its token under HOME, which the daemons and the workers do not share.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,
    }
    preferred = {
        "RAY_CHDIR_TO_TRIAL_DIR": "0",  # relative paths mean the same to the workers as to the caller
        "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more process, with no node to lose
        # Ray warns of every worker past four times this, which it takes from the cores and not the logical CPUs.
        "RAY_worker_maximum_startup_concurrency": str(_CPUS),
        "RAY_enable_worker_prestart": "0",  # those workers lack the job's runtime_env, so nothing would use them
        "RAY_prestart_worker_first_driver": "0",
        "RAY_DATA_PARQUET_FOOTER_NUM_ACTORS": "1",
    }
    with _environment({name: os.environ.get(name, value) for name, value in preferred.items()} | forced):
        before = compat.use_loopback_address()
        try:
            yield
        finally:
            compat.restore_address_choice(before)


@contextlib.contextmanager
def daemon_home() -> Iterator[None]:
    """A HOME for Ray's daemons, holding the file that makes them skip the metadata look-up."""
    (Path(_home().name) / "ray_bootstrap_config.yaml").write_text("{}")
    # Packages installed with `pip --user` are found through HOME unless their place is named.
    with _environment({"HOME": _home().name, "PYTHONUSERBASE": site.getuserbase()}):
        yield


@functools.cache
def _home() -> tempfile.TemporaryDirectory[str]:
    """Lasts as long as the process, because the daemons look for the file some time after they start."""
    return tempfile.TemporaryDirectory(prefix="raysplit-home-")


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
