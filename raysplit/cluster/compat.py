"""Every use of a private name of Ray's. `health/seams.py` lists them, and the tests on real Ray call each.

Ray is imported only when a caller has already shown that it is in use.
"""

import functools
import logging
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


def in_train_worker() -> bool:
    if "ray.train" not in sys.modules:
        return False
    from ray.train.utils import _in_ray_train_worker

    return _in_ray_train_worker()


def fail_train_worker(error: BaseException) -> None:
    """Ends this Ray Train worker with `error`, from any thread, even if its training thread never returns."""
    from ray.train.v2._internal.exceptions import UserExceptionWithTraceback

    runner = _train_context().execution_context.training_thread_runner
    runner.get_exception_queue().put(UserExceptionWithTraceback(error, f"{type(error).__name__}: {error}"))


def is_split(shard: Any) -> bool:
    return hasattr(shard, "_coord_actor")


def never_start_ray_unasked() -> None:
    """Any call to a Ray that has stopped would start a new one, and a read's clean-up may come that late."""
    from ray._private import auto_init_hook

    if sys.modules["ray"].is_initialized():
        auto_init_hook.enable_auto_connect = False


def end_split(shard: Any) -> None:
    """Tells the splitter that this consumer has left. Once all have, Ray stops reading and frees their threads."""
    if sys.modules["ray"].is_initialized():  # otherwise the call would start a new Ray
        shard._on_iteration_end(None)


def has_ray_checkpointing(shard: Any) -> bool:
    return getattr(shard, "_checkpointer", None) is not None


class SourceFacts(NamedTuple):
    """What `read_files` knows of its rows, and Ray's plan has no place for."""

    rows: int
    is_counted: bool  # and not estimated
    is_shuffled: bool
    is_seeded: bool
    signature: str | None
    rows_at: Any  # reads rows back by their places


class DatasetFacts(NamedTuple):
    name: str | None
    rows: int | None  # where metadata has it
    estimate: int | None
    shuffled: bool
    metadata: dict[bytes, bytes]  # of the source's schema, which Ray's blocks may have lost
    reads: int  # so far; Ray's shuffles seed each read with this
    block_rows: int | None  # if its last step cuts it into equal blocks
    unsteady_steps: tuple[str, ...]
    is_seeded: bool
    signature: str | None  # of its files, if its rows come straight from `read_files`
    can_be_shuffled: bool  # `read_files` has not shuffled it, and no later step depends on the order
    rows_at: Any  # if its rows come straight from `read_files`


WINDOWS_AT_ONCE = 4  # read tasks that shuffle. Each takes a few times its window in memory
# Keys in a data set's context, for its next read: the row to start from, and a seed to shuffle its files by.
_MARK = "raysplit_mark"
_SEED = "raysplit_seed"
_ROW_WISE = {"MapRows", "MapBatches", "Filter", "FlatMap", "Project", "Download", "StreamingRepartition"}


# The steps that give their rows in one order on any cluster, if Ray is told to preserve it.
_STEADY = {
    *("Read", "ReadFiles", "ListFiles", "InputData", "FromItems", "FromBlocks", "FromNumpy", "FromArrow", "FromPandas"),
    *("Limit", "Zip", *_ROW_WISE),
}


def dataset_facts(shard: Any, timeout: float, footers: bool) -> DatasetFacts:
    """The facts of the data set behind a shard. A split that would drop rows to make its parts equal stops doing so."""

    def facts(dataset: Any) -> DatasetFacts:
        top = dataset._logical_plan.dag
        if split:
            object.__setattr__(top, "equal", False)  # the stream evens out the steps
            top = top.input_dependencies[0]
        rows = top.infer_metadata().num_rows
        estimate = None
        if rows is None and (own := _own_facts(_counted_below(top))):
            rows, estimate = (own.rows, None) if own.is_counted else (None, own.rows)
        elif rows is None and footers:
            rows = _rows_in_footers(dataset, _counted_below(top))
        files = _files_alone(top)
        return DatasetFacts(
            name=dataset.name,
            rows=rows,
            estimate=estimate,
            shuffled=_shuffles(top),
            metadata=_metadata(top),
            reads=reads_so_far(dataset.context),
            block_rows=_block_rows(top),
            unsteady_steps=tuple(dict.fromkeys(filter(None, map(_unsteady_name, _steps(top))))),
            is_seeded=all(own.is_seeded for own in map(_own_facts, _steps(top)) if own),
            signature=files.signature if files else None,
            rows_at=files.rows_at if files else None,
            can_be_shuffled=_can_be_shuffled(top),
        )

    split = is_split(shard)
    return _where_it_runs(shard, lambda dataset, _: facts(dataset), timeout)


def reads_so_far(context: Any) -> int:
    return context._execution_idx


def next_read(context: Any) -> tuple[int, int, int | None]:
    """How many reads there have been, the mark of the row to start from, and the seed to shuffle by, if any."""
    return reads_so_far(context), context.get_config(_MARK, 0), context.get_config(_SEED)


def forget_preparations(shard: Any, timeout: float) -> None:
    """Makes later reads start from the first row, and in the data set's own order."""

    def forget(dataset: Any, _: Any) -> None:
        dataset.context.set_config(_MARK, 0)
        dataset.context.set_config(_SEED, None)

    if sys.modules["ray"].is_initialized():
        _where_it_runs(shard, forget, timeout)


def prepare_read(shard: Any, reads: int, block_rows: int | None, mark: int, seed: int | None, timeout: float) -> None:
    """Makes the next read shuffle as after so many `reads`, in such blocks, from `mark` on. No rank may be reading.

    With a `seed`, the files of `read_files` are shuffled as if it had been given that.
    """

    def change(dataset: Any, executor: Any) -> None:
        if executor is not None:
            executor.shutdown(force=True)  # the read before counts itself as it ends
        dataset.context._execution_idx = reads
        dataset.context.set_config(_MARK, mark)
        dataset.context.set_config(_SEED, seed)
        if seed is not None:
            pool = sys.modules["ray.data"].TaskPoolStrategy(size=WINDOWS_AT_ONCE)
            object.__setattr__(_steps(dataset._logical_plan.dag)[-1], "compute", pool)
        if block_rows:
            last_cut = next(each for each in _steps(dataset._logical_plan.dag) if _block_rows(each))
            object.__setattr__(last_cut, "target_num_rows_per_block", block_rows)

    _where_it_runs(shard, change, timeout)


def survive_closed_progress_bars(shard: Any, timeout: float) -> None:
    """The first rank to reach the end of a split closes Ray's progress bars, without a lock.

    A rank that is counting its last block on them just then would get an `AttributeError` in place of the block.
    """
    _where_it_runs(shard, lambda *_: _let_bars_close_while_in_use(), timeout)


@functools.cache
def _let_bars_close_while_in_use() -> None:
    from ray.data._internal.progress.tqdm_progress import TqdmSubProgressBar

    def forgiving(method: Callable[..., None]) -> Callable[..., None]:
        def call(bar: Any, *arguments: Any, **keywords: Any) -> None:
            try:
                method(bar, *arguments, **keywords)
            except AttributeError:
                if bar._bar is not None:  # closing sets it to None
                    raise

        return call

    for name in ("update", "update_absolute", "set_description", "refresh"):
        setattr(TqdmSubProgressBar, name, forgiving(getattr(TqdmSubProgressBar, name)))


def _where_it_runs(shard: Any, function: Callable[[Any, Any], T], timeout: float) -> T:
    """Calls `function` with the data set and its executor. Those of a split live in an actor."""
    if not is_split(shard):
        return function(getattr(shard, "_base_dataset", shard), None)
    import ray

    call = shard._coord_actor.__ray_call__.remote(lambda actor: function(actor._base_dataset, actor._current_executor))
    return ray.get(call, timeout=timeout)


def _steps(operator: Any) -> list[Any]:
    """The operator and all below it."""
    return [operator, *(step for each in operator.input_dependencies for step in _steps(each))]


def _block_rows(operator: Any) -> int | None:
    is_strict = type(operator).__name__ == "StreamingRepartition" and operator.strict
    return operator.target_num_rows_per_block if is_strict else None


def _unsteady_name(operator: Any) -> str | None:
    kind = type(operator).__name__
    source = getattr(operator, "datasource", None)
    if shuffle := getattr(source, "_shuffle", None) or getattr(operator, "shuffle_config_factory", lambda: None)():
        return "shuffle of files with no seed" if getattr(shuffle, "seed", None) is None else None
    return None if kind in _STEADY or (kind == "Repartition" and not operator.shuffle) else kind


def has_equal_blocks(dataset: Any) -> bool:
    return bool(_block_rows(dataset._logical_plan.dag))


def known_size(dataset: Any) -> tuple[int | None, int | None]:
    """The rows and the bytes of the data set's first source, where its metadata has them."""
    first = next(each for each in _steps(dataset._logical_plan.dag) if not each.input_dependencies)
    return first.infer_metadata().num_rows, first.infer_metadata().size_bytes


def _own_facts(operator: Any) -> SourceFacts | None:
    return getattr(getattr(operator, "datasource", None), "raysplit_facts", None)


def _files_alone(top: Any) -> SourceFacts | None:
    """Returns the facts of `read_files`, if no step has touched its rows."""
    *cuts, source = _steps(top)
    return _own_facts(source) if all(map(_block_rows, cuts)) else None


def _can_be_shuffled(top: Any) -> bool:
    *later, source = _steps(top)
    own = _own_facts(source)
    return own is not None and not own.is_shuffled and all(type(each).__name__ in _ROW_WISE for each in later)


def _metadata(operator: Any) -> dict[bytes, bytes]:
    if type(operator).__name__ == "ReadFiles" or not operator.input_dependencies:
        return getattr(operator.infer_schema(), "metadata", None) or {}
    return {key: value for each in operator.input_dependencies for key, value in _metadata(each).items()}


def _shuffles(operator: Any) -> bool:
    own = _own_facts(operator)
    source = getattr(operator, "datasource", None)
    return (
        type(operator).__name__ in ("RandomShuffle", "RandomizeBlocks", "ShuffleBatches")
        or getattr(operator, "shuffle", None) is True
        or getattr(source, "_shuffle", None) is not None
        or getattr(operator, "shuffle_config_factory", lambda: None)() is not None
        or bool(own and own.is_shuffled)
        or any(map(_shuffles, operator.input_dependencies))
    )


def _counted_below(operator: Any) -> Any:
    """The lowest step that has as many rows as this one."""
    reordering = "RandomizeBlocks", "RandomShuffle", "Repartition", "StreamingRepartition", "Sort"
    while type(operator).__name__ in reordering or not getattr(operator, "can_modify_num_rows", True):
        operator = operator.input_dependencies[0]
    return operator


def _rows_in_footers(dataset: Any, operator: Any) -> int | None:
    """Ray counts the rows of Parquet files without reading them."""
    if operator.name not in ("ReadParquet", "ReadFilesParquetV2"):
        return None
    return dataset._from_parent(dataset, type(dataset._logical_plan)(operator, dataset.context)).count()


def split_settings(config: Any, name: str) -> tuple[bool, bool, Any]:
    """From a `DataConfig`: whether to split this data set, whether to mind locality, and its execution options."""
    split = config._datasets_to_split == "all" or name in config._datasets_to_split
    return split, config._enable_shard_locality, config._resolve_execution_options(name)


def use_loopback_address() -> bool:
    """Ray reads its single-machine switch at import, which may have been before `local_cluster` set it."""
    from ray._private import ray_constants

    before = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    return before


def restore_address_choice(before: bool) -> None:
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = before


def reread_environment() -> None:
    """Ray's client reads at import whether to send a token. Call this only while Ray is not running."""
    from ray._raylet import Config

    Config.initialize("")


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


def check_storage_marker(storage: Any) -> None:
    """Raises unless this node sees the file that the driver left in the run's folder."""
    storage._check_validation_file()


def _train_context() -> Any:
    from ray.train.v2._internal.execution.context import get_train_context

    return get_train_context()


def fit_id() -> str | None:
    """Returns what tells this `fit()` from others under the same name. It stays the same when workers restart."""
    return _train_context().train_run_context.run_id if in_train_worker() else None


def is_being_preempted() -> bool:
    """Ray's public call asks all workers, which takes milliseconds. This reads what Ray has told this one."""
    return _train_context().preemption_context.preemption_info is not None


def seconds_until_restart() -> float:
    """Ray restarts the workers when a node that was announced has gone, or at its deadline."""
    context = _train_context()
    grace = getattr(context.train_run_context.run_config.failure_config, "preemption_grace_s", 0)
    deadline_ms = getattr(context.preemption_context.preemption_info, "deadline_ms", None)
    return grace + (max(0, deadline_ms / 1000 - time.time()) if deadline_ms else 0)


def relaxes_collectives() -> bool:
    failures = _train_context().train_run_context.run_config.failure_config
    return getattr(failures, "relax_collectives_on_preemption", False)
