"""The `datasets` calls that were made on a stream, kept so that they can be made on each round of its rows."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import Any

import datasets
import pyarrow as pa
from datasets.iterable_dataset import ExamplesIterable

from raysplit.core import columns, convert, join, objects
from raysplit.core.convert import Row
from raysplit.core.errors import InputError
from raysplit.core.packing import Packing, Wrapping
from raysplit.core.stats import Stats
from raysplit.health.logs import logger
from raysplit.hf.features import Decoder
from raysplit.stream.transform import HELD_BY_ANOTHER, Transform

_CALL, _NAMES = "__raysplit_call", "__raysplit_names"  # of a stored row: the call that it waits for, and its columns


@dataclass(frozen=True)
class Call:
    method: str
    keywords: Mapping[str, Any]

    @property
    def trl_function(self) -> str | None:
        """The name of the function that is mapped, if it is one of TRL's."""
        function = self.keywords.get("function")
        module = getattr(function, "__module__", None) or ""
        return getattr(function, "__name__", None) if module.startswith("trl.") else None

    @property
    def batch_size(self) -> int:
        """How many rows the function must get at a time, or 0 if any number will do."""
        size = self.keywords.get("batch_size", 1000) if self.keywords.get("batched") else None
        return max(0, size or 0)

    def apply(self, rows: list[Row]) -> list[Row]:
        return list(getattr(iterable_of(rows), self.method)(**self.keywords))


@dataclass(frozen=True)
class Recipe:
    decoder: Decoder = Decoder()
    calls: tuple[Call, ...] = ()
    packing: Packing | None = None
    shuffle_buffer: int | None = None
    shuffle_seed: int | None = None

    def then(self, call: Call) -> "Recipe":
        if call.keywords.get("with_indices"):
            raise InputError("A stream's rows have no indices. Add an id column in Ray Data, and use that.")
        if call.trl_function in ("_pack_bfd", "_pack_wrapped"):
            settings = call.keywords["fn_kwargs"]
            kind = Wrapping if call.trl_function == "_pack_wrapped" else Packing
            overflow = settings.get("on_seq_length_overflow", "split")
            return replace(self, packing=kind(settings["seq_length"], overflow=overflow))
        if call.keywords.get("batched") and not call.batch_size:
            logger.warning(
                "%s() asks for the whole data set as one batch, and on a stream it gets up to 128 rows at a time. "
                "Give it a batch_size.",
                call.method,
            )
        if self.packing and call.method != "select_columns":
            raise InputError(f"{call.method}() cannot follow packing on a stream. Call it before the rows are packed.")
        return replace(self, calls=(*self.calls, call))

    def preview(self, head: pa.Table) -> Row:
        """What the calls make of one row. Filters are left out, so that there is always something to look at."""
        (row,) = self.decoder.rows(head)
        for call in self.calls:
            if call.method != "filter":
                whole = {name: value for name, value in call.keywords.items() if name != "drop_last_batch"}
                row = next(iter(replace(call, keywords=whole).apply([row])), row)
        return row


class RecipeTransform(Transform):
    """Makes a recipe's calls. Rows wait in front of a batched call until they fill its batch."""

    def __init__(self, recipe: Recipe, keep: Container[str | None] | None) -> None:
        """Columns outside `keep` are left behind, so that they are neither moved between ranks nor checkpointed."""
        self._recipe, self._keep = recipe, keep
        self._waiting: dict[int, list[Row]] = {i: [] for i, call in enumerate(recipe.calls) if call.batch_size}
        self._stored: dict[int, list[pa.Table]] = {index: [] for index in self._waiting}  # their first rows, as Arrow

    def start(self, held: pa.Table) -> Transform:
        started = RecipeTransform(self._recipe, self._keep)
        for row in convert.to_rows(held):
            if (index := row.pop(_CALL)) not in started._waiting:
                raise InputError(HELD_BY_ANOTHER)
            started._waiting[index].append({name: row[name] for name in row.pop(_NAMES)})
        return started

    @property
    def holding(self) -> int:  # type: ignore[override]
        return sum(map(len, self._waiting.values()))

    def apply(self, rows: pa.Table, stats: Stats) -> pa.Table:
        return self._run(self._recipe.decoder.rows(rows), stats, flush=False)

    def flush(self, stats: Stats) -> pa.Table:
        return self._run([], stats, flush=True)

    def held(self) -> pa.Table:
        for index, rows in self._waiting.items():
            if new := rows[sum(table.num_rows for table in self._stored[index]) :]:
                made = {_CALL: pa.array([index] * len(new)), _NAMES: convert.to_array([list(row) for row in new])}
                for name, values in _columns(new).items():
                    with columns.naming(name, "It waits for a batched call, so a checkpoint has to hold it."):
                        made[name] = objects.from_values(values)
                self._stored[index].append(pa.table(made))
        return join.concat([table for tables in self._stored.values() for table in tables])

    def _run(self, rows: list[Row], stats: Stats, flush: bool) -> pa.Table:
        for index, call in enumerate(self._recipe.calls):
            if call.batch_size:
                rows = self._full_batches(index, call, rows, stats, flush)
            if rows:
                rows = _counted(call, rows, stats)
        made = _columns(rows)
        kept = {name: values for name, values in made.items() if self._keep is None or name in self._keep}
        return convert.to_table(kept or made, as_lists=True)

    def _full_batches(self, index: int, call: Call, rows: list[Row], stats: Stats, flush: bool) -> list[Row]:
        rows = self._waiting[index] + rows
        ready = len(rows) - len(rows) % call.batch_size
        if flush and call.keywords.get("drop_last_batch"):
            stats.dropped += len(rows) - ready
        if ready := len(rows) if flush else ready:
            self._stored[index] = []
        self._waiting[index] = rows[ready:]
        return rows[:ready]


def _counted(call: Call, rows: list[Row], stats: Stats) -> list[Row]:
    before = _tokens(rows)
    made = call.apply(rows)
    if call.trl_function == "truncate":
        stats.truncated += before - _tokens(made)
    elif call.method == "filter":
        stats.dropped += len(rows) - len(made)
        stats.dropped_tokens += before - _tokens(made)
    return made


def _columns(rows: list[Row]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def iterable_of(rows: list[Row]) -> datasets.IterableDataset:
    return datasets.IterableDataset(examples_of(rows))


def examples_of(rows: list[Row]) -> ExamplesIterable:
    return ExamplesIterable(lambda: ((index, dict(row)) for index, row in enumerate(rows)), {})


def _tokens(rows: list[Row]) -> int:
    return sum(len(ids) for row in rows if isinstance(ids := row.get("input_ids"), list))
