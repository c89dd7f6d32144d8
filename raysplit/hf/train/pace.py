"""Following how long a run on a stream will be, so that its learning rate and its progress bar end with it."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from raysplit.errors import InputError
from raysplit.health.logs import logger
from raysplit.hf.checkpoint.rates import read_schedule_again
from raysplit.hf.data.sizes import Size
from raysplit.hf.train import learning_rate
from raysplit.hf.train.context import TrainerMixin
from raysplit.hf.train.progress import BatchGeometry, Progress, Update
from raysplit.stream.interface import Stream

_SCHEDULE_SPENT = 0.99


class Counting(NamedTuple):
    """How a run counts its steps."""

    geometry: BatchGeometry
    units: Callable[[float], float] = float  # turns the stream's rows or packs into what the geometry counts


class Pace:
    def __init__(self, trainer: TrainerMixin, stream: Stream, counting: Counting) -> None:
        """Collective. Raises if the schedule needs a number of steps that cannot be known."""
        args = trainer.args
        self._trainer = trainer
        self._stream = stream
        self._counting = counting
        self._has_max_steps = args.max_steps > 0
        self._size = Size(stream, footers=not self._has_max_steps)
        self._misjudged: set[str] = set()  # the sources that the user has been told of
        self._has_begun = False
        self.has_new_rates = False  # the optimizer has been given other ones than its checkpoint had
        changes_the_count = stream.first_source.transform or stream.batches.packing or stream.batches.max_tokens
        has_ray_steps = any(each.followed_steps for each in stream.facts)
        self._is_exact = self._size.is_counted and not (changes_the_count or has_ray_steps)
        if not self._has_max_steps:
            learning_rate.check_schedule(trainer, self._size.uncounted, self._is_exact)
        self.sets_the_rate = learning_rate.follows_progress(trainer)
        self._deepspeed = None
        if not (self._has_max_steps or self._is_exact) and learning_rate.deepspeed_needs_steps(trainer):
            self._deepspeed = learning_rate.DeepSpeedPacing(trainer)
        estimate = self._first_estimate()
        self.first_total = args.max_steps if self._has_max_steps else max(1, estimate)  # that Trainer is told
        warmup = args.get_warmup_steps(estimate) if self._is_exact or args.warmup_steps >= 1 else 0
        self.progress = Progress(float(args.max_steps if self._has_max_steps else args.num_train_epochs), warmup)

    def _first_estimate(self) -> int:
        """Returns the run's updates. Until rows have been packed or filtered, each is taken for one unit."""
        geometry, units = self._counting
        in_an_epoch = geometry.updates(geometry.batches(units(self.rows or 1)))
        return math.ceil(self._trainer.args.num_train_epochs * in_an_epoch)

    @property
    def rows(self) -> int | None:
        """Those of an epoch, as far as they were known at the start."""
        return self._size.rows

    @property
    def sizes(self) -> list[int | None]:
        """Each source's rows, as far as they were known at the start."""
        return self._size.by_source

    @property
    def total_is_known(self) -> bool:
        """Whether the run's number of updates is no longer an estimate."""
        is_last_epoch = self.progress.epoch + 1 >= self.progress.epochs
        is_planned = is_last_epoch and self._stream.is_planned_to_its_end
        return self._has_max_steps or self._is_exact or is_planned or self.progress.finished

    @property
    def shown_total(self) -> int | None:
        if self._has_max_steps:
            return self.first_total
        return self.progress.total if self.total_is_known else self.progress.steady_total

    def restore(self, saved: Mapping[str, Any] | None, has_new_schedule: bool, has_other_data: bool) -> None:
        """Takes up a checkpoint's progress. One that was saved without raysplit has none."""
        if saved:
            self.progress.restore(saved, has_new_schedule)
        else:
            self.progress.go_on_from(self._trainer.state.global_step)
        if self.progress.finished and not self._has_max_steps and has_other_data:
            raise InputError(
                "The run had finished, and its data has changed since, so new rows would not be trained. Raise "
                "num_train_epochs to go through all rows again, or train its model on the new ones in a new run."
            )

    def advance(self, geometry: BatchGeometry, update: Update, waiting: int = 0) -> None:
        """Takes in an update. So many units are `waiting` that the stream has given already."""
        progress = self.progress
        has_new_rate = not self._has_begun and (progress.rebase or self.has_new_rates)
        self._has_begun = True
        ahead = self._units_ahead()
        progress.advance(geometry, update, ahead[0] + waiting if ahead else None, ahead[1:])
        if self._deepspeed:
            self._deepspeed.pace(progress)
        if has_new_rate and self._paces_a_schedule:
            # Only the first update after a resume shows how long the run now is, and so which rate that update has.
            with progress.as_before_the_update():
                read_schedule_again(self._trainer)
        if not self._has_max_steps:
            self._check_sizes()

    @property
    def _paces_a_schedule(self) -> bool:
        return self.sets_the_rate or self._deepspeed is not None

    def _units_ahead(self) -> list[float]:
        """Returns those left in this epoch, and for a mix those of later ones. It is empty if they are unknown."""
        later_epochs = math.ceil(self.progress.epochs - self.progress.epoch - 1) if self._stream.batches.is_mixed else 0
        forecast = self._stream.forecast(self._size.by_source, later_epochs) or []
        return [self._counting.units(each) for each in forecast]

    def _check_sizes(self) -> None:
        """Stops a run whose learning rate has run out before its rows. Until then the schedule can still be fitted."""
        for error in self._size.errors() if self._paces_a_schedule else ():
            if self.progress.schedule > _SCHEDULE_SPENT and not error.is_counted:
                raise InputError(
                    f"{error} The rest would be trained at a rate of almost nothing. Give as_dataset the right "
                    "num_rows, or set max_steps. Then start again, or resume from an earlier checkpoint."
                )
            if self._trainer.raysplit.comm.rank == 0 and error.name not in self._misjudged:
                self._misjudged.add(error.name)
                logger.warning("%s The rest of the learning rate's schedule is fitted to that.", error)
