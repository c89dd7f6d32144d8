"""What a stream needs to know of its shard."""

import copy
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from raysplit.cluster import compat
from raysplit.core.errors import InputError

RAY_CHECKPOINTING = (
    "Ray's DatasetCheckpointConfig cannot be used with raysplit: it marks rows as done when they are read, so a "
    "resume would lose those that raysplit was holding. Remove it; raysplit's own state resumes the stream."
)


@dataclass(frozen=True)
class ShardFacts:
    rows: int | None = None  # over all ranks, where metadata has it
    ordered: bool = True  # the same blocks come in the same order on every run
    estimate: int | None = None  # of the rows, where `read_files` has not counted them
    shuffled: bool = False  # by a step of its pipeline
    reads: int = 0  # of the data set so far
    metadata: Mapping[bytes, bytes] = field(default_factory=dict)  # of its source's schema
    name: str | None = None


def check_shard(shard: Any) -> None:
    if shard is None:
        raise InputError(
            "The shard is None: Ray Train has no data set of that name. "
            "Pass it as TorchTrainer(datasets={name: ...}) and use the same name in get_dataset_shard."
        )
    if compat.has_ray_checkpointing(shard):
        raise InputError(RAY_CHECKPOINTING)
    if (datasets := sys.modules.get("datasets")) and isinstance(
        shard, datasets.Dataset | datasets.IterableDataset | datasets.DatasetDict | datasets.IterableDatasetDict
    ):
        raise InputError(
            f"A datasets.{type(shard).__name__} is not a shard: every rank has all of it. Pass "
            'TorchTrainer(datasets={"train": ray.data.from_huggingface(dataset)}), and here '
            'ray.train.get_dataset_shard("train"). Without Ray, give each rank its own tables: '
            '[dataset.shard(world_size, rank).with_format("arrow")[:]].'
        )
    once_only = isinstance(shard, Iterator | str | pa.Table)
    if not is_ray(shard) and (once_only or not isinstance(shard, Iterable)):
        raise InputError(
            f"A {type(shard).__name__} is not a shard. Pass ray.train.get_dataset_shard(name), a split from "
            "Dataset.streaming_split, or a collection of Arrow tables that can be read once for each epoch."
        )


def is_ray(shard: Any) -> bool:
    return hasattr(shard, "iter_batches")


def describe(shard: Any, world: int, timeout: float, footers: bool = False) -> ShardFacts:
    """Comes before the first read, and refuses a shard that is not one of `world` parts of a data set.

    `footers` takes seconds to count Parquet rows.
    """
    if not is_ray(shard):
        return ShardFacts()
    name, rows, estimate, equal, shuffled, metadata, reads = compat.dataset_facts(shard, timeout, footers)
    label = f'Dataset "{name}"' if name else "The data set"
    if not compat.is_split(shard) and world > 1:
        raise InputError(
            f"{label} is not split, so each of the {world} workers would train on all of it. "
            f"Add it to datasets_to_split, or give each worker one part of streaming_split({world})."
        )
    if compat.is_split(shard) and shard.world_size() != world:
        raise InputError(
            f"{label} is split {shard.world_size()} ways, but torch's world size here is {world}. "
            "Start the process group before the stream (TorchTrainer does), with one rank for each split."
        )
    if compat.is_split(shard):
        compat.survive_closed_progress_bars(shard, timeout)
    context = shard.get_context() if hasattr(shard, "get_context") else shard.context
    rows = rows - rows % world if rows and equal else rows
    return ShardFacts(rows, context.execution_options.preserve_order, estimate, shuffled, reads, metadata, name)


class Pass:
    """One read of a shard, block by block."""

    def __init__(self, shard: Any) -> None:
        # A split keeps its epoch in a field, which a read that ends late would clear for the read after it.
        self._shard = copy.copy(shard) if compat.is_split(shard) else shard

    def tables(self) -> Iterator[pa.Table]:
        if is_ray(self._shard):
            yield from self._shard.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
            return
        for table in self._shard:
            if not isinstance(table, pa.Table):
                raise InputError(f"The shard gave a {type(table).__name__}. Give it pyarrow tables.")
            yield table

    def leave(self) -> None:
        """Safe while another thread is waiting in `tables`."""
        if compat.is_split(self._shard):
            compat.end_split(self._shard)
