"""The ways of placing units, and the plan that each makes of a stretch of steps. Pure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from raysplit.core import balance, columns, tensors
from raysplit.core.balance import CostModel, Places, Step
from raysplit.core.errors import InputError, missing_column
from raysplit.core.packing import token_counts
from raysplit.core.units import Units

Balance = Literal["update", "window"]
Lengths = Callable[[pa.Table], np.ndarray]

_PLANNED_AT_ONCE = 1 << 14  # units over all ranks, so that what a rank gathers does not grow with their number
_WINDOW_STEPS = 32, 128  # at least and at most
_TYPICAL_WIDTH = 2048  # packs differ only in their attention, so they need some width to be compared by


def column_lengths(name: str, table: pa.Table) -> np.ndarray:
    """A column of whole numbers, or the lengths of a column of lists or arrays."""
    if name not in table.column_names:
        fix = "Name the one that holds each row's tokens or its length with length_column, or tokenise in `transform`."
        raise missing_column(name, columns.visible(table).column_names, fix)
    array = columns.whole(table[name])
    if array.type == tensors.TYPE and all(layout.shape for layout in tensors.layouts_of(array)):
        return np.array([tensors.Layout.read(text).shape[0] if text else 0 for text in array.flatten()[1].to_pylist()])
    if columns.is_list(array.type):
        return columns.list_lengths(array)
    if not pa.types.is_integer(array.type) or array.null_count or (lengths := array.to_numpy()).min() < 0:
        raise InputError(f"Column {name!r} gives no length. It must hold lists, arrays or whole numbers from 0 up.")
    return lengths.astype(np.int64)


@dataclass(frozen=True, kw_only=True)
class Strategy:
    balance: Balance | None
    batch_size: int | None  # with `max_tokens`, the most rows in a batch
    update_steps: int = 1
    max_tokens: int | None = None
    drop_last: bool = False
    packed: bool = False  # units are packs, or rows that are joined with no padding, so their costs add up
    lengths: Lengths = token_counts  # of rows; a pack's documents always have input_ids
    model: CostModel = CostModel()

    def measure(self, units: Units) -> np.ndarray:
        """The one number that the plan needs of each unit: a row's length, or a pack's cost."""
        if not len(units):
            return np.zeros(0, np.int64)
        if self.packed:
            documents = CostModel(self.model.hidden_size or _TYPICAL_WIDTH).of(self.lengths(units.table))
            return np.add.reduceat(documents, units.bounds[:-1])
        lengths = self.lengths(units.table)
        if self.max_tokens and lengths.max() > self.max_tokens:
            raise InputError(
                f"A row has {lengths.max()} tokens, more than max_tokens={self.max_tokens}. "
                "Raise max_tokens, or truncate the rows in `transform`."
            )
        return lengths

    def stretch(self, step_units: int) -> tuple[int, int]:
        """The fewest steps to plan at once and the most, where a step has `step_units` over all ranks."""
        steps = _PLANNED_AT_ONCE // step_units
        if self.balance == "window":
            steps = int(np.clip(steps, *_WINDOW_STEPS))
        most = max(1, steps // self.update_steps) * self.update_steps
        return (most if self.balance == "window" else self.update_steps), most

    def plan(self, numbers: np.ndarray, sizes: np.ndarray, rng: np.random.Generator) -> Places:
        """`numbers` are those of rank 0's units in their order, then rank 1's, and so on. They fill `sizes`."""
        world = sizes.shape[1]
        owners = np.repeat(np.arange(world), sizes.sum(axis=0))
        if self.balance == "window":
            steps = balance.deal_like_with_like(np.arange(len(numbers)), numbers, sizes, not self.packed)
            return balance.give_to_ranks([steps[index] for index in rng.permutation(len(steps))], owners, world)
        if self.balance is None:
            return balance.as_read(sizes)
        updates = balance.as_read(sizes).step // self.update_steps
        by_update = np.split(np.argsort(updates, kind="stable"), np.cumsum(np.bincount(updates))[:-1])
        steps = []
        for number, first in enumerate(range(0, len(sizes), self.update_steps)):
            own = sizes[first : first + self.update_steps]
            units = by_update[number] if number < len(by_update) else updates[:0]
            if self.packed:
                steps += balance.deal_like_with_like(units, numbers, own, padded=False)
            else:
                room = int(own.max() * numbers[units].max(initial=0))
                steps += balance.deal_padded(units, numbers, len(own), world, max(room, int(own.max())), self.model)
        return balance.give_to_ranks(steps, owners, world)

    def useful_share(self, by_rank: Sequence[np.ndarray], sizes: np.ndarray) -> float:
        """How much of what the ranks would compute or wait for is real tokens, or the packs' own cost."""
        rng, most = np.random.default_rng(0), self.stretch(int(sizes.sum(axis=1).max()))[1]
        edges, paid = np.vstack([0 * sizes[:1], sizes.cumsum(axis=0)]), 0
        for first in range(0, len(sizes), most):
            own = sizes[first : first + most]
            spans = zip(by_rank, edges[first], edges[first + len(own)], strict=True)
            numbers = np.concatenate([mine[start:stop] for mine, start, stop in spans])
            paid += balance.paid(numbers, self.plan(numbers, own, rng), len(by_rank), not self.packed)
        return sum(int(mine.sum()) for mine in by_rank) / max(1, paid)

    def plan_by_tokens(
        self, lengths: np.ndarray, counts: np.ndarray, is_last: bool, rng: np.random.Generator
    ) -> Places:
        """Makes whole updates of full batches. Rank r brings `counts[r]` rows, and those left over wait."""
        assert self.max_tokens is not None
        world, units = len(counts), np.arange(len(lengths))
        owners, group = np.repeat(np.arange(world), counts), len(counts) * self.update_steps
        order = np.argsort(-lengths, kind="stable") if self.balance == "window" else units
        batches = balance.fill_batches(order, lengths, self.max_tokens, self.batch_size)
        if self.balance != "window":  # each rank's first batch, then each one's second, and so on
            place = units - columns.offsets_of(counts)[owners]
            batches[:-1] = sorted(batches[:-1], key=lambda batch: place[batch[0]])
        if is_last and not self.drop_last:
            batches = balance.split_batches(batches, -(-len(batches) // group) * group)
        else:
            # The last batch may not be full. A whole update waits too, so that the epoch's end is known in time.
            count = max(0, len(batches) - (0 if is_last else group + 1)) // group * group
            chosen = np.arange(count)
            if self.balance == "window" and count:  # which wait must not depend on their length
                chosen = np.sort(rng.permutation(len(batches) - (not is_last))[:count])
            batches = [batches[index] for index in chosen]
        steps: list[Step] = [batches[start : start + world] for start in range(0, len(batches), world)]
        if self.balance == "window":
            steps = [steps[index] for index in rng.permutation(len(steps))]
        elif self.balance == "update":
            updates = [np.concatenate(batches[start : start + group]) for start in range(0, len(batches), group)]
            steps = [step for rows in updates for step in self._redealt(rows, lengths, world)]
        return balance.give_to_ranks(steps, owners, world)

    def _redealt(self, rows: np.ndarray, lengths: np.ndarray, world: int) -> list[Step]:
        assert self.max_tokens is not None
        return balance.deal_padded(
            rows, lengths, self.update_steps, world, self.max_tokens, self.model, self.batch_size
        )
