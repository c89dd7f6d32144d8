"""Ray Data for Hugging Face Trainer, TRL and DeepSpeed: equal steps, every row once, exact resume."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

# Names load on first use, so that `import raysplit` brings in neither Ray, transformers nor DeepSpeed.
_HOMES = {
    "DataConfig": "cluster.data_config",
    "Packing": "plan.pack",
    "RankFilter": "health.logs",
    "RaysplitError": "errors",
    "as_dataset": "hf.data.as_dataset",
    "deepspeed_config": "zero.config",
    "iter_torch_batches": "stream.iterator",
    "local_cluster": "cluster.local",
    "mix": "stream.mix",
    "prepare_arguments": "hf.train.arguments",
    "prepare_trainer": "hf.train.trainer",
    "read_files": "files.dataset",
    "trained_rows": "record.folder",
    "watchdog": "health.watchdog",
}

__all__ = [
    "DataConfig",
    "Packing",
    "RankFilter",
    "RaysplitError",
    "as_dataset",
    "deepspeed_config",
    "iter_torch_batches",
    "local_cluster",
    "mix",
    "prepare_arguments",
    "prepare_trainer",
    "read_files",
    "trained_rows",
    "watchdog",
]

if TYPE_CHECKING:
    from raysplit.cluster.data_config import DataConfig
    from raysplit.cluster.local import local_cluster
    from raysplit.errors import RaysplitError
    from raysplit.files.dataset import read_files
    from raysplit.health.logs import RankFilter
    from raysplit.health.watchdog import watchdog
    from raysplit.hf.data.as_dataset import as_dataset
    from raysplit.hf.train.arguments import prepare_arguments
    from raysplit.hf.train.trainer import prepare_trainer
    from raysplit.plan.pack import Packing
    from raysplit.record.folder import trained_rows
    from raysplit.stream.iterator import iter_torch_batches
    from raysplit.stream.mix import mix
    from raysplit.zero.config import deepspeed_config

importlib.import_module("raysplit.hf.patches")  # training arguments may be built before any name above is used


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raysplit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"raysplit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
