"""The `datasets` calls that were made on a stream, kept so that they can be made on each round of its rows."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import datasets
import pyarrow as pa
from datasets.iterable_dataset import ExamplesIterable

from raysplit.arrow import columns, convert
from raysplit.arrow.convert import Row
from raysplit.cluster.digest import digest_of_value
from raysplit.errors import InputError, JobError, RaysplitError, missing_column
from raysplit.files.features import Decoder
from raysplit.hf.trl import accounting, guards, marks, pairs
from raysplit.hf.trl.chats import plain_chats
from raysplit.hf.trl.left_out import Choice
from raysplit.plan.pack import Packing, Wrapping
from raysplit.record.notes import BAD, DROPPED, NO_LOSS, TOO_LONG, Note, is_of_the_job, reason_and_trace, sift
from raysplit.record.origins import glimpse, origins_of
from raysplit.turns import users_code

_GUARDS: dict[str | None, Any] = {
    "tokenize_fn": guards.Tokenizing,
    "build_labels": guards.Labelling,
    "extract_prompt": pairs.Extracting,
}
# These go by the first row, or by neighbours that may be moved apart. `guards` and `pairs` do their work.
_DONE_OTHERWISE = ("add_eos", "_unpair_row", "add_kl_completion_ids")
_NO_LOSS = NO_LOSS, "No token has loss, once it is cut to max_length."
_PLAIN_KEYWORDS = {"function", "fn_kwargs", "remove_columns"}
_READ_CHATS = ("extract_prompt", "tokenize_fn")  # the first of TRL's functions that need chats in their plain form


class Trace(NamedTuple):
    """What a call has made of some rows."""

    rows: list[Row]
    parents: list[int] | None  # for each, the index of the row that it was made of. A batched call does not show that
    failures: dict[int, Exception]  # by index


@dataclass(frozen=True)
class Call:
    method: str  # of `datasets.IterableDataset`; or "convert", whose function gives a whole new row, or None for none;
    # or "spread", whose function takes all the rows of a batch, and gives rows and their parents' indices
    keywords: Mapping[str, Any]
    trl_function: str | None = None  # the name of the function that is mapped, if it is one of TRL's
    instead: Row | None = None  # what a peek sees if "convert" makes nothing of the first row
    drops: tuple[str, str] = (DROPPED, "A filter or a map took it out.")  # the note on a row that it makes nothing of
    reads_layout: bool = False  # it is raysplit's own, and takes the row as the user has it

    @staticmethod
    def of(method: str, **keywords: Any) -> "Call":
        function = keywords.get("function")
        if not (module := getattr(function, "__module__", None) or "").startswith("trl."):
            return Call(method, keywords)
        name = getattr(function, "__name__", None)
        drops = _NO_LOSS if "sft" in module else (TOO_LONG, "It does not fit max_length.")
        guarded = {"function": _GUARDS[name](function)} if name in _GUARDS else {}
        call = Call(method, keywords | guarded, name)
        return replace(call, drops=drops) if method == "filter" else call

    @property
    def is_the_users(self) -> bool:
        module = getattr(self.keywords.get("function"), "__module__", None) or ""
        return not (self.method in ("convert", "spread") or self.trl_function or module.startswith("raysplit."))

    @property
    def is_a_users_map(self) -> bool:
        return self.method == "map" and self.is_the_users

    @property
    def batch_size(self) -> int:
        """How many rows the function must get at a time, or 0 if any number will do."""
        size = self.keywords.get("batch_size", 1000) if self.keywords.get("batched") else None
        return max(0, size or 0)

    def trace(self, rows: Sequence[Row]) -> Trace:
        """It goes on past the rows that fail. An error that says nothing of a row is raised."""
        if self.method == "spread":
            spread, parents = self.keywords["function"](rows)
            return Trace(spread, parents, {})
        is_batched = self.keywords.get("batched") and self.batch_size != 1
        if is_batched or inspect.iscoroutinefunction(self.keywords.get("function")):
            made, failures = sift(len(rows), lambda own: list(self._made(rows[index] for index in own)))
            trace = Trace(made or [], None, failures)
        else:
            trace = self._one_by_one(rows)
        return trace._replace(failures={n: self._explained(error, rows[n]) for n, error in trace.failures.items()})

    def _one_by_one(self, rows: Sequence[Row]) -> Trace:
        """Such a call is always working on the last row that it was given."""
        latest = -1
        made = []
        parents = []
        failures = {}

        def untried() -> Iterator[Row]:
            nonlocal latest
            while latest + 1 < len(rows):
                yield rows[(latest := latest + 1)]

        while latest + 1 < len(rows):
            first = latest + 1
            try:
                for row in self._made(untried()):
                    made.append(row)
                    parents.append(latest)
            except Exception as error:
                if latest < first or (is_of_the_job(error) and not isinstance(error, JobError)):
                    raise
                failures[latest] = error
        return Trace(made, parents, failures)

    def _made(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Gives up its turn after each row, so that a collator never waits for long."""
        made = self._lazily(rows)
        while True:
            with users_code:
                row = next(made, None)
            if row is None:
                return
            yield row

    def _lazily(self, rows: Iterator[Row]) -> Iterator[Row]:
        if self.method == "convert":
            return (made for row in rows if (made := self.keywords["function"](dict(row))) is not None)
        if self.trl_function and self.keywords.keys() <= _PLAIN_KEYWORDS:
            return self._plainly(rows)
        given = ExamplesIterable(lambda: enumerate(map(dict, rows)), {})
        return iter(getattr(datasets.IterableDataset(given), self.method)(**self.keywords))

    def _plainly(self, rows: Iterator[Row]) -> Iterator[Row]:
        """TRL's maps and filters use next to nothing of `datasets`, whose machinery would cost more than some do."""
        function = partial(self.keywords["function"], **self.keywords.get("fn_kwargs") or {})
        removed = self.keywords.get("remove_columns") or ()
        for row in map(dict, rows):
            made = function(row)
            if self.method == "map":
                for name in [removed] if isinstance(removed, str) else removed:
                    row.pop(name, None)
                yield row | made
            elif made:
                yield row

    def _explained(self, error: Exception, row: Row) -> Exception:
        """A fault in the user's own function keeps its traceback. One in a row needs no more than its reason."""
        if self.trl_function in (None, "_func") or isinstance(error, RaysplitError):
            return error
        explained = InputError(
            f"TRL or the chat template cannot use this row: {type(error).__name__}: {error}. "
            "Correct the row, or use a template that can render it."
        )
        if name := _lacking(error, row):
            fix = "Rename one, or name it in the trainer's settings, such as dataset_text_field."
            explained = missing_column(name, row, fix)
        explained.__cause__ = error
        return explained

    def check_columns(self, rows: Sequence[Row], failures: Mapping[int, Exception]) -> None:
        """Raises if the call has failed on all these rows, for want of one and the same column."""
        names = {_lacking(error.__cause__ or error, rows[index]) for index, error in failures.items()}
        if len(failures) == len(rows) and len(names) == 1 and (name := names.pop()):
            error = failures[0]
            said = error if self.trl_function else missing_column(name, rows[0], "Correct the function that reads it.")
            raise JobError(str(said)) from error


def _rows_made(call: Call, row: Row) -> list[Row]:
    return call.trace([row]).rows


def _cut_short(length: int, row: Row) -> Row:
    return {name: tokens[:length] for name, tokens in row.items()}


def _lacking(error: BaseException, row: Row) -> str | None:
    """The column that this error misses in the row, if any."""
    name = error.args[0] if isinstance(error, KeyError) and error.args else None
    return name if isinstance(name, str) and name not in row else None


@dataclass(frozen=True)
class Recipe:
    decoder: Decoder = Decoder()
    calls: tuple[Call, ...] = ()
    packing: Packing | None = None
    shuffle_buffer: int | None = None
    shuffle_seed: int | None = None
    on_access: Callable[[list[Row]], list[Row]] | None = None  # from `with_transform`; it gets a batch's rows
    legacy_rows: Callable[[pa.Table], pa.Table] | None = None  # is handed on to `legacy/row_keys.py`
    silenced: tuple[str, ...] = ()  # columns, and keys of turns, that are meant to be left out
    accounted: tuple[str, ...] | None = None  # the only columns whose text belongs in the tokens, if not all
    keeps_rows_whole: bool = False  # a row travels as one value, so that it gains no column and no type of another's

    is_named: bool = False  # the user has said which columns to train on
    keeps_order: bool = False  # the user has asked for no shuffle
    is_never_split: bool = False  # a row that is longer than a pack is cut short, also where other sources' are split

    def settled(self) -> "Recipe":
        """The recipe with `on_access` as a call on each row, for what needs its results before batches are made."""
        if (transform := self.on_access) is None:
            return self
        call = Call("convert", {"function": lambda row: transform([row])[0]})
        return replace(self, calls=(*self.calls, call), on_access=None)

    def then(self, call: Call) -> "Recipe":
        if self.on_access:
            return self.settled().then(call)
        if call.keywords.get("with_indices"):
            raise InputError("A stream's rows have no indices. Add an id column in Ray Data, and use that.")
        if call.trl_function in _DONE_OTHERWISE:
            return self
        if call.trl_function in ("_pack_bfd", "_pack_wrapped"):
            settings = call.keywords["fn_kwargs"]
            kind = Wrapping if call.trl_function == "_pack_wrapped" else Packing
            overflow = settings.get("on_seq_length_overflow", "split")
            packing = kind(settings["seq_length"], overflow=overflow)
            # Without packing, TRL drops such rows itself. Wrapped rows are context for those after them.
            with_loss = partial(accounting.with_loss, accounting.Cut.of(None, packing))
            calls = list(self.calls)
            if self.is_never_split and overflow == "split":
                calls.append(Call("convert", {"function": partial(_cut_short, packing.max_length)}, "truncate"))
            if kind is Packing:
                calls.append(Call("convert", {"function": with_loss}, drops=_NO_LOSS))
            return replace(self, calls=tuple(calls), packing=packing)
        if call.keywords.get("batched") and not call.batch_size:
            raise InputError(
                f"{call.method}() asks for the whole data set as one batch, which a stream cannot give. Give it a "
                "batch_size."
            )
        if self.packing and call.method not in ("select_columns", "convert"):
            raise InputError(f"{call.method}() cannot follow packing on a stream. Call it before the rows are packed.")
        if isinstance(tokenizing := call.keywords.get("function"), guards.Tokenizing):
            tokenizing.choice = self.choice
        before = self.for_trl() if call.trl_function in _READ_CHATS else self
        return replace(self, calls=(*before.calls, call))

    @property
    def choice(self) -> Choice:
        if any(call.trl_function == "_func" or call.is_a_users_map for call in self.calls):
            return Choice.OWN
        return Choice.NAMED if self.is_named else Choice.GUESSED

    def honouring_marks(self, args: Any, formatting: Sequence[Callable[[Row], Any]] = ()) -> "Recipe":
        """The recipe with a call that reads each row's weight and masks, for a trainer with these arguments."""
        maps = [partial(_rows_made, call) for call in self.calls if call.is_a_users_map]
        marking = marks.RowMarks(args, [*maps, *formatting])
        return self.then(Call("convert", {"function": marking}, drops=(DROPPED, "Its weight is 0.")))

    def for_trl(self) -> "Recipe":
        """The recipe with chats in their plain form. The user's own functions get them earlier, as written."""
        if any(call.trl_function in (*_READ_CHATS, "_func") for call in self.calls):
            return self
        return self.settled().then(Call("convert", {"function": plain_chats}, reads_layout=True))

    @property
    def first_cut(self) -> int:
        """The index of the first call that shortens, drops or splits rows once they have their tokens."""
        cuts = (
            n
            for n, call in enumerate(self.calls)
            if call.trl_function == "truncate" or call.method == "spread" or call.drops[0] in (NO_LOSS, TOO_LONG)
        )
        return next(cuts, len(self.calls))

    @property
    def filters(self) -> str:
        """A hash of the user's own filters, and of the calls before them. It is empty if there are none."""
        own = [call for call in self.calls if call.is_the_users]
        last = max((number for number, call in enumerate(own) if call.method == "filter"), default=None)
        return "" if last is None else digest_of_value([(call.method, call.keywords) for call in own[: last + 1]])

    def find(self, trl_function: str) -> Call | None:
        return next((call for call in self.calls if call.trl_function == trl_function), None)

    def preview(self, head: pa.Table) -> Row:
        """What the calls make of the first row that they can take. If there is none, the first one's error."""
        errors = []
        for index in range(len(head)):
            try:
                return self._preview(head.slice(index, 1))
            except Exception as error:
                errors.append(error)
        if is_of_the_job(errors[0]) and not isinstance(errors[0], JobError):
            raise errors[0]
        reason, trace = reason_and_trace(errors[0])
        values = glimpse(convert.to_rows(columns.visible(head))[:1]).strip("[]")
        note = Note(BAD, reason, origins_of(head)[0], values=values)
        raise InputError(f"{note}\n\n{trace}".rstrip()) from errors[0]

    def _preview(self, table: pa.Table) -> Row:
        """Filters are left out, so that there is always something to look at."""
        (row,) = self.decoder.rows(table)
        for call in self.calls:
            if call.method != "filter":
                whole = {name: value for name, value in call.keywords.items() if name != "drop_last_batch"}
                made, _, failures = replace(call, keywords=whole).trace([row])
                if failures:
                    call.check_columns([row], failures)
                    raise failures[0]
                row = made[0] if made else call.instead or row
        with users_code:
            return self.on_access([row])[0] if self.on_access else row
