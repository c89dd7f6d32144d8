"""The `datasets` calls that were made on a stream, kept so that they can be made on each round of its rows."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import datasets
import pyarrow as pa
from datasets.iterable_dataset import ExamplesIterable

from raysplit.arrow.convert import Row
from raysplit.errors import InputError, RaysplitError, missing_column
from raysplit.files.features import Decoder
from raysplit.files.rows import Place, places_of
from raysplit.health.logs import logger
from raysplit.hf.trl import guards
from raysplit.hf.trl.chats import plain_chats
from raysplit.plan.pack import Packing, Wrapping

Placed = tuple[Row, Place | None]  # a row, and where in a file it came from

_GUARDS: dict[str | None, Any] = {"tokenize_fn": guards.Tokenizing, "build_labels": guards.Labelling}
_READ_CHATS = ("extract_prompt", "tokenize_fn")  # the first of TRL's functions that need chats in their plain form


@dataclass(frozen=True)
class Call:
    method: str  # of `datasets.IterableDataset`; or "convert", whose function gives a whole new row, or None for none
    keywords: Mapping[str, Any]
    trl_function: str | None = None  # the name of the function that is mapped, if it is one of TRL's
    instead: Row | None = None  # what a peek sees if "convert" makes nothing of the first row

    @staticmethod
    def of(method: str, **keywords: Any) -> "Call":
        function = keywords.get("function")
        is_trls = (getattr(function, "__module__", None) or "").startswith("trl.")
        name = getattr(function, "__name__", None) if is_trls else None
        return Call(method, {**keywords, "function": _GUARDS[name](function)} if name in _GUARDS else keywords, name)

    @property
    def batch_size(self) -> int:
        """How many rows the function must get at a time, or 0 if any number will do."""
        size = self.keywords.get("batch_size", 1000) if self.keywords.get("batched") else None
        return max(0, size or 0)

    def apply(self, rows: list[Placed]) -> list[Placed]:
        return [(row, None if origin is None else rows[origin][1]) for row, origin in self.trace(rows)]

    def trace(self, rows: list[Placed]) -> list[tuple[Row, int | None]]:
        """What the call makes, each with the index of the row that it was made of. A batched call does not show that.

        A call that takes rows one by one is always working on the last that it was given.
        """
        latest, is_batched = 0, self.keywords.get("batched") and self.batch_size != 1

        def given() -> Iterator[tuple[int, Row]]:
            nonlocal latest
            for latest, (row, _) in enumerate(rows):
                yield latest, dict(row)

        if self.method == "convert":
            made = (self.keywords["function"](row) for _, row in given())
        else:
            made = getattr(datasets.IterableDataset(ExamplesIterable(given, {})), self.method)(**self.keywords)
        try:
            return [(row, None if is_batched else latest) for row in made if row is not None]
        except Exception as error:
            row, place = rows[latest] if rows else ({}, None)
            if (explained := self._explained(error, row, None if is_batched else place)) is error:
                raise
            raise explained from error

    def _explained(self, error: Exception, row: Row, place: Place | None) -> Exception:
        """A fault in the user's own function keeps its traceback. One in a row needs the row's place, and no more."""
        where = f"{place}: " if place else ""
        if isinstance(error, KeyError) and self.trl_function not in (None, "_func") and str(error.args[0]) not in row:
            fix = "Rename one, or name it in the trainer's settings, such as dataset_text_field."
            return InputError(f"{where}{missing_column(error.args[0], row, fix)}")
        if isinstance(error, RaysplitError):
            return InputError(f"{where}{error}")
        if self.trl_function in (None, "_func"):
            error.add_note(f"In the row at {place}." if place else f"In a row with the columns {list(row)}.")
            return error
        which = "this row" if place else f"the row {str(row)[:200]}"
        return InputError(
            f"{where}TRL or the chat template cannot use {which}: {type(error).__name__}: {error}. "
            "Correct the row, or use a template that can render it."
        )


@dataclass(frozen=True)
class Recipe:
    decoder: Decoder = Decoder()
    calls: tuple[Call, ...] = ()
    packing: Packing | None = None
    shuffle_buffer: int | None = None
    shuffle_seed: int | None = None
    on_access: Callable[[list[Row]], list[Row]] | None = None  # from `with_transform`; it gets a batch's rows
    version_1_rows: Callable[[pa.Table], pa.Table] | None = None  # see `Transform.version_1_rows`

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
        if self.packing and call.method not in ("select_columns", "convert"):
            raise InputError(f"{call.method}() cannot follow packing on a stream. Call it before the rows are packed.")
        before = self.for_trl() if call.trl_function in _READ_CHATS else self
        return replace(self, calls=(*before.calls, call))

    def for_trl(self) -> "Recipe":
        """The recipe with chats in their plain form. The user's own functions get them earlier, as written."""
        if any(call.trl_function in (*_READ_CHATS, "_func", "add_eos") for call in self.calls):
            return self
        return self.settled().then(Call("convert", {"function": plain_chats}))

    def find(self, trl_function: str) -> Call | None:
        return next((call for call in self.calls if call.trl_function == trl_function), None)

    def rows(self, table: pa.Table) -> list[Placed]:
        return list(zip(self.decoder.rows(table), places_of(table), strict=True))

    def preview(self, head: pa.Table) -> Row:
        """What the calls make of one row. Filters are left out, so that there is always something to look at."""
        rows = self.rows(head)
        for call in self.calls:
            if call.method != "filter":
                whole = {name: value for name, value in call.keywords.items() if name != "drop_last_batch"}
                rows = replace(call, keywords=whole).apply(rows)[:1] or [(call.instead or rows[0][0], None)]
        return self.on_access([rows[0][0]])[0] if self.on_access else rows[0][0]
