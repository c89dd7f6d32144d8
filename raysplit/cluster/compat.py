"""Every private name of Ray's that raysplit uses. The tests on real Ray call each of them.

Ray is imported only when a caller has already shown that it is in use.
"""

import logging
import sys
from typing import Any


def in_train_worker() -> bool:
    if "ray.train" not in sys.modules:
        return False
    from ray.train.utils import _in_ray_train_worker

    return _in_ray_train_worker()


def fail_train_worker(error: BaseException) -> None:
    """Ends this Ray Train worker with `error`, from any thread, even if its training thread never returns."""
    from ray.train.v2._internal.exceptions import UserExceptionWithTraceback
    from ray.train.v2._internal.execution.context import get_train_context

    runner = get_train_context().execution_context.training_thread_runner
    runner.get_exception_queue().put(UserExceptionWithTraceback(error, f"{type(error).__name__}: {error}"))


def is_split(shard: Any) -> bool:
    return hasattr(shard, "_coord_actor")


def end_split(shard: Any) -> None:
    """Tells the splitter that this consumer has left. Once all have, Ray stops reading and frees their threads."""
    shard._on_iteration_end(None)


def has_ray_checkpointing(shard: Any) -> bool:
    return getattr(shard, "_checkpointer", None) is not None


def dataset_facts(shard: Any, timeout: float, footers: bool) -> tuple[str | None, int | None, bool]:
    """The name of the data set behind a shard, its row count if metadata has it, and whether it is split equally."""

    def facts(dataset: Any, operator: Any, equal: bool) -> tuple[str | None, int | None, bool]:
        rows = operator.infer_metadata().num_rows
        return dataset.name, _rows_in_footers(dataset, operator) if rows is None and footers else rows, equal

    if not is_split(shard):
        dataset = getattr(shard, "_base_dataset", shard)
        return facts(dataset, dataset._logical_plan.dag, False)

    def look(coordinator: Any) -> tuple[str | None, int | None, bool]:
        split = coordinator._base_dataset._logical_plan.dag
        return facts(coordinator._base_dataset, split.input_dependencies[0], split.equal)

    import ray

    return ray.get(shard._coord_actor.__ray_call__.remote(look), timeout=timeout)


def _rows_in_footers(dataset: Any, operator: Any) -> int | None:
    """`count()`, but only where Ray's own rule says that it can answer without reading any rows."""
    from ray.data._internal.logical.interfaces import LogicalPlan
    from ray.data._internal.logical.operators import Count, RandomizeBlocks, RandomShuffle, Repartition, Sort
    from ray.data._internal.logical.rules.pushdown_count_files import PushdownCountFiles

    reordering = RandomizeBlocks, RandomShuffle, Repartition, Sort
    while isinstance(operator, reordering) or not getattr(operator, "can_modify_num_rows", True):
        operator = operator.input_dependencies[0]
    counting = LogicalPlan(Count(input_dependencies=[operator]), dataset.context)
    if PushdownCountFiles().apply(counting) is counting:
        return None
    return dataset._from_parent(dataset, LogicalPlan(operator, dataset.context)).count()


def split_settings(config: Any, name: str) -> tuple[bool, bool, Any]:
    """From a `DataConfig`: whether to split this data set, whether to mind locality, and its execution options."""
    split = config._datasets_to_split == "all" or name in config._datasets_to_split
    return split, config._enable_shard_locality, config._resolve_execution_options(name)


def use_loopback_address() -> bool:
    """Ray reads its single-machine switch at import, which may have been before `local_cluster` set it."""
    from ray._private import ray_constants

    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    return before


def restore_address_choice(before: bool) -> None:
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = before


def ignore_missing_dashboard() -> None:
    """Without a dashboard, Ray Train warns every second that the State API is unavailable."""
    logger = logging.getLogger("ray.train.v2._internal.execution.controller.placement_group_cleaner")
    logger.addFilter(lambda record: "State API" not in str(record.msg))


def ignore_disabled_progress_bars() -> None:
    """Ray Data warns, in each of its processes, that its progress bars are off."""
    logging.getLogger("ray.data._internal.progress").addFilter(lambda record: "disabled" not in str(record.msg))


def resolve_path(path: str) -> tuple[Any, str]:
    """The file system that Ray would read this path or URI with, and the path within it."""
    from ray.data.datasource.path_util import _resolve_paths_and_filesystem

    paths, filesystem = _resolve_paths_and_filesystem(path)
    return filesystem, paths[0]


def to_pandas(table: Any) -> Any:
    """The frame that Ray's pandas batch format gives, tensor columns included."""
    from ray.data.block import BlockAccessor

    return BlockAccessor.for_block(table).to_pandas()


def to_arrow(values: Any) -> Any:
    """The column that Ray would make of these values."""
    from ray.data.block import BlockAccessor

    return BlockAccessor.batch_to_arrow_block({"values": values})["values"]
