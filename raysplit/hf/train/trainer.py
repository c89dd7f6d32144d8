"""`prepare_trainer`: checks that a trainer can run on a stream, and puts raysplit's classes in front of its own."""

import contextlib
import functools
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args

from transformers import Trainer, TrainerCallback

from raysplit.cluster import storage
from raysplit.errors import BadRowError, InputError
from raysplit.health import watchdog as watchdogs
from raysplit.health.logs import show_libraries_warnings_once
from raysplit.health.preflight import preflight
from raysplit.health.seams import check_seams
from raysplit.hf.checkpoint import identity, reference
from raysplit.hf.checkpoint.pushing import Pushing, hiding_secrets, warn_of_pushed_checkpoints
from raysplit.hf.checkpoint.saving import Saving, check_storage, hold_back_rotation, naming_a_full_disk
from raysplit.hf.checkpoint.sharded import Sharded
from raysplit.hf.data.opening import is_streamed
from raysplit.hf.fold.trainer import Folds
from raysplit.hf.parallel.parallelism import Parallelism, check_head_is_whole, keep_head_whole
from raysplit.hf.parallel.ulysses import Slicing, fit_ulysses
from raysplit.hf.patches import make_tokenizers_take_turns
from raysplit.hf.replacing import replacing
from raysplit.hf.train import probe, support
from raysplit.hf.train.call import Calling, TrainCall, calling
from raysplit.hf.train.context import LossWeight, TrainerContext
from raysplit.hf.train.evaluate import Evaluation
from raysplit.hf.train.folding import Folding
from raysplit.hf.train.generating import Generating, GenerationRun
from raysplit.hf.train.run import Run
from raysplit.hf.train.training import Pacing, Recording, Stopping, Training
from raysplit.hf.trl.trainers import is_sharded, kind_of
from raysplit.ranks.comm import DEFAULT_TIMEOUT_S, shared_comm
from raysplit.zero import universal
from raysplit.zero.comm import start_deepspeed
from raysplit.zero.modules import ModuleWatch

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


def prepare_trainer(
    trainer: AnyTrainer,
    *,
    fold: bool = True,
    watchdog: bool = True,
    loss_weight: LossWeight = "auto",
    timeout: float = DEFAULT_TIMEOUT_S,
) -> AnyTrainer:
    """Replaces Ray's `prepare_trainer`. Call it on every rank. It changes `trainer` in place, and returns it.

    Args:
        trainer: A `Trainer`, `Seq2SeqTrainer` or one of TRL's that docs/trainer.md lists; or a subclass.
        fold: Computes no padding, and a prefix that rows share only once. False leaves every batch as its collator
            made it.
        watchdog: False turns the watchdog off. For other limits, train inside `with raysplit.watchdog(...)`.
        loss_weight: What the loss is a mean over: label "tokens" or "rows". By default it is tokens wherever a
            batch has whole-number labels.
        timeout: Seconds to wait for another rank.
    """
    if not isinstance(trainer, Trainer):
        raise InputError(f"prepare_trainer takes a Trainer, not a {type(trainer).__name__}.")
    if loss_weight not in get_args(LossWeight):
        raise InputError(f"loss_weight must be one of {get_args(LossWeight)}, not {loss_weight!r}.")
    if not isinstance(fold, bool):
        raise InputError(f"fold must be True or False, not {fold!r}.")
    if isinstance(trainer, Prepared):
        trainer.raysplit.folds = Folds(trainer, trainer.raysplit.kind, fold)
        trainer.raysplit.watchdog = watchdog
        trainer.raysplit.loss_weight = loss_weight
        trainer.raysplit.timeout = timeout
        return trainer
    kind = kind_of(type(trainer))
    check_seams(support.features(trainer, kind, fold), imported_only=True)
    make_tokenizers_take_turns()
    show_libraries_warnings_once()
    if trainer.is_deepspeed_enabled:
        start_deepspeed(trainer.args.use_cpu)
    preflight(
        support.settings(trainer) | {"fold": fold}, trainer.args.device, min(timeout, watchdogs.STARTUP_TIMEOUT_S)
    )
    comm = shared_comm(timeout)
    with comm.at("prepare_trainer", timeout).fail_together():
        support.check_trainer(trainer, kind)
    has_streams = support.has_streams(trainer)
    groups = Parallelism.of_trainer(trainer) if has_streams else Parallelism()
    needs = _Needs(
        training=is_streamed(trainer.train_dataset),
        generating=kind.generates and has_streams,
        sharding=is_sharded(trainer.model),
        slicing=is_streamed(trainer.train_dataset) and groups.sequence > 1,
    )
    prepared: Any = trainer
    prepared.__class__ = _subclass(prepared.__class__, needs)
    began_from = identity.of_the_model(trainer.model)
    folds = Folds(trainer, kind, fold)
    prepared.raysplit = TrainerContext(comm, timeout, watchdog, loss_weight, groups, kind, folds, began_from)
    if groups.tensor > 1 and kind.is_trls:
        keep_head_whole(prepared)
    if needs.slicing:
        fit_ulysses(prepared)
    prepared.accelerator.gather = prepared.gather_real
    _set_callbacks(prepared)
    return prepared


class _Needs(NamedTuple):
    """Which of raysplit's classes a trainer gets, beside `Prepared`."""

    training: bool
    generating: bool
    sharding: bool
    slicing: bool


@functools.cache
def _subclass(own: type, needs: _Needs) -> type:
    in_order = {
        Generating: needs.generating,
        Prepared: True,
        Training: needs.training,
        Folding: True,
        own: own is not Trainer,
        Sharded: needs.sharding,  # behind the trainer's own class, which may add its state to a checkpoint
        Slicing: needs.slicing,
    }
    bases = tuple(base for base, is_needed in in_order.items() if is_needed)
    return type(own.__name__, bases, {"__module__": __name__})


def _set_callbacks(trainer: Any) -> None:
    callbacks = trainer.callback_handler.callbacks
    if rays := sys.modules.get("ray.train.huggingface.transformers"):
        callbacks[:] = [each for each in callbacks if not isinstance(each, rays.RayTrainReportCallback)]
    if isinstance(trainer, Training):
        for each in [each for each in callbacks if type(each).__name__ == "JITCheckpointCallback"]:
            each.on_train_end(trainer.args, trainer.state, trainer.control)  # it would save on one rank alone
            callbacks.remove(each)
        callbacks[:] = [Pacing(trainer), *callbacks, Recording(trainer), Stopping(trainer)]
    callbacks.append(Watching(trainer.raysplit))


def _adapters_through_the_host(model: Any) -> AbstractContextManager[None]:
    """PEFT would read an adapter onto GPU 0, from every rank."""
    if not type(model).__module__.startswith("peft."):
        return contextlib.nullcontext()
    return replacing(model, load_adapter=functools.partial(model.load_adapter, torch_device="cpu"))


class Watching(TrainerCallback):
    """The first update gets the watchdog's longer limit, because a model may compile in it."""

    def __init__(self, context: TrainerContext) -> None:
        self._context = context

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._context.comm.pulse.first_update = False
        self._context.comm.pulse.beat()


class Prepared(Evaluation, Calling, Pushing):
    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        context = self.raysplit
        if is_streamed(self.train_dataset) != isinstance(self, Training):
            raise InputError("train_dataset was replaced by another kind. Set it before calling prepare_trainer.")
        asked = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        kind_of_run = None
        if isinstance(self, Training):
            kind_of_run = GenerationRun if context.kind.generates else Run
        warn_of_pushed_checkpoints(self.args)
        with (
            self._watched(),
            hiding_secrets(self.args, keep=["hub_token"]),  # trackers write the arguments down
            calling(self, asked, kind_of_run, is_a_trial=bool(keywords.get("trial"))) as call,
            self._stopping_on_sigterm(),
        ):
            try:
                with replacing(context.comm.pulse, first_update=True):
                    output = super().train(call.resume and str(call.resume.folder), *arguments, **keywords)
            except BadRowError as error:
                said, _, trace = str(error).partition("\n\n")
                raise BadRowError(f"{said}{self._save_after_a_bad_row(call)}\n\n{trace}".rstrip()) from error
            finally:
                context.stop_asked = False
            with context.comm.pulse.during("reporting", patient=True):
                call.saving.report_metrics()
                call.saving.finish_uploads()
            return output

    def _init_training_state(self, max_steps: int, updates: int, epochs: int, checkpoint: Any, trial: Any) -> Any:
        """Returns the epoch to start in, and the batches of it to skip."""
        begin_at = super()._init_training_state(max_steps, updates, epochs, checkpoint, trial)
        self.state.best_model_checkpoint = self._train_call.best_checkpoint or self.state.best_model_checkpoint
        return (epochs, 0) if self._train_call.start.is_over else begin_at

    def _save_after_a_bad_row(self, call: TrainCall) -> str:
        """Collective. Saves the last finished update, and says how to go on from it."""
        run, step = call.run, self.state.global_step
        if not (run and step and run.can_be_saved and run.is_settled and run.stream.options.resumable):
            return ""
        folder = Path(self.args.output_dir, f"checkpoint-{step}")
        if folder != call.saving.latest and not (call.resume and call.resume.step == step):
            self._save_checkpoint(self.model_wrapped, None)
        call.saving.finish_uploads(until_counted=True)
        return (
            f" Update {step} is saved as {folder.name}. Once the row is corrected, excluded or allowed, go on from "
            "there with --resume, or with train(resume_from_checkpoint=True)."
        )

    @contextlib.contextmanager
    def _stopping_on_sigterm(self) -> Iterator[None]:
        is_wanted = self.args.enable_jit_checkpoint and isinstance(self, Training)
        if not is_wanted or threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGTERM, lambda *_: setattr(self.raysplit, "stop_asked", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before)

    def _prepare_for_training(self, max_steps: int, loader: Any, checkpoint: str | None) -> Any:
        comm, call = self.raysplit.comm, self._train_call
        if self.is_deepspeed_enabled:  # accelerate would take this from DeepSpeed's config itself, with a warning
            self.accelerator.gradient_accumulation_steps = self.args.gradient_accumulation_steps
        with comm.pulse.during(comm.pulse.phase, patient=True):  # a checkpoint is loaded here
            prepared = super()._prepare_for_training(max_steps, loader, checkpoint)
            if checkpoint and reference.is_synced(self):
                reference.load(self, Path(checkpoint))
        if self.is_deepspeed_enabled:
            universal.finish_loading(self.model_wrapped, self.accelerator.state.deepspeed_plugin.deepspeed_config)
            if comm.world > 1 and (stage := self.accelerator.state.deepspeed_plugin.zero_stage):
                call.module_watch = ModuleWatch(self.model, stage)
        if self.raysplit.parallelism.tensor > 1 and self.raysplit.kind.is_trls:
            check_head_is_whole(self)
        call.start.begin()  # it also waits for the ranks that are still reading a copy of the checkpoint
        self.raysplit.folds.decide()
        if call.run:
            call.run.pace.has_new_rates = call.start.has_new_rates
            call.run.fit_steps()
        else:
            probe.check_rows_in_memory(
                self, self.args.per_device_train_batch_size, getattr(self.args, "packing", False)
            )
        return prepared

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """`Trainer`'s last call of this, which names no optimizer, comes just before it loads the optimizer's state."""
        if optimizer is not None:
            return super().create_scheduler(num_training_steps, optimizer)
        scheduler = super().create_scheduler(num_training_steps)
        if call := self._running_call:
            call.start.note_rates()
        return scheduler

    def compute_loss(self, *arguments: Any, **keywords: Any) -> Any:
        watch = self.raysplit_call.module_watch if self.raysplit_call else None
        if watch is None:
            return super().compute_loss(*arguments, **keywords)
        watch.begin()
        result = super().compute_loss(*arguments, **keywords)
        watch.check(self.raysplit.at("the end of a forward pass"))
        return result

    def _load_from_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        with _adapters_through_the_host(self.model):
            super()._load_from_checkpoint(*arguments, **keywords)

    def _load_best_model(self) -> None:
        with _adapters_through_the_host(self.model):
            super()._load_best_model()

    def _finalize_training(self, *arguments: Any) -> Any:
        if self.args.push_to_hub:  # the other ranks would go on, and wait for rank 0 with a fixed deadline
            with self.raysplit.at("pushing to the Hub").working():
                self._finish_current_push()
        return super()._finalize_training(*arguments)

    def training_step(self, *arguments: Any, **keywords: Any) -> Any:
        self.raysplit.comm.pulse.beat(self.state.global_step + 1)
        return super().training_step(*arguments, **keywords)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial=trial)) / f"checkpoint-{self.state.global_step}"
        call = self._running_call
        saving = call.saving if call else self._saving_after_training()
        is_interrupted = call is not None and call.run is not None and call.run.stopping is not None
        is_last = call is not None and self.control.should_training_stop and not is_interrupted
        with naming_a_full_disk(folder), saving.around(folder, is_last), replacing(self.raysplit, in_checkpoint=True):
            super()._save_checkpoint(model, trial)
        self.raysplit.folds.note_checkpoint()

    def _saving_after_training(self) -> Saving:
        """Collective, for a script that saves a checkpoint outside `train()`."""
        check_storage(self)
        latest = self.raysplit_call
        return Saving(self, 0, latest.start, latest.run) if latest else Saving(self, 0, None, None)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with self.raysplit.at("saving the optimizer").working():
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        """The last file that each rank writes. Rank 0 must not mark the checkpoint complete before all have."""
        with self.raysplit.at("saving the random state").fail_together():
            super()._save_rng_state(output_dir)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Outside a checkpoint, a script may call this on rank 0 alone."""
        context = self.raysplit
        waiting = context.at("saving").working() if context.in_checkpoint else contextlib.nullcontext()
        with context.comm.pulse.during("saving", patient=True), waiting:
            with naming_a_full_disk(Path(output_dir or self.args.output_dir)):
                super().save_model(output_dir, _internal_call)
            if context.in_checkpoint:
                hold_back_rotation(self.args)
            if not _internal_call and self.args.should_save:
                storage.keep_with_the_run(Path(output_dir or self.args.output_dir))

    def evaluate(self, *arguments: Any, **keywords: Any) -> Any:
        is_part = self.raysplit.evaluating  # for a dict of sets, this calls itself
        with self._watched(), replacing(self.raysplit, evaluating=True):
            metrics = super().evaluate(*arguments, **keywords)
            if (call := self._running_call) and not is_part:
                call.saving.report_metrics()  # so that Tune can stop the trial
        return metrics

    def predict(self, *arguments: Any, **keywords: Any) -> Any:
        with self._watched():
            return super().predict(*arguments, **keywords)

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        with watchdogs.watchdog() if self.raysplit.watchdog else contextlib.nullcontext():
            yield
