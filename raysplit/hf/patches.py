"""Every change that raysplit makes to another library. Those that must be in place before it is called are made here.

Each is made when its library is imported, so this module imports nothing heavy itself. The rest of what raysplit does
to a trainer is by subclassing, on that one object, in `prepare_trainer`.
"""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import wrapt

from raysplit.cluster import compat
from raysplit.cluster.worker import is_cpu_worker
from raysplit.hf.train import as_given
from raysplit.hf.trl.trainers import KINDS, check_kind, is_sharded
from raysplit.turns import users_code

# What is changed, and the module that does it. docs/architecture.md says why, and a test keeps the two alike.
PATCHES = {
    "TrainingArguments.__post_init__": "hf.patches",
    "CheckpointManager.setup_signal_handler": "hf.patches",
    "PreTrainedTokenizerBase": "hf.patches",
    "Trainer.__init__": "hf.patches",
    "_BaseTrainer.__new__": "hf.patches",
    "_prepare_dataset": "hf.patches",
    "dataloader_num_workers": "hf.patches",
    "transformers.trainer.hf_api": "hf.checkpoint.pushing",
    "TqdmSubProgressBar": "cluster.compat",
    "ENABLE_RAY_CLUSTER": "cluster.compat",
    "enable_auto_connect": "cluster.compat",
    "_execution_idx": "cluster.compat",
    "target_num_rows_per_block": "cluster.compat",
    "equal": "cluster.compat",
    "compute": "cluster.compat",
}


@wrapt.when_imported("transformers.training_args")
def _fit_arguments(module: Any) -> None:
    """On a CPU worker `use_cpu` becomes the default.

    Without it accelerate takes each worker for a job of its own, and TRL's configs refuse their own default of bf16.
    """
    construct = module.TrainingArguments.__post_init__

    @functools.wraps(construct)
    def post_init(args: Any) -> None:
        as_given.remember(args)
        args.use_cpu = args.use_cpu or is_cpu_worker()
        if compat.in_train_worker() and args.deepspeed:
            _ready_deepspeed(args)
        construct(args)

    module.TrainingArguments.__post_init__ = post_init


def _ready_deepspeed(args: Any) -> None:
    from raysplit.cluster.storage import find_relative
    from raysplit.zero.comm import start_deepspeed
    from raysplit.zero.config import read_config

    if isinstance(args.deepspeed, str) and args.deepspeed.endswith(".json"):
        read_config(args.deepspeed)  # transformers would take a path that it cannot find for base64
        args.deepspeed = str(find_relative(args.deepspeed))
    start_deepspeed()  # under ZeRO-3, the next model to be loaded asks DeepSpeed for the world size


@wrapt.when_imported("transformers.trainer_jit_checkpoint")
def _leave_signals_to_the_main_thread(module: Any) -> None:
    """Ray trains on another thread, where `enable_jit_checkpoint` could not set its handler, and would crash."""
    set_up = module.CheckpointManager.setup_signal_handler

    @functools.wraps(set_up)
    def on_the_main_thread(manager: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            set_up(manager)

    module.CheckpointManager.setup_signal_handler = on_the_main_thread


@functools.cache
def make_tokenizers_take_turns() -> None:
    """From now on, a callback or `compute_metrics` that tokenises waits for a map that is running, and a map for it."""
    from transformers import PreTrainedTokenizerBase

    def in_turn(method: Any) -> Any:
        @functools.wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Any:
            with users_code:
                return method(*arguments, **keywords)

        return call

    for name in ("__call__", "encode"):
        setattr(PreTrainedTokenizerBase, name, in_turn(getattr(PreTrainedTokenizerBase, name)))


def _has_a_stream(values: Iterable[Any]) -> bool:
    return any(
        _has_a_stream(each.values()) if type(each) is dict else getattr(type(each), "is_raysplit_stream", False)
        for each in values
    )


@contextlib.contextmanager
def _with_argument(args: Any, name: str, value: Any) -> Iterator[None]:
    wanted = getattr(args, name)
    setattr(args, name, value)
    try:
        yield
    finally:
        setattr(args, name, wanted)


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
        with _with_argument(args, "save_only_model", True):
            return construct(trainer, model, args, *rest, **keywords)

    module.Trainer.__init__ = init


def _keep_loader_workers(module: Any, name: str) -> None:
    """A trainer that generates turns its loader's workers off, lest they reorder its prompts. A stream's do not."""
    kind = getattr(module, name)
    construct = kind.__init__

    @functools.wraps(construct)
    def init(trainer: Any, *arguments: Any, **keywords: Any) -> None:
        given = [*arguments, *keywords.values()]
        args = next((each for each in given if hasattr(type(each), "dataloader_num_workers")), None)
        if args is None or not _has_a_stream(given):
            return construct(trainer, *arguments, **keywords)
        with _with_argument(args, "dataloader_num_workers", 0):
            return construct(trainer, *arguments, **keywords)

    kind.__init__ = init


def _prepare_each_source(module: Any, name: str) -> None:
    """TRL prepares each source of a stream as if it were the only one, after the marks on its rows have been read."""
    kind = getattr(module, name)
    prepare = kind._prepare_dataset

    @functools.wraps(prepare)
    def prepare_dataset(trainer: Any, dataset: Any, processing_class: Any, args: Any, *rest: Any, **named: Any) -> Any:
        def prepare_part(part: Any) -> Any:
            part = part.honouring_marks(args)
            # SFTTrainer has decided this once for all, by the first row that it saw.
            if getattr(args, "completion_only_loss", False) is None:
                names = part.first_row_for_trl().keys()
                trainer.completion_only_loss = {"prompt", "completion"} <= names or "completion_mask" in names
            return prepare(trainer, part, processing_class, args, *rest, **named)

        if not hasattr(type(dataset), "honouring_marks"):
            return prepare(trainer, dataset, processing_class, args, *rest, **named)
        decided = getattr(trainer, "completion_only_loss", None)
        prepared = dataset.each(prepare_part)
        if decided is not None:
            trainer.completion_only_loss = decided
        return prepared

    kind._prepare_dataset = prepare_dataset


for _kind in KINDS:
    _patch = _keep_loader_workers if _kind.generates else _prepare_each_source
    wrapt.register_post_import_hook(functools.partial(_patch, name=_kind.name), _kind.module)
