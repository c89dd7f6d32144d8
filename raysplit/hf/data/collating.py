"""Making a trainer's batches: rows go to its `data_collator`, and what comes out is fitted to its model."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from transformers import DataCollatorWithFlattening, Trainer

from raysplit.arrow import columns
from raysplit.arrow.convert import Row
from raysplit.arrow.tokens import LENGTH_ARGUMENTS, token_counts, token_values
from raysplit.arrow.units import Units
from raysplit.errors import InputError
from raysplit.files.features import Decoder
from raysplit.hf.data.dataset import StreamDataset
from raysplit.hf.fold.models import without_adapters
from raysplit.hf.fold.trainer import Tokens
from raysplit.hf.trl import pairs
from raysplit.hf.trl.prompts import Generations, Slicer
from raysplit.hf.trl.trainers import Kind
from raysplit.plan.pack import Packing, Wrapping
from raysplit.stream.interface import NO_CACHE, Collator, Cut, Step, Stream
from raysplit.turns import users_code

Collate = Callable[[list[Row]], Any]


def collate_function(trainer: Trainer, kind: Kind, data: StreamDataset, name: str, training: bool) -> Collate:
    """Returns what turns a batch's rows into the trainer's batch. `name` is the data set's, for its messages."""
    comm = data.source.comm
    if kind.generates:
        names = [name for part in data.parts.values() for name in part.head() if name != "prompt_ids"]
        return Slicer(Generations.of(trainer.args, comm.world, training), comm.rank, comm.world, names)
    collate: Collate
    if kind.reads_columns_in_order:
        collate = partial(_in_the_first_rows_order, trainer.data_collator, data.head(), data.source.id_column)
    else:
        collate = trainer._get_collator_with_removed_columns(trainer.data_collator, name)
    if getattr(trainer, "calculate_KL", False) and data.recipe.find("tokenize_fn"):
        collate = partial(pairs.with_kl_partners, collate)
    transform = None if data.mix else data.recipe.on_access
    if transform is None:
        return collate
    return lambda rows: collate(transform(rows))


def _in_the_first_rows_order(collate: Collate, first: Row, id_column: str | None, rows: list[Row]) -> Any:
    """Rows of JSON may have their keys in any order."""
    texts = [column for column in first if column != id_column]
    for row in rows:
        if row.keys() - {id_column} != set(texts):
            raise InputError(f"A row has the columns {list(row)}, and the first has {texts}. Give all the same.")
    return collate([{column: row[column] for column in texts} for row in rows])


class RowCollator(Collator):
    """Gives a `data_collator` a list of rows, as `datasets` does. A pack is one row, shaped as TRL shapes it."""

    window = 4

    def __init__(
        self,
        collate: Collate,
        decoder: Decoder,
        packing: Packing | None,
        workers: int,
        is_mixed: bool,
        takes_arrays: bool = False,
    ) -> None:
        """A collator that `takes_arrays` gets each row's tokens in a numpy array, and not in a list."""
        self._takes_arrays = takes_arrays
        self.threads = min(workers, self.window)
        self.decoder = decoder
        self._collate = collate
        self._packing = packing
        self._is_mixed = is_mixed

    def prepare(self, units: Units) -> Cut:
        return lambda start, stop: self._batch(units.slice(start, stop))

    def try_rows(self, batch_size: int, table: pa.Table) -> None:
        """Raises if no batches can be made of these rows."""
        for start in range(0, len(table), batch_size):
            rows = table.slice(start, batch_size)
            self._batch(Units(rows, np.arange(len(rows) + 1)))

    def _batch(self, units: Units) -> Any:
        table = self._packs(units) if self._packing else units.table
        arrays = _token_arrays(table) if self._takes_arrays else {}
        rest = table.drop_columns(list(arrays))
        rows = (rest.to_pylist() if self._packing else self._rows(rest)) or [{} for _ in range(len(table))]
        for name, by_row in arrays.items():
            for row, tokens in zip(rows, by_row, strict=True):
                row[name] = tokens
        with users_code:
            return self._collate(rows)

    def _rows(self, table: pa.Table) -> list[Row]:
        rows = self.decoder.rows(table)
        if not self._is_mixed:
            return rows
        # A row of a mix has nulls in the other sources' columns.
        return [{name: value for name, value in row.items() if value is not None} for row in rows]

    def _packs(self, units: Units) -> pa.Table:
        table = columns.visible(units.table)
        lengths = token_counts(table)
        edges = columns.offsets_of(lengths)[units.bounds]
        packs = {name: pa.LargeListArray.from_arrays(edges, flat) for name, flat in token_values(table).items()}
        if not isinstance(self._packing, Wrapping):
            packs["seq_lengths"] = pa.LargeListArray.from_arrays(units.bounds, lengths)
        return pa.table(packs)


def takes_arrays(trainer: Trainer, kind: Kind, data: StreamDataset) -> bool:
    """Whether the rows go straight to SFT's own collator, which makes tensors of arrays far faster than of lists."""
    collator = type(trainer.data_collator)
    is_sfts_own = (collator.__module__, collator.__name__) == (kind.module, "DataCollatorForLanguageModeling")
    return is_sfts_own and data.recipe.on_access is None


def _token_arrays(table: pa.Table) -> dict[str, list[np.ndarray]]:
    """Returns each row's array, for those of the token columns that hold nothing but whole numbers."""
    found = {}
    for name in {"input_ids", "labels"}.intersection(table.column_names):
        lists = columns.whole(table[name])
        if not pa.types.is_large_list(lists.type) or lists.null_count:
            continue
        bounds = lists.offsets.to_numpy()
        tokens = lists.values.slice(bounds[0], bounds[-1] - bounds[0])
        if pa.types.is_integer(tokens.type) and not tokens.null_count:
            values = tokens.to_numpy().astype(np.int64, copy=False)
            found[name] = [values[start:stop] for start, stop in pairwise((bounds - bounds[0]).tolist())]
    return found


def model_inputs(trainer: Trainer, stream: Stream, batch: Any) -> Any:
    """Returns the batch as the model takes it."""
    if not isinstance(batch, Mapping):
        return batch
    inputs = dict(batch) if isinstance(stream.collator, RowCollator) else _of_own_stream(trainer, stream, batch)
    return without_a_cache(trainer, inputs) if stream.batches.packing else inputs


def without_a_cache(trainer: Trainer, batch: Mapping[str, Any]) -> dict[str, Any]:
    inputs = {**batch, **NO_CACHE}
    if not _takes_use_cache(trainer.accelerator.unwrap_model(trainer.model)):
        del inputs["use_cache"]
    return inputs


def joins_rows(trainer: Trainer) -> bool:
    """Whether the collator lays a batch's rows end to end."""
    collator = trainer.data_collator
    is_set = getattr(trainer, "padding_free", False) or getattr(collator, "padding_free", False)
    return is_set is True or isinstance(collator, DataCollatorWithFlattening)


def _of_own_stream(trainer: Trainer, stream: Stream, batch: Mapping[str, Any]) -> dict[str, Any]:
    """A batch from `iter_torch_batches` may hold numpy arrays, and text that the model has no argument for."""
    trainer._set_signature_columns_if_needed()
    used = (*trainer._signature_columns, *LENGTH_ARGUMENTS)
    inputs = {}
    for name, value in batch.items():
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            value = torch.tensor(value)
        is_unused = trainer.args.remove_unused_columns and name not in used
        may_be_an_input = isinstance(value, torch.Tensor) and name != stream.first_source.id_column
        if may_be_an_input or not is_unused:
            inputs[name] = value
    return inputs


def _takes_use_cache(model: Any) -> bool:
    base = without_adapters(model)
    return "use_cache" in inspect.signature(base.forward).parameters


def batch_tokens(batch: Any, step: Step) -> Tokens:
    """Counts a batch that is computed as it is. All are 0 if nothing tells its tokens from its padding."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(ids, torch.Tensor):
        return Tokens()
    if step.is_filler or (step.tokens and len(ids) <= step.size):
        return Tokens(real=min(step.tokens, ids.numel()), computed=ids.numel())
    # The collator has tokenised the rows, or joined a pair.
    mask = batch.get("attention_mask")
    if isinstance(mask, torch.Tensor) and mask.shape == ids.shape:
        return Tokens(real=int(torch.count_nonzero(mask)), computed=ids.numel())
    return Tokens()
