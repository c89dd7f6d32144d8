"""Every change that raysplit makes to another library. Those that must be in place before it is called are made here.

The rest of what it does to a trainer is by subclassing, on that one object, in `prepare_trainer`.
"""

import functools
import os
import threading
from collections.abc import Iterable
from typing import Any

import wrapt

from raysplit.cluster import compat
from raysplit.cluster.storage import find_relative
from raysplit.cluster.worker import is_cpu_worker
from raysplit.hf.trl.trainers import KINDS, check_kind, is_sharded

# What is changed, and the module that does it. docs/architecture.md says why, and a test keeps the two alike.
PATCHES = {
    "TrainingArguments.__post_init__": "hf.patches",
    "CheckpointManager.setup_signal_handler": "hf.patches",
    "Trainer.__init__": "hf.patches",
    "_BaseTrainer.__new__": "hf.patches",
    "_prepare_dataset": "hf.patches",
    "transformers.trainer.hf_api": "hf.checkpoint.pushing",
    "_worker_info": "hf.data.workers",
    "TqdmSubProgressBar": "cluster.compat",
    "ENABLE_RAY_CLUSTER": "cluster.compat",
    "_execution_idx": "cluster.compat",
    "target_num_rows_per_block": "cluster.compat",
}


def this_process() -> str:
    return f"{os.uname().nodename} {os.getpid()}"


@wrapt.when_imported("transformers.training_args")
def _fit_arguments(module: Any) -> None:
    """On a CPU worker `use_cpu` becomes the default.

    Without it accelerate takes each worker for a job of its own, and TRL's configs refuse their own default of bf16.
    """
    construct = module.TrainingArguments.__post_init__

    @functools.wraps(construct)
    def post_init(args: Any) -> None:
        args.use_cpu = args.use_cpu or is_cpu_worker()
        if compat.in_train_worker() and isinstance(args.deepspeed, str) and args.deepspeed.endswith(".json"):
            from raysplit.zero.config import read_config

            read_config(args.deepspeed)  # transformers would take a path that it cannot find for base64
            args.deepspeed = str(find_relative(args.deepspeed))
        if compat.in_train_worker() and args.deepspeed:
            from raysplit.zero.comm import start_deepspeed

            start_deepspeed()  # under ZeRO-3, the next model to be loaded asks DeepSpeed for the world size
        construct(args)
        args._raysplit_process = this_process()

    module.TrainingArguments.__post_init__ = post_init


@wrapt.when_imported("transformers.trainer_jit_checkpoint")
def _leave_signals_to_the_main_thread(module: Any) -> None:
    """Ray trains on another thread, where `enable_jit_checkpoint` could not set its handler, and would crash."""
    set_up = module.CheckpointManager.setup_signal_handler

    @functools.wraps(set_up)
    def on_the_main_thread(manager: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            set_up(manager)

    module.CheckpointManager.setup_signal_handler = on_the_main_thread


def _has_a_stream(values: Iterable[Any]) -> bool:
    return any(
        _has_a_stream(each.values()) if type(each) is dict else getattr(type(each), "is_raysplit_stream", False)
        for each in values
    )


@wrapt.when_imported("trl.trainer.base_trainer")
def _refuse_other_trainers_at_once(module: Any) -> None:
    """They would otherwise fail in their own ways, some while the other ranks wait at a barrier."""

    def new(kind: type, *arguments: Any, **keywords: Any) -> Any:
        if _has_a_stream([*arguments, *keywords.values()]):
            check_kind(kind)
        return object.__new__(kind)

    module._BaseTrainer.__new__ = new


@wrapt.when_imported("transformers.trainer")
def _allow_checkpoints_of_sharded_models(module: Any) -> None:
    """`Trainer` refuses them because it cannot resume from them. A prepared one can."""
    construct = module.Trainer.__init__

    @functools.wraps(construct)
    def init(trainer: Any, model: Any = None, args: Any = None, *rest: Any, **keywords: Any) -> None:
        if args is None or not is_sharded(model) or not _has_a_stream([*rest, *keywords.values()]):
            return construct(trainer, model, args, *rest, **keywords)
        wanted, args.save_only_model = args.save_only_model, True
        try:
            return construct(trainer, model, args, *rest, **keywords)
        finally:
            args.save_only_model = wanted

    module.Trainer.__init__ = init


def _prepare_each_source(module: Any, name: str) -> None:
    """TRL prepares each source of a mix as if it were the only one."""
    kind = getattr(module, name)
    prepare = kind._prepare_dataset

    @functools.wraps(prepare)
    def prepare_dataset(trainer: Any, dataset: Any, processing_class: Any, args: Any, *rest: Any, **named: Any) -> Any:
        def prepare_part(part: Any) -> Any:
            # SFTTrainer has decided this once for all, by the first row that it saw.
            if getattr(args, "completion_only_loss", False) is None:
                trainer.completion_only_loss = {"prompt", "completion"} <= part.first_row_for_trl().keys()
            return prepare(trainer, part, processing_class, args, *rest, **named)

        if not (_has_a_stream([dataset]) and getattr(dataset, "mix", None)):
            return prepare(trainer, dataset, processing_class, args, *rest, **named)
        decided = getattr(trainer, "completion_only_loss", None)
        prepared = dataset.each(prepare_part)
        if decided is not None:
            trainer.completion_only_loss = decided
        return prepared

    kind._prepare_dataset = prepare_dataset


for _kind in (each for each in KINDS if not each.generates):
    wrapt.register_post_import_hook(functools.partial(_prepare_each_source, name=_kind.name), _kind.module)
