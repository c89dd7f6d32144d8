"""Every name that raysplit leans on and that its library has not promised to keep, and the check that they are there.

An override of a method that has been renamed would never run, and nothing would say so.
"""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from importlib import metadata
from types import CodeType
from typing import Any, NamedTuple

from packaging.version import Version

from raysplit.errors import InputError
from raysplit.health.logs import warn_once

# What `make matrix` runs: the oldest release of each library that is allowed, and then any newer ones.
TESTED = {
    "ray": ("2.58.0", "2.61.0"),
    "torch": ("2.13.0", "2.14.1"),
    "transformers": ("5.23.0", "5.27.1"),
    "trl": ("1.17.1", "1.20.0"),
    "accelerate": ("1.16.0",),
    "datasets": ("5.2.0",),
    "deepspeed": ("0.20.3",),
}


class Seam(NamedTuple):
    owner: str  # a module, or "module:attribute"
    has: str = ""  # attributes of the owner
    uses: str = ""  # names in the owner's own code: the fields that it sets, and the functions that it defines inside
    calls: str = ""  # methods that raysplit overrides, which it must both have and use

    @property
    def library(self) -> str:
        return self.owner.partition(":")[0].partition(".")[0]


_TRAIN = "ray.train.v2._internal"
SEAMS = (
    Seam(
        "transformers.trainer:Trainer",
        calls="""
            _finalize_training _get_num_items_in_batch _init_training_state _load_best_model _load_from_checkpoint
            _load_optimizer_and_scheduler _prepare_for_training _save_checkpoint _save_optimizer_and_scheduler
            _push_from_checkpoint _save _save_rng_state _track_num_input_tokens _validate_args floating_point_ops
            get_batch_samples set_initial_training_values
        """,
        has="""
            _get_collator_with_removed_columns _get_output_dir _prepare_inputs _set_signature_columns_if_needed
            _finish_current_push _get_dataloader _get_eval_sampler _get_train_sampler get_cp_size get_sp_size
            get_tp_size
        """,
        uses="""
            _created_lr_scheduler _loss_shifts_labels _signature_columns _tr_loss _train_batch_size
            average_tokens_across_devices
            current_gradient_accumulation_steps deepspeed_ulysses_dl_adapter gather_function hf_api model_wrapped
        """,
    ),
    Seam("transformers.trainer:Trainer.training_step", uses="current_gradient_accumulation_steps"),
    Seam(
        "transformers.training_args:TrainingArguments",
        has="_setup_devices",
        uses="deepspeed_plugin hf_deepspeed_config",
    ),
    Seam("transformers.modeling_utils:PreTrainedModel", calls="gather_sharded_state_dict_for_save"),
    Seam("transformers.configuration_utils:PreTrainedConfig", has="_attn_implementation"),
    Seam("transformers.trainer_jit_checkpoint:CheckpointManager", has="setup_signal_handler"),
    Seam("transformers.core_model_loading", has="revert_weight_conversion"),
    Seam("transformers.integrations.neftune:neftune_post_forward_hook", uses="neftune_noise_alpha"),
    Seam("trl.trainer.base_trainer", has="_BaseTrainer"),
    Seam(
        "trl.trainer.sft_trainer:SFTTrainer",
        calls="_prepare_dataset",
        uses="""
            _func add_eos build_labels completion_only_loss fused_lm_head log_probs mask_columns padding_free
            tokenize_fn truncate
        """,
    ),
    Seam(
        "trl.trainer.dpo_trainer:DPOTrainer",
        calls="_prepare_dataset",
        uses="chosen_ids extract_prompt prompt_ids tokenize_fn",
    ),
    Seam("trl.trainer.reward_trainer:RewardTrainer", calls="_prepare_dataset", uses="chosen_ids tokenize_fn"),
    Seam(
        "trl.trainer.kto_trainer:KTOTrainer",
        calls="_prepare_dataset",
        uses="add_eos add_kl_completion_ids calculate_KL completion_ids tokenize_fn",
    ),
    Seam("trl.data_utils:unpair_preference_dataset", uses="_unpair_row"),
    *(
        Seam(
            f"trl.trainer.{name.lower()}_trainer:{name}Trainer",
            calls="_calculate_rewards _generate _generate_and_score_completions _get_per_token_logps_and_entropies",
            uses="_buffered_inputs _logs _metrics _pending_extra_logs _step frac_reward_zero_std step_time",
        )
        for name in ("GRPO", "RLOO")
    ),
    Seam(
        "trl.trainer.distillation_trainer:DistillationTrainer",
        calls="_generate _generate_and_score_completions",
        uses="_buffered_inputs _logs _metrics _step num_items_in_batch",
    ),
    Seam("trl.data_utils:pack_dataset", uses="_pack_bfd _pack_wrapped on_seq_length_overflow seq_length"),
    Seam("accelerate.accelerator:Accelerator", calls="prepare_data_loader"),
    Seam("accelerate.state:GradientState", has="_add_dataloader _remove_dataloader"),
    Seam("accelerate.state:PartialState", has="_shared_state"),
    Seam("datasets.iterable_dataset:IterableDataset", has="_resolve_features"),
    Seam("datasets.iterable_dataset", has="ExamplesIterable"),
    Seam("torch.distributed.distributed_c10d", has="_set_pg_timeout"),
    Seam("torch.distributed:PrefixStore", has="_underlying_non_prefix_store"),
    Seam("torch.distributed:ProcessGroup", has="_get_sequence_number_for_group"),
    Seam("torch.distributed:ProcessGroupGloo", has="_Options"),
    Seam("torch.distributed:ProcessGroupGloo._Options", has="_devices _timeout"),
    Seam("deepspeed.ops", has="__compatible_ops__"),
    Seam(
        "deepspeed.runtime.engine:DeepSpeedEngine",
        uses="_config gather_16bit_weights_on_model_save load_universal_checkpoint",
    ),
    Seam("deepspeed.runtime.lr_schedules:WarmupDecayLR", uses="inverse_log_warm_up total_num_steps warmup_num_steps"),
    Seam("ray._private.ray_constants", has="ENABLE_RAY_CLUSTER"),
    Seam("ray._private.auto_init_hook", has="enable_auto_connect"),
    Seam("ray._raylet:Config", has="initialize"),
    Seam("ray.data._internal.logical.operators.streaming_split_operator:StreamingSplit", uses="equal"),
    Seam("ray.data._internal.logical.operators.read_operator:Read", uses="compute datasource"),
    Seam("ray.data.context:DataContext", uses="_execution_idx"),
    Seam(
        "ray.data._internal.logical.operators.map_operator:StreamingRepartition",
        uses="strict target_num_rows_per_block",
    ),
    Seam("ray.data.dataset:Dataset", has="_from_parent", uses="_logical_plan"),
    Seam("ray.data.datasource.path_util", has="_resolve_paths_and_filesystem"),
    Seam("ray.data.datasource.file_based_datasource:FileBasedDatasource", uses="_shuffle"),
    Seam(
        "ray.data._internal.iterator.stream_split_iterator:StreamSplitDataIterator",
        has="_on_iteration_end",
        uses="_coord_actor",
    ),
    Seam("ray.data._internal.iterator.stream_split_iterator:SplitCoordinator", uses="_base_dataset _current_executor"),
    Seam(
        "ray.data._internal.progress.tqdm_progress:TqdmSubProgressBar",
        has="refresh set_description update update_absolute",
        uses="_bar",
    ),
    Seam("ray.train:DataConfig", has="_resolve_execution_options", uses="_datasets_to_split _enable_shard_locality"),
    Seam("ray.train.utils", has="_in_ray_train_worker"),
    Seam(f"{_TRAIN}.exceptions", has="UserExceptionWithTraceback"),
    Seam(f"{_TRAIN}.execution.context", has="get_train_context"),
    Seam(f"{_TRAIN}.execution.context:TrainContext", uses="execution_context preemption_context train_run_context"),
    Seam(f"{_TRAIN}.execution.context:TrainRunContext", uses="run_id"),
    Seam(f"{_TRAIN}.execution.storage:StorageContext", has="_check_validation_file"),
    Seam(f"{_TRAIN}.execution.worker_group.thread_runner:ThreadRunner", has="get_exception_queue"),
)


def check_seams(imported_only: bool = False) -> None:
    """With `imported_only`, libraries that this process does not use are passed over."""
    for library, tested in TESTED.items():
        module = "ray.train" if library == "ray" else library
        if module not in sys.modules and (imported_only or importlib.util.find_spec(library) is None):
            continue
        version = metadata.version(library)
        span = " to ".join(dict.fromkeys((tested[0], tested[-1])))
        if lost := [name for seam in SEAMS if seam.library == library for name in _missing(seam)]:
            raise InputError(
                f"{library} {version} has moved what raysplit relies on: {', '.join(lost)}. raysplit is tested with "
                f'{library} {span}. Run pip install "{library}=={tested[-1]}" on every node, or upgrade raysplit.'
            )
        if Version(version).release[:2] > Version(tested[-1]).release[:2]:
            warn_once(f"{library} {version} is newer than raysplit has been tested with ({span}).")


def _missing(seam: Seam) -> list[str]:
    module, _, path = seam.owner.partition(":")
    try:
        owner = importlib.import_module(module)
        for name in filter(None, path.split(".")):
            owner = _original(getattr(owner, name), name)
    except (ImportError, AttributeError):
        return [seam.owner]
    used = set(_names_in(owner)) if seam.uses or seam.calls else set()
    lost = {name for name in f"{seam.has} {seam.calls}".split() if not hasattr(owner, name)}
    return [f"{path or module}.{name}" for name in sorted(lost | (set(f"{seam.uses} {seam.calls}".split()) - used))]


def _original(thing: Any, name: str) -> Any:
    """A profiler or a script may have put a function of its own in a method's place, which calls the method."""
    if not inspect.isfunction(thing) or thing.__code__.co_name == name or hasattr(thing, "__wrapped__"):
        return thing
    known = inspect.getclosurevars(thing)
    held = (*known.nonlocals.values(), *known.globals.values())
    return next((each for each in held if inspect.isfunction(each) and each.__name__ == name), thing)


def _names_in(thing: Any) -> Iterator[str]:
    """The attributes, the functions and the strings that its compiled code mentions."""
    thing = getattr(getattr(thing, "__ray_metadata__", None), "modified_class", thing)
    if isinstance(thing, type):
        for kind in thing.__mro__:
            yield from vars(kind).get("__annotations__", ())
            for member in vars(kind).values():
                yield from _names_in(member) if inspect.isfunction(member) else ()
    elif isinstance(thing, CodeType):
        yield from (*thing.co_names, *thing.co_varnames)
        for constant in thing.co_consts:
            yield from _names_in(constant)
    elif isinstance(thing, tuple):
        yield from (name for name in thing if isinstance(name, str))
    elif isinstance(thing, str):
        yield thing
    elif inspect.isfunction(thing):
        yield from _names_in(inspect.unwrap(thing).__code__)
