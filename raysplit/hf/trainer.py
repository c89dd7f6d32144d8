"""`prepare_trainer`: checks that a trainer can run on a stream, and puts raysplit's classes in front of its own."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any, TypeVar, get_args

from transformers import Trainer

from raysplit.core.errors import InputError
from raysplit.health import watchdog as watchdogs
from raysplit.health.preflight import preflight
from raysplit.health.pulse import pulse
from raysplit.hf import support
from raysplit.hf.checkpoint import Checkpoints
from raysplit.hf.evaluate import Evaluation
from raysplit.hf.link import Link, LossWeight
from raysplit.hf.loader import is_streamed
from raysplit.hf.training import Pacing, Training
from raysplit.stream.comm import shared_comm
from raysplit.stream.options import DEFAULT_TIMEOUT_S
from raysplit.zero.comm import start_deepspeed

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


def prepare_trainer(
    trainer: AnyTrainer, *, watchdog: bool = True, loss_weight: LossWeight = "auto", timeout: float = DEFAULT_TIMEOUT_S
) -> AnyTrainer:
    """Replaces Ray's `prepare_trainer`. Call it on every rank. It changes `trainer` in place, and returns it.

    Args:
        trainer: A `Trainer`, `Seq2SeqTrainer`, `SFTTrainer`, `DPOTrainer` or `RewardTrainer`, or a subclass.
        watchdog: False turns the watchdog off. For other limits, train inside `with raysplit.watchdog(...)`.
        loss_weight: What the loss is a mean over: label "tokens" or "rows". By default it is tokens wherever a
            batch has whole-number labels.
        timeout: Seconds to wait for another rank.
    """
    if not isinstance(trainer, Trainer):
        raise InputError(f"prepare_trainer takes a Trainer, not a {type(trainer).__name__}.")
    if loss_weight not in get_args(LossWeight):
        raise InputError(f"loss_weight must be one of {get_args(LossWeight)}, not {loss_weight!r}.")
    if isinstance(trainer, Prepared):
        trainer.raysplit.watchdog, trainer.raysplit.loss_weight = watchdog, loss_weight
        return trainer
    if trainer.is_deepspeed_enabled:
        start_deepspeed()
    preflight(support.settings(trainer), trainer.args.device, min(timeout, watchdogs.STARTUP_TIMEOUT_S))
    comm = shared_comm(timeout)
    with comm.together("prepare_trainer", timeout):
        support.check_trainer(trainer)
    prepared: Any = trainer
    prepared.__class__ = _subclass(prepared.__class__, is_streamed(trainer.train_dataset))
    prepared.raysplit = Link(comm, timeout, watchdog, loss_weight)
    prepared.accelerator.gather = prepared.gather_real
    callbacks = prepared.callback_handler.callbacks
    if rays := sys.modules.get("ray.train.huggingface.transformers"):
        callbacks[:] = [each for each in callbacks if not isinstance(each, rays.RayTrainReportCallback)]
    if isinstance(prepared, Training):
        callbacks.insert(0, Pacing(prepared))
    return prepared


@functools.cache
def _subclass(own: type, streams_training: bool) -> type:
    bases = (Prepared, Training, own) if streams_training else (Prepared, own)
    return type(own.__name__, bases, {"__module__": __name__})


class Prepared(Checkpoints, Evaluation):
    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if is_streamed(self.train_dataset) != isinstance(self, Training):
            raise InputError("train_dataset was replaced by another kind. Set it before calling prepare_trainer.")
        if resume_from_checkpoint is None:
            resume_from_checkpoint = self.args.resume_from_checkpoint
        with self._watched(), self.resuming(resume_from_checkpoint) as folder:
            try:
                output = super().train(folder, *arguments, **keywords)
            finally:
                if self.raysplit.stream:
                    self.raysplit.stream.close()
            with pulse.during("reporting", patient=True):
                self.report(None)
            return output

    def training_step(self, *arguments: Any, **keywords: Any) -> Any:
        pulse.beat(self.state.global_step + 1)
        return super().training_step(*arguments, **keywords)

    def evaluate(self, *arguments: Any, **keywords: Any) -> Any:
        with self._watched():
            return super().evaluate(*arguments, **keywords)

    def predict(self, *arguments: Any, **keywords: Any) -> Any:
        with self._watched():
            return super().predict(*arguments, **keywords)

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        with watchdogs.watchdog() if self.raysplit.watchdog else contextlib.nullcontext():
            yield
