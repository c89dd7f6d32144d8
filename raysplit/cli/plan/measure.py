"""Tokenising every row once, and keeping only its length and the notes on it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from raysplit.arrow import columns
from raysplit.arrow.columns import KEY
from raysplit.arrow.convert import Row
from raysplit.arrow.tokens import IGNORE_INDEX
from raysplit.cli.data.corpus import Corpus
from raysplit.cli.plan.showing import TOKEN_COLUMNS
from raysplit.hf.data.recipe import Call, Recipe
from raysplit.hf.data.replay import RecipeTransform
from raysplit.hf.trl import pairs
from raysplit.hf.trl.accounting import Cut, sides_of
from raysplit.plan.items import ITEM, NO_ITEMS, UNTRACED, joined
from raysplit.record.exclusion import Line
from raysplit.record.notes import BAD, EXCLUDED, Note
from raysplit.record.remarks import Remarks
from raysplit.stream.options import Footprints, Options
from raysplit.stream.resume.keys import RowKeys
from raysplit.stream.stats import Stats
from raysplit.stream.transform import Made, Transform, products_of


@dataclass
class Measured(Transform):
    """What the rows of one data set come to. As a transform it gives each row as many tokens as the real one would."""

    cut: Cut
    read: int = 0  # rows
    lengths: list[int] = field(default_factory=list)  # in the order of the first pass, before any cut
    loss_tokens: int = 0  # after the cut
    any_loss: bool = False
    stats: Stats = field(default_factory=Stats)
    items: np.ndarray = field(default_factory=lambda: NO_ITEMS)  # of the rows that are left, by key
    kinds: Counter[str] = field(default_factory=Counter)  # of the notes on its rows
    bad: list[Note] = field(default_factory=list)  # in the order of the files
    remarks: Remarks = field(default_factory=Remarks)

    takes_records = is_row_wise = True

    def apply(self, rows: pa.Table, items: np.ndarray, stats: Stats, flush: bool) -> Made:
        first, stop = (np.searchsorted(self.items["key"], items["key"], side) for side in ("left", "right"))
        known = self.items.take(columns.ranges(first, stop - first))
        is_one = stop - first == 1
        is_traced = is_one.sum() == len(known)  # unless a pair has become two rows
        kept = items.compress(is_one) if is_traced else products_of(items, len(known))
        kept["cut"] = known["cut"]
        offsets = columns.offsets_of(known["length"])
        tokens = pa.LargeListArray.from_arrays(offsets, np.zeros(offsets[-1], np.int8))
        table = pa.table({"input_ids": tokens, **{name: known[name] for name in Footprints._fields}})
        return Made(table, kept, items.compress(~is_one) if is_traced else items)

    def before_the_cut(self, row: Row) -> Row:
        lengths = [len(side.ids) for side in sides_of(row)]
        self.lengths += lengths if pairs.is_to_be_unpaired(row) else [max(lengths)]
        return row

    def after_the_cut(self, row: Row) -> Row:
        for side in map(self.cut.kept, sides_of(row)):
            self.loss_tokens += side.loss_tokens
            # A document's first token is never predicted.
            self.any_loss = self.any_loss or any(label != IGNORE_INDEX for label in side.labels[1:])
        return row


def measured_footprints(table: pa.Table) -> Footprints:
    """Returns those of the real rows, for the rows that `Measured` gives in their place."""
    return Footprints(*(table[name].to_numpy() for name in Footprints._fields))


def measure(corpus: Corpus, recipe: Recipe, options: Options, cut: Cut, exclude: Sequence[Line]) -> Measured:
    excluded = RowKeys().matcher(exclude, corpus.files.rows_at)
    found = Measured(cut)
    parts = [NO_ITEMS]
    at = recipe.first_cut
    before, after = (Call("convert", {"function": each}) for each in (found.before_the_cut, found.after_the_cut))
    watched = replace(recipe, calls=(*recipe.calls[:at], before, *recipe.calls[at:], after), keeps_rows_whole=False)
    transform = RecipeTransform(watched, TOKEN_COLUMNS, cut, is_thorough=True)
    with tqdm(total=corpus.files.rows, unit=" rows", desc="Tokenising", delay=2, leave=False) as bar:
        for block in corpus.shard():
            items = np.zeros(len(block), ITEM)
            keyed = RowKeys().added_to(block)
            items["key"] = keyed[KEY].to_numpy().view(np.int64)
            is_in = ~excluded.matches(keyed)
            table, made, _, notes = transform.apply(keyed.filter(is_in), items[is_in], found.stats, flush=True)
            if table.num_rows:
                made["length"] = options.lengths(table)
                if options.footprints:
                    made["computed"], made["padded"] = options.footprints(table)
                made["key"] = table[KEY].to_numpy().view(np.int64)
                parts.append(made)
            found.kinds.update([*(note.kind for note in notes), *[EXCLUDED] * int((~is_in).sum())])
            found.bad += [note._replace(trace="") for note in notes if note.kind == BAD]
            found.remarks.add(found.remarks.summary(notes))
            found.read += len(block)
            bar.total = max(bar.total, found.read)
            bar.update(len(block))
    # Equal rows have one key, and are kept once. The two rows of a pair stay.
    order = np.argsort((items := joined(parts))["key"], kind="stable")
    keys = items["key"][order]
    nth = np.arange(len(keys)) - np.searchsorted(keys, keys)
    found.items = items.take(order[nth < 1 + (items["flags"][order] & UNTRACED > 0)])
    found.bad.sort(key=lambda note: (note.origin.file or "", note.origin.at or 0))
    return found
