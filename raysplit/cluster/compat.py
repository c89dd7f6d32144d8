"""Every private name of Ray's, but for the fields of a plan's operators.

`health/seams.py` lists them, and the tests on real Ray call each. Ray is imported only once a caller has used it.
"""

import dataclasses
import functools
import inspect
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from raysplit.errors import RaysplitError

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


def is_ray_running() -> bool:
    return sys.modules["ray"].is_initialized()


def is_split(shard: Any) -> bool:
    return hasattr(shard, "_coord_actor")


def is_pushed_split(shard: Any) -> bool:
    return is_split(shard) and not hasattr(shard, "world_size")


def never_start_ray_unasked() -> None:
    """Any call to a Ray that has stopped would start a new one, and a read's clean-up may come that late."""
    from ray._private import auto_init_hook

    if sys.modules["ray"].is_initialized():
        auto_init_hook.enable_auto_connect = False


def end_split(shard: Any) -> None:
    """Tells the splitter that this consumer has left. Once all have, Ray stops reading and frees their threads."""
    if sys.modules["ray"].is_initialized():  # otherwise the call would start a new Ray
        shard._on_iteration_end(None)


def fetching_threads() -> set[threading.Thread]:
    """Returns the threads in which Ray's iterators fetch blocks."""
    return {each for each in threading.enumerate() if each.name == "iter_threaded" and each.is_alive()}


def has_ray_checkpointing(shard: Any) -> bool:
    return getattr(shard, "_checkpointer", None) is not None


def plan_of(dataset: Any) -> Any:
    """Returns the last operator of a data set's plan."""
    return dataset._logical_plan.dag


def with_plan(dataset: Any, operator: Any) -> Any:
    """Returns a data set that ends in this operator, and shares the context of `dataset`."""
    return dataset._from_parent(dataset, type(dataset._logical_plan)(operator, dataset.context))


def set_plan(dataset: Any, operator: Any) -> None:
    """Changes the data set in place. All of its state is built anew, since Ray may keep its plan in several fields."""
    dataset.__setstate__(with_plan(dataset, operator).__getstate__())


def taking_whole_bundles(dataset: Any, rows: int, batch_size: int) -> Any:
    """Makes a data set's last step wait for blocks with so many `rows` in all, whatever its `batch_size` is."""
    changes = {"min_rows_per_bundled_input": rows, "batch_size": batch_size}
    return with_plan(dataset, dataclasses.replace(plan_of(dataset), **changes))


def taking_blocks_in_order(dataset: Any) -> Any:
    """Makes the actors of a data set's last step take blocks as they were sent. Ray's keyword for it is deprecated."""
    step = plan_of(dataset)
    settings = {"allow_out_of_order_execution": False, **step.ray_remote_args}
    return with_plan(dataset, dataclasses.replace(step, ray_remote_args=settings))


def own_copy(dataset: Any) -> Any:
    """Returns the same data set with a context of its own. All that are made from one source share theirs."""
    return with_plan(dataset.copy(dataset, _deep_copy=True), plan_of(dataset))


def dataset_of(shard: Any) -> Any:
    """Returns the data set behind a shard that is no split."""
    return getattr(shard, "_base_dataset", shard)


def reads_so_far(context: Any) -> int:
    return context._execution_idx


def set_reads(context: Any, reads: int) -> None:
    context._execution_idx = reads


def shuffle_of_files(operator: Any) -> Any:
    """Returns the `shuffle` that one of Ray's readers was given, if any."""
    of_source = getattr(getattr(operator, "datasource", None), "_shuffle", None)
    return of_source or getattr(operator, "shuffle_config_factory", lambda: None)()


def projection(operator: Any) -> Callable[[Any], Any]:
    """Returns what one of the column calls does to a table."""
    from ray.data._internal.planner.plan_expression.expression_evaluator import eval_projection

    return functools.partial(eval_projection, operator.exprs)


def survive_closed_progress_bars(shard: Any, timeout: float) -> None:
    """The first rank to reach the end of a split closes Ray's progress bars, without a lock.

    A rank that is counting its last block on them just then would get an `AttributeError` in place of the block.
    """
    where_it_runs(shard, lambda *_: _let_bars_close_while_in_use(), timeout)


@functools.cache
def _let_bars_close_while_in_use() -> None:
    from ray.data._internal.progress.tqdm_progress import TqdmSubProgressBar

    def forgiving(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(bar: Any, *arguments: Any, **keywords: Any) -> Any:
            try:
                return method(bar, *arguments, **keywords)
            except AttributeError:
                if bar._bar is not None:  # closing sets it to None
                    raise

        return call

    # These include the inherited `update` and `refresh`.
    for name, method in inspect.getmembers(TqdmSubProgressBar, inspect.isfunction):
        if not name.startswith("_"):
            setattr(TqdmSubProgressBar, name, forgiving(method))


def where_it_runs(shard: Any, function: Callable[[Any, Any], T], timeout: float) -> T:
    """Calls `function` with the data set and its executor. Those of a split live in an actor."""
    if not is_split(shard):
        return function(dataset_of(shard), None)
    import ray

    call = shard._coord_actor.__ray_call__.remote(lambda actor: function(actor._base_dataset, actor._current_executor))
    try:
        return ray.get(call, timeout=timeout)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, RaysplitError):
            raise error.cause from None
        raise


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


def tame_state_queries() -> None:
    """Runs in each of a job's processes. Ray Train asks the State API every second whether its controller lives.

    It would look for a cluster among the machine's processes, and so might find another. With no dashboard it warns.
    """
    import ray

    if ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE:
        os.environ.setdefault("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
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


def from_pandas(frame: Any) -> Any:
    from ray.data.block import BlockAccessor

    return BlockAccessor.for_block(frame).to_arrow()


def as_batch(table: Any, batch_format: str | None) -> Any:
    """Returns the table as `map_batches` gives it to a function."""
    from ray.data.block import BlockAccessor

    return BlockAccessor.for_block(table).to_batch_format(batch_format)


def filtered(table: Any, expression: Any) -> Any:
    from ray.data.block import BlockAccessor

    return BlockAccessor.for_block(table).filter(expression)


def as_python_objects(values: Any) -> Any:
    from ray.data.extensions import ArrowPythonObjectArray

    return ArrowPythonObjectArray.from_objects(values)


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
    return _train_context().controller_actor._actor_id.hex() if in_train_worker() else None


def storage_path() -> str:
    """Returns `RunConfig.storage_path`, as it was given. Ray's storage context has it without a URI's options."""
    return str(_train_context().train_run_context.run_config.storage_path)


def is_being_preempted() -> bool:
    """Ray's public call asks all workers, which takes milliseconds. This reads what Ray has told this one."""
    notices = getattr(_train_context(), "preemption_context", None)  # older releases give none
    return notices is not None and notices.preemption_info is not None


def seconds_until_restart() -> float:
    """Ray restarts the workers when a node that was announced has gone, or at its deadline."""
    context = _train_context()
    grace = getattr(context.train_run_context.run_config.failure_config, "preemption_grace_s", 0)
    deadline_ms = getattr(context.preemption_context.preemption_info, "deadline_ms", None)
    return grace + (max(0, deadline_ms / 1000 - time.time()) if deadline_ms else 0)


def relaxes_collectives() -> bool:
    failures = _train_context().train_run_context.run_config.failure_config
    return getattr(failures, "relax_collectives_on_preemption", False)
