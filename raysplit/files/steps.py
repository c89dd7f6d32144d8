"""Running Ray Data's row-wise steps on parcels, so that every row of the files can be followed through them."""

import contextlib
import inspect
import itertools
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raysplit.arrow import fingerprint
from raysplit.arrow.columns import AT, FILE_KEY
from raysplit.cluster import compat
from raysplit.cluster.steps import RayStep
from raysplit.files import following, parcels, values
from raysplit.files.parcels import Contents

_MOST_PARCEL_BYTES = 8 << 20
_TRIED_ROWS = 8  # to see how large the steps make them


class Task(NamedTuple):
    """A step, with what it must know of its neighbours."""

    step: RayStep
    usual: values.Types  # the columns that the files' rows are given even where they lack them
    gathers: bool = False  # Ray hands it several parcels at once, if it takes that to fill a batch
    feeds_one_that_gathers: bool = False


def tasks_of(steps: Sequence[RayStep], usual: values.Types, block_rows: int) -> list[Task]:
    gathers = []
    for number, step in enumerate(steps):
        has_whole_blocks = all(each.keeps_the_count for each in steps[:number])
        # Ray fuses neighbouring steps, and then hands the first of them enough rows for the largest batch.
        largest_batch = max(each.batch_size or 0 for each in steps[number:]) if step.batch_size else 0
        gathers.append(largest_batch > (block_rows if has_whole_blocks else 0))
    tasks = []
    for number, step in enumerate(steps):
        tasks.append(Task(step, usual, gathers[number], any(gathers[number + 1 :])))
        usual = usual if step.only_drops_rows else {}
    return tasks


def in_parcels(blocks: Any, steps: Sequence[RayStep], usual: values.Types, block_rows: int) -> Any:
    """Returns a Ray data set of parcels. Each step keeps its own tasks or actors, its resources and its batches."""
    tasks = tasks_of(steps, usual, block_rows)
    gathers = any(task.gathers for task in tasks)
    as_arrow = {"batch_format": "pyarrow"}
    dataset = blocks.map_batches(parcels.sealed, batch_size=None, fn_args=[gathers], **as_arrow)
    for number, task in enumerate(tasks):
        runner = _actor_class(task) if task.step.is_a_class else _task_function(task)
        runner.__name__ = task.step.name
        runner.__qualname__ = f"{task.step.name} {number}"  # one of Ray's backends keeps an instance for each
        dataset = dataset.map_batches(runner, batch_size=None, **as_arrow, **task.step.resources)
        if task.step.is_a_class and task.step.resources.get("max_concurrency", 1) == 1:
            dataset = compat.taking_blocks_in_order(dataset)  # else one that keeps state makes other rows at a resume
        if task.gathers:
            dataset = compat.taking_whole_bundles(dataset, task.step.batch_size or 1, sys.maxsize)
        if task.feeds_one_that_gathers and task.step.kind in ("filter", "where", "flat_map"):
            dataset = _kept_apart(dataset)
    if not gathers:
        return dataset
    dataset = dataset.map_batches(parcels.one_for_each_block, batch_size=None, fn_args=[block_rows], **as_arrow)
    return _kept_apart(dataset).repartition(target_num_rows_per_block=1, strict=True)


def _kept_apart(dataset: Any) -> Any:
    """Ray runs neighbouring steps in one task, but for a filter and a step that waits for a number of rows."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Use 'expr' instead of 'fn'")  # the user did not write this filter
        return dataset.filter(_is_any_row)


def _is_any_row(row: Any) -> bool:
    return True


def _run_on_block(task: Task, function: Any, block: pa.Table) -> Iterator[pa.Table]:
    for parcel in [block] if task.gathers else parcels.each_of(block):
        yield run(task, function, parcel)


def _task_function(task: Task) -> Any:
    return lambda block: _run_on_block(task, task.step.function, block)


def _actor_class(task: Task) -> Any:
    class Runner:
        def __init__(self) -> None:
            self._function = task.step.function(*task.step.constructor_args, **task.step.constructor_kwargs)

        def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
            yield from _run_on_block(task, self._function, block)

    return Runner


def rows_in_a_parcel(first: pa.Table, steps: Sequence[RayStep], usual: values.Types, block_rows: int) -> int:
    """Returns fewer than `block_rows` if the steps make large rows of the `first`, as when they load pictures."""
    steps = list(itertools.takewhile(lambda each: not (each.is_a_class or each.resources.get("num_gpus")), steps))
    parcel = parcels.sealed(first.slice(0, _TRIED_ROWS))
    largest = 0.0
    with contextlib.suppress(Exception):  # it may need what only its own workers have. If not, the read raises it
        for task in tasks_of(steps, usual, sys.maxsize):
            parcel = run(task._replace(feeds_one_that_gathers=False), task.step.function, parcel)
            contents = parcels.contents_of(parcels.envelopes_in(parcel))
            if not contents.is_followed.all():
                return block_rows  # other blocks would give it other batches
            largest = max(largest, contents.rows.nbytes / max(1, len(set(contents.parents.tolist()))))
    fitting = int(_MOST_PARCEL_BYTES / max(1, largest))
    return block_rows if fitting >= block_rows else 1 << max(0, fitting.bit_length() - 1)


def run(task: Task, function: Any, parcel: pa.Table) -> pa.Table:
    """Returns one parcel with all that the step makes of these."""
    step = task.step
    envelopes = parcels.envelopes_in(parcel)
    if not len(envelopes):
        return parcels.NONE

    def call(given: Any) -> Any:
        return function(given, *step.args, **step.kwargs)

    contents = parcels.contents_of(envelopes)
    if len(contents.rows):
        contents = _BY_KIND[step.kind](task, call, contents)
    return parcels.packed(contents, task.feeds_one_that_gathers)


Call = Callable[[Any], Any]


def _keeping(contents: Contents, indices: np.ndarray) -> Contents:
    return contents.with_rows(contents.rows.take(indices), indices)


def _filter(task: Task, call: Call, contents: Contents) -> Contents:
    return _keeping(contents, np.flatnonzero([bool(call(row)) for row in values.in_rows(contents.rows, task.usual)]))


def _where(task: Task, call: Call, contents: Contents) -> Contents:
    return _keeping(contents, values.rows_where(task.step.function, values.in_columns(contents.rows, task.usual)))


def _sample(task: Task, call: Call, contents: Contents) -> Contents:
    """Ray draws by task. This draws by what a row is and where it lies, so a seed gives one sample on any cluster."""
    fraction, seed = task.step.args
    envelopes, _, parents = contents
    nth = np.arange(len(parents)) - np.searchsorted(parents, parents)
    draws = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    for numbers in (envelopes[FILE_KEY].to_numpy()[parents], envelopes[AT].to_numpy()[parents], nth):
        draws = fingerprint.mix(draws + numbers.view(np.uint64))
    return _keeping(contents, np.flatnonzero((draws >> np.uint64(11)) / 2**53 < fraction))


def _project(task: Task, call: Call, contents: Contents) -> Contents:
    made = values.computed(task.step.function, values.in_columns(contents.rows, task.usual))
    return contents.with_rows(values.table_of_batch(made), np.arange(len(made)))


def _map(task: Task, call: Call, contents: Contents) -> Contents:
    return _of_each_row(task.step, contents, [[call(row)] for row in values.in_rows(contents.rows, task.usual)])


def _flat_map(task: Task, call: Call, contents: Contents) -> Contents:
    # A generator may yield one dict again and again, changed.
    made = [[_copied(each) for each in call(row)] for row in values.in_rows(contents.rows, task.usual)]
    return _of_each_row(task.step, contents, made)


def _copied(row: Any) -> Any:
    return dict(row) if isinstance(row, Mapping) else row


def _of_each_row(step: RayStep, contents: Contents, made: list[list[Any]]) -> Contents:
    rows = [row for own in made for row in own]
    for row in rows:
        if not isinstance(row, Mapping):
            raise TypeError(f"{step.name} gave a {type(row).__name__} for a row. Return a dict.")
    return contents.with_rows(values.table_of_rows(rows), np.arange(len(made)).repeat([len(own) for own in made]))


def _map_batches(task: Task, call: Call, contents: Contents) -> Contents:
    step = task.step
    on_batch = partial(_on_batch, call, step.batch_format)
    rows = values.in_columns(contents.rows, task.usual)
    size = step.batch_size or len(rows)
    batches = (rows.slice(start, size) for start in range(0, len(rows), size))
    calls = [following.Called(batch, on_batch(batch)) for batch in batches]
    made = values.joined([each.made for each in calls])
    if contents.is_followed.all():
        made_of = None if step.is_a_class else following.rows_behind(calls, on_batch, following.gives_the_same_apart)
        if made_of is not None:
            return contents.with_rows(made, made_of)
        if step.is_a_class and (found := following.suggestion_of(calls)):
            # A resume gives a class the same batches again. So its results may keep their keys, if not their places.
            followed = contents.with_rows(made, found.rows)
            return followed.without_places() if found.in_doubt else followed
    return contents.with_rows_of_all(made, may_span_blocks=task.gathers)


def _on_batch(call: Call, batch_format: str | None, batch: pa.Table) -> pa.Table:
    given = compat.as_batch(batch, batch_format)
    if isinstance(given, dict):  # the function may write to them
        given = {name: np.require(column, requirements="W") for name, column in given.items()}
    result = call(given)
    results: Iterable[Any] = result if inspect.isgenerator(result) else [result]
    return values.joined([values.table_of_batch(each) for each in results])


_BY_KIND: dict[str, Callable[[Task, Call, Contents], Contents]] = {
    "filter": _filter,
    "where": _where,
    "sample": _sample,
    "project": _project,
    "map": _map,
    "flat_map": _flat_map,
    "map_batches": _map_batches,
}
