"""How far a run has come, when its number of steps is known only once its last rows have arrived."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_FAR_OFF = 0.3


@dataclass(frozen=True)
class BatchGeometry:
    """What turns rows or packs into updates."""

    world: int  # the data-parallel size
    batch_size: int
    accumulation: int
    multiple: int = 1  # an epoch's steps are a multiple of this
    drop_last: bool = False
    update_size: int | None = None  # rows or packs, where an update's batches need not be full

    def batches(self, units: float) -> int:
        """Returns the steps that so many rows or packs make."""
        if self.update_size and self.update_size != self.world * self.batch_size * self.accumulation:
            updates, rest = divmod(round(units), self.update_size)
            last_steps = 0 if self.drop_last else math.ceil(rest / (self.world * self.batch_size))
            return updates * self.accumulation + last_steps
        groups = round(units) / (self.world * self.batch_size * self.multiple)
        return (math.floor(groups) if self.drop_last else math.ceil(groups)) * self.multiple

    def updates(self, batches: int) -> int:
        return math.ceil(batches / self.accumulation)


class Update(NamedTuple):
    steps: int
    units: int  # its rows or packs, over all ranks
    ends_epoch: bool


@dataclass
class Progress:
    """Each measure moves by its remaining distance over the estimated steps left, so it never jumps or turns back.

    Where the estimates are exact, the measures are those of a `Trainer` on in-memory data.
    """

    epochs: float  # to train for
    warmup: int = 0  # updates before `schedule` starts to move
    updates: int = 0
    epoch: int = 0
    fraction: float = 0.0  # of the epoch
    schedule: float = 0.0  # of the learning rate's course
    schedule_before: float = 0.0  # the same before the latest update, which is what gave that its rate
    total: int | None = None  # updates in the run, as now estimated
    steady_total: int | None = None  # the same to show. It moves only when it has turned out far off
    epoch_start: int = 0  # updates before this epoch
    epoch_units: int = 0  # rows or packs trained in this epoch
    last_epoch_units: int | None = None
    rebase: bool = False  # the run was resumed with another length
    # The updates at which intervals that are given as ratios last came round.
    last_due: dict[str, int] = field(default_factory=lambda: {"logging": 0, "eval": 0, "save": 0})

    @property
    def finished(self) -> bool:
        return self.total is not None and self.updates >= self.total

    def begin_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.last_epoch_units = self.epoch_units or None
            self.restart_epoch(epoch)

    def restart_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self.fraction = 0.0
        self.epoch_start = self.updates
        self.epoch_units = 0

    def advance(
        self, geometry: BatchGeometry, update: Update, units_left: float | None, later_units: Sequence[float] = ()
    ) -> None:
        """Takes in one update. `units_left` in this epoch is an estimate, or None if unknown.

        `later_units` are those of the next epochs, where they differ from this one. The last holds for all after it.
        """
        self.updates += 1
        self.epoch_units += update.units
        if units_left is None and self.last_epoch_units is not None:
            units_left = self.last_epoch_units - self.epoch_units
        if units_left is None:
            self.total = None
            return
        if update.ends_epoch:
            steps_left = 0
            self.fraction = 1.0
        else:
            steps_left = max(1, geometry.batches(max(0, units_left)))
            self.fraction += (1 - self.fraction) * update.steps / (update.steps + steps_left)
        this_epoch = self.updates - self.epoch_start + geometry.updates(steps_left)
        later_units = later_units or [self.last_epoch_units or self.epoch_units + units_left]
        later_epochs = [max(1, geometry.updates(geometry.batches(each))) for each in later_units]
        self._set_total([this_epoch, *later_epochs])
        self._move_schedule()

    def _set_total(self, by_epoch: Sequence[int]) -> None:
        """`by_epoch` are the updates of this epoch and of later ones. The last holds for all after it."""
        *first_epochs, usual = by_epoch
        epochs_to_go = self.epochs - self.epoch
        ahead = sum(updates * min(1, max(0, epochs_to_go - index)) for index, updates in enumerate(first_epochs))
        ahead += usual * max(0, epochs_to_go - len(first_epochs))
        self.total = max(self.updates, self.epoch_start + math.ceil(ahead))
        steady = self.steady_total or 0
        if abs(self.total - steady) > _FAR_OFF * self.total or steady < self.updates:
            self.steady_total = self.total

    def _move_schedule(self) -> None:
        assert self.total is not None
        self.schedule_before = self.schedule
        if self.rebase:
            self.schedule_before = self._even_schedule(self.updates - 1)
            self.schedule = self._even_schedule(self.updates)
            self.rebase = False
        elif self.updates > self.warmup:
            self.schedule += (1 - self.schedule) / (self.total - self.updates + 1)

    def _even_schedule(self, updates: int) -> float:
        """Returns where the schedule would be after so many updates, had the total been known from the start."""
        assert self.total is not None
        return max(0, updates - self.warmup) / max(1, self.total - self.warmup)

    @contextlib.contextmanager
    def as_before_the_update(self) -> Iterator[None]:
        """Inside, `schedule` gives the latest update's own rate."""
        after = self.schedule
        self.schedule = self.schedule_before
        try:
            yield
        finally:
            self.schedule = after

    def set_warmup(self, updates: int) -> None:
        """Sets a warm-up that is known only once the first update has shown how long the run will be."""
        self.warmup = updates
        self.schedule = self._even_schedule(self.updates)

    def is_due(self, kind: str, ratio: float) -> bool:
        """Whether an interval that is `ratio` of the run ends with this update."""
        if self.total is None or self.updates - self.last_due[kind] < math.ceil(self.total * ratio):
            return False
        self.last_due[kind] = self.updates
        return True

    def state(self) -> dict[str, Any]:
        """Returns it as checkpoints store it."""
        return {
            "epochs": self.epochs,
            "warmup": self.warmup,
            "updates": self.updates,
            "epoch": self.epoch,
            "fraction": self.fraction,
            "schedule": self.schedule,
            "total": self.total,
            "steady_total": self.steady_total,
            "epoch_start": self.epoch_start,
            "epoch_units": self.epoch_units,
            "last_epoch_units": self.last_epoch_units,
            "rebase": self.rebase,
            "logging_at": self.last_due["logging"],
            "eval_at": self.last_due["eval"],
            "save_at": self.last_due["save"],
        }

    def restore(self, saved: Mapping[str, Any], has_new_schedule: bool = False) -> None:
        """With another length or schedule, the run goes on from where that would have had it by now."""
        self.updates = saved["updates"]
        self.epoch = saved["epoch"]
        self.fraction = saved["fraction"]
        self.schedule = saved["schedule"]
        self.epoch_start = saved["epoch_start"]
        self.epoch_units = saved["epoch_units"]
        self.last_epoch_units = saved["last_epoch_units"]
        self.last_due = {"logging": saved["logging_at"], "eval": saved["eval_at"], "save": saved["save_at"]}
        has_same_length = saved["epochs"] == self.epochs
        if has_same_length:
            self.total = saved["total"]
            self.steady_total = saved["steady_total"]
        if has_same_length and not has_new_schedule:
            self.warmup = saved["warmup"]
            self.rebase = saved["rebase"]
        else:
            self.rebase = True

    def go_on_from(self, updates: int) -> None:
        """Takes up a run of which only the number of updates is known."""
        self.updates = updates
        self.rebase = True
