"""Learning-rate schedules for a run whose number of steps is not known in advance."""

import math
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import SchedulerType, get_scheduler

from raysplit.errors import InputError
from raysplit.hf.train.context import TrainerMixin
from raysplit.hf.train.overrides import overrides_of
from raysplit.hf.train.progress import Progress

_SPAN = 1_000_000  # the steps that transformers' schedule is told it has; progress picks a place among them
_NO_STEPS = {"constant", "reduce_lr_on_plateau", "greedy"}
_WARMUP_ONLY = {"constant_with_warmup", "inverse_sqrt"}
_BY_PROGRESS = {
    "linear",
    "cosine",
    "cosine_with_restarts",
    "polynomial",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "constant_with_warmup",
}


def check_schedule(trainer: TrainerMixin, uncounted: str | None, steps_known: bool) -> None:
    """Asks for `max_steps` where a run without it could not do what its settings say.

    `uncounted` names the data whose number of rows is not known, if there is any.
    """
    args = trainer.args
    if not steps_known and (reason := _needs_steps(trainer)):
        raise InputError(
            f"{reason} needs the number of steps in advance, and this stream's is known only at its end. "
            'Set max_steps, or leave the schedule to Trainer with an lr_scheduler_type such as "linear" or "cosine".'
        )
    needs = [f"{kind}_steps as a ratio" for kind in ratio_intervals(args)]
    if args.num_train_epochs < 1:
        needs.append(f"num_train_epochs={args.num_train_epochs}")
    if follows_progress(trainer):
        needs.append(f'the "{_kind(args)}" learning-rate schedule')
    if deepspeed_needs_steps(trainer):
        needs.append('DeepSpeed\'s scheduler with "auto" steps')
    if needs and uncounted:
        raise InputError(
            f"Ray's metadata does not say how many rows {uncounted} has, and {' and '.join(needs)} cannot do "
            "without. Set max_steps, or pass as_dataset(shard, num_rows=...), where an estimate will do. "
            'The "constant" schedule needs neither.'
        )


def ratio_intervals(args: Any) -> dict[str, float]:
    given = {kind: getattr(args, f"{kind}_steps") for kind in ("logging", "eval", "save")}
    return {kind: value for kind, value in given.items() if getattr(args, f"{kind}_strategy") == "steps" and value < 1}


def follows_progress(trainer: TrainerMixin) -> bool:
    args = trainer.args
    if (
        args.max_steps > 0
        or _has_own_scheduler(trainer)
        or _overrides_scheduler(trainer)
        or _deepspeed_schedule(trainer)
    ):
        return False
    return _kind(args) in _BY_PROGRESS and (_kind(args) not in _WARMUP_ONLY or 0 < args.warmup_steps < 1)


def progress_scheduler(args: Any, optimizer: Any, progress: Progress) -> LambdaLR:
    """Transformers' own curve, read at the place that `progress` has reached."""
    warmup = progress.warmup or math.ceil(_SPAN * args.warmup_steps)
    scheduler = get_scheduler(_kind(args), optimizer, warmup, progress.warmup + _SPAN, args.lr_scheduler_kwargs)

    def paced(curve: Callable[[float], float]) -> Callable[[int], float]:
        return lambda step: curve(step if step < progress.warmup else progress.warmup + progress.schedule * _SPAN)

    scheduler.lr_lambdas = list(map(paced, scheduler.lr_lambdas))
    return scheduler


def deepspeed_needs_steps(trainer: TrainerMixin) -> bool:
    """Ask before training, which fills the config's "auto" values in."""
    params = (_deepspeed_schedule(trainer) or {}).get("params", {})
    return params.get("total_num_steps") == "auto" or _warms_up_by_ratio(trainer)


def _warms_up_by_ratio(trainer: TrainerMixin) -> bool:
    params = (_deepspeed_schedule(trainer) or {}).get("params", {})
    return 0 < trainer.args.warmup_steps < 1 and params.get("warmup_num_steps") == "auto"


class DeepSpeedPacing:
    """Before each update, gives DeepSpeed's scheduler the number of steps that puts it where the run has got to."""

    def __init__(self, trainer: TrainerMixin) -> None:
        self._trainer = trainer
        self._by_ratio = _warms_up_by_ratio(trainer)
        self._decays = (_deepspeed_schedule(trainer) or {})["params"].get("total_num_steps") == "auto"

    def pace(self, progress: Progress) -> None:
        scheduler, total = self._trainer.model_wrapped.lr_scheduler, progress.total
        if total is None:
            return
        if progress.updates == 1 or not progress.warmup:
            by_ratio = max(2, self._trainer.args.get_warmup_steps(total))
            progress.set_warmup(by_ratio if self._by_ratio else scheduler.warmup_num_steps)
        scheduler.warmup_num_steps = progress.warmup
        scheduler.inverse_log_warm_up = 1 / math.log(progress.warmup)
        if self._decays:
            done = progress.updates - progress.warmup
            scheduler.total_num_steps = progress.warmup + done / progress.schedule if progress.schedule else total


def _needs_steps(trainer: TrainerMixin) -> str | None:
    args = trainer.args
    ratio = 0 < trainer.args.warmup_steps < 1
    if _deepspeed_schedule(trainer) or _has_own_scheduler(trainer):
        return None
    if _overrides_scheduler(trainer):
        return "This trainer's own create_scheduler"
    free = _kind(args) in _NO_STEPS | _BY_PROGRESS or (_kind(args) in _WARMUP_ONLY and not ratio)
    return None if free else f'The "{_kind(args)}" schedule'


def _kind(args: Any) -> str:
    return SchedulerType(args.lr_scheduler_type).value


def _has_own_scheduler(trainer: TrainerMixin) -> bool:
    return trainer.lr_scheduler is not None and not trainer._created_lr_scheduler and not trainer.is_deepspeed_enabled


def _overrides_scheduler(trainer: TrainerMixin) -> bool:
    return bool(overrides_of(trainer, ("create_scheduler",), but_in=("raysplit", "transformers")))


def _deepspeed_schedule(trainer: TrainerMixin) -> dict[str, Any] | None:
    if not trainer.is_deepspeed_enabled:
        return None
    return trainer.accelerator.state.deepspeed_plugin.hf_ds_config.config.get("scheduler")
