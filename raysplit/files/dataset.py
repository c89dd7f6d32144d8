"""`read_files`: users' files as a Ray data set."""

import os
import secrets
from collections.abc import Iterator, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata

from raysplit.arrow.canonical import canonical
from raysplit.cluster import pipeline
from raysplit.cluster.pipeline import WINDOWS_AT_ONCE, NextRead
from raysplit.cluster.shard import REPEATABLE
from raysplit.cluster.steps import RayStep
from raysplit.errors import InputError
from raysplit.files import parcels, steps, values
from raysplit.files.delimited import Dialect
from raysplit.files.find import find_files
from raysplit.files.pieces import WINDOW, FileSet, Task
from raysplit.files.rows import UnreadableRowError

_CANNOT_PASS_OVER = (
    "max_bad_rows can pass over it only in a stream, and only if all of Ray Data's steps are row-wise, or none looks "
    "at the values."
)


def read_files(
    places: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    shuffle: bool = False,
    seed: int | None = None,
    split: str | None = "train",
    subset: str | None = None,
    separator: str | None = None,
    quoting: bool | None = None,
    header_line: int | None = None,
    column_names: Sequence[str] | None = None,
    shuffle_window: int = WINDOW,
) -> ray.data.Dataset:
    """Reads Parquet, JSON, CSV, TSV and text files, as the command line does. Call it on the driver.

    Values stay exactly as the files have them. Ray Data's row-wise steps may follow, and keep every promise.

    Args:
        places: Files, folders, globs or URIs; data sets on the Hugging Face Hub; folders from `save_to_disk`.
        shuffle: Shuffles across all files, anew in each epoch.
        seed: Makes the shuffle repeatable.
        split: What to read of a place with several splits, or None for all.
        subset: Of a data set on the Hub, or in a folder that is laid out like one.
        separator: Between the cells of CSV and TSV. By default it is worked out, as are the next two.
        quoting: False if double quotes are plain text.
        header_line: The line that names the columns, from 1.
        column_names: Those of files that have no header.
        shuffle_window: Bytes that are shuffled at once. Larger data is read in pieces, in a random order.
    """
    if seed is not None and (not isinstance(seed, Integral) or seed < 0):
        raise InputError(f"seed must be a whole number of at least 0, not {seed!r}.")
    if seed is not None and not shuffle:
        raise InputError("seed does nothing without shuffle=True. Add that, or leave seed out.")
    if not isinstance(shuffle_window, Integral) or shuffle_window < 1024:
        raise InputError(f"shuffle_window must be a number of bytes, at least 1024, not {shuffle_window!r}.")
    names = [os.fspath(each) for each in ([places] if isinstance(places, str | os.PathLike) else places)]
    is_seeded = not shuffle or seed is not None
    seed = seed if is_seeded else secrets.randbits(63)
    dialect = Dialect(separator, quoting, header_line, column_names=column_names)
    files = FileSet(find_files(names, split, subset), dialect, seed, shuffle_window)
    dialect.warn_if_unused(files.files)
    if not files.rows:
        raise InputError(f"The data set {', '.join(names)} is empty. It has no rows. Check the path.")
    return to_ray(files, is_seeded)


def to_ray(files: FileSet, is_seeded: bool = True, whole_rows: bool = False) -> ray.data.Dataset:
    """Returns the files as a Ray data set, in blocks of `files.block_rows` rows.

    Its rows have their own columns, until a stream asks for `whole_rows`, which is how `files.tables` gives them.
    """
    tasks = len(files.tasks(0))
    limit = {} if files.seed is None else {"compute": ray.data.TaskPoolStrategy(size=min(tasks, WINDOWS_AT_ONCE))}
    dataset = ray.data.read_datasource(_Files(files, is_seeded, whole_rows), override_num_blocks=tasks, **limit)
    dataset.context.target_max_block_size = 4 << 20  # Ray holds a task's output back until it has this much
    dataset.context.set_config(REPEATABLE, True)
    dataset.context.execution_options.preserve_order = True
    return dataset.repartition(target_num_rows_per_block=files.block_rows, strict=True)


class _Files(ray.data.Datasource):
    def __init__(self, files: FileSet, is_seeded: bool, whole_rows: bool) -> None:
        super().__init__()
        self._whole_rows = whole_rows
        self._files = files
        self._types: values.Types | None = None
        self._shuffled = files  # by the seed that a trainer has last asked for
        self.raysplit_facts = pipeline.SourceFacts(
            id=secrets.token_hex(8),
            rows=files.rows,
            is_counted=files.is_counted,
            is_shuffled=files.seed is not None,
            is_seeded=is_seeded,
            signature=files.signature,
            content=files.content,
            rows_at=files.rows_at,
            rows_in_a_parcel=self._rows_in_a_parcel,
            in_parcels=self._in_parcels,
        )

    def _rows_in_a_parcel(self, own: Sequence[RayStep], block_rows: int) -> int:
        first = next(filter(len, self._files.from_the_start()))
        return steps.rows_in_a_parcel(first, own, self._usual_types(), block_rows)

    def _in_parcels(self, blocks: Any, own: Sequence[RayStep], block_rows: int) -> Any:
        return steps.in_parcels(blocks, own, self._usual_types(), block_rows)

    def supports_predicate_pushdown(self) -> bool:
        return True  # Ray's own filter could not compare a column that has 2 beside 0.5

    def get_name(self) -> str:
        return "Files"

    def estimate_inmemory_data_size(self) -> None:
        return None  # with a size, Ray would cut the tasks' output to a number of blocks of its own choosing

    def get_read_tasks(self, parallelism: int, per_task_row_limit: Any = None, data_context: Any = None) -> list[Any]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        asked = pipeline.next_read(data_context, self.raysplit_facts.id) if data_context else NextRead()
        epoch, mark, seed, whole_rows = asked
        if seed is not None and self._shuffled.seed != seed:
            self._shuffled = self._files.shuffled(seed)
        tasks = (self._files if seed is None else self._shuffled).marked_tasks(epoch, mark)
        if not (whole_rows or self._whole_rows):
            types = self._usual_types()
            tasks = [partial(_in_columns, task, types, self.get_current_predicate()) for task in tasks]
        tasks += [partial(iter, ())] * (min(parallelism, WINDOWS_AT_ONCE) - len(tasks))  # or Ray would warn of its pool
        return [ray.data.ReadTask(_named(task), unknown, per_task_row_limit=per_task_row_limit) for task in tasks]

    def _usual_types(self) -> values.Types:
        """Returns the types that the first rows have. They are worked out only when steps will need them."""
        if self._types is None:
            first = canonical(next(filter(len, self._files.from_the_start())))
            self._types = values.types_of(first.filter(~parcels.find_bad_rows(first)))  # the read will name those
        return self._types


def _in_columns(task: Task, types: values.Types, predicate: Any) -> Iterator[pa.Table]:
    for table in filter(len, task()):
        try:
            rows = values.in_columns(table, types)
        except UnreadableRowError as error:
            raise InputError(f"{error} {_CANNOT_PASS_OVER}") from None
        yield rows if predicate is None else rows.take(values.rows_where(predicate, rows))


def _named(task: Any) -> Any:
    """Ray asks a read function for its name."""

    def read_files() -> Any:
        yield from task()

    return read_files
