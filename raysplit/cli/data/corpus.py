"""Users' files, with the layout that makes training examples of their rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from raysplit.arrow.canonical import canonical
from raysplit.arrow.convert import Row
from raysplit.arrow.tokens import IGNORE_INDEX
from raysplit.cli.data import cells, joining
from raysplit.cli.data import layout as layouts
from raysplit.cli.data.choosing import choose_layout
from raysplit.cli.data.layout import Layout
from raysplit.cli.data.split import Split
from raysplit.cluster.shard import BlocksInTurn
from raysplit.errors import InputError, JobError
from raysplit.files.delimited import Dialect
from raysplit.files.features import Decoder
from raysplit.files.find import File, find_files
from raysplit.files.pieces import FileSet
from raysplit.health.logs import logger
from raysplit.hf.data.dataset import StreamDataset
from raysplit.hf.data.recipe import Call, Recipe
from raysplit.hf.data.source import PeekedShard
from raysplit.hf.trl import left_out, marks
from raysplit.hf.trl.left_out import Choice
from raysplit.legacy.command_rows import RecordedExamples
from raysplit.plan.items import ITEM
from raysplit.ranks.comm import DEFAULT_TIMEOUT_S
from raysplit.record.notes import EMPTY_TEXT, Note, sift
from raysplit.stream.findings import TO_PASS_OVER
from raysplit.stream.options import SkipRules
from raysplit.stream.transform import Made

_SAMPLE_BYTES = 2 << 20
_EMPTY_BYTES = 64 << 20  # that are searched for any text in a column that a template names
_FILES_CHECKED_EARLY = 64


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How the user wants the files read."""

    templates: Mapping[str, str] = field(default_factory=dict)
    text_column: str | None = None
    dialect: Dialect = Dialect()
    drop_columns: Sequence[str] = ()
    method: str = "sft"
    split: str | None = "train"
    passed_over: Sequence[File] = ()  # those that are evaluated on
    splits_only_documents: bool = False  # the user has not said what becomes of a row that is longer than a pack
    subset: str | None = None
    seed: int | None = None  # of the shuffle, if there is one
    as_chat: bool = False  # the model has a chat template
    chat: bool | None = None  # whether a prompt and its answer are turns, if the user has said
    skip_rules: SkipRules = SkipRules()

    @property
    def layouts(self) -> Sequence[Layout]:
        return layouts.candidates(self.templates, self.text_column, self.method)


@dataclass(frozen=True)
class Examples:
    """Makes an example of each row. It is small, so that workers can have it."""

    layout: Layout
    reading: Reading
    first: Row | None = None  # the first example that has text
    needed: tuple[str, ...] = ()  # the columns in which a row must have text

    @property
    def are_documents(self) -> bool:
        """Whether they are plain text, or its tokens, any piece of which makes sense alone."""
        first = self.first or {}
        has_loss_everywhere = IGNORE_INDEX not in first.get("labels", ()) and first.keys().isdisjoint(
            (*marks.MASKS, "loss_mask")
        )
        return "text" in first or ("input_ids" in first and has_loss_everywhere)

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
        return Recipe(
            replace(decoder, features=used),
            (call,),
            legacy_rows=partial(_recorded_examples, self.layout),
            silenced=tuple(self.reading.drop_columns),
            is_named=self.layout.is_chosen,
            keeps_order=self.reading.seed is None,
            is_never_split=self.reading.splits_only_documents and not self.are_documents,
        )

    def dataset(self, shard: Any, timeout: float = DEFAULT_TIMEOUT_S) -> StreamDataset:
        source = PeekedShard(shard, None, None, timeout, self.reading.skip_rules)
        return StreamDataset(source, self.recipe(source.head))

    def of_row(self, row: Row) -> Row | None:
        if dropped := self.reading.drop_columns:
            needed = list(map(layouts.plain, self.layout.columns))
            row = layouts.without(
                {name: row[name] for name in row if name not in dropped or layouts.plain(name) in needed}, dropped
            )
        example = self.layout.example(row, self.reading.as_chat)
        unused = self.layout.unused(row)
        if example is None and not self.layout.is_chosen:
            filled = [name for name in unused if layouts.has_text(row[name])]
            if other := next((each for each in self.reading.layouts if each.fits(filled)), None):
                raise InputError(
                    f"The row has {list(other.columns)}, and the first rows have {list(self.layout.columns)}. "
                    "Give all rows one layout."
                )
        if example is None:
            return None
        cells.refuse_empty_cells(row, self.needed)
        example = joining.joined(example, row, self.reading.chat, self.layout.keeps_rest)
        if self.layout.keeps_rest:  # its prompt is checked once it is rendered
            return example
        unread = {name: row[name] for name in row if name in unused or layouts.plain(name) == "system"}
        left_out.check_columns(unread, example, Choice.NAMED if self.layout.is_chosen else Choice.GUESSED)
        weights = {layouts.plain(name): row[name] for name in unused if layouts.plain(name) in marks.ROW_WEIGHTS}
        others = {name: row[name] for name in unused if layouts.plain(name) not in weights} | example
        return example | weights | {name: others[name] for name in marks.columns_like_marks(others)}

    def select(self, split: Split, held_out: bool, table: pa.Table) -> pa.Table:
        """The rows of one side."""
        decoder = self.recipe(table).decoder
        rows = canonical(table)
        found, failures = sift(
            len(rows), lambda own: [self.layout.example(row, False) for row in decoder.rows(rows.take(list(own)))]
        )
        good = iter(found or ())
        examples = [None if n in failures else next(good) for n in range(len(rows))]  # training names a bad row
        return table.filter(pa.array([split.holds_out(each) == held_out for each in examples], pa.bool_()))


def _recorded_examples(layout: Layout, table: pa.Table) -> pa.Table:
    return RecordedExamples(layouts, layout)(table)


@dataclass(frozen=True)
class Corpus:
    files: FileSet
    examples: Examples

    @staticmethod
    def open(places: Sequence[str], reading: Reading) -> "Corpus":
        """Reads a sample, so that most faults show before a cluster starts."""
        files = reading.dialect.applied_to(find_files(places, reading.split, reading.subset, reading.passed_over))
        tried = reading.layouts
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
        first = corpus._first_example(places)
        corpus = replace(corpus, examples=replace(corpus.examples, first=first, needed=corpus._needed_columns()))
        if corpus.examples.needed:
            corpus._first_example(places)  # to meet a row that lacks one
        return corpus

    def _first_example(self, places: Sequence[str]) -> Row:
        """Makes examples of the first rows. Raises if one is bad, unless bad rows are to be passed over."""
        first = None
        size = 0
        bad = list[Note]()
        for table in self.files.from_the_start():
            examples, notes = self.examples_in(table)
            if (bad := bad or notes) and not self.examples.reading.skip_rules.passes_over_rows:
                raise InputError(f"{str(bad[0]).rstrip('.')}. {TO_PASS_OVER}")
            first = first or next(iter(examples), None)
            size = size + table.nbytes
            if first and self._is_enough(size):
                break
        if first is None and bad:
            raise InputError(str(bad[0]))
        if first is None:
            cause = f"All {self.files.rows} rows have empty text" if self.files.rows else "It has no rows"
            raise InputError(f"The data set {', '.join(places)} is empty. {cause}. Check the path and the columns.")
        return first

    def _is_enough(self, sampled_bytes: int) -> bool:
        return sampled_bytes > _SAMPLE_BYTES or self.files.files[0].is_over_http

    def _needed_columns(self) -> tuple[str, ...]:
        """Returns the columns that a row must fill, going by the first rows. Raises if a template's has no text."""
        layout = self.examples.layout
        if len(layout.columns) < 2 or not (layout.is_chosen or self.files.files[0].format == "CSV"):
            return ()
        filled = cells.FilledCells(layout)
        size = 0
        needed = None
        for table in self.files.from_the_start():
            filled.count(self._readable_rows(table))
            size += table.nbytes
            if self._is_enough(size):
                needed = filled.needed if needed is None else needed
                if not (filled.always_empty and layout.is_chosen) or size > _EMPTY_BYTES:
                    break
        if filled.always_empty and layout.is_chosen:
            name = filled.always_empty[0]
            raise InputError(
                f"A template names column {name!r}, which is empty in all {filled.rows:,} rows that were checked. "
                f"Name another. If it may be empty, write it as {{{name}:optional}}."
            )
        return filled.needed if needed is None else needed

    def _readable_rows(self, table: pa.Table) -> list[Row]:
        decoder = self.examples.recipe(table).decoder
        rows = canonical(table)
        return sift(len(rows), lambda own: decoder.rows(rows.take(list(own))))[0] or []

    def hold_out(self, split: Split, skip_rules: SkipRules) -> tuple["Corpus", "Corpus"]:
        """The rows to train on, and the rest, which have this `skip_rules`."""
        reading = replace(self.examples.reading, skip_rules=skip_rules)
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
        for index, error in failures.items():
            if isinstance(error, JobError):  # passing over its row would be no cure
                raise JobError(str(good.without({index: error}).notes[-1]))
        return examples, sorted(good.without(failures).notes, key=lambda note: note.origin.at or 0)

    def shard(self, rank: int = 0, world: int = 1) -> BlocksInTurn:
        return self.files.shard(rank, world)
