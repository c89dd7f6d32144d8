"""A recipe as a stream's transform: from a table to rows, through the calls, and back to a table."""

import copy
from collections.abc import Callable, Container
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, convert, join, objects
from raysplit.errors import InputError
from raysplit.hf.data.recipe import Recipe
from raysplit.hf.data.tracing import Traced, Tracer, Work, items_of
from raysplit.hf.data.workers import LoaderWorkers
from raysplit.hf.trl.accounting import NO_CUT, Cut, sides_of
from raysplit.legacy.stream_state import waiting_for
from raysplit.plan.items import ITEM, UNTRACED
from raysplit.record.notes import EQUAL_SIDES, SAME_SIDES, Note
from raysplit.record.origins import Origin, as_table, origins_of
from raysplit.stream.interface import HELD_BY_ANOTHER, Made, Stats, Transform, as_untraced

_CALL, _NAMES = "__raysplit_call", "__raysplit_names"  # of a stored row: the call that it waits for, and its columns
_TOKENS = pa.large_list(pa.int64())
_KEY, _FLAGS = map(list(ITEM.fields or ()).index, ("key", "flags"))


class RecipeTransform(Transform):
    """Makes a recipe's calls. Rows wait in front of a batched call until they fill its batch."""

    takes_records = True

    def __init__(
        self,
        recipe: Recipe,
        keep: Container[str | None] | None,
        cut: Cut = NO_CUT,
        is_thorough: bool = False,
        make_workers: Callable[[Tracer], LoaderWorkers] | None = None,
    ) -> None:
        """Columns outside `keep` are left behind, so that they are not moved between ranks."""
        self._recipe = recipe
        self._keep = keep
        self._cut = cut
        self._is_thorough = is_thorough
        self._make_workers = make_workers
        self._workers: LoaderWorkers | None = None
        self.batch_rows = max((call.batch_size for call in recipe.calls), default=0)
        self.filters = recipe.filters
        self.is_row_wise = not any(call.keywords.get("batched") for call in recipe.calls)
        kinds = [index if call.keywords.get("batched") else -1 for index, call in enumerate(recipe.calls)]
        runs = (list(run) for _, run in groupby(range(len(kinds)), kinds.__getitem__))
        self._stages = [range(run[0], run[-1] + 1) for run in runs]
        self._begin(())

    def _begin(self, begun: Container[int]) -> None:
        self._tracer = Tracer(self._recipe, self._is_thorough)
        self._begun = begun
        self._waiting: dict[int, list[Traced]] = {i: [] for i, call in enumerate(self._recipe.calls) if call.batch_size}
        self._stored: dict[int, list[pa.Table]] = {index: [] for index in self._waiting}  # their first loose rows

    def close(self) -> None:
        if self._workers:
            self._workers.close()
        self._workers = None

    def start(self, held: pa.Table, of_pass: int, begun: Container[int]) -> Transform:
        if self._make_workers and not self._workers:
            self._workers = self._make_workers(self._tracer)
        started = copy.copy(self)
        started._begin(begun)
        items = np.zeros(len(held), ITEM)
        items["pass"] = of_pass
        for row, item in zip(convert.to_rows(held), as_untraced(items).tolist(), strict=True):
            index = waiting_for(row.pop(_CALL), [call.method for call in self._recipe.calls])
            if index not in started._waiting:
                raise InputError(HELD_BY_ANOTHER)
            started._waiting[index].append(Traced({name: row[name] for name in row.pop(_NAMES)}, Origin(), item))
        return started

    @property
    def holding(self) -> int:  # type: ignore[override]
        return sum(map(len, self._waiting.values()))

    def held(self) -> pa.Table:
        for index, rows in self._waiting.items():
            loose = [each for each in rows if each.item[_FLAGS] & UNTRACED]
            if new := loose[sum(table.num_rows for table in self._stored[index]) :]:
                made = {_CALL: pa.array([index] * len(new)), _NAMES: convert.to_array([list(each.row) for each in new])}
                for name, values in _columns(new).items():
                    with columns.naming(name, "It waits for a batched call, so a checkpoint has to hold it."):
                        made[name] = objects.from_values(values)
                self._stored[index].append(pa.table(made))
        return join.concat([table for tables in self._stored.values() for table in tables])

    def apply(self, rows: pa.Table, items: np.ndarray, stats: Stats, flush: bool) -> Made:
        decoded, good = Made(rows, items).sifted(self._recipe.decoder.rows) if len(rows) else ([], Made(rows, items))
        traced = list(map(Traced, decoded or (), origins_of(good.table), good.items.tolist()))
        spent: list[Traced] = []
        notes: list[Note] = []
        for stage in self._stages:
            jobs = self._jobs(stage, traced, stats, flush)
            traced = []
            for outcome, counts in self._workers.map(jobs) if self._workers else map(self._tracer, jobs):
                traced += outcome.made
                spent += outcome.spent
                notes += outcome.notes
                stats.add(counts)
        if traced and not traced[0].row.keys().isdisjoint(("chosen_ids", "completion_ids")):
            traced = [self._cut_pair(each, notes) for each in traced]
        table = _whole(traced) if traced and self._recipe.keeps_rows_whole else self._in_columns(traced)
        table = columns.with_origins_of(table, as_table([each.origin for each in traced]))
        return good.then(Made(table, items_of(traced), items_of(spent), notes))

    def _in_columns(self, rows: list[Traced]) -> pa.Table:
        found: dict[str, Any] = _columns(rows)
        kept = {name: values for name, values in found.items() if self._keep is None or name in self._keep}
        if self._recipe.find("tokenize_fn") and self._recipe.find("build_labels"):
            for name in kept.keys() & {"input_ids", "labels"}:
                kept[name] = pa.array(kept[name], _TOKENS)  # Arrow would look at every token to find the type
        return convert.to_table(kept or found, as_lists=True)

    def _cut_pair(self, pair: Traced, notes: list[Note]) -> Traced:
        """Counts what the collator will cut of a row, and notes a pair that has no difference left."""
        whole = sides_of(pair.row)
        kept = list(map(self._cut.kept, whole))
        if len(kept) == 2 and kept[0].ids == kept[1].ids:
            notes.append(
                pair.note((EQUAL_SIDES if whole[0].ids == whole[1].ids else SAME_SIDES, "Its sides are equal."))
            )
        return pair._replace(cut=max(len(a.ids) - len(b.ids) for a, b in zip(whole, kept, strict=True)))

    def _jobs(self, stage: range, rows: list[Traced], stats: Stats, flush: bool) -> list[Work]:
        index = stage.start
        call = self._recipe.calls[stage.start]
        if not (size := call.batch_size):
            parts = self._workers.count if self._workers and not call.keywords.get("batched") else 1
            size = -(-len(rows) // parts) or 1
            return [Work(stage, rows[start : start + size]) for start in range(0, len(rows), size)]
        # Among other neighbours such a row might not be followed, and its trained pieces would come again.
        alone = [Work(stage, [each], singly=True) for each in rows if each.item[_KEY] in self._begun]
        rows = self._waiting[index] + [each for each in rows if each.item[_KEY] not in self._begun]
        ready = len(rows) - len(rows) % size
        if flush and call.keywords.get("drop_last_batch"):
            stats.dropped += len(rows) - ready
        if flush:
            ready = len(rows)
        if ready:
            self._stored[index] = []
        self._waiting[index] = rows[ready:]
        return alone + [Work(stage, rows[start : start + size]) for start in range(0, ready, size)]


def _whole(rows: list[Traced]) -> pa.Table:
    values = [{name: value for name, value in each.row.items() if name != "prompt_ids"} for each in rows]
    ids = convert.to_table({"prompt_ids": [each.row["prompt_ids"] for each in rows]}, as_lists=True)
    return ids.append_column(columns.RECORD, objects.from_values(values))


def _columns(rows: list[Traced]) -> dict[str, list[Any]]:
    names = columns.names_of_all([each.row for each in rows])
    return {name: [each.row.get(name) for each in rows] for name in names}
