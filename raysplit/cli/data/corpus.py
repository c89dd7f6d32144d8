"""Users' files, with the layout that makes training examples of their rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from raysplit.arrow.canonical import canonical
from raysplit.arrow.convert import Row
from raysplit.cli.data import layout as layouts
from raysplit.cli.data.choosing import USE_DPO, choose_layout
from raysplit.cli.data.layout import Layout
from raysplit.cli.data.split import Split
from raysplit.cluster.shard import BlocksInTurn
from raysplit.dist.comm import DEFAULT_TIMEOUT_S
from raysplit.errors import InputError
from raysplit.files.delimited import Dialect
from raysplit.files.features import Decoder
from raysplit.files.find import find_files
from raysplit.files.pieces import FileSet
from raysplit.health.logs import logger, warn_once
from raysplit.hf.data.dataset import StreamDataset
from raysplit.hf.data.recipe import Call, Recipe
from raysplit.hf.data.source import PeekedShard
from raysplit.hf.trl import chats, guards, pairs, parts
from raysplit.legacy.command_rows import as_recorded
from raysplit.plan.items import ITEM
from raysplit.record.notes import EMPTY_TEXT, Note, sift
from raysplit.stream.screening import TO_PASS_OVER, Screening
from raysplit.stream.transform import Made

_SAMPLE_BYTES = 2 << 20
_FILES_CHECKED_EARLY = 64
_ROW_WEIGHTS = ("margin", "weight", "sample_weight", "loss_weight")  # a row is a sound example without these
_LABELS = ("chosen", "rejected", "label", "labels", "kto_tag", "loss_mask", *guards.MASKS)
_CHANGE_THE_MEANING = (*parts.MEDIA, *_LABELS, *_ROW_WEIGHTS)
# Beside a pair that has no prompt, one of these is an error. Other text that is left out gets a warning.
_MAY_BE_THE_PROMPT = ("prompt", "question", "instruction", "input", "query", "context", "messages", "conversation")


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How the user wants the files read."""

    templates: Mapping[str, str] = field(default_factory=dict)
    text_column: str | None = None
    dialect: Dialect = Dialect()
    drop_columns: Sequence[str] = ()
    method: str = "sft"
    split: str = "train"
    subset: str | None = None
    seed: int | None = None  # of the shuffle, if there is one
    as_chat: bool = False  # the model has a chat template
    screening: Screening = Screening()
    is_thorough: bool = False  # every row is going to be read before a run

    @property
    def layouts(self) -> Sequence[Layout]:
        return layouts.candidates(self.templates, self.text_column, self.method)


@dataclass(frozen=True)
class Examples:
    """Makes an example of each row. It is small, so that workers can have it."""

    layout: Layout
    reading: Reading
    first: Row | None = None  # the first example that has text

    def recipe(self, head: pa.Table) -> Recipe:
        decoder = replace(Decoder.of_schema(head.schema), numbers_as_text=bool(self.layout.templates))
        # Pictures that no example will use are not decoded.
        used = {name: each for name, each in decoder.features.items() if not self.layout.unused([name])}
        call = Call(
            "convert",
            {"function": self.of_row},
            instead=self.first,
            drops=(EMPTY_TEXT, "It has no text."),
            reads_layout=True,
        )
        recorded = partial(as_recorded, self.layout if self.layout.is_chosen else None)
        return Recipe(
            replace(decoder, features=used), (call,), version_1_rows=recorded, silenced=tuple(self.reading.drop_columns)
        )

    def dataset(self, shard: Any, timeout: float = DEFAULT_TIMEOUT_S) -> StreamDataset:
        source = PeekedShard(shard, None, None, timeout, self.reading.screening)
        return StreamDataset(source, self.recipe(source.head))

    def of_row(self, row: Row) -> Row | None:
        if dropped := self.reading.drop_columns:
            needed = list(map(layouts.plain, self.layout.columns))
            row = layouts.without(
                {name: row[name] for name in row if name not in dropped or layouts.plain(name) in needed}, dropped
            )
        example, unused = self.layout.example(row, self.reading.as_chat), self.layout.unused(row)
        if example is None and not self.layout.is_chosen:
            filled = [name for name in unused if layouts.has_text(row[name])]
            if other := next((each for each in self.reading.layouts if each.fits(filled)), None):
                raise InputError(
                    f"The row has {list(other.columns)}, and the first rows have {list(self.layout.columns)}. "
                    "Give all rows one layout."
                )
        for name in unused:
            if layouts.plain(name) in _CHANGE_THE_MEANING and example and guards.is_given(row[name]):
                self._check_left_out(name, example)
            elif layouts.plain(name) in _MAY_BE_THE_PROMPT and example and layouts.has_text(row[name]):
                self._check_prompt(name, row[name], example)
        return example

    def select(self, split: Split, held_out: bool, table: pa.Table) -> pa.Table:
        """The rows of one side."""
        decoder, rows = self.recipe(table).decoder, canonical(table)
        found, failures = sift(
            len(rows), lambda own: [self.layout.example(row, False) for row in decoder.rows(rows.take(list(own)))]
        )
        good = iter(found or ())
        examples = [None if n in failures else next(good) for n in range(len(rows))]  # training names a bad row
        return table.filter(pa.array([split.holds_out(each) == held_out for each in examples], pa.bool_()))

    def _check_left_out(self, name: str, example: Row) -> None:
        """An error where the example would not mean what the row does, and otherwise a warning."""
        kind, turns = layouts.plain(name), chats.turns_of(example)
        if kind in ("chosen", "rejected"):
            is_sound = not turns or turns[-1]["role"] == "assistant"
        else:
            is_sound = kind not in parts.MEDIA and ("text" in example or "chosen" in example or kind in _ROW_WEIGHTS)
        if not (is_sound or self.layout.is_chosen):
            fix = USE_DPO if kind in ("chosen", "rejected") else ""
            raise InputError(
                f"The row has {name!r}, which training on {list(self.layout.columns)} would leave out. "
                f"{fix}To train without it, pass --drop_columns {name}."
            )
        if kind not in pairs.SIDES:  # the accounting warns of text
            warn_once(f"Column {name!r} is left out of training. If that is meant, pass --drop_columns {name}.")

    def _check_prompt(self, name: str, value: Any, example: Row) -> None:
        """Of a column that is not read, and that may hold what the answer is about."""
        if "prompt" not in example and "chosen" in example and _lacks_a_prompt(example["chosen"], str(value)):
            raise InputError(
                f"The row has {name!r}, and chosen and rejected hold only answers. If that is the prompt, pass "
                f'--prompt "{{{name}}}". To train without it, pass --drop_columns {name}.'
            )


def _lacks_a_prompt(chosen: str | list[Row], prompt: str) -> bool:
    """A pair may hold its prompt at the start of both of its sides."""
    return prompt.strip() not in chosen if isinstance(chosen, str) else chosen[0]["role"] == "assistant"


@dataclass(frozen=True)
class Corpus:
    files: FileSet
    examples: Examples

    @staticmethod
    def open(places: Sequence[str], reading: Reading) -> "Corpus":
        """Reads a sample, so that most faults show before a cluster starts."""
        files, tried = reading.dialect.applied_to(find_files(places, reading.split, reading.subset)), reading.layouts
        found = [choose_layout(reading.dialect, tried, file) for file in files[:_FILES_CHECKED_EARLY]]
        layout, names = next(filter(None, found), (tried[0], []))
        for file, other in zip(files, found, strict=False):
            if other and other[0] != layout:
                choose_layout(reading.dialect, [layout], file)
        if layout == layouts.TEXT and layouts.ALPACA.fits(names):
            logger.warning(
                "The rows have text beside Alpaca's columns, and the whole text is trained on. For the loss on the "
                'output alone, pass --prompt "{instruction}\\n{input}\\n" --completion "{output}".'
            )
        dialect = replace(reading.dialect, has_columns=layout.fits)
        check = partial(choose_layout, reading.dialect, [layout])
        corpus = Corpus(FileSet(files, dialect, reading.seed, check=check), Examples(layout, reading))
        first, size, bad, checked = None, 0, list[Note](), 0
        unfilled = set(layout.columns if layout.is_chosen else ())
        for table in corpus.files.from_the_start():
            examples, notes = corpus.examples_in(table)
            if (bad := bad or notes) and not reading.screening.passes_over_rows:
                raise InputError(f"{str(bad[0]).rstrip('.')}. {TO_PASS_OVER}")
            first, size = first or next(iter(examples), None), size + table.nbytes
            unfilled, checked = unfilled and corpus._always_empty(unfilled, table), checked + len(table)
            if first and (size > _SAMPLE_BYTES or files[0].is_over_http) and not (unfilled and reading.is_thorough):
                break
        if first is None and bad:
            raise InputError(str(bad[0]))
        if first is None:
            cause = f"All {corpus.files.rows} rows have empty text" if corpus.files.rows else "It has no rows"
            raise InputError(f"The data set {', '.join(places)} is empty. {cause}. Check the path and the columns.")
        for name in sorted(unfilled):
            logger.warning(
                "A template names column %r, which is empty in all %s rows that were checked.", name, f"{checked:,}"
            )
        return replace(corpus, examples=replace(corpus.examples, first=first))

    def _always_empty(self, names: set[str], table: pa.Table) -> set[str]:
        decoder, rows = self.examples.recipe(table).decoder, canonical(table)
        found = sift(len(rows), lambda own: decoder.rows(rows.take(list(own))))[0] or []
        filled = {layouts.plain(name) for row in found for name, value in row.items() if layouts.has_text(value)}
        return {name for name in names if layouts.plain(name) not in filled}

    def hold_out(self, split: Split, screening: Screening) -> tuple["Corpus", "Corpus"]:
        """The rows to train on, and the rest, which have this `screening`."""
        reading = replace(self.examples.reading, screening=screening)
        rule = repr([split, self.examples.layout])
        kept, held = (partial(self.examples.select, split, side) for side in (False, True))
        return (
            replace(self, files=self.files.part(kept, 1 - split.fraction, shuffled=True, rule=rule)),
            Corpus(
                self.files.part(held, split.fraction, shuffled=False, rule=f"not {rule}"),
                replace(self.examples, reading=reading),
            ),
        )

    def first_table(self) -> pa.Table:
        if (table := next((table for table in self.files.from_the_start() if table.num_rows), None)) is None:
            raise InputError(
                f"eval_fraction leaves no row of {self.files.files[0].name} on one side. Change it, or add rows."
            )
        return table

    def examples_in(self, table: pa.Table) -> tuple[list[Row], list[Note]]:
        """The examples, and a note on each bad row."""
        recipe = self.examples.recipe(table)
        rows, good = Made(canonical(table), np.zeros(len(table), ITEM)).sifted(recipe.decoder.rows)
        examples, _, failures = recipe.calls[0].trace(rows or [])
        return examples, sorted(good.without(failures).notes, key=lambda note: note.origin.at or 0)

    def shard(self, rank: int = 0, world: int = 1) -> BlocksInTurn:
        return self.files.shard(rank, world)
