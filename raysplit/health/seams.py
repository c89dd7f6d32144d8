"""Every name that raysplit leans on and that its library has not promised to keep, and the check that they are there.

An override of a method that has been renamed would never run, and nothing would say so.
"""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from types import CodeType
from typing import Any, NamedTuple

from packaging.version import Version

from raysplit.errors import InputError
from raysplit.health.logs import warn_once

# What `make matrix` runs: the oldest release of each library that is allowed, and then any newer ones.
TESTED = {
    "ray": ("2.56.0", "2.61.0"),
    "torch": ("2.10.0", "2.13.0", "2.14.1"),
    "transformers": ("5.17.0", "5.27.1"),
    "trl": ("1.14.0", "1.20.0", "1.21.0"),
    "accelerate": ("1.12.0", "1.16.0"),
    "datasets": ("4.7.0", "5.2.0"),
    "deepspeed": ("0.19.1", "0.20.3", "0.20.4"),
}


class Seam(NamedTuple):
    owner: str  # a module, or "module:attribute"
    has: str = ""  # attributes of the owner
    uses: str = ""  # names in the owner's own code: the fields that it sets, and the functions that it defines inside
    calls: str = ""  # methods that raysplit overrides, which it must both have and use

    @property
    def library(self) -> str:
        return self.owner.partition(":")[0].partition(".")[0]


_TRAINER = "transformers.trainer:Trainer"
_OPERATORS = "ray.data._internal.logical.operators"
_SPLIT = "ray.data._internal.iterator.stream_split_iterator"
_TRAIN = "ray.train.v2._internal"

_OF_EVERY_RUN = (
    Seam(
        _TRAINER,
        calls="""
            _finalize_training _get_num_items_in_batch _init_training_state _load_best_model _load_from_checkpoint
            _load_optimizer_and_scheduler _prepare_for_training _prepare_input _save _save_checkpoint
            _save_optimizer_and_scheduler _save_rng_state _track_num_input_tokens get_batch_samples
            set_initial_training_values
        """,
        has="""
            _get_collator_with_removed_columns _get_dataloader _get_eval_sampler _get_output_dir _get_train_sampler
            _set_signature_columns_if_needed
        """,
        uses="_created_lr_scheduler _loss_shifts_labels _signature_columns _tr_loss _train_batch_size gather_function",
    ),
    Seam(f"{_TRAINER}.training_step", uses="current_gradient_accumulation_steps"),
    Seam("transformers.training_args:TrainingArguments", has="_setup_devices"),
    Seam("accelerate.accelerator:Accelerator", calls="prepare_data_loader"),
    Seam("accelerate.state:GradientState", has="_add_dataloader _remove_dataloader _set_sync_gradients"),
    Seam("accelerate.state:PartialState", has="_shared_state"),
    Seam("datasets.iterable_dataset:IterableDataset", has="_resolve_features"),
    Seam("datasets.iterable_dataset", has="ExamplesIterable"),
    Seam("torch.distributed:ProcessGroup", has="_get_sequence_number_for_group"),
    Seam("torch.distributed:ProcessGroupGloo", has="_Options"),
    Seam("torch.distributed:ProcessGroupGloo._Options", has="_devices _timeout"),
    Seam("ray._private.auto_init_hook", has="enable_auto_connect"),
    Seam(f"{_OPERATORS}.streaming_split_operator:StreamingSplit", uses="equal"),
    Seam(f"{_OPERATORS}.read_operator:Read", uses="compute datasource"),
    Seam(f"{_OPERATORS}.map_operator:StreamingRepartition", uses="strict target_num_rows_per_block"),
    Seam(f"{_OPERATORS}.map_operator:MapBatches", uses="batch_size min_rows_per_bundled_input ray_remote_args"),
    # `cluster/steps.py` knows these steps by the names of the functions inside them.
    Seam("ray.data.dataset:Dataset.random_sample", uses="fraction random_sample"),
    Seam("ray.data.dataset:Dataset.streaming_train_test_split", uses="random_split"),
    Seam("ray.actor:ActorHandle", has="_actor_id"),
    Seam("ray.data.context:DataContext", uses="_execution_idx"),
    Seam("ray.data.dataset:Dataset", has="__setstate__ _from_parent", uses="_deep_copy _logical_plan"),
    Seam("ray.data.datasource.path_util", has="_resolve_paths_and_filesystem"),
    Seam("ray.data.datasource.file_based_datasource:FileBasedDatasource", uses="_shuffle"),
    Seam(f"{_SPLIT}:StreamSplitDataIterator", has="_on_iteration_end", uses="_coord_actor"),
    Seam(f"{_SPLIT}:SplitCoordinator", uses="_base_dataset _current_executor"),
    Seam("ray.data._internal.progress.tqdm_progress:TqdmSubProgressBar", uses="_bar"),
    Seam("ray.train.utils", has="_in_ray_train_worker"),
    Seam(f"{_TRAIN}.exceptions", has="UserExceptionWithTraceback"),
    Seam(f"{_TRAIN}.execution.context", has="get_train_context"),
    Seam(f"{_TRAIN}.execution.context:TrainContext", uses="controller_actor execution_context train_run_context"),
    Seam(f"{_TRAIN}.execution.context:TrainRunContext", uses="run_config"),
    Seam(f"{_TRAIN}.execution.storage:StorageContext", has="_check_validation_file"),
    Seam(f"{_TRAIN}.execution.worker_group.thread_runner:ThreadRunner", has="get_exception_queue"),
)


def _of_trl(prefix: str, calls: str, uses: str) -> tuple[Seam, ...]:
    own = Seam(f"trl.trainer.{prefix.lower()}_trainer:{prefix}Trainer", calls=calls, uses=uses)
    return Seam("trl.trainer.base_trainer", has="_BaseTrainer"), own


_GENERATES = "_generate _generate_and_score_completions"
_REWARDS = f"{_GENERATES} _calculate_rewards _get_per_token_logps_and_entropies"
_BUFFERS = "_buffered_inputs _logs _metrics _step"
_REWARD_LOGS = f"{_BUFFERS} _pending_extra_logs frac_reward_zero_std step_time"
EVERY_RUN = "every run"

# By the feature that needs them. A name that has gone stops only the runs that use its feature.
SEAMS: dict[str, tuple[Seam, ...]] = {
    EVERY_RUN: _OF_EVERY_RUN,
    "SFT": _of_trl("SFT", "_prepare_dataset", "_func add_eos build_labels mask_columns tokenize_fn truncate"),
    "DPO": _of_trl("DPO", "_prepare_dataset", "chosen_ids extract_prompt prompt_ids tokenize_fn"),
    "Reward": _of_trl("Reward", "_prepare_dataset", "chosen_ids tokenize_fn"),
    "KTO": (
        *_of_trl("KTO", "_prepare_dataset", "add_eos add_kl_completion_ids calculate_KL completion_ids tokenize_fn"),
        Seam("trl.data_utils:unpair_preference_dataset", uses="_unpair_row"),
    ),
    "GRPO": _of_trl("GRPO", _REWARDS, _REWARD_LOGS),
    "RLOO": _of_trl("RLOO", _REWARDS, _REWARD_LOGS),
    "Distillation": _of_trl("Distillation", _GENERATES, f"{_BUFFERS} num_items_in_batch"),
    "packing": (Seam("trl.data_utils:pack_dataset", uses="_pack_bfd _pack_wrapped on_seq_length_overflow seq_length"),),
    "DeepSpeed": (
        Seam("deepspeed.ops.op_builder.builder:OpBuilder", has="jit_load"),
        Seam("transformers.training_args:TrainingArguments", uses="deepspeed_plugin hf_deepspeed_config"),
        Seam("deepspeed.ops", has="__compatible_ops__"),
        Seam(
            "deepspeed.runtime.engine:DeepSpeedEngine",
            uses="_config gather_16bit_weights_on_model_save load_universal_checkpoint",
        ),
        Seam(
            "deepspeed.runtime.lr_schedules:WarmupDecayLR", uses="inverse_log_warm_up total_num_steps warmup_num_steps"
        ),
    ),
    "Ulysses": (
        Seam(_TRAINER, uses="deepspeed_ulysses_dl_adapter"),
        Seam("transformers.configuration_utils:PreTrainedConfig", has="_attn_implementation"),
        Seam("accelerate.utils:DeepSpeedSequenceParallelConfig", has="sp_disable_in_eval"),
    ),
    "FSDP2": (
        Seam(_TRAINER, uses="is_distributed_loading_by_transformers"),
        Seam("transformers.modeling_utils:PreTrainedModel", calls="gather_sharded_state_dict_for_save"),
        Seam("transformers.core_model_loading", has="revert_weight_conversion"),
    ),
    "push_to_hub": (Seam(_TRAINER, calls="_push_from_checkpoint", has="_finish_current_push", uses="hf_api"),),
    "neftune_noise_alpha": (
        Seam("transformers.integrations.neftune:neftune_post_forward_hook", uses="neftune_noise_alpha"),
    ),
    "enable_jit_checkpoint": (
        Seam("transformers.trainer_jit_checkpoint:CheckpointManager", has="setup_signal_handler"),
    ),
    "fold": (
        Seam("transformers.configuration_utils:PreTrainedConfig", has="_attn_implementation"),
        Seam("transformers.modeling_utils:PreTrainedModel", has="_supports_attention_backend _supports_sdpa"),
        Seam("torch.nn:Module", has="_compiled_call_impl", uses="_forward_hooks _forward_pre_hooks"),
        Seam("torch:Tensor", has="_version"),
        Seam("torch.utils._pytree", has="tree_leaves tree_map_only"),
    ),
    # No trainer asks for the rest. Without its name the first three fail at once, and the others are left out.
    "ddp_timeout": (Seam("torch.distributed.distributed_c10d", has="_set_pg_timeout"),),
    "local_cluster": (
        Seam("ray._private.ray_constants", has="ENABLE_RAY_CLUSTER"),
        Seam("ray._raylet:Config", has="initialize"),
    ),
    "Ray Data's column calls after read_files": (
        Seam("ray.data._internal.planner.plan_expression.expression_evaluator", has="eval_projection"),
    ),
    "pre-emption notices": (Seam(f"{_TRAIN}.execution.context:TrainContext", uses="preemption_context"),),
    "each row's loss under SFT's default loss_type": (
        Seam("trl.trainer.sft_trainer:SFTTrainer", uses="fused_lm_head log_probs"),
    ),
}


def check_seams(features: Iterable[str] = (), imported_only: bool = False) -> None:
    """Checks the names that every run needs, and those of these features.

    With `imported_only`, libraries that this process does not use are passed over.
    """
    needed = [seam for feature in (EVERY_RUN, *features) for seam in SEAMS[feature]]
    for library in _libraries(imported_only):
        tested = TESTED[library]
        version = metadata.version(library)
        span = " to ".join(dict.fromkeys((tested[0], tested[-1])))
        if lost := [name for seam in needed if seam.library == library for name in _missing(seam)]:
            raise InputError(
                f"{library} {version} lacks what this run relies on: {', '.join(lost)}. raysplit is tested with "
                f'{library} {span}. Run pip install "{library}=={tested[-1]}" on every node, or upgrade raysplit.'
            )
        if Version(version).release[:2] > Version(tested[-1]).release[:2]:
            warn_once(f"{library} {version} is newer than raysplit has been tested with ({span}).")


def lost_features() -> dict[str, str]:
    """Returns each feature that cannot work with the installed releases, and the release that is the cause."""
    installed = _libraries(imported_only=False)
    return {
        feature: f"{seam.library} {metadata.version(seam.library)}"
        for feature, seams in SEAMS.items()
        for seam in seams
        if seam.library in installed and _missing(seam)
    }


def _libraries(imported_only: bool) -> list[str]:
    def is_there(library: str) -> bool:
        is_imported = ("ray.train" if library == "ray" else library) in sys.modules
        return is_imported or not (imported_only or importlib.util.find_spec(library) is None)

    return list(filter(is_there, TESTED))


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
