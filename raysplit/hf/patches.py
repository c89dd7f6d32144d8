"""Every change that raysplit makes to another library. Those that must be in place before it is called are made here.

Each of those is made when its library is imported, so this module imports nothing heavy itself. Beyond this list,
`prepare_trainer` only puts subclasses in front of that one trainer's class, and adds callbacks to it.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import wrapt

from raysplit.cluster import compat
from raysplit.cluster.worker import is_cpu_worker
from raysplit.errors import InputError, RaysplitError
from raysplit.health.unprepared import FORGOT_TO_PREPARE, is_building_a_trainer, is_trl_looking
from raysplit.hf.replacing import replacing
from raysplit.hf.train import as_given
from raysplit.hf.trl.trainers import KINDS, check_kind, is_sharded
from raysplit.turns import users_code


class Patch(NamedTuple):
    owner: str  # the class or the object that is changed
    names: str  # its attributes
    module: str  # of raysplit's, that changes them
    why: str


# A test finds each attribute that raysplit sets on another library's object, and fails if it is not here.
PATCHES = (
    # For the whole process, from `import raysplit` on.
    Patch("TrainingArguments", "__post_init__", "hf.patches", "notes the values as given, and fits a Ray worker"),
    Patch("CheckpointManager", "setup_signal_handler", "hf.patches", "Ray's training thread can set no handler"),
    Patch("Trainer", "__init__", "hf.patches", "takes a stream with no max_steps, and an FSDP2 model that saves"),
    Patch("Trainer", "train, evaluate, predict", "hf.patches", "refuse a stream until the trainer is prepared"),
    Patch("Accelerator", "gather", "hf.patches", "takes a torch loop's uneven batches, and leaves out fillers"),
    Patch("TRL's trainers", "__new__", "hf.patches", "those that cannot run on a stream are refused before they hang"),
    Patch("TRL's trainers", "__init__, _prepare_dataset", "hf.patches", "see a stream's first row as they will get it"),
    Patch("TRL's trainers", "_prepare_dataset, completion_only_loss", "hf.patches", "prepare each source by itself"),
    Patch("TRL's configs", "dataloader_num_workers, save_only_model", "hf.patches", "are hidden from a constructor"),
    # For the whole process, once they are needed.
    Patch("Ray", "shutdown", "cluster.reading", "first ends the reads that would run into a stopped cluster"),
    Patch("PreTrainedTokenizerBase", "__call__, encode", "hf.patches", "wait while a map runs on another thread"),
    Patch("AttentionInterface, AttentionMaskInterface", "register", "hf.fold.attention", "get one more name"),
    Patch("Ray", "enable_auto_connect", "cluster.compat", "a read's late clean-up must not start a new cluster"),
    Patch("Ray", "ENABLE_RAY_CLUSTER", "cluster.compat", "`local_cluster` stays on the loopback address"),
    Patch("Ray's TqdmSubProgressBar", "update, refresh", "cluster.compat", "Ray closes bars that ranks still update"),
    Patch("Ray's loggers", "addFilter", "cluster.compat", "two warnings say nothing of the run"),
    Patch("warnings", "showwarning", "health.logs", "a library's warning is shown once"),
    Patch("DeepSpeed's OpBuilder", "jit_load", "zero.comm", "says that it is compiling"),
    Patch("older DeepSpeed's Init", "_allgather_params_coalesced", "zero.comm", "does not wait for gloo's gathers"),
    Patch("log handlers", "addFilter", "health.logs", "a message says its rank, or comes from one rank only"),
    # On the arguments.
    Patch("the arguments", "_setup_devices", "hf.train.arguments", "torch loads a state to cpu, and not to cpu:0"),
    # On a data set that a stream reads.
    Patch("the data set", "__setstate__", "cluster.compat", "its split drops no rows, and raysplit runs its steps"),
    Patch("its read", "compute", "cluster.pipeline", "only four windows are shuffled at once"),
    Patch("its context", "_execution_idx", "cluster.compat", "a restarted job gets its own epoch's shuffle"),
    Patch("its last cut", "target_num_rows_per_block", "cluster.pipeline", "a block holds whole batches of a map"),
    # On a prepared trainer, and on what belongs to it.
    Patch("the trainer", "__class__", "hf.train.trainer", "raysplit's classes go in front of its own"),
    Patch("its accelerator", "gather", "hf.train.trainer", "batches may be uneven, and fillers must not count"),
    Patch("its accelerator", "deepspeed_ulysses_dl_adapter", "hf.parallel.ulysses", "the stream's batches are sliced"),
    Patch("its accelerator", "gradient_accumulation_steps", "hf.train.trainer", "would warn of what DeepSpeed has"),
    Patch("its Ulysses settings", "sp_attn_implementation", "hf.parallel.ulysses", "is filled in from the model"),
    Patch("its model", "tp_plan", "hf.parallel.parallelism", "TRL's loss needs the whole output layer"),
    Patch("the trainer", "lr_scheduler, _created_lr_scheduler", "hf.train.training", "the rate follows the progress"),
    Patch("the trainer", "_tr_loss", "hf.train.training", "each rank has only its part of the last loss"),
    Patch("the trainer", "_train_batch_size", "hf.train.global_batch", "a resume keeps its global batch"),
    Patch("its data loader", "device", "hf.train.folding", "a batch is laid out before it is sent to the device"),
    Patch("its scheduler", "lr_lambdas", "hf.train.learning_rate", "is read at the place that the run has reached"),
    Patch(
        "DeepSpeed's scheduler",
        "total_num_steps, warmup_num_steps, inverse_log_warm_up",
        "hf.train.learning_rate",
        "the number of steps is an estimate that changes",
    ),
    Patch("its scheduler", "last_epoch", "hf.checkpoint.rates", "a resumed update gets the new schedule's rate"),
    Patch("its engine", "load_universal_checkpoint", "zero.universal", "only the resume's checkpoint is converted"),
    Patch("its engine", "gather_16bit_weights_on_model_save", "cli.train.worker", "the command saves a whole model"),
    Patch("a trainer that generates", "_step, _buffered_inputs", "hf.train.generating", "each generation starts anew"),
    # For the length of one call.
    Patch("the trainer", "current_gradient_accumulation_steps", "hf.train.loss", "raysplit weighs the batches"),
    Patch("the trainer", "gather_function", "hf.train.evaluate", "fillers are left out of the predictions"),
    Patch("its accelerator", "prepare_data_loader", "hf.data.in_memory", "would repeat rows of an evaluation set"),
    Patch("its accelerator", "gather", "hf.train.generating", "fillers are left out of a generation's metrics"),
    Patch("its accelerator", "gather, reduce", "hf.trl.fillers", "a rank that has only fillers adds to no metric"),
    Patch("the trainer", "reward_funcs", "hf.trl.fillers", "they never see a filler"),
    Patch("its embeddings", "neftune_noise_alpha", "hf.train.noise", "each packed document gets its own noise"),
    Patch("the trainer", "current_flos", "hf.train.training", "counts the steps that are past its accumulation"),
    Patch("a model's config", "_attn_implementation", "hf.fold.decoder", "names the fold's attention, during a call"),
    Patch("a model's config", "_attn_implementation", "hf.fold.attention", "transformers finds flash attention by it"),
    Patch("its embeddings", "neftune_noise_alpha", "hf.fold.trainer", "a fold gets the padded batch's noise"),
    Patch("an FSDP model", "forward", "hf.fold.probe", "the probe runs while the weights are gathered"),
    Patch("a model's modules", "training", "hf.fold.probe", "the probe sees the attention's arguments in training"),
    Patch("a model's modules", "training, threshold", "hf.probing", "a probe's outputs must repeat exactly"),
    Patch("a config that `plan` has read", "_attn_implementation", "cli.plan.folding", "is that of the run"),
    Patch("a PEFT model", "load_adapter", "hf.train.trainer", "every rank would read it onto GPU 0"),
    Patch("an FSDP2 model", "gather_sharded_state_dict_for_save", "hf.checkpoint.sharded", "the ranks save in turns"),
    Patch("transformers.trainer", "hf_api", "hf.checkpoint.pushing", "a push holds only the model's files"),
)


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


@wrapt.when_imported("accelerate.accelerator")
def _gather_uneven_batches(module: Any) -> None:
    """On values of two shapes, gloo would abort the worker, and NCCL would hang."""
    gather = module.Accelerator.gather

    @functools.wraps(gather)
    def of_any_batch(accelerator: Any, tensor: Any) -> Any:
        loops = sys.modules.get("raysplit.stream.batch.gather")
        latest = loops and loops.Gathering.of_the_latest_loop()
        as_it_was = functools.partial(gather, accelerator)
        return latest.in_place_of(as_it_was, tensor) if latest else as_it_was(tensor)

    module.Accelerator.gather = of_any_batch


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


def _refuse_batches(kind: type, given: list[Any]) -> None:
    """TRL prepares its rows itself, unless SFT is told that they are ready."""
    sets = [data for each in given for data in (each.values() if type(each) is dict else [each])]
    has_batches = any(_has_a_stream([each]) and not hasattr(type(each), "honouring_marks") for each in sets)
    configs = [each for each in given if hasattr(type(each), "dataset_kwargs")]
    if has_batches and not any((each.dataset_kwargs or {}).get("skip_prepare_dataset") for each in configs):
        raise InputError(
            f"{kind.__name__} needs rows, and raysplit.iter_torch_batches gives batches, for a torch loop. "
            "Pass raysplit.as_dataset(shard)."
        )


@wrapt.when_imported("trl.trainer.base_trainer")
def _refuse_other_trainers_at_once(module: Any) -> None:
    """They would otherwise fail in their own ways, some while the other ranks wait at a barrier."""

    def new(kind: type, *arguments: Any, **keywords: Any) -> Any:
        if _has_a_stream([*arguments, *keywords.values()]):
            check_kind(kind)
            _refuse_batches(kind, [*arguments, *keywords.values()])
        return object.__new__(kind)

    module._BaseTrainer.__new__ = new


@wrapt.when_imported("transformers.trainer")
def _let_trainers_be_built(module: Any) -> None:
    """`Trainer` refuses data with no length, and checkpoints of a sharded model. A prepared one can do with both."""
    construct = module.Trainer.__init__

    @functools.wraps(construct)
    def init(trainer: Any, model: Any = None, args: Any = None, *rest: Any, **keywords: Any) -> None:
        with _setting(is_building_a_trainer), contextlib.ExitStack() as stack:
            if args is not None and is_sharded(model) and _has_a_stream([*rest, *keywords.values()]):
                stack.enter_context(replacing(args, save_only_model=True))
            return construct(trainer, model, args, *rest, **keywords)

    module.Trainer.__init__ = init


@wrapt.when_imported("transformers.trainer")
def _refuse_unprepared_trainers(module: Any) -> None:
    """One that has raysplit's data would hang, or skip rows."""

    def refusing(method: Any, own_set: str) -> Any:
        @functools.wraps(method)
        def call(trainer: Any, *arguments: Any, **keywords: Any) -> Any:
            if not hasattr(trainer, "raysplit") and _has_a_stream(_data_of_call(trainer, own_set, arguments, keywords)):
                raise RaysplitError(FORGOT_TO_PREPARE)
            return method(trainer, *arguments, **keywords)

        return call

    module.Trainer.train = refusing(module.Trainer.train, "train_dataset")
    module.Trainer.evaluate = refusing(module.Trainer.evaluate, "eval_dataset")
    module.Trainer.predict = refusing(module.Trainer.predict, "test_dataset")


def _data_of_call(trainer: Any, own_set: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
    """Returns the data set that was passed, or else the trainer's own."""
    passed = keywords.get(own_set, arguments[0] if arguments and own_set != "train_dataset" else None)
    return [getattr(trainer, own_set, None) if passed is None else passed]


@contextlib.contextmanager
def _setting(flag: ContextVar[bool]) -> Iterator[None]:
    before = flag.set(True)
    try:
        yield
    finally:
        flag.reset(before)


def _mark_trls_looks(module: Any, name: str) -> None:
    """TRL decides by a stream's first row how to treat them all, so it must see that row as it will be given it."""
    kind = getattr(module, name)
    for method in ("__init__", "_prepare_dataset"):
        if method in vars(kind):
            setattr(kind, method, _setting(is_trl_looking)(getattr(kind, method)))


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
        with replacing(args, dataloader_num_workers=0):
            return construct(trainer, *arguments, **keywords)

    kind.__init__ = init


def _prepare_each_source(module: Any, name: str) -> None:
    """TRL prepares each source of a stream as if it were the only one, after the marks on its rows have been read."""
    kind = getattr(module, name)
    prepare = kind._prepare_dataset

    @functools.wraps(prepare)
    def prepare_dataset(trainer: Any, dataset: Any, processing_class: Any, args: Any, *rest: Any, **named: Any) -> Any:
        def prepare_part(part: Any) -> Any:
            part = part.honouring_marks(args, formatting=list(filter(callable, (*rest, *named.values()))))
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
    wrapt.register_post_import_hook(functools.partial(_mark_trls_looks, name=_kind.name), _kind.module)
