"""What a plan comes to: for some steps, where each row goes."""

from typing import NamedTuple

import numpy as np

from raysplit.plan.deal import Assignment, Dealt
from raysplit.plan.items import NO_ITEMS

UNIT = 1 << 24  # more than a pack or a block has rows


class Schedule(NamedTuple):
    """The steps of one round."""

    items: np.ndarray  # all ranks', or at least this rank's own
    assignment: Assignment
    order: np.ndarray  # a rank trains its items in this order. Those of one unit share `order // UNIT`
    sizes: np.ndarray  # [step, data-parallel rank]: the units in each batch, 0 for a filler
    update_ends: np.ndarray  # the step after each update's last
    is_last: bool
    dropped: np.ndarray = NO_ITEMS  # by `drop_last`, in the last round
    moves_rows: bool = True  # False if all ranks know that no row changes rank

    @property
    def steps(self) -> int:
        return len(self.sizes)

    def updates_in(self, steps: int) -> int:
        """Returns how many whole updates the first so many steps make."""
        return int(np.searchsorted(self.update_ends, steps, "right"))

    def is_in_mid_update(self, steps: int) -> bool:
        return steps > 0 and steps not in self.update_ends

    @staticmethod
    def of_dealt(items: np.ndarray, dealt: Dealt, is_last: bool, dropped: np.ndarray) -> "Schedule":
        """Rows that are not packed come by source within their batch, so that few need copying."""
        count = len(items)
        step = dealt.items.step
        is_packed = count and dealt.units[-1] + 1 < count
        by_step = np.argsort(step if is_packed else step * UNIT + items["source"], kind="stable")
        units = np.cumsum(np.diff(dealt.units[by_step], prepend=-1) != 0)
        order = np.empty(count, np.int64)
        order[by_step] = units * UNIT + np.arange(count)
        return Schedule(items, dealt.items, order, dealt.sizes, dealt.update_ends, is_last, dropped)
