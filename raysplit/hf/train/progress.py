"""How far a run has come, when its number of steps is known only once its last rows have arrived."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# The names in checkpoints.
_STORED = (
    *("epochs", "warmup", "updates", "epoch", "fraction", "schedule", "total", "epoch_start", "epoch_units"),
    *("last_epoch_units", "rebase", "logging_at", "eval_at", "save_at"),
)
_FAR_OFF = 0.3


@dataclass(frozen=True)
class BatchGeometry:
    """What turns rows or packs into updates."""

    world: int  # the data-parallel size
    batch_size: int
    accumulation: int
    multiple: int = 1
    drop_last: bool = False

    def batches(self, units: float) -> int:
        groups = round(units) / (self.world * self.batch_size * self.multiple)
        return (math.floor if self.drop_last else math.ceil)(groups) * self.multiple

    def updates(self, batches: int) -> int:
        return -(-batches // self.accumulation)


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
    logging_at: int = 0  # the updates at which intervals that are given as ratios last came round
    eval_at: int = 0
    save_at: int = 0

    @property
    def finished(self) -> bool:
        return self.total is not None and self.updates >= self.total

    def begin_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.last_epoch_units = self.epoch_units or None
            self.epoch, self.fraction, self.epoch_start, self.epoch_units = epoch, 0.0, self.updates, 0

    def advance(
        self,
        shape: BatchGeometry,
        batches: int,
        units: int,
        is_last: bool,
        units_left: float | None,
        later_units: Sequence[float] = (),
    ) -> None:
        """Takes in one update. `units_left` in this epoch is an estimate, or None if unknown.

        `later_units` are those of the next epochs, where they differ from this one. The last holds for all after it.
        """
        self.updates += 1
        self.epoch_units += units
        if units_left is None and self.last_epoch_units is not None:
            units_left = self.last_epoch_units - self.epoch_units
        if units_left is None:
            self.total = None
            return
        left = 0 if is_last else max(1, shape.batches(max(0, units_left)))
        self.fraction = 1.0 if is_last else self.fraction + (1 - self.fraction) * batches / (batches + left)
        this_epoch = self.updates - self.epoch_start + shape.updates(left)
        later_units = later_units or [self.last_epoch_units or self.epoch_units + units_left]
        *by_epoch, usual = [this_epoch, *(max(1, shape.updates(shape.batches(each))) for each in later_units)]
        to_go = self.epochs - self.epoch
        ahead = sum(updates * min(1, max(0, to_go - index)) for index, updates in enumerate(by_epoch))
        ahead += usual * max(0, to_go - len(by_epoch))
        self.total = max(self.updates, self.epoch_start + math.ceil(ahead))
        steady = self.steady_total or 0
        if abs(self.total - steady) > _FAR_OFF * self.total or steady < self.updates:
            self.steady_total = self.total
        self.schedule_before = self.schedule
        if self.rebase:
            self.schedule_before = max(0, self.updates - 1 - self.warmup) / max(1, self.total - self.warmup)
            self.schedule = max(0, self.updates - self.warmup) / max(1, self.total - self.warmup)
            self.rebase = False
        elif self.updates > self.warmup:
            self.schedule += (1 - self.schedule) / (self.total - self.updates + 1)

    def set_warmup(self, updates: int) -> None:
        """Sets a warm-up that is known only once the first update has shown how long the run will be."""
        assert self.total is not None
        self.warmup, self.schedule = updates, max(0, self.updates - updates) / max(1, self.total - updates)

    def is_due(self, kind: str, ratio: float) -> bool:
        """Whether an interval that is `ratio` of the run ends with this update."""
        due = self.total is not None and self.updates - getattr(self, f"{kind}_at") >= math.ceil(self.total * ratio)
        if due:
            setattr(self, f"{kind}_at", self.updates)
        return due

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*_STORED, "steady_total")}

    def restore(self, saved: dict[str, Any], has_new_schedule: bool = False) -> None:
        """With another length or schedule, the run goes on from where that would have had it by now."""
        epochs, warmup = self.epochs, self.warmup
        for name in _STORED:
            setattr(self, name, saved[name])
        self.steady_total = saved.get("steady_total") if epochs == self.epochs else None
        if epochs != self.epochs:
            self.total = None
        if epochs != self.epochs or has_new_schedule:
            self.epochs, self.warmup, self.rebase = epochs, warmup, True
