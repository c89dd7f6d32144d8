"""The `datasets` calls that were made on a stream, kept so that they can be made on each round of its rows."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import datasets
import pyarrow as pa
from datasets.iterable_dataset import ExamplesIterable

from raysplit.core import columns
from raysplit.core.errors import InputError
from raysplit.core.packing import Packing, Wrapping
from raysplit.core.stats import Stats

Row = dict[str, Any]


@dataclass(frozen=True)
class Call:
    method: str
    arguments: tuple[Any, ...] = ()
    keywords: Mapping[str, Any] = field(default_factory=dict)

    @property
    def trl_function(self) -> str | None:
        """The name of the function that is mapped, if it is one of TRL's."""
        function = self.arguments[0] if self.arguments else None
        module = getattr(function, "__module__", None) or ""
        return getattr(function, "__name__", None) if module.startswith("trl.") else None

    def apply(self, rows: list[Row]) -> list[Row]:
        return list(getattr(iterable_of(rows), self.method)(*self.arguments, **self.keywords))


@dataclass(frozen=True)
class Recipe:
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
        if self.packing and call.method != "select_columns":
            raise InputError(f"{call.method}() cannot follow packing on a stream. Call it before the rows are packed.")
        return replace(self, calls=(*self.calls, call))

    def preview(self, row: Row) -> Row:
        """What the calls make of one row. Filters are left out, so that there is always something to look at."""
        for call in self.calls:
            if call.method != "filter":
                row = next(iter(call.apply([row])), row)
        return row

    def transform(self, table: pa.Table, stats: Stats, keep: Container[str | None] | None = None) -> pa.Table:
        """Columns outside `keep` are left behind, so that they are neither moved between ranks nor checkpointed."""
        rows = table.to_pylist()
        for call in self.calls:
            counted = _tokens(rows) if call.trl_function == "truncate" else len(rows)
            rows = call.apply(rows)
            if call.trl_function == "truncate":
                stats.truncated += counted - _tokens(rows)
            elif call.method == "filter":
                stats.dropped += counted - len(rows)
        names = list(dict.fromkeys(name for row in rows for name in row))
        names = [name for name in names if keep is None or name in keep] or names
        return columns.to_table({name: [row.get(name) for row in rows] for name in names})


def iterable_of(rows: list[Row]) -> datasets.IterableDataset:
    return datasets.IterableDataset(examples_of(rows))


def examples_of(rows: list[Row]) -> ExamplesIterable:
    return ExamplesIterable(lambda: ((index, dict(row)) for index, row in enumerate(rows)), {})


def _tokens(rows: list[Row]) -> int:
    return sum(len(row["input_ids"]) for row in rows)
