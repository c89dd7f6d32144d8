"""Tokenising every row once, and keeping only its length."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from raysplit.arrow import columns
from raysplit.arrow.columns import KEY
from raysplit.arrow.convert import Row
from raysplit.arrow.tokens import IGNORE_INDEX
from raysplit.cli.data.corpus import Corpus
from raysplit.cli.plan.showing import TOKEN_COLUMNS, sequences
from raysplit.hf.data.recipe import Call, Recipe
from raysplit.hf.data.replay import RecipeTransform
from raysplit.plan.items import ITEM, NO_ITEMS, joined
from raysplit.record.exclusion import Matcher
from raysplit.record.notes import BAD, EXCLUDED, Note
from raysplit.record.remarks import Remarks
from raysplit.stream.accounts import Accounts
from raysplit.stream.ledger import open_ledger
from raysplit.stream.options import Options
from raysplit.stream.stats import Stats
from raysplit.stream.transform import Made, Transform


@dataclass(frozen=True)
class Measured(Transform):
    """What the rows of one data set come to. As a transform it gives each row as many tokens as the real one would."""

    lengths: np.ndarray  # in the order of the first pass, before any cut
    loss_tokens: int  # before any cut
    any_loss: bool  # after the cut
    dropped: int  # rows
    items: np.ndarray  # of the rows that are left, by key
    kinds: Counter[str]  # of the notes on its rows
    bad: list[Note]  # in the order of the files
    remarks: Remarks
    read: int  # rows

    takes_records = is_row_wise = True

    def apply(self, rows: pa.Table, items: np.ndarray, stats: Stats, flush: bool) -> Made:
        known = self.items.take(np.searchsorted(self.items["key"], items["key"]), mode="clip")
        is_kept = known["key"] == items["key"]
        kept, offsets = items.compress(is_kept), columns.offsets_of(known["length"][is_kept])
        kept["cut"] = known["cut"][is_kept]
        tokens = pa.LargeListArray.from_arrays(offsets, np.zeros(offsets[-1], np.int8))
        return Made(pa.table({"input_ids": tokens}), kept, items.compress(~is_kept))


def measure(corpus: Corpus, recipe: Recipe, options: Options, excluded: Matcher) -> Measured:
    lengths, loss_tokens, any_loss, parts, stats = [], 0, False, [NO_ITEMS], Stats()
    kinds, bad, remarks, read = Counter[str](), [], Remarks(), 0

    def look(row: Row) -> Row:
        nonlocal loss_tokens
        sides = sequences(row)
        lengths.append(max(map(len, sides)))
        loss_tokens += sum(has_loss for side in sides for _, has_loss in side)
        return row

    transform = RecipeTransform(_before_any_cut(recipe, look), TOKEN_COLUMNS)
    with tqdm(total=corpus.files.rows, unit=" rows", desc="Tokenising", delay=2, leave=False) as bar:
        for block in corpus.shard():
            items = np.zeros(len(block), ITEM)
            items["key"] = Accounts(None, {}).with_keys(block, open_ledger(None))[KEY].to_numpy().view(np.int64)
            is_in = ~excluded.matches(block.append_column(KEY, pa.array(items["key"].view(np.uint64))))
            table, made, _, notes = transform.apply(block.filter(is_in), items[is_in], stats, flush=True)
            kinds.update([*(note.kind for note in notes), *[EXCLUDED] * int((~is_in).sum())])
            bad += [note._replace(trace="") for note in notes if note.kind == BAD]
            remarks.add(remarks.summary(notes))
            read += len(block)
            if table.num_rows:
                made["length"], any_loss = options.lengths(table), any_loss or _has_loss(table, options)
                parts.append(made)
            bar.total = max(bar.total, bar.n + len(block))
            bar.update(len(block))
    items = joined(parts)
    bad.sort(key=lambda note: (note.origin.file or "", note.origin.at or 0))
    return Measured(
        np.array(lengths, np.int64),
        loss_tokens,
        any_loss,
        stats.dropped,
        items.take(items["key"].argsort()),
        kinds,
        bad,
        remarks,
        read,
    )


def _has_loss(table: pa.Table, options: Options) -> bool:
    """A document's first token is never predicted."""
    if "labels" not in table.column_names:
        return True
    end = options.packing.max_length if options.packing and options.packing.overflow == "truncate" else None
    return any(label != IGNORE_INDEX for row in table["labels"].to_pylist() for label in row[1:end])


def _before_any_cut(recipe: Recipe, look: Callable[[Row], Row]) -> Recipe:
    calls = list(recipe.calls)
    cuts = (index for index, call in enumerate(calls) if call.trl_function == "truncate" or call.method == "filter")
    calls.insert(next(cuts, len(calls)), Call("convert", {"function": look}))
    return replace(recipe, calls=tuple(calls))
