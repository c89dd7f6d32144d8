"""Making a recipe's calls on a stream's rows."""

from collections.abc import Container
from typing import Any

import pyarrow as pa

from raysplit.core import columns, convert, join, objects
from raysplit.core.errors import InputError
from raysplit.core.stats import Stats
from raysplit.hf.recipe import Call, Placed, Recipe
from raysplit.stream.transform import HELD_BY_ANOTHER, Transform

_CALL, _NAMES = "__raysplit_call", "__raysplit_names"  # of a stored row: the call that it waits for, and its columns


class RecipeTransform(Transform):
    """Makes a recipe's calls. Rows wait in front of a batched call until they fill its batch."""

    takes_records = True

    def __init__(self, recipe: Recipe, keep: Container[str | None] | None) -> None:
        """Columns outside `keep` are left behind, so that they are neither moved between ranks nor checkpointed."""
        self._recipe, self._keep = recipe, keep
        self._waiting: dict[int, list[Placed]] = {i: [] for i, call in enumerate(recipe.calls) if call.batch_size}
        self._stored: dict[int, list[pa.Table]] = {index: [] for index in self._waiting}  # their first rows, as Arrow

    def start(self, held: pa.Table) -> Transform:
        started = RecipeTransform(self._recipe, self._keep)
        for row in convert.to_rows(held):
            if (index := row.pop(_CALL)) not in started._waiting:
                raise InputError(HELD_BY_ANOTHER)
            started._waiting[index].append(({name: row[name] for name in row.pop(_NAMES)}, None))
        return started

    @property
    def holding(self) -> int:  # type: ignore[override]
        return sum(map(len, self._waiting.values()))

    def apply(self, rows: pa.Table, stats: Stats) -> pa.Table:
        return self._run(self._recipe.rows(rows), stats, flush=False)

    def version_1_rows(self, rows: pa.Table) -> pa.Table | None:
        return self._recipe.version_1_rows(rows) if self._recipe.version_1_rows else None

    def flush(self, stats: Stats) -> pa.Table:
        return self._run([], stats, flush=True)

    def held(self) -> pa.Table:
        for index, rows in self._waiting.items():
            if new := rows[sum(table.num_rows for table in self._stored[index]) :]:
                made = {_CALL: pa.array([index] * len(new)), _NAMES: convert.to_array([list(row) for row, _ in new])}
                for name, values in _columns(new).items():
                    with columns.naming(name, "It waits for a batched call, so a checkpoint has to hold it."):
                        made[name] = objects.from_values(values)
                self._stored[index].append(pa.table(made))
        return join.concat([table for tables in self._stored.values() for table in tables])

    def _run(self, rows: list[Placed], stats: Stats, flush: bool) -> pa.Table:
        for index, call in enumerate(self._recipe.calls):
            if call.batch_size:
                rows = self._full_batches(index, call, rows, stats, flush)
            if rows:
                rows = _counted(call, rows, stats)
        made = _columns(rows)
        kept = {name: values for name, values in made.items() if self._keep is None or name in self._keep}
        return convert.to_table(kept or made, as_lists=True)

    def _full_batches(self, index: int, call: Call, rows: list[Placed], stats: Stats, flush: bool) -> list[Placed]:
        rows = self._waiting[index] + rows
        ready = len(rows) - len(rows) % call.batch_size
        if flush and call.keywords.get("drop_last_batch"):
            stats.dropped += len(rows) - ready
        if ready := len(rows) if flush else ready:
            self._stored[index] = []
        self._waiting[index] = rows[ready:]
        return rows[:ready]


def _counted(call: Call, rows: list[Placed], stats: Stats) -> list[Placed]:
    before = _tokens(rows)
    made = call.apply(rows)
    if call.trl_function == "truncate":
        stats.truncated += before - _tokens(made)
    elif call.method in ("filter", "convert") and len(made) < len(rows):
        stats.dropped += len(rows) - len(made)
        stats.dropped_tokens += before - _tokens(made)
    return made


def _columns(rows: list[Placed]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for row, _ in rows for name in row)
    return {name: [row.get(name) for row, _ in rows] for name in names}


def _tokens(rows: list[Placed]) -> int:
    return sum(len(ids) for row, _ in rows if isinstance(ids := row.get("input_ids"), list))
