"""The streams that stand in for a trainer's data loaders, and the batches that come out of them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from transformers import Trainer

from raysplit.core import columns
from raysplit.core.convert import Row
from raysplit.core.errors import InputError
from raysplit.core.packing import LENGTH_ARGUMENTS, Packing, Wrapping, token_counts
from raysplit.core.units import Units
from raysplit.files.features import Decoder
from raysplit.hf.dataset import StreamDataset
from raysplit.hf.replay import RecipeTransform
from raysplit.hf.source import BEFORE_THE_GROUP
from raysplit.stream.collate import Collator, Cut
from raysplit.stream.device import Placement
from raysplit.stream.iterator import Stream
from raysplit.stream.options import Options


def is_streamed(data: Any) -> bool:
    return isinstance(data, StreamDataset | Stream)


def data_seed(args: Any) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def open_stream(trainer: Trainer, data: StreamDataset | Stream, training: bool) -> Stream:
    args = trainer.args
    batch_size = args.per_device_train_batch_size if training else args.per_device_eval_batch_size
    if isinstance(data, Stream):
        if training and data.options.batch_size != batch_size:
            raise InputError(
                f"iter_torch_batches has batch_size={data.options.batch_size}, but per_device_train_batch_size is "
                f"{batch_size}. DeepSpeed and the logs go by the second, so make them equal."
            )
        return data
    source, recipe = data.source, data.recipe
    if source.comm.world == 1 < args.world_size:
        raise InputError(BEFORE_THE_GROUP)
    trainer._set_signature_columns_if_needed()
    keep = [*trainer._signature_columns, source.id_column] if args.remove_unused_columns else None
    options = Options(
        batch_size=batch_size,
        drop_last=training and args.dataloader_drop_last,
        local_shuffle_buffer_size=recipe.shuffle_buffer if training else None,
        # TRL passes `seed` to shuffle(), where Trainer's own sampler would prefer `data_seed`.
        local_shuffle_seed=data_seed(args) if recipe.shuffle_seed in (None, args.seed) else recipe.shuffle_seed,
        transform=RecipeTransform(recipe, keep) if recipe.calls else None,
        packing=recipe.packing,
        id_column=source.id_column if training else None,
        resumable=training,
        timeout=source.timeout,
    )
    name = "the training set" if training else "an evaluation set"
    collate = trainer._get_collator_with_removed_columns(trainer.data_collator, name)
    placement = Placement(pin_memory=args.dataloader_pin_memory and args.device.type == "cuda")
    decoder = Decoder() if recipe.calls else recipe.decoder  # the calls get decoded rows, and so give them
    collator = RowCollator(collate, decoder, recipe.packing, args.dataloader_num_workers)
    return Stream(source.shard, options, collator, placement, name, source.comm, source.facts, source.take_reader())


class RowCollator(Collator):
    """Gives a `data_collator` a list of rows, as `datasets` does. A pack is one row, shaped as TRL shapes it."""

    window = 4

    def __init__(
        self, collate: Callable[[list[Row]], Any], decoder: Decoder, packing: Packing | None, workers: int
    ) -> None:
        self._decoder = decoder
        self._collate, self._packing, self.threads = collate, packing, min(workers, self.window)

    def prepare(self, units: Units) -> Cut:
        return lambda start, stop: self._collate(self._rows(units.slice(start, stop)))

    def _rows(self, units: Units) -> list[Row]:
        if self._packing is None:
            return self._decoder.rows(units.table)
        table = columns.visible(units.table)
        lengths = token_counts(table)
        edges = columns.offsets_of(lengths)[units.bounds]
        packs = {
            name: pa.LargeListArray.from_arrays(edges, columns.whole(table[name]).flatten())
            for name in table.column_names
        }
        if not isinstance(self._packing, Wrapping):
            packs["seq_lengths"] = pa.LargeListArray.from_arrays(units.bounds, lengths)
        return pa.table(packs).to_pylist()


def model_inputs(trainer: Trainer, stream: Stream, batch: Any) -> Any:
    """A batch from `iter_torch_batches` may hold numpy arrays, and text that the model has no argument for."""
    if not isinstance(batch, Mapping):
        return batch
    inputs = dict(batch)
    if not isinstance(stream.collator, RowCollator):
        trainer._set_signature_columns_if_needed()
        for name, value in batch.items():
            if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
                inputs[name] = torch.tensor(value)
            unused = trainer.args.remove_unused_columns and name not in (*trainer._signature_columns, *LENGTH_ARGUMENTS)
            if unused and (not isinstance(inputs[name], torch.Tensor) or name == stream.options.id_column):
                del inputs[name]
    if stream.options.packing and _takes_use_cache(trainer.accelerator.unwrap_model(trainer.model)):
        inputs["use_cache"] = False  # with a cache, transformers ignores the document boundaries in position_ids
    return inputs


def _takes_use_cache(model: Any) -> bool:
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    return "use_cache" in inspect.signature(base.forward).parameters
