"""Ray's `DataConfig`, with a split that drops nothing."""

import copy
import warnings
from typing import Any, Literal

import ray.train

from raysplit.cluster import compat, pipeline
from raysplit.cluster.shard import RAY_CHECKPOINTING, REPEATABLE, rows_in_a_block
from raysplit.errors import InputError


class DataConfig(ray.train.DataConfig):
    """Takes the arguments of `ray.train.DataConfig`.

    Ray's own splits with `equal=True`, which drops up to N-1 rows an epoch. This one hands out whole blocks and
    leaves it to the stream to even out the steps.

    Args:
        repeatable: Which data sets come in one order, so that the seed and the global batch decide every update. By
            default those from `read_files` do. With True all do, at the price of Ray's `preserve_order`.
    """

    def __init__(
        self,
        datasets_to_split: Literal["all"] | list[str] = "all",
        execution_options: Any = None,
        enable_shard_locality: bool = True,
        *args: Any,
        repeatable: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(datasets_to_split, execution_options, enable_shard_locality, *args, **kwargs)
        self._to_split = datasets_to_split
        self._given_options = execution_options
        self._minds_locality = enable_shard_locality
        if not isinstance(repeatable, bool | None):
            raise InputError(f"repeatable must be True, False or None, not {repeatable!r}.")
        self.repeatable = repeatable
        if getattr(self, "dataset_checkpoint_configs", None):
            raise InputError(RAY_CHECKPOINTING)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In its own processes, Ray Train copies a deprecated setting that nobody has set, and then warns of it."""
        self.__dict__.update(state)
        warnings.filterwarnings("ignore", r"`ExecutionOptions\.exclude_resources` is deprecated")

    def configure(
        self, datasets: dict[str, Any], world_size: int, worker_handles: Any, worker_node_ids: Any, **kwargs: Any
    ) -> list[dict[str, Any]]:
        shards: list[dict[str, Any]] = [{} for _ in range(world_size)]
        for name, original in datasets.items():
            dataset = compat.own_copy(original)
            is_repeatable = bool(dataset.context.get_config(REPEATABLE) if self.repeatable is None else self.repeatable)
            if is_repeatable and pipeline.needs_equal_blocks(dataset):
                dataset = pipeline.in_equal_blocks(dataset, rows_in_a_block(*pipeline.known_size(dataset)))
            dataset.set_name(original.name or name)
            dataset.context.set_config(REPEATABLE, is_repeatable)
            dataset.context.execution_options = self._options_of(name)
            dataset.context.execution_options.preserve_order |= is_repeatable
            if self._to_split == "all" or name in self._to_split:
                # With hints Ray holds blocks back to choose among them, which gains nothing on one node.
                has_nodes = len(set(worker_node_ids or ())) > 1
                hints = worker_node_ids if self._minds_locality and has_nodes and not is_repeatable else None
                parts = dataset.streaming_split(world_size, equal=False, locality_hints=hints)
            else:
                parts = [dataset.iterator() for _ in range(world_size)]
            for by_name, part in zip(shards, parts, strict=True):
                by_name[name] = part
        return shards

    def _options_of(self, name: str) -> Any:
        given = self._given_options
        own = given.get(name) if isinstance(given, dict) else given
        return copy.deepcopy(own or self.default_ingest_options())
