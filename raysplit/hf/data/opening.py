"""Opening the stream that stands in for one of a trainer's data loaders, as the trainer's arguments ask."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
from transformers import Trainer

from raysplit.errors import InputError
from raysplit.files.features import Decoder
from raysplit.hf.data.collating import RowCollator, collate_function, joins_rows, takes_arrays
from raysplit.hf.data.dataset import StreamDataset
from raysplit.hf.data.finishing import for_the_trainer
from raysplit.hf.data.lengths import STRATEGIES, RowLengths, cost_model
from raysplit.hf.data.replay import RecipeTransform
from raysplit.hf.data.source import BEFORE_THE_GROUP
from raysplit.hf.data.steps import within_max_tokens
from raysplit.hf.data.workers import LoaderWorkers
from raysplit.hf.parallel.parallelism import Parallelism
from raysplit.hf.parallel.ulysses import check_ulysses
from raysplit.hf.train.global_batch import held_batch
from raysplit.hf.trl import accounting
from raysplit.hf.trl.prompts import Generations
from raysplit.hf.trl.trainers import Kind
from raysplit.stream.interface import (
    Balance,
    BatchOptions,
    BatchStream,
    Inputs,
    Options,
    Part,
    Placement,
    SourceOptions,
    Stream,
    stream_behind,
)


class Purpose(NamedTuple):
    """What a stream is opened for."""

    name: str  # in messages
    is_training: bool = False
    allows_any_order: bool = False  # so its rows may be grouped by length


TRAINING = Purpose("the training set", is_training=True)
PREDICTING = Purpose("an evaluation set")
SCORING = Purpose("an evaluation set", allows_any_order=True)  # only the mean loss is wanted


def is_streamed(data: Any) -> bool:
    return isinstance(data, StreamDataset | BatchStream)


def data_seed(args: Any) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def open_stream(trainer: Trainer, kind: Kind, data: StreamDataset | BatchStream, purpose: Purpose) -> Stream:
    """Returns the stream of a data set of the trainer's, which is of this `kind`."""
    groups = Parallelism.of_trainer(trainer)
    if isinstance(data, BatchStream):
        return _users_stream(trainer.args, groups, stream_behind(data), purpose)
    data = for_the_trainer(trainer, kind, data)
    comm = data.source.comm
    batches = _batch_options(trainer, kind, data, purpose)
    if groups.sequence > 1:
        check_ulysses(batches)
    if comm.world == 1 < trainer.args.world_size:
        raise InputError(BEFORE_THE_GROUP)
    lengths = RowLengths.of(trainer)
    options = Options(
        batches=batches,
        lengths=lengths,
        tokens=lengths.tokens,
        resumable=purpose.is_training,
        timeout=data.source.timeout,
        leader=0 if kind.generates else groups.leader(comm.rank, purpose.is_training),
        is_evaluation=not purpose.is_training,
    )
    if not purpose.is_training:
        options = within_max_tokens(trainer, options)
    collator = _collator(trainer, kind, data, purpose)
    parts = {}
    for name, part in data.parts.items():
        own = _source_options(trainer, kind, part, purpose, name)
        parts[name] = Part(part.source.open(), replace(own, trial=_trial(lengths, part, collator, batches)))
    placement = Placement(pin_memory=trainer.args.dataloader_pin_memory and trainer.args.device.type == "cuda")
    return Stream(Inputs(parts, data.mix), options, collator, placement, purpose.name, comm)


def _users_stream(args: Any, groups: Parallelism, stream: Stream, purpose: Purpose) -> Stream:
    """One from `iter_torch_batches` keeps its own settings."""
    if purpose.is_training:
        _check_sizes(args, stream.batches)
    elif stream.batches.is_mixed:
        stream = stream.for_evaluation(purpose.name)
    stream.serve_a_trainer()
    if groups.group_size > 1:
        stream.join_group(groups.leader(args.process_index, purpose.is_training))
    if groups.sequence > 1:
        check_ulysses(stream.batches)
    return stream


def _check_sizes(args: Any, batches: BatchOptions) -> None:
    if batches.max_tokens is None and batches.batch_size != args.per_device_train_batch_size:
        raise InputError(
            f"iter_torch_batches has batch_size={batches.batch_size}, but per_device_train_batch_size is "
            f"{args.per_device_train_batch_size}. DeepSpeed and the logs go by the second, so make them equal."
        )
    if batches.balance == "update" and args.gradient_accumulation_steps % batches.steps_multiple_of:
        raise InputError(
            f'balance="update" deals {batches.steps_multiple_of} steps at a time, which would move rows between '
            f"updates. Set steps_multiple_of to gradient_accumulation_steps, {args.gradient_accumulation_steps}."
        )


def _batch_options(trainer: Trainer, kind: Kind, data: StreamDataset, purpose: Purpose) -> BatchOptions:
    args = trainer.args
    if len({part.recipe.packing for part in data.parts.values()}) > 1:
        raise InputError("The sources of the mix are packed in different ways. Pack the mix, and not its sources.")
    batches = BatchOptions(
        batch_size=args.per_device_eval_batch_size,
        packing=data.recipe.packing,
        balance=_balance(trainer, kind, data, purpose),
        cost_model=cost_model(trainer),
        padding_free=joins_rows(trainer),
    )
    if purpose.is_training:
        batches = replace(
            batches,
            batch_size=args.per_device_train_batch_size,
            drop_last=args.dataloader_drop_last,
            accumulation=args.gradient_accumulation_steps,
            global_batch=None if kind.generates else held_batch(args),
        )
    if not kind.generates:
        return batches
    sizes = Generations.of(args, data.source.comm.world, purpose.is_training)
    accumulation = sizes.in_a_cycle if purpose.is_training else None
    return replace(batches, batch_size=sizes.prompts, accumulation=accumulation, updates_at_once=sizes.cycle_updates)


def _balance(trainer: Trainer, kind: Kind, data: StreamDataset, purpose: Purpose) -> Balance | None:
    if purpose.is_training:
        return STRATEGIES.get(trainer.args.train_sampling_strategy)
    if not purpose.allows_any_order or kind.generates or kind.keeps_batches:
        return None
    lengths = RowLengths.of(trainer)
    return "window" if all(lengths.fit(part.head()) for part in data.parts.values()) else None


def _collator(trainer: Trainer, kind: Kind, data: StreamDataset, purpose: Purpose) -> RowCollator:
    is_mixed = data.mix is not None
    are_rows_decoded = is_mixed or data.recipe.calls  # by the transform
    decoder = Decoder() if are_rows_decoded else data.recipe.decoder
    collate = collate_function(trainer, kind, data, purpose.name, purpose.is_training)
    workers = trainer.args.dataloader_num_workers
    return RowCollator(collate, decoder, data.recipe.packing, workers, is_mixed, takes_arrays(trainer, kind, data))


def _source_options(trainer: Trainer, kind: Kind, data: StreamDataset, purpose: Purpose, name: str) -> SourceOptions:
    """Only a source of a mix has a `name`."""
    args = trainer.args
    source = data.source
    recipe = data.recipe
    needs_keys = purpose.is_training or source.skip_rules.exclusion.lines
    # TRL passes `seed` to shuffle(), where Trainer's own sampler would prefer `data_seed`.
    seed = data_seed(args) if recipe.shuffle_seed in (None, args.seed) else recipe.shuffle_seed
    return SourceOptions(
        transform=_transform(trainer, kind, data, purpose, name),
        id_column=source.id_column if needs_keys else None,
        shuffle_buffer=recipe.shuffle_buffer if purpose.is_training else None,
        shuffle_seed=seed,
        skip_rules=source.skip_rules,
        expected_rows=source.num_rows,
        legacy_rows=recipe.legacy_rows,
    )


def _transform(
    trainer: Trainer, kind: Kind, data: StreamDataset, purpose: Purpose, name: str
) -> RecipeTransform | None:
    args, source = trainer.args, data.source
    # In a mix, rows are decoded and transformed before they meet those of other sources.
    recipe = data.recipe.settled() if name else data.recipe
    if not (recipe.calls or name):
        return None
    keep = None
    if args.remove_unused_columns and not (recipe.on_access or kind.reads_columns_in_order):
        trainer._set_signature_columns_if_needed()
        keep = [*trainer._signature_columns, source.id_column, args.length_column_name]
    make_workers = None
    if args.dataloader_num_workers and recipe.calls:
        make_workers = partial(
            LoaderWorkers,
            count=args.dataloader_num_workers,
            context=args.dataloader_multiprocessing_context,
            timeout=source.timeout,
            seed=[args.seed, source.comm.rank, purpose.is_training, zlib.crc32(name.encode())],
        )
    recipe = replace(recipe, silenced=(*recipe.silenced, source.id_column or ""))
    return RecipeTransform(recipe, keep, accounting.Cut.of(args, recipe.packing), make_workers=make_workers)


def _trial(
    lengths: RowLengths, data: StreamDataset, collator: RowCollator, batches: BatchOptions
) -> Callable[[pa.Table], object] | None:
    """Returns the part of making a batch that may fail for one row, where bad rows are to be passed over."""
    if batches.packing or not data.source.skip_rules.max_bad_rows:
        return None
    if data.recipe.on_access or not lengths.fit(data.head()):
        return partial(collator.try_rows, batches.batch_size or 1)
    return collator.decoder.rows if collator.decoder.features else None  # rows with tokens need no collator for it
