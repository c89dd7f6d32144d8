"""Running Ray Data's row-wise steps on parcels, so that every row of the files can be followed through them."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raysplit.arrow import fingerprint, join
from raysplit.arrow.columns import AT, FILE_KEY
from raysplit.cluster import compat
from raysplit.cluster.steps import RayStep
from raysplit.files import following, parcels, values
from raysplit.files.parcels import Contents


def in_parcels(blocks: Any, steps: Sequence[RayStep]) -> Any:
    """Returns a Ray data set of parcels. Each step keeps its own tasks or actors, and their resources."""
    dataset = blocks.map_batches(parcels.sealed, batch_size=None, batch_format="pyarrow")
    for step in steps:
        runner = _actor_class(step) if step.is_a_class else _task_function(step)
        runner.__name__ = step.name
        dataset = dataset.map_batches(runner, batch_size=1, batch_format="pyarrow", **step.resources)
    return dataset


def _task_function(step: RayStep) -> Any:
    return lambda parcel: run(step, step.function, parcel)


def _actor_class(step: RayStep) -> Any:
    class Runner:
        def __init__(self) -> None:
            self._function = step.function(*step.constructor_args, **step.constructor_kwargs)

        def __call__(self, parcel: pa.Table) -> pa.Table:
            return run(step, self._function, parcel)

    return Runner


def run(step: RayStep, function: Any, parcel: pa.Table) -> pa.Table:
    """Returns the parcel after the step."""
    contents = parcels.contents_of(parcels.envelopes_in(parcel))
    if not len(contents.rows):
        return parcel

    def call(given: Any) -> Any:
        return function(given, *step.args, **step.kwargs)

    return parcels.packed(_BY_KIND[step.kind](step, call, contents))


Call = Callable[[Any], Any]


def _keeping(contents: Contents, indices: np.ndarray) -> Contents:
    return contents.with_rows(contents.rows.take(indices), indices)


def _filter(step: RayStep, call: Call, contents: Contents) -> Contents:
    return _keeping(contents, np.flatnonzero([bool(call(row)) for row in values.in_rows(contents.rows)]))


def _where(step: RayStep, call: Call, contents: Contents) -> Contents:
    return _keeping(contents, values.rows_where(step.function, values.in_columns(contents.rows)))


def _sample(step: RayStep, call: Call, contents: Contents) -> Contents:
    """Ray draws by task. This draws by what a row is and where it lies, so a seed gives one sample on any cluster."""
    fraction, seed = step.args
    envelopes, _, parents = contents
    nth = np.arange(len(parents)) - np.searchsorted(parents, parents)
    draws = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    for numbers in (envelopes[FILE_KEY].to_numpy()[parents], envelopes[AT].to_numpy()[parents], nth):
        draws = fingerprint.mix(draws + numbers.view(np.uint64))
    return _keeping(contents, np.flatnonzero((draws >> np.uint64(11)) / 2**53 < fraction))


def _project(step: RayStep, call: Call, contents: Contents) -> Contents:
    made = values.computed(step.function, values.in_columns(contents.rows))
    return contents.with_rows(values.table_of_batch(made), np.arange(len(made)))


def _map(step: RayStep, call: Call, contents: Contents) -> Contents:
    return _of_each_row(step, contents, [[call(row)] for row in values.in_rows(contents.rows)])


def _flat_map(step: RayStep, call: Call, contents: Contents) -> Contents:
    # A generator may yield one dict again and again, changed.
    made = [[_copied(each) for each in call(row)] for row in values.in_rows(contents.rows)]
    return _of_each_row(step, contents, made)


def _copied(row: Any) -> Any:
    return dict(row) if isinstance(row, Mapping) else row


def _of_each_row(step: RayStep, contents: Contents, made: list[list[Any]]) -> Contents:
    rows = [row for own in made for row in own]
    for row in rows:
        if not isinstance(row, Mapping):
            raise TypeError(f"{step.name} gave a {type(row).__name__} for a row. Return a dict.")
    return contents.with_rows(values.table_of_rows(rows), np.arange(len(made)).repeat([len(own) for own in made]))


def _map_batches(step: RayStep, call: Call, contents: Contents) -> Contents:
    def on_batch(batch: pa.Table) -> pa.Table:
        result = call(compat.as_batch(batch, step.batch_format))
        results: Iterable[Any] = result if inspect.isgenerator(result) else [result]
        return _joined([values.table_of_batch(each) for each in results])

    rows = values.in_columns(contents.rows)
    size = step.batch_size or len(rows)
    made = []
    made_of: list[np.ndarray] | None = []
    for start in range(0, len(rows), size):
        batch = rows.slice(start, size)
        made.append(on_batch(batch))
        if made_of is not None and contents.is_followed.all():
            indices = following.made_of(batch, made[-1], on_batch)
            made_of = None if indices is None else [*made_of, start + indices]
    return contents.with_rows(_joined(made), np.concatenate(made_of) if made_of else None)


def _joined(tables: list[pa.Table]) -> pa.Table:
    """Joining would turn the 2 of one table into the 2.0 of another."""
    tables = [table for table in tables if len(table)]
    if all(table.schema == tables[0].schema for table in tables):
        return join.concat(tables)
    return values.table_of_rows([row for table in tables for row in values.in_rows(table)])


_BY_KIND: dict[str, Callable[[RayStep, Call, Contents], Contents]] = {
    "filter": _filter,
    "where": _where,
    "sample": _sample,
    "project": _project,
    "map": _map,
    "flat_map": _flat_map,
    "map_batches": _map_batches,
}
