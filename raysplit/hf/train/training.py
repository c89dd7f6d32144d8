"""`Trainer`'s own loop, run over a stream. These overrides and callbacks only pass on what `Run` decides."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch
from transformers import ProgressCallback, TrainerCallback, TrainerControl, TrainerState

from raysplit.cluster import compat
from raysplit.errors import RaysplitError
from raysplit.health.logs import logger
from raysplit.hf.data.opening import TRAINING, open_stream
from raysplit.hf.train import learning_rate
from raysplit.hf.train.call import Calling
from raysplit.hf.train.noise import noise_by_document
from raysplit.hf.train.recorder import MOST_UPDATES
from raysplit.plan.pack import Wrapping
from raysplit.stream.interface import Stats

_ENDLESS = 10**12  # the updates that Trainer is told an epoch has, so that it never ends one by counting
_NO_BATCH: dict[str, Any] = {}


class Training(Calling):
    lr_scheduler: Any
    _tr_loss: torch.Tensor
    raysplit_surplus: Sequence[Any] = ()  # the update's batches that `Trainer` has no room for

    def get_train_dataloader(self) -> Any:
        if self._running_call:
            return self._stream_run.stream
        return open_stream(self, self.raysplit.kind, self.train_dataset, TRAINING)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[int, int, int, int, int, int, int]:
        pace, geometry = self._stream_run.pace, self._stream_run.counting.geometry
        epochs = math.ceil(pace.progress.epochs)
        global_batch = geometry.update_size or geometry.world * geometry.batch_size * geometry.accumulation
        samples = pace.first_total * global_batch
        epoch_steps = _ENDLESS * geometry.accumulation
        return epochs, _ENDLESS, pace.rows or 0, samples, global_batch, epoch_steps, pace.first_total

    def _init_training_state(self, max_steps: int, updates: int, epochs: int, checkpoint: Any, trial: Any) -> Any:
        """The epoch to start in. Trainer is to skip no batches of it: the stream passes over what was trained."""
        super()._init_training_state(max_steps, updates, epochs, checkpoint, trial)
        run = self._stream_run
        run.restore(self._train_call.start.has_new_schedule, self._train_call.start.has_other_data)
        if self.args.max_steps > 0:
            return (epochs if self.state.global_step >= max_steps else run.stream.epoch), 0
        self.state.max_steps = run.progress.total or max_steps
        return (epochs if run.progress.finished else run.stream.epoch), 0

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None and self._running_call and self._stream_run.pace.sets_the_rate:
            optimizer = self.optimizer if optimizer is None else optimizer
            self.lr_scheduler = learning_rate.progress_scheduler(self.args, optimizer, self._stream_run.progress)
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        if not (batches := self._stream_run.next_update(epoch_iterator, num_batches)):
            self.control.should_epoch_stop = True  # a resume found nothing left in its epoch
        # Trainer steps the optimizer after `num_batches` at the latest. Under max_tokens an update may have more.
        self.raysplit_surplus = batches[:-num_batches]
        batches = batches[-num_batches:]
        # Some releases step the optimizer only after a whole number of batches, so a short update is made up to it.
        return [_NO_BATCH] * (-len(batches) % num_batches) + batches, None

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        if inputs is _NO_BATCH:
            return torch.zeros((), device=self.args.device)
        surplus = self.raysplit_surplus
        self.raysplit_surplus = ()
        losses = [self._surplus_step(model, each) for each in surplus]
        return sum(losses, self._weighed_step(model, inputs))

    def _surplus_step(self, model: Any, inputs: Any) -> torch.Tensor:
        """A step that only adds to the gradients, and is counted as `Trainer` counts its own."""
        gradients = self.accelerator.gradient_state
        ends_the_update = gradients.sync_gradients
        would_reduce = ends_the_update and not self.is_deepspeed_enabled
        gradients._set_sync_gradients(False)
        try:
            with self.accelerator.no_sync(model) if would_reduce else nullcontext():
                loss = self._weighed_step(model, inputs)
        finally:
            gradients._set_sync_gradients(ends_the_update)
        self.current_flos += float(self.floating_point_ops(inputs))
        self._track_num_input_tokens(inputs)
        return loss

    def _weighed_step(self, model: Any, inputs: Any) -> torch.Tensor:
        run = self._stream_run
        with self.weighing(run.begin_batch()), self._noise(inputs), run.watching_rows(model, inputs) as row_losses:
            loss = super().training_step(model, inputs, self._get_num_items_in_batch([inputs], self.args.device))
        run.count_tokens()
        run.end_batch(loss, *row_losses)
        return loss

    def _noise(self, inputs: Any) -> AbstractContextManager[None]:
        options = self._stream_run.stream.batches
        joins_documents = (options.packing or options.padding_free) and not isinstance(options.packing, Wrapping)
        if self.neftune_noise_alpha is None or not joins_documents or "position_ids" not in inputs:
            return nullcontext()
        return noise_by_document(self.accelerator.unwrap_model(self.model), inputs["position_ids"])

    def floating_point_ops(self, inputs: Any) -> int:
        last = self._stream_run.weight if self.raysplit_call else None
        is_idle = inputs is _NO_BATCH or (last and not last.sizes[self.raysplit.comm.rank])
        return 0 if is_idle else super().floating_point_ops(inputs)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        if inputs is not _NO_BATCH:
            with self.weighing(self._stream_run.weight):
                super()._track_num_input_tokens(inputs)

    def _finalize_training(self, trial: Any, num_train_samples: int, start_time: float) -> Any:
        self._stream_run.stream.close()
        self._stream_run.write_record(wait=True)
        self._stream_run.before_a_log()
        # Each rank holds only its weighted part of the loss since the last log, so average over ranks.
        self._tr_loss = self.accelerator.gather(self._tr_loss).mean()
        with self.raysplit.comm.pulse.during("finishing", patient=True):
            return super()._finalize_training(trial, num_train_samples, start_time)

    def log(self, logs: dict[str, float], *arguments: Any, **keywords: Any) -> None:
        run = self._stream_run if self.raysplit_call else None
        if run and run.stats.by_rank and ("loss" in logs or "train_loss" in logs):
            logs.update(run.stats.metrics())
            if "loss" in logs:
                logs.update(run.stats.waiting_shares())
            if "loss" in logs and run.source_losses:
                logs.update(run.source_losses.take_means())
            if logs.get("train_runtime"):
                rows = Stats.total(run.stats.by_rank).rows
                logs["train_samples_per_second"] = round(rows / logs["train_runtime"], 3)
        super().log(logs, *arguments, **keywords)


class Pacing(TrainerCallback):
    """Tells the other callbacks, which it goes before, where the run stands."""

    def __init__(self, trainer: Training) -> None:
        self._trainer = trainer

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        progress = self._trainer._stream_run.progress
        state.epoch = progress.epoch + progress.fraction
        if self._trainer._stream_run.epoch_is_over:
            control.should_epoch_stop = True
        if args.max_steps > 0:
            state.num_train_epochs = progress.epoch + 1
            return
        state.max_steps = progress.total or state.global_step + 1
        for kind, ratio in learning_rate.ratio_intervals(args).items():
            # Trainer acts when the step is a multiple of the interval.
            setattr(state, f"{kind}_steps", state.global_step + (not progress.is_due(kind, ratio)))
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
                callback.training_bar.total = self._trainer._stream_run.pace.shown_total

    def on_epoch_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._trainer._stream_run.stream.step is None:
            control.should_training_stop = False  # Trainer takes a resumed epoch with nothing left for an empty set


class Recording(TrainerCallback):
    """Writes the record where a step is about to wait for the device anyway. It goes after the other callbacks."""

    def __init__(self, trainer: Training) -> None:
        self._trainer = trainer

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        run = self._trainer._stream_run
        if control.should_log:
            run.before_a_log()
        if (control.should_log and run.record_is_due) or state.global_step % MOST_UPDATES == 0:
            run.write_record()

    def on_epoch_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if control.should_log:
            self._trainer._stream_run.before_a_log()


class Stopping(TrainerCallback):
    """Saves and stops at the end of the update that the ranks have agreed on. It goes after the other callbacks."""

    def __init__(self, trainer: Training) -> None:
        self._trainer = trainer
        self._owes_a_save = False

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        run = self._trainer._stream_run
        control.should_save = control.should_save or self._owes_a_save
        self._owes_a_save = False
        if control.should_training_stop:
            run.do_not_stop()  # the run is over anyway
            if not run.is_settled and state.is_world_process_zero:
                logger.warning("The run ends inside a generation. A resume from here would go on with the next one.")
        elif not run.is_settled:  # a checkpoint does not hold what has been generated
            self._owes_a_save = control.should_save
            control.should_save = False
            run.do_not_stop()
        elif run.stopping:
            control.should_save = control.should_training_stop = True
            control.should_evaluate = False  # there may be only seconds left

    def on_epoch_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._trainer._stream_run.stopping:
            control.should_save = control.should_evaluate = False

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._trainer._stream_run.stopping == "preempted" and (call := self._trainer._running_call):
            call.saving.finish_uploads(until_counted=True)
            if state.is_world_process_zero:
                logger.warning("A node will be taken. Step %d is saved, and Ray restarts from it.", state.global_step)
            self._wait_for_the_restart()

    def _wait_for_the_restart(self) -> NoReturn:
        """Ray would take a return for the end of the run, and count an error against `max_failures`."""
        context = self._trainer.raysplit
        deadline = time.monotonic() + compat.seconds_until_restart() + context.timeout
        with context.comm.pulse.during("waiting for Ray to restart the workers", patient=True):
            while time.monotonic() < deadline:
                context.comm.pulse.note_progress()
                time.sleep(1)
        raise RaysplitError(
            "A node was to be taken, and Ray has not restarted the workers. Resume from the checkpoint."
        )
