"""Making a recipe's calls on rows, and following each row through them."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from raysplit.arrow.convert import Row
from raysplit.errors import JobError
from raysplit.files.following import gives_the_same_apart
from raysplit.hf.data.recipe import Call, Recipe
from raysplit.hf.trl.accounting import Accountant, sides_of
from raysplit.plan.items import ITEM
from raysplit.record.notes import Note
from raysplit.record.origins import Origin
from raysplit.stream.interface import Stats, note_on, products_of

_LACKING_ROWS = 8  # if so many lack a column that a call reads, and no row has had it, the job lacks it


class Traced(NamedTuple):
    row: Row
    origin: Origin
    item: tuple[int, ...]
    cut: int = 0  # tokens
    given: Row | None = None  # as the user's own calls left it

    def note(self, why: Any) -> Note:
        return note_on(self.origin, self.item, why, lambda: self.given or self.row)


class Work(NamedTuple):
    """Some rows, and the calls to make on them: one that is batched, or any number that are not."""

    calls: range
    rows: list[Traced]
    singly: bool = False  # the batched call is to get them one by one


class Outcome(NamedTuple):
    made: list[Traced]
    spent: list[Traced]  # those that go no further
    notes: list[Note]


class Tracer:
    """It may run in another process, so all that it finds is in what it returns."""

    def __init__(self, recipe: Recipe, is_thorough: bool) -> None:
        self._calls = recipe.calls
        tokenizing = recipe.find("tokenize_fn")
        tokenizer = tokenizing and tokenizing.keywords["fn_kwargs"]["processing_class"]
        self._accountant = Accountant(tokenizer, recipe.silenced, recipe.accounted, is_thorough)
        self._has_passed: set[int] = set()  # the calls that have made a row

    def __call__(self, job: Work) -> tuple[Outcome, Stats]:
        (rows, spent, notes) = Outcome(job.rows, [], [])
        stats = Stats()
        for index in job.calls:
            call = _singly(self._calls[index]) if job.singly else self._calls[index]
            if call.reads_layout or call.trl_function:
                rows = [each if each.given else each._replace(given=each.row) for each in rows]
            rows, gone, noted = self._through(index, call, rows, stats) if rows else Outcome([], [], [])
            spent += [each._replace(row={}, given=None) for each in gone]
            notes += noted
            if call.trl_function == "tokenize_fn":
                for each in rows:
                    notes += map(each.note, self._accountant.left_out(each.given or {}, each.row))
        return Outcome(rows, spent, notes), stats

    def _through(self, index: int, call: Call, given: list[Traced], stats: Stats) -> Outcome:
        rows, parents, failures = call.trace([each.row for each in given])
        if rows:
            self._has_passed.add(index)
        elif len(failures) >= _LACKING_ROWS and index not in self._has_passed:
            call.check_columns([each.row for each in given], failures)
        for n, error in failures.items():
            if isinstance(error, JobError):
                raise JobError(str(given[n].note(failures[n]))) from failures[n]
        notes = [given[n].note(error) for n, error in failures.items()]
        good = [n for n in range(len(given)) if n not in failures]
        if call.method != "spread" and (parents is None or call.keywords.get("batched")):
            among_good = self._parents(call, [given[n] for n in good], rows)
            parents = among_good and [good[n] for n in among_good]
        if call.method in ("filter", "convert") and len(rows) < len(good):
            stats.dropped += len(good) - len(rows)
            stats.dropped_tokens += sum(_tokens(given[n].row) for n in good) - sum(map(_tokens, rows))
        if parents is None or len(rows) > len(given):
            origins = [Origin()] * len(rows) if parents is None else [given[n].origin for n in parents]
            return Outcome(
                list(map(Traced, rows, origins, products_of(items_of(given), len(rows)).tolist())), given, notes
            )
        made = []
        cuts = call.trl_function == "truncate"
        for row, before in zip(rows, map(given.__getitem__, parents), strict=True):
            cut = _tokens(before.row) - _tokens(row) if cuts else 0
            made.append(before._replace(row=row, cut=before.cut + cut))
        gone = sorted(set(range(len(given))).difference(parents))
        notes += [given[n].note(call.drops) for n in gone if n not in failures]
        return Outcome(made, [given[n] for n in gone], notes)

    def _parents(self, call: Call, given: list[Traced], rows: list[Row]) -> list[int] | None:
        """For each row that a batched call has made, the one that it came from. None if that cannot be told."""
        if call.method == "filter":  # it hands on the very values that it was given
            candidates = iter(enumerate(given))
            found = [next((n for n, each in candidates if _is_same(each.row, row)), -1) for row in rows]
            return None if -1 in found else found
        if not call.keywords.get("batched"):  # an asynchronous map keeps its rows' order
            return list(range(len(rows)))
        return list(range(len(rows))) if _is_one_to_one(call, given, rows) else None


def _is_one_to_one(call: Call, given: list[Traced], rows: list[Row]) -> bool:
    """A resume gives a map other batches, so a result that was put down to the wrong row would be lost."""
    if len(rows) != len(given):
        return False
    if len(rows) < 2:
        return True

    def as_made(tried: np.ndarray) -> list[Row]:
        return [rows[n] for n in tried]

    def again(tried: np.ndarray) -> list[Row]:
        return call.trace([given[n].row for n in tried]).rows

    return gives_the_same_apart([range(len(rows))], as_made, again)


def _singly(call: Call) -> Call:
    return replace(call, keywords={**call.keywords, "batch_size": 1})


def _is_same(given: Row, kept: Row) -> bool:
    return all(given.get(name) is value for name, value in kept.items())


def items_of(rows: list[Traced]) -> np.ndarray:
    items = np.array([each.item for each in rows], np.int64).reshape(-1).view(ITEM)
    items["cut"] = [each.cut for each in rows]
    return items


def _tokens(row: Row) -> int:
    is_tokenised = any(isinstance(row.get(name), list) for name in ("input_ids", "chosen_ids", "prompt_ids"))
    return max(len(side.ids) for side in sides_of(row)) if is_tokenised else 0
