"""Ray's `DataConfig`, with a split that drops nothing."""

from typing import Any

import ray.train

from raysplit.cluster import compat
from raysplit.cluster.shard import RAY_CHECKPOINTING
from raysplit.core.errors import InputError


class DataConfig(ray.train.DataConfig):
    """Takes the arguments of `ray.train.DataConfig`.

    Ray's own splits with `equal=True`, which drops up to N-1 rows an epoch. This one hands out whole blocks and
    leaves it to the stream to even out the steps.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if getattr(self, "dataset_checkpoint_configs", None):
            raise InputError(RAY_CHECKPOINTING)

    def configure(
        self, datasets: dict[str, Any], world_size: int, worker_handles: Any, worker_node_ids: Any, **kwargs: Any
    ) -> list[dict[str, Any]]:
        shards: list[dict[str, Any]] = [{} for _ in range(world_size)]
        for name, original in datasets.items():
            split, locality, options = compat.split_settings(self, name)
            dataset = original.copy(original)
            dataset.set_name(original.name or name)
            dataset.context.execution_options = options
            if split:
                # With hints Ray holds blocks back to choose among them, which gains nothing on one node.
                hints = worker_node_ids if locality and len(set(worker_node_ids or ())) > 1 else None
                parts = dataset.streaming_split(world_size, equal=False, locality_hints=hints)
            else:
                parts = [dataset.iterator() for _ in range(world_size)]
            for by_name, part in zip(shards, parts, strict=True):
                by_name[name] = part
        return shards
