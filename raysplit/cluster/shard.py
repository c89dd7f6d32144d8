"""What a stream needs to know of its shard."""

import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from raysplit.arrow import join
from raysplit.arrow.canonical import canonical
from raysplit.arrow.columns import EMPTY
from raysplit.cluster import compat, pipeline
from raysplit.cluster.facts import ShardFacts
from raysplit.errors import InputError

MarkedTables = Callable[[int, int], Iterable[pa.Table]]  # takes the number of a pass, and a mark

REPEATABLE = "raysplit_repeatable"  # a key in the context of a data set that is to come in one order
_IS_A_COPY = "raysplit_is_a_copy"
_own_copies: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
RAY_CHECKPOINTING = (
    "Ray's DatasetCheckpointConfig cannot be used with raysplit: it marks rows as done when they are read, so a "
    "resume would lose those that raysplit was holding. Remove it; raysplit's own state resumes the stream."
)


@dataclass(frozen=True)
class BlocksInTurn:
    """A repeatable shard with no Ray. Every rank goes through all the rows, and keeps the blocks of its turn."""

    tables: Callable[[int], Iterable[pa.Table]]  # all the rows of a pass, in their order
    facts: ShardFacts
    rank: int = 0
    world: int = 1
    marked: MarkedTables | None = None  # as `tables`, with their marks and from one on
    shuffling: Callable[[int], MarkedTables] | None = None  # gives `marked` for a seed

    def shuffled_by(self, seed: int) -> "BlocksInTurn":
        assert self.shuffling is not None
        return replace(self, marked=self.shuffling(seed))

    def __iter__(self) -> Iterator[pa.Table]:
        return self._dealt(self.tables(0), None)

    def of_pass(self, number: int, block_rows: int | None, mark: int = 0) -> Iterator[pa.Table]:
        return self._dealt(self.marked(number, mark) if self.marked else self.tables(number), block_rows)

    def _dealt(self, tables: Iterable[pa.Table], block_rows: int | None) -> Iterator[pa.Table]:
        size = block_rows or self.facts.block_rows or 1
        held = EMPTY
        turn = 0
        for table in itertools.chain(tables, [None]):
            held = held if table is None else join.concat([held, canonical(table)])
            while len(held) >= (1 if table is None else size):
                if turn % self.world == self.rank:
                    yield held.slice(0, size)
                held = held.slice(size)
                turn = turn + 1


def checked(shard: Any) -> Any:
    """Returns what a stream is to read. A whole Ray data set is copied, once, since `describe` changes it."""
    _check_shard(shard)
    if not is_ray(shard) or compat.is_split(shard):
        return shard
    dataset = compat.dataset_of(shard)
    if dataset.context.get_config(_IS_A_COPY):
        return dataset
    if dataset not in _own_copies:
        _own_copies[dataset] = compat.own_copy(dataset)
        _own_copies[dataset].context.set_config(_IS_A_COPY, True)
    return _own_copies[dataset]


def _check_shard(shard: Any) -> None:
    if shard is None:
        raise InputError(
            "The shard is None: Ray Train has no data set of that name. "
            "Pass it as TorchTrainer(datasets={name: ...}) and use the same name in get_dataset_shard."
        )
    if getattr(type(shard), "is_raysplit_stream", False):
        raise InputError(
            "as_dataset makes rows for a trainer, and iter_torch_batches makes batches for a torch loop. Neither takes "
            "what the other has made. Pass the shard itself, from ray.train.get_dataset_shard."
        )
    if compat.is_pushed_split(shard):
        raise InputError(
            "This shard comes from Ray's push-based split, which drops rows and cannot be told where to resume. "
            "Pass TorchTrainer(dataset_config=raysplit.DataConfig()), which asks Ray for the other kind."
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


def is_in_memory(shard: Any) -> bool:
    return isinstance(shard, list | tuple) and all(isinstance(each, pa.Table) for each in shard)


def describe(shard: Any, world: int, timeout: float) -> ShardFacts:
    """Makes a `checked` shard ready for its first read. It must be one of `world` parts of a data set."""
    if isinstance(shard, BlocksInTurn):
        return shard.facts
    if not is_ray(shard):
        return ShardFacts(can_be_shuffled=is_in_memory(shard))
    found = pipeline.get_ready(shard, timeout)
    if not compat.is_split(shard) and world > 1:
        raise InputError(
            f"{found.label} is not split, so each of the {world} workers would train on all of it. "
            f"Add it to datasets_to_split, or give each worker one part of streaming_split({world})."
        )
    if compat.is_split(shard) and shard.world_size() != world:
        raise InputError(
            f"{found.label} is split {shard.world_size()} ways, but torch's world size here is {world}. "
            "Start the process group before the stream (TorchTrainer does), with one rank for each split."
        )
    if compat.is_split(shard):
        compat.survive_closed_progress_bars(shard, timeout)
    context = shard.get_context() if hasattr(shard, "get_context") else shard.context
    ordered = context.execution_options.preserve_order
    found = replace(found, ordered=ordered)
    if not (ordered and context.get_config(REPEATABLE)):
        found = _without_positions(found)
    return found


def _without_positions(facts: ShardFacts) -> ShardFacts:
    if facts.followed_steps:  # its envelopes will be opened as they arrive, and so not be counted
        rows = facts.rows if facts.keeps_the_count else None
        is_tied = facts.is_tied or facts.has_fixed_blocks
        facts = replace(facts, rows=rows, estimate=None, has_shares=False, followed_steps="", is_tied=is_tied)
    return replace(facts, block_rows=None, unsteady_steps=(), signature=None)


def rows_in_a_block(rows: int | None, size: int | None) -> int:
    """Returns the size of a repeatable data set's blocks, from its rows and its bytes.

    Each block has a cost in Ray, so they are large. A small data set has smaller ones, for several ranks to get some.
    """
    if not rows or not size:
        return 256
    usual = 2048 if rows > 2 << 20 else 1024
    for_eight_ranks = max(256, rows // 8)
    fitting = (8 << 20) * rows // size
    return max(1, min(usual, for_eight_ranks, fitting))
