"""The streams that stand in for a trainer's data loaders, and the batches that come out of them."""

import inspect
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from transformers import Trainer

from raysplit.arrow import columns
from raysplit.arrow.convert import Row
from raysplit.arrow.tokens import LENGTH_ARGUMENTS, token_counts, token_values
from raysplit.arrow.units import Units
from raysplit.errors import InputError
from raysplit.files.features import Decoder
from raysplit.hf.data.dataset import StreamDataset
from raysplit.hf.data.lengths import STRATEGIES, RowLengths, cost_model
from raysplit.hf.data.recipe import Call
from raysplit.hf.data.replay import RecipeTransform
from raysplit.hf.data.source import BEFORE_THE_GROUP
from raysplit.hf.data.workers import Workers
from raysplit.hf.parallel.parallelism import Parallelism
from raysplit.hf.parallel.ulysses import check_ulysses
from raysplit.hf.train.overrides import is_sentence_transformers
from raysplit.hf.trl import accounting, chats, marks, pairs
from raysplit.hf.trl.prompts import Generations, Prompting, Slicer
from raysplit.hf.trl.trainers import kind_of
from raysplit.plan.pack import Packing, Wrapping
from raysplit.stream.collate import NO_CACHE, Collator, Cut
from raysplit.stream.device import Placement
from raysplit.stream.inputs import Inputs, Part
from raysplit.stream.options import Options
from raysplit.stream.step import Step
from raysplit.stream.stream import Stream
from raysplit.turns import users_code

_UNPAIRED_AT_ONCE = 64


def is_streamed(data: Any) -> bool:
    return isinstance(data, StreamDataset | Stream)


def data_seed(args: Any) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def for_the_trainer(trainer: Any, data: StreamDataset) -> StreamDataset:
    """The data set with what raysplit does in place of the trainer's own loader, or of calls that it left out."""
    kind = kind_of(type(trainer))
    if kind.generates:
        prompting = Prompting(trainer, chats.is_chat(data.first_row_for_trl().get("prompt")))
        keywords = {"function": prompting, "fn_kwargs": {"processing_class": prompting.tokenizer}}
        call = Call("convert", keywords, "tokenize_fn")
        # Reward functions may read any column.
        accounted = ("prompt", "system") if hasattr(trainer, "reward_funcs") else None
        changes: dict[str, Any] = {"accounted": accounted, "keeps_rows_whole": True}
    elif kind.row == "labelled" and data.recipe.find("tokenize_fn"):
        call, changes = (
            Call("spread", {"function": pairs.unpaired, "batched": True, "batch_size": _UNPAIRED_AT_ONCE}),
            {},
        )
    elif kind.mean_over == "labels":
        return data.each(partial(_with_known_tokens, trainer))
    else:
        return data

    def finished(part: StreamDataset) -> StreamDataset:
        recipe = part.recipe.settled()
        return StreamDataset(part.source, replace(recipe, calls=(*recipe.calls, call), **changes))

    return data.each(finished)


def _with_known_tokens(trainer: Any, data: StreamDataset) -> StreamDataset:
    """Rows that bring their own tokens are checked against the model's vocabulary."""
    if not data.recipe.calls or data.recipe.find("tokenize_fn"):
        return data
    check = Call("convert", {"function": partial(marks.check_ids, trainer.model.config.get_text_config().vocab_size)})
    return StreamDataset(data.source, replace(data.recipe, calls=(*data.recipe.calls, check)))


def open_stream(trainer: Trainer, data: StreamDataset | Stream, training: bool, any_order: bool = False) -> Stream:
    """The stream of a trainer's data set. With `any_order`, evaluation rows may be grouped by length."""
    args, name = trainer.args, "the training set" if training else "an evaluation set"
    groups = Parallelism.of_trainer(trainer)
    if isinstance(data, Stream):
        _check_own_stream(trainer, data, training)
        if data.inputs.mix and not training:  # so that each row is scored once
            once = replace(data.options, is_evaluation=True, resumable=False)
            data = Stream(data.inputs, once, data.collator, data.placement, name, data.comm)
        if groups.group_size > 1:
            data.join_group(groups.leader(args.process_index, training))
        options = data.options
    else:
        data = for_the_trainer(trainer, data)
        options = stream_options(trainer, data, training, any_order)
        options = replace(
            options, leader=0 if options.updates_at_once else groups.leader(data.source.comm.rank, training)
        )
    if groups.sequence > 1:
        check_ulysses(options)
    if isinstance(data, Stream):
        return data
    if data.source.comm.world == 1 < args.world_size:
        raise InputError(BEFORE_THE_GROUP)
    own = {key: _with_recipe(trainer, options, part, training, key) for key, part in data.parts.items()}
    first = next(iter(own.values()))
    placement = Placement(pin_memory=args.dataloader_pin_memory and args.device.type == "cuda")
    decoder = Decoder() if first.transform else data.recipe.decoder  # the calls get decoded rows, and so give them
    collate = _collate_function(trainer, data, name, training)
    collator = RowCollator(collate, decoder, options.packing, args.dataloader_num_workers, data.mix is not None)
    parts = {}
    for key, part in data.parts.items():
        trial = _trial(trainer, part, collator, decoder, options) if part.source.screening.max_bad_rows else None
        parts[key] = Part(part.source.open(), replace(own[key], trial=trial))
    return Stream(Inputs(parts, data.mix), first, collator, placement, name, data.source.comm)


def _trial(
    trainer: Trainer, data: StreamDataset, collator: "RowCollator", decoder: Decoder, options: Options
) -> Callable[[pa.Table], object] | None:
    """The part of making a batch that may fail for one row. Rows that have their tokens need no collator for that."""
    if options.packing:
        return None
    if data.recipe.on_access or not RowLengths.of(trainer).fit(data.head()):
        return partial(collator.try_rows, options.batch_size or 1)
    return decoder.rows if decoder.features else None


def _collate_function(trainer: Trainer, data: StreamDataset, name: str, training: bool) -> Callable[[list[Row]], Any]:
    kind, comm = kind_of(type(trainer)), data.source.comm
    if kind.generates:
        names = [name for part in data.parts.values() for name in part.head() if name != "prompt_ids"]
        return Slicer(Generations.of(trainer.args, comm.world, training), comm.rank, comm.world, names)
    if is_sentence_transformers(trainer):
        # Its collator goes by the first row's keys, and rows of JSON may have theirs in any order.
        texts = [column for column in data.head() if column != data.source.id_column]

        def collate(rows: list[Row]) -> Any:
            if odd := next((row for row in rows if row.keys() - {data.source.id_column} != set(texts)), None):
                raise InputError(f"A row has the columns {list(odd)}, and the first has {texts}. Give all the same.")
            return trainer.data_collator([{column: row[column] for column in texts} for row in rows])
    else:
        collate = trainer._get_collator_with_removed_columns(trainer.data_collator, name)
    if getattr(trainer, "calculate_KL", False) and data.recipe.find("tokenize_fn"):
        collate = partial(pairs.with_kl_partners, collate)
    transform = None if data.mix else data.recipe.on_access
    return collate if transform is None else lambda rows: collate(transform(rows))


def _check_own_stream(trainer: Trainer, stream: Stream, training: bool) -> None:
    args, options = trainer.args, stream.options
    if training and options.max_tokens is None and options.batch_size != args.per_device_train_batch_size:
        raise InputError(
            f"iter_torch_batches has batch_size={options.batch_size}, but per_device_train_batch_size is "
            f"{args.per_device_train_batch_size}. DeepSpeed and the logs go by the second, so make them equal."
        )
    if training and options.balance == "update" and args.gradient_accumulation_steps % options.steps_multiple_of:
        raise InputError(
            f'balance="update" deals {options.steps_multiple_of} steps at a time, which would move rows between '
            f"updates. Set steps_multiple_of to gradient_accumulation_steps, {args.gradient_accumulation_steps}."
        )


def stream_options(trainer: Trainer, data: StreamDataset, training: bool, any_order: bool = False) -> Options:
    """Those that all sources of a mix share."""
    args, lengths = trainer.args, RowLengths.of(trainer)
    if len({part.recipe.packing for part in data.parts.values()}) > 1:
        raise InputError("The sources of the mix are packed in different ways. Pack the mix, and not its sources.")
    balance = STRATEGIES.get(args.train_sampling_strategy) if training else None
    kind = kind_of(type(trainer))
    if (
        any_order
        and not (kind.generates or kind.keeps_batches)
        and all(lengths.fit(part.head()) for part in data.parts.values())
    ):
        balance = "window"
    options = Options(
        batch_size=args.per_device_train_batch_size if training else args.per_device_eval_batch_size,
        drop_last=training and args.dataloader_drop_last,
        packing=data.recipe.packing,
        resumable=training,
        is_evaluation=not training,
        timeout=data.source.timeout,
        balance=balance,
        lengths=lengths,
        tokens=lengths.tokens,
        cost_model=cost_model(trainer),
        padding_free=getattr(trainer, "padding_free", False),
        accumulation=args.gradient_accumulation_steps if training else None,
    )
    if not kind.generates:
        return options
    sizes = Generations.of(args, data.source.comm.world, training)
    accumulation = sizes.in_a_cycle if training else None
    return replace(options, batch_size=sizes.prompts, accumulation=accumulation, updates_at_once=sizes.cycle_updates)


def _with_recipe(trainer: Trainer, options: Options, data: StreamDataset, training: bool, name: str) -> Options:
    """The options of one source. Only a source of a mix has a `name`."""
    is_mixed = bool(name)
    args, source, recipe = trainer.args, data.source, data.recipe.settled() if is_mixed else data.recipe
    removes = args.remove_unused_columns and not (recipe.on_access or is_sentence_transformers(trainer))
    trainer._set_signature_columns_if_needed()
    keep = [*trainer._signature_columns, source.id_column, args.length_column_name]
    recipe = replace(recipe, silenced=(*recipe.silenced, source.id_column or ""))
    how = {"count": args.dataloader_num_workers, "context": args.dataloader_multiprocessing_context}
    how["seed"] = [args.seed, source.comm.rank, training, zlib.crc32(name.encode())]
    workers = partial(Workers, **how, timeout=source.timeout) if args.dataloader_num_workers and recipe.calls else None
    cut = accounting.Cut.of(args, recipe.packing)
    return replace(
        options,
        local_shuffle_buffer_size=recipe.shuffle_buffer if training else None,
        # TRL passes `seed` to shuffle(), where Trainer's own sampler would prefer `data_seed`.
        local_shuffle_seed=data_seed(args) if recipe.shuffle_seed in (None, args.seed) else recipe.shuffle_seed,
        # In a mix, rows are decoded before they meet those of other sources.
        transform=RecipeTransform(recipe, keep if removes else None, cut, make_workers=workers)
        if recipe.calls or is_mixed
        else None,
        id_column=source.id_column if training or source.screening.exclusion.lines else None,
        screening=source.screening,
        expected_rows=source.num_rows,
    )


class RowCollator(Collator):
    """Gives a `data_collator` a list of rows, as `datasets` does. A pack is one row, shaped as TRL shapes it."""

    window = 4

    def __init__(
        self,
        collate: Callable[[list[Row]], Any],
        decoder: Decoder,
        packing: Packing | None,
        workers: int,
        is_mixed: bool,
    ) -> None:
        self._decoder, self._is_mixed = decoder, is_mixed
        self._collate, self._packing, self.threads = collate, packing, min(workers, self.window)

    def prepare(self, units: Units) -> Cut:
        return lambda start, stop: self._batch(units.slice(start, stop))

    def try_rows(self, batch_size: int, table: pa.Table) -> None:
        for start in range(0, len(table), batch_size):
            rows = table.slice(start, batch_size)
            self._batch(Units(rows, np.arange(len(rows) + 1)))

    def _batch(self, units: Units) -> Any:
        rows = self._rows(units)
        with users_code:
            return self._collate(rows)

    def _rows(self, units: Units) -> list[Row]:
        if self._packing is None:
            rows = self._decoder.rows(units.table)
            if not self._is_mixed:
                return rows
            # A row of a mix has nulls in the other sources' columns.
            return [{name: value for name, value in row.items() if value is not None} for row in rows]
        table = columns.visible(units.table)
        lengths = token_counts(table)
        edges = columns.offsets_of(lengths)[units.bounds]
        packs = {name: pa.LargeListArray.from_arrays(edges, flat) for name, flat in token_values(table).items()}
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
    if stream.options.packing:
        inputs |= NO_CACHE
        if not _takes_use_cache(trainer.accelerator.unwrap_model(trainer.model)):
            del inputs["use_cache"]
    return inputs


def batch_tokens(batch: Any, step: Step) -> tuple[int, int]:
    """The real tokens in a batch, and its tokens with the padding. Both are 0 if nothing tells the two apart."""
    ids, mask = (batch.get(name) if isinstance(batch, Mapping) else None for name in ("input_ids", "attention_mask"))
    if not isinstance(ids, torch.Tensor):
        return 0, 0
    if step.is_filler or (step.tokens and len(ids) <= step.size):
        return min(step.tokens, ids.numel()), ids.numel()
    # The collator has tokenised the rows, or joined a pair.
    has_mask = isinstance(mask, torch.Tensor) and mask.shape == ids.shape
    return (int(torch.count_nonzero(mask)), ids.numel()) if has_mask else (0, 0)


def _takes_use_cache(model: Any) -> bool:
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    return "use_cache" in inspect.signature(base.forward).parameters
