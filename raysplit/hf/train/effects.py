"""What becomes of each training argument on a stream: it takes effect, or the user is told."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from transformers import Trainer

from raysplit.hf.data.dataset import StreamDataset
from raysplit.hf.data.lengths import STRATEGIES
from raysplit.hf.data.opening import is_streamed
from raysplit.stream.interface import BatchStream, Stream, stream_behind

_ALWAYS = "its workers last as long as it does, work a round ahead, and keep the rows in order"
_OWN_BATCHES = "each rank makes its own batches, and no row is repeated to even them out"

# These do nothing on a stream. A value other than the default gets a warning, with this reason.
WITHOUT_EFFECT = {
    "dataloader_persistent_workers": _ALWAYS,
    "dataloader_prefetch_factor": _ALWAYS,
    "dataloader_in_order": _ALWAYS,
    "dataset_num_proc": "rows are tokenised as they arrive. For more processes, set dataloader_num_workers",
    "sortish_sampler": 'use train_sampling_strategy="group_by_length"',
    "eval_use_gather_object": "predictions are gathered as tensors, so that fillers can be left out",
    "precompute_ref_batch_size": "reference log-probabilities cannot be computed in advance",
}
# These bear on data, order or resuming. They take effect, or are refused, but for the cases in `warnings`.
IN_EFFECT = """
    per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps num_train_epochs max_steps
    average_tokens_across_devices auto_find_batch_size include_num_input_tokens_seen eval_do_concat_batches
    eval_accumulation_steps include_for_metrics batch_eval_metrics prediction_loss_only save_only_model save_strategy
    save_steps save_on_each_node save_total_limit enable_jit_checkpoint load_best_model_at_end ignore_data_skip
    restore_callback_states_from_checkpoint resume_from_checkpoint full_determinism seed data_seed accelerator_config
    parallelism_config dataloader_drop_last dataloader_num_workers dataloader_pin_memory remove_unused_columns
    dataloader_multiprocessing_context
    label_names train_sampling_strategy length_column_name chat_template_path dataset_text_field dataset_kwargs
    eos_token pad_token max_length truncation_mode shuffle_dataset packing packing_strategy padding_free
    pad_to_multiple_of eval_packing completion_only_loss assistant_only_loss precompute_ref_log_probs
""".split()  # noqa: SIM905


def warnings(trainer: Trainer) -> Iterator[str]:
    args = trainer.args
    train = trainer.train_dataset
    evaluated = trainer.eval_dataset
    evaluated = list(filter(is_streamed, evaluated.values() if isinstance(evaluated, Mapping) else [evaluated]))
    if not is_streamed(train) and not evaluated:
        return
    defaults = {each.name: each.default for each in dataclasses.fields(args)}
    found = {name: why for name, why in WITHOUT_EFFECT.items() if getattr(args, name, None) != defaults.get(name)}
    for name, usual in (("split_batches", False), ("dispatch_batches", False), ("even_batches", True)):
        if getattr(args.accelerator_config, name) not in (None, usual):
            found[f"accelerator_config's {name}"] = _OWN_BATCHES
    if args.dataloader_drop_last and trainer.eval_dataset is not None:
        found["dataloader_drop_last in evaluation"] = "every row is scored"
    if getattr(args, "packing", False) and args.truncation_mode != "keep_start":
        found["truncation_mode"] = "with packing, packing_strategy says what becomes of a long row"
    if isinstance(train, BatchStream):
        found |= _overruled(args, stream_behind(train))
    elif isinstance(train, StreamDataset) and args.data_seed is not None and not _is_seeded(args, train):
        found["data_seed"] = "it seeds the stream's shuffle, and this one has none. Seed the shuffle in Ray Data"
    own_streams = [stream_behind(each) for each in evaluated if isinstance(each, BatchStream)]
    if any(each.batches.batch_size != args.per_device_eval_batch_size for each in own_streams):
        found["per_device_eval_batch_size"] = "iter_torch_batches has its own batch_size"
    yield from (f"{name} has no effect on a stream: {why}." for name, why in found.items())


def _is_seeded(args: Any, data: StreamDataset) -> bool:
    return (
        data.recipe.shuffle_buffer is not None
        or getattr(args, "shuffle_dataset", False)
        or args.train_sampling_strategy == "group_by_length"
        or (args.train_sampling_strategy != "sequential" and not data.source.facts.shuffled)
    )


def _overruled(args: Any, stream: Stream) -> dict[str, str]:
    strategy = STRATEGIES.get(args.train_sampling_strategy)
    source = stream.first_source
    has_other_seed = source.shuffle_buffer is not None and args.data_seed not in (None, source.shuffle_seed)
    given = {
        "dataloader_drop_last": (args.dataloader_drop_last and not stream.batches.drop_last, "drop_last"),
        "train_sampling_strategy": (strategy not in (None, stream.batches.balance), f'balance="{strategy}"'),
        "dataloader_num_workers": (args.dataloader_num_workers, "prefetch_batches"),
        "data_seed": (has_other_seed, "local_shuffle_seed"),
    }
    return {name: f"pass {own} to iter_torch_batches" for name, (is_set, own) in given.items() if is_set}


def wants_random_order(trainer: Any, data: StreamDataset | BatchStream) -> bool:
    """Whether the stock trainer would shuffle these rows if they were in memory, which it does without being asked."""
    if isinstance(data, StreamDataset) and data.recipe.keeps_order:
        return False
    args = trainer.args
    if trainer.raysplit.kind.generates:
        return bool(args.shuffle_dataset)
    return args.train_sampling_strategy != "sequential" or getattr(args, "shuffle_dataset", False)


def order_warning(trainer: Any, stream: Stream) -> str | None:
    """Collective. Says where "sequential" does not give the order that a user may expect of it."""
    is_shuffled = all(each.shuffled for each in stream.facts) or stream.first_source.shuffle_buffer is not None
    data, kind = trainer.train_dataset, trainer.raysplit.kind
    if kind.generates or trainer.args.train_sampling_strategy != "sequential":
        return None
    if not kind.keeps_batches:
        return 'train_sampling_strategy is "sequential", but the training set is shuffled.' if is_shuffled else None
    if is_shuffled or (isinstance(data, StreamDataset) and data.recipe.keeps_order):
        return None
    return (
        "The training set is not shuffled, and KTO trains rows in the order in which they are stored, as it does in "
        "memory. Use raysplit.read_files(shuffle=True)."
    )
