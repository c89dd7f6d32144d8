"""Dealing updates to steps and ranks. This is the only part of a plan that knows how many ranks there are."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from raysplit.arrow.columns import offsets_of
from raysplit.plan import balance
from raysplit.plan.backlog import Rules
from raysplit.plan.balance import CostModel, StepBatches
from raysplit.plan.pack import fill_batches
from raysplit.plan.updates import Updates, UpdateShape


@dataclass(frozen=True, kw_only=True)
class StepRoom:
    """What a rank may compute in one step, where an update is cut into as few steps as fit."""

    max_tokens: int | None = None  # by default, the batch size times the longest row so far
    is_folded: bool = True  # a batch costs the sum of its rows, and not its padded shape
    padded_factor: int = 1  # that shape may be so many times as large
    longest: int | None = None  # that a row can be, padded


@dataclass(frozen=True, kw_only=True)
class Batching:
    """How the ranks share an update."""

    width: int  # the data-parallel size
    batch_size: int  # bundles
    update_steps: int = 1
    uneven_size: int | None = None  # the bundles of an update, if they are fewer than its batches have room for
    multiple: int = 1  # an epoch's steps are a multiple of this
    by_cost: bool = False  # each step gets bundles of like cost
    resizes: bool = False  # and batches of rows differ in size, to pad less
    padding_free: bool = False  # the collator joins a batch's rows, so their costs add up
    room: StepRoom | None = None  # with it, the batch size and the steps only say how many bundles an update has

    @property
    def deals_by_length(self) -> bool:
        return self.by_cost or self.room is not None

    def shape(self, drop_last: bool, for_any_ranks: bool) -> UpdateShape:
        step = self.width * self.batch_size
        if self.uneven_size:
            return UpdateShape.for_any_ranks(self.uneven_size, drop_last)
        if for_any_ranks:
            return UpdateShape.for_any_ranks(step * self.update_steps, drop_last)
        return UpdateShape(step * self.update_steps, step * self.multiple, self.width * self.multiple, drop_last)

    def steps_for(self, batches: int, step: int) -> int:
        """The fewest steps that hold so many batches and, if they start at `step`, end on a multiple."""
        steps = -(-batches // self.width)
        return steps + -(step + steps) % self.multiple


class Assignment(NamedTuple):
    """Where each of some units goes."""

    step: np.ndarray
    rank: np.ndarray  # among the data-parallel ones

    def sizes(self, steps: int, width: int) -> np.ndarray:
        """[step, rank]: the units in each batch, 0 for a filler."""
        return np.bincount(self.step * width + self.rank, minlength=steps * width).reshape(steps, width)


class Dealt(NamedTuple):
    """The steps of some updates."""

    items: Assignment
    units: np.ndarray  # for each item, the row or the pack that a batch sees it in
    sizes: np.ndarray  # [step, rank]: those units
    update_ends: np.ndarray  # the step after each update's last


def spread(total: int, steps: int, width: int, batch_size: int) -> np.ndarray:
    """[step, rank]: full batches for as long as every later batch still gets a unit, and then the rest evenly."""
    slots = steps * width
    full = 0  # steps
    if batch_size > 1 and total >= slots:
        full = min(steps, (total - slots) // (width * (batch_size - 1)))
    sizes = np.full(slots, batch_size, np.int64)
    tail = sizes[full * width :]
    if len(tail):
        each, extra = divmod(total - full * width * batch_size, len(tail))
        tail[:] = each
        tail[:extra] += 1
    # Steps of fillers alone come first, so that a resume always has a row left for the epoch's last step.
    by_step = sizes.reshape(steps, width)
    return by_step if total > slots - width else by_step[::-1]


def deal(
    updates: Updates,
    rules: Rules,
    batching: Batching,
    step: int,
    owners: np.ndarray | None = None,
    longest: int = 0,
    widest: int = 0,
) -> Dealt:
    """The steps from `step` on. Rows stay where `owners` says they are, if they can; without it, only order counts.

    `longest` is the longest row so far of an update that was begun before a resume. `widest` is the backlog's.
    """
    if batching.room and not rules.packing:
        return _in_fewest_steps(updates, rules, batching, batching.room, owners, widest)
    bundles = updates.bundles
    lengths = updates.bundles.items["length"]
    width = batching.width
    item_edges = bundles.bounds[updates.edges]
    by_update = _even_sizes(updates, rules, batching, step, longest)
    sizes = np.concatenate([np.zeros((0, width), np.int64), *by_update])
    step_edges = offsets_of(list(map(len, by_update)))
    update_ends = step_edges[1:]
    numbers = bundles.numbers()
    if batching.resizes and not batching.padding_free:
        steps = by_padded_cost(
            lengths, item_edges, sizes, step_edges, rules.cost, rules.max_tokens, rules.max_rows, longest
        )
        assignment = give_to_ranks(steps, width, owners)
    else:
        owners = None if owners is None or rules.packing else owners[bundles.bounds[:-1]]
        if batching.by_cost:
            adds_up = bool(rules.packing) or batching.padding_free
            costs = bundles.sums(rules.cost.of_documents(lengths)) if adds_up else lengths[bundles.bounds[:-1]]
            of_bundles = give_to_ranks(like_with_like(costs, updates.edges, sizes, step_edges, adds_up), width, owners)
        else:
            of_bundles = in_their_order(sizes, owners)
        assignment = Assignment(of_bundles.step[numbers], of_bundles.rank[numbers])
    if rules.packing:
        return Dealt(assignment, numbers, sizes, update_ends)
    return Dealt(assignment, np.arange(len(lengths)), assignment.sizes(len(sizes), width), update_ends)


def _in_fewest_steps(
    updates: Updates, rules: Rules, batching: Batching, room: StepRoom, owners: np.ndarray | None, widest: int
) -> Dealt:
    items = updates.bundles.items
    tokens, padded = (np.maximum(1, items[name]) for name in ("computed", "padded"))
    widest = min(widest, room.longest or widest)  # a resume may have lowered it
    by_update = []
    for start, stop in pairwise(updates.edges.tolist()):
        rows = np.arange(start, stop)
        widest = int(padded[rows].max(initial=widest))
        most = room.max_tokens or batching.batch_size * widest
        if room.is_folded:
            steps = balance.deal_by_tokens(tokens[rows], padded[rows], batching.width, most, most * room.padded_factor)
            by_update.append([[start + batch for batch in step] for step in steps])
        else:
            batches = len(fill_batches(np.sort(padded[rows])[::-1], most, None)) - 1
            count = batching.steps_for(batches, 0)
            by_update.append(balance.deal_padded(rows, padded, count, batching.width, most, rules.cost))
    update_ends = offsets_of(list(map(len, by_update)))
    assignment = give_to_ranks([step for steps in by_update for step in steps], batching.width, owners)
    return Dealt(assignment, np.arange(len(items)), assignment.sizes(update_ends[-1], batching.width), update_ends[1:])


def _even_sizes(updates: Updates, rules: Rules, batching: Batching, step: int, longest: int) -> list[np.ndarray]:
    """For each update, [step, rank]: the bundles of each batch before any balancing."""
    counts = np.diff(updates.edges)
    if batching.room and batching.room.max_tokens and rules.packing:
        in_a_batch = batching.room.max_tokens // rules.packing.max_length
        steps_of_each = [batching.steps_for(-(-count // in_a_batch), 0) for count in counts.tolist()]
        return [spread(count, steps, batching.width, 1) for count, steps in zip(counts, steps_of_each, strict=True)]
    whole = np.full((batching.update_steps, batching.width), batching.batch_size)
    by_update = [whole] * len(counts)
    for index in np.flatnonzero((counts != whole.size * batching.batch_size) | (np.arange(len(counts)) == 0)):
        batches = -(-int(counts[index]) // batching.batch_size)
        if index == 0 and longest and batching.resizes and not batching.padding_free:
            # The steps that are left of a balanced update may hold many more rows than the batch size.
            lengths = np.sort(updates.bundles.slice(0, counts[0]).items["length"])[::-1]
            room = rules.max_tokens or batching.batch_size * max(longest, lengths[0])
            batches = min(batches, len(fill_batches(np.maximum(1, lengths), room, rules.max_rows)) - 1)
        steps = batching.steps_for(batches, step if index == 0 else 0)
        by_update[index] = spread(
            min(int(counts[index]), steps * whole[0].sum()), steps, *whole.shape[1:], batching.batch_size
        )
    return by_update


def by_padded_cost(
    lengths: np.ndarray,
    edges: np.ndarray,
    sizes: np.ndarray,
    step_edges: np.ndarray,
    model: CostModel,
    max_tokens: int | None = None,
    max_rows: int | None = None,
    longest: int = 0,
) -> list[StepBatches]:
    """Each update's rows in batches of unequal size, none with more padded tokens than the largest of `sizes` had."""
    steps = []
    for (start, stop), (first, last) in zip(pairwise(edges.tolist()), pairwise(step_edges.tolist()), strict=True):
        widest = int(lengths[start:stop].max(initial=max(1, longest if start == 0 else 0)))
        room = max_tokens or int(sizes[first:last].max()) * widest
        steps += balance.deal_padded(
            np.arange(start, stop), lengths, last - first, sizes.shape[1], room, model, max_rows
        )
    return steps


def like_with_like(
    costs: np.ndarray, edges: np.ndarray, sizes: np.ndarray, step_edges: np.ndarray, adds_up: bool
) -> list[StepBatches]:
    """Each update's bundles in batches of these `sizes`, from the dearest down."""
    spans = zip(pairwise(edges.tolist()), pairwise(step_edges.tolist()), strict=True)
    return [
        step
        for (start, stop), (first, last) in spans
        for step in balance.deal_like_with_like(np.arange(start, stop), costs, sizes[first:last], not adds_up)
    ]


def in_their_order(sizes: np.ndarray, owners: np.ndarray | None) -> Assignment:
    """Units fill the steps of `sizes` in their order. Within a step they stay with their owners where there is room."""
    steps = np.arange(len(sizes)).repeat(sizes.sum(axis=1))
    width = sizes.shape[1]
    if owners is None:
        return Assignment(steps, np.arange(sizes.size).repeat(sizes.ravel()) % width)
    slots = steps * width + owners
    counts = np.bincount(slots, minlength=sizes.size)
    place_in_slot = np.arange(len(slots)) - offsets_of(counts)[:-1].repeat(counts)
    leaving = np.argsort(slots, kind="stable")[place_in_slot >= sizes.ravel().repeat(counts)]
    ranks = owners.copy()
    ranks[leaving] = np.arange(sizes.size).repeat(np.maximum(0, sizes.ravel() - counts)) % width
    return Assignment(steps, ranks)


def give_to_ranks(steps: list[StepBatches], width: int, owners: np.ndarray | None) -> Assignment:
    """Within a step any rank will do, so each batch goes where most of its units already are."""
    count = sum(len(batch) for batches in steps for batch in batches)
    assignment = Assignment(np.empty(count, np.int64), np.empty(count, np.int64))
    for number, batches in enumerate(steps):
        units = np.concatenate(batches)
        sizes = list(map(len, batches))
        batch_of = np.repeat(np.arange(width), sizes)
        assignment.step[units] = number
        assignment.rank[units] = (
            batch_of if owners is None else _nearest_ranks(batch_of, owners[units], width)[batch_of]
        )
    return assignment


def _nearest_ranks(batch_of: np.ndarray, owners: np.ndarray, width: int) -> np.ndarray:
    pairs, counts = np.unique(batch_of * width + owners, return_counts=True)
    ranks = [-1] * width
    taken = [False] * width
    pairs = pairs[np.argsort(-counts, kind="stable")]
    for batch, rank in zip((pairs // width).tolist(), (pairs % width).tolist(), strict=True):
        if ranks[batch] < 0 and not taken[rank]:
            ranks[batch] = rank
            taken[rank] = True
    free = (rank for rank in range(width) if not taken[rank])
    return np.array([next(free) if rank < 0 else rank for rank in ranks])


def paid(costs: np.ndarray, assignment: Assignment, width: int, padded: bool) -> int:
    """What the ranks compute or wait for: at each step, the dearest batch on every one of them."""
    steps = int(assignment.step.max(initial=-1)) + 1
    batches = np.zeros((steps, width), np.int64)
    if padded:
        np.maximum.at(batches, assignment, costs)
        batches *= assignment.sizes(steps, width)
    else:
        np.add.at(batches, assignment, costs)
    return width * int(batches.max(axis=1, initial=0).sum())
