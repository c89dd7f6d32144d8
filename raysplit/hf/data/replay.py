"""Making a recipe's calls on a stream's rows, and following each row through them."""

from collections import Counter
from collections.abc import Container
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raysplit.arrow import columns, convert, join, objects
from raysplit.arrow.convert import Row
from raysplit.errors import InputError, JobError
from raysplit.hf.data.recipe import Call, Recipe
from raysplit.hf.trl.accounting import NO_CUT, Accountant, Cut, sides_of
from raysplit.plan.items import ITEM, LOOSE
from raysplit.record.notes import SAME_SIDES, Note
from raysplit.record.origins import Origin, as_table, origins_of
from raysplit.stream.stats import Stats
from raysplit.stream.transform import HELD_BY_ANOTHER, Made, Transform, loosened, note_on, products_of

_CALL, _NAMES = "__raysplit_call", "__raysplit_names"  # of a stored row: the call that it waits for, and its columns
_KEY, _FLAGS = map(list(ITEM.fields or ()).index, ("key", "flags"))
_TRIAL_ROWS = 1000  # in each pass, on which a batched map has to show that it works row by row
_LACKING_ROWS = 8  # if so many lack a column that a call reads, and no row has had it, the job lacks it


class _Traced(NamedTuple):
    row: Row
    origin: Origin
    item: tuple[int, ...]
    cut: int = 0  # tokens
    given: Row | None = None  # as the user's own calls left it

    def note(self, why: Any) -> Note:
        return note_on(self.origin, self.item, why, lambda: self.given or self.row)


class _Outcome(NamedTuple):
    """What became of the rows that one call was given."""

    made: list[_Traced]
    spent: list[_Traced]  # those that go no further
    notes: list[Note]


class RecipeTransform(Transform):
    """Makes a recipe's calls. Rows wait in front of a batched call until they fill its batch."""

    takes_records = True

    def __init__(
        self,
        recipe: Recipe,
        keep: Container[str | None] | None,
        cut: Cut = NO_CUT,
        begun: Container[int] = (),
        is_thorough: bool = False,
    ) -> None:
        """Columns outside `keep` are left behind, so that they are not moved between ranks."""
        self._recipe, self._keep, self._cut = recipe, keep, cut
        tokenizing = recipe.find("tokenize_fn")
        tokenizer = tokenizing and tokenizing.keywords["fn_kwargs"]["processing_class"]
        self._accountant = Accountant(tokenizer, recipe.silenced, recipe.accounted, is_thorough)
        self.batch_rows = max((call.batch_size for call in recipe.calls), default=0)
        self.is_row_wise = not any(call.keywords.get("batched") for call in recipe.calls)
        self._waiting: dict[int, list[_Traced]] = {i: [] for i, call in enumerate(recipe.calls) if call.batch_size}
        self._stored: dict[int, list[pa.Table]] = {index: [] for index in self._waiting}  # their first loose rows
        self._tried: Counter[int] = Counter()
        self._suspect: set[int] = set()  # the calls that have once shown that they do not
        self._has_passed: set[int] = set()  # the calls that have made a row
        self._begun = begun

    def start(self, held: pa.Table, of_pass: int, begun: Container[int]) -> Transform:
        started, items = RecipeTransform(self._recipe, self._keep, self._cut, begun), np.zeros(len(held), ITEM)
        items["pass"] = of_pass
        for row, item in zip(convert.to_rows(held), loosened(items).tolist(), strict=True):
            if (index := row.pop(_CALL)) not in started._waiting:
                raise InputError(HELD_BY_ANOTHER)
            started._waiting[index].append(_Traced({name: row[name] for name in row.pop(_NAMES)}, Origin(), item))
        return started

    @property
    def holding(self) -> int:  # type: ignore[override]
        return sum(map(len, self._waiting.values()))

    def version_1_rows(self, rows: pa.Table) -> pa.Table | None:
        return self._recipe.version_1_rows(rows) if self._recipe.version_1_rows else None

    def held(self) -> pa.Table:
        for index, rows in self._waiting.items():
            loose = [each for each in rows if each.item[_FLAGS] & LOOSE]
            if new := loose[sum(table.num_rows for table in self._stored[index]) :]:
                made = {_CALL: pa.array([index] * len(new)), _NAMES: convert.to_array([list(each.row) for each in new])}
                for name, values in _columns(new).items():
                    with columns.naming(name, "It waits for a batched call, so a checkpoint has to hold it."):
                        made[name] = objects.from_values(values)
                self._stored[index].append(pa.table(made))
        return join.concat([table for tables in self._stored.values() for table in tables])

    def apply(self, rows: pa.Table, items: np.ndarray, stats: Stats, flush: bool) -> Made:
        decoded, good = Made(rows, items).sifted(self._recipe.decoder.rows) if len(rows) else ([], Made(rows, items))
        traced = list(map(_Traced, decoded or (), origins_of(good.table), good.items.tolist()))
        spent: list[_Traced] = []
        notes: list[Note] = []
        for index, call in enumerate(self._recipe.calls):
            if call.reads_layout or call.trl_function:
                traced = [each if each.given else each._replace(given=each.row) for each in traced]
            batches, traced = self._batches(index, call, traced, stats, flush), []
            for own_call, batch in batches:
                outcome = self._through(index, own_call, batch, stats)
                traced, spent, notes = traced + outcome.made, spent + outcome.spent, notes + outcome.notes
            for each in traced if call.trl_function == "tokenize_fn" else ():
                notes += map(each.note, self._accountant.left_out(each.given or {}, each.row))
        if traced and not traced[0].row.keys().isdisjoint(("chosen_ids", "completion_ids")):
            traced = [self._cut_pair(each, notes) for each in traced]
        found = _columns(traced)
        kept = {name: values for name, values in found.items() if self._keep is None or name in self._keep}
        table = (
            _whole(traced)
            if traced and self._recipe.keeps_rows_whole
            else convert.to_table(kept or found, as_lists=True)
        )
        table = columns.with_origins_of(table, as_table([each.origin for each in traced]))
        return good.then(Made(table, _items(traced), _items(spent), notes))

    def _cut_pair(self, pair: _Traced, notes: list[Note]) -> _Traced:
        """Counts what the collator will cut of a row, and notes a pair that has no difference left."""
        whole = sides_of(pair.row)
        kept = list(map(self._cut.kept, whole))
        notes += [pair.note((SAME_SIDES, "Its sides are equal."))] * (len(kept) == 2 and kept[0].ids == kept[1].ids)
        return pair._replace(cut=max(len(a.ids) - len(b.ids) for a, b in zip(whole, kept, strict=True)))

    def _batches(
        self, index: int, call: Call, rows: list[_Traced], stats: Stats, flush: bool
    ) -> list[tuple[Call, list[_Traced]]]:
        if not (size := call.batch_size):
            return [(call, rows)] if rows else []
        # Among other neighbours such a row might not be followed, and its trained pieces would come again.
        alone = [(_singly(call), [each]) for each in rows if each.item[_KEY] in self._begun]
        rows = self._waiting[index] + [each for each in rows if each.item[_KEY] not in self._begun]
        ready = len(rows) - len(rows) % size
        if flush and call.keywords.get("drop_last_batch"):
            stats.dropped += len(rows) - ready
        if ready := len(rows) if flush else ready:
            self._stored[index] = []
        self._waiting[index] = rows[ready:]
        return alone + [(call, rows[start : start + size]) for start in range(0, ready, size)]

    def _through(self, index: int, call: Call, given: list[_Traced], stats: Stats) -> _Outcome:
        rows, parents, failures = call.trace([each.row for each in given])
        if rows:
            self._has_passed.add(index)
        elif len(failures) >= _LACKING_ROWS and index not in self._has_passed:
            call.check_columns([each.row for each in given], failures)
        for n in (n for n, error in failures.items() if isinstance(error, JobError)):
            raise JobError(str(given[n].note(failures[n]))) from failures[n]
        notes = [given[n].note(error) for n, error in failures.items()]
        good = [n for n in range(len(given)) if n not in failures]
        if call.method != "spread" and (parents is None or call.keywords.get("batched")):
            among_good = self._parents(index, call, [given[n] for n in good], rows)
            parents = among_good and [good[n] for n in among_good]
        if call.method in ("filter", "convert") and len(rows) < len(good):
            stats.dropped += len(good) - len(rows)
            stats.dropped_tokens += sum(_tokens(given[n].row) for n in good) - sum(map(_tokens, rows))
        if parents is None or len(rows) > len(given):
            origins = [Origin()] * len(rows) if parents is None else [given[n].origin for n in parents]
            return _Outcome(
                list(map(_Traced, rows, origins, products_of(_items(given), len(rows)).tolist())), given, notes
            )
        made, cuts = [], call.trl_function == "truncate"
        for row, before in zip(rows, map(given.__getitem__, parents), strict=True):
            made.append(before._replace(row=row, cut=before.cut + cuts * (_tokens(before.row) - _tokens(row))))
        gone = sorted(set(range(len(given))).difference(parents))
        notes += [given[n].note(call.drops) for n in gone if n not in failures]
        return _Outcome(made, [given[n] for n in gone], notes)

    def _parents(self, index: int, call: Call, given: list[_Traced], rows: list[Row]) -> list[int] | None:
        """For each row that a batched call has made, the one that it came from. None if that cannot be told."""
        if call.method == "filter":  # it hands on the very values that it was given
            candidates = iter(enumerate(given))
            found = [next((n for n, each in candidates if _is_same(each.row, row)), -1) for row in rows]
            return None if -1 in found else found
        if not call.keywords.get("batched"):  # an asynchronous map keeps its rows' order
            return list(range(len(rows)))
        is_on_trial = self._tried[index] < _TRIAL_ROWS or index in self._suspect
        self._tried[index] += len(given)
        # One row is tried first, so that a map which always fails costs little.
        tried = (_works_alone(call, given[part], rows[part]) for part in (slice(1), slice(1, None)))
        if len(rows) == len(given) and (not is_on_trial or len(rows) == 1 or all(tried)):
            return list(range(len(rows)))
        self._suspect.add(index)
        return None


def _works_alone(call: Call, given: list[_Traced], products: list[Row]) -> bool:
    """Whether a batched map makes the same of each row by itself. One that sorts or pads its batch does not."""
    try:
        rows, parents, _ = _singly(call).trace([each.row for each in given])
        return parents == list(range(len(given))) and objects.from_values(rows).equals(objects.from_values(products))
    except Exception:
        return False


def _singly(call: Call) -> Call:
    return replace(call, keywords={**call.keywords, "batch_size": 1})


def _is_same(given: Row, kept: Row) -> bool:
    return all(given.get(name) is value for name, value in kept.items())


def _items(rows: list[_Traced]) -> np.ndarray:
    items = np.array([each.item for each in rows], np.int64).reshape(-1).view(ITEM)
    items["cut"] = [each.cut for each in rows]
    return items


def _whole(rows: list[_Traced]) -> pa.Table:
    values = [{name: value for name, value in each.row.items() if name != "prompt_ids"} for each in rows]
    ids = convert.to_table({"prompt_ids": [each.row["prompt_ids"] for each in rows]}, as_lists=True)
    return ids.append_column(columns.RECORD, objects.from_values(values))


def _columns(rows: list[_Traced]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for each in rows for name in each.row)
    return {name: [each.row.get(name) for each in rows] for name in names}


def _tokens(row: Row) -> int:
    is_tokenised = any(isinstance(row.get(name), list) for name in ("input_ids", "chosen_ids", "prompt_ids"))
    return max(len(side.ids) for side in sides_of(row)) if is_tokenised else 0
