"""Cutting one update into batches so that the ranks pad and wait less, or take fewer steps.

Every rank works out the same batches from the same numbers, so the arithmetic is all exact.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from raysplit.arrow.columns import offsets_of, ranges

_BEAM, _CAPS = 16, 24  # partial plans that the search keeps, and the caps that it tries for each
_MOST_RUNS = 32  # with more ranks than this, neighbouring ranks get runs of one size
_TYPICAL_WIDTH = 2048


@dataclass(frozen=True)
class CostModel:
    """A sequence costs `tokens + tokens ** 2 / (6 * hidden_size)`: its layers, and its attention."""

    hidden_size: int | None = None  # None counts tokens alone

    def of(self, lengths: np.ndarray) -> np.ndarray:
        lengths = np.maximum(lengths, 1).astype(np.int64)
        return lengths * (6 * self.hidden_size + lengths) // 64 + 1 if self.hidden_size else lengths

    def of_documents(self, lengths: np.ndarray) -> np.ndarray:
        """Packs differ only in their attention, so they need some width to be compared by."""
        return CostModel(self.hidden_size or _TYPICAL_WIDTH).of(lengths)


StepBatches = list[np.ndarray]  # the units of each of its batches, not yet given to ranks


def deal_padded(
    units: np.ndarray,
    lengths: np.ndarray,
    steps: int,
    world: int,
    room: int,
    model: CostModel,
    max_rows: int | None = None,
) -> list[StepBatches]:
    """One update's rows, sorted by length and cut into runs of unequal size, none with over `room` padded tokens."""
    units = units[np.argsort(-lengths[units], kind="stable")]
    if len(units) <= steps * world:
        edges = np.minimum(np.arange(steps * world + 1), len(units))
    else:
        most = np.clip(room // np.maximum(1, lengths[units]), 1, max_rows)
        edges = _search(model.of(lengths[units]), most, steps, world)
    runs = [units[start:stop] for start, stop in pairwise(edges.tolist())]
    by_step = [runs[step * world : (step + 1) * world] for step in range(steps)]
    return by_step if len(units) > (steps - 1) * world else by_step[::-1]  # the last step has a row, as in `spread`


def _search(costs: np.ndarray, most: np.ndarray, steps: int, world: int) -> np.ndarray:
    """The edges of the runs that make the sum over steps of the dearest run smallest.

    Given a cap on a step's cost, it is best to make each run as long as the cap allows. So only the caps are searched.
    """
    size = -(-world // _MOST_RUNS)
    ranks = np.minimum(size, world - np.arange(0, world, size))  # in each group of neighbours
    beam = _BEAM if size == 1 else _BEAM // 2  # with many ranks, a wider one costs time and gains little
    plans = np.zeros((1, 1), np.int64)
    totals = np.zeros(1, np.int64)
    shares = np.arange(_CAPS) ** 2
    for step in range(steps):
        later = (steps - step - 1) * world
        starts = plans[:, -1]
        low = costs[starts]
        high = low * -(-(len(costs) - later - starts) // world)
        for _ in range(1 if later else 2):
            tried = low[:, None] + (high - low)[:, None] * shares // shares[-1]
            edges = _cut(costs, most, starts.repeat(_CAPS), tried.ravel(), ranks, later)
            # The last step must take every row that is left. Its second pass looks closer at the least cap that does.
            least = (edges[-1].reshape(tried.shape) == len(costs)).argmax(axis=1)
            rows = np.arange(len(starts))
            low = tried[rows, np.maximum(least - 1, 0)]
            high = tried[rows, least]
        rows_in_a_run = np.diff(edges, axis=0) if size == 1 else -(-np.diff(edges, axis=0) // ranks[:, None])
        sums = totals.repeat(_CAPS) + (costs[edges[:-1]] * rows_in_a_run).max(axis=0)
        order = np.lexsort((sums, -edges[-1]))
        # A plan is worth keeping only if it is cheaper than all that have got further.
        best = order[np.append(True, sums[order][1:] < np.minimum.accumulate(sums[order])[:-1])]
        best = best[np.unique(np.arange(beam) * (len(best) - 1) // (beam - 1))] if later else best[:1]
        plans = np.hstack([plans[best // _CAPS], edges[1:, best].T])
        totals = sums[best]
    if plans[0, -1] < len(costs):  # groups of ranks leave some room unused, and here there was none to spare
        return _longest_runs(most, steps * world)
    ranks = np.tile(ranks, steps)
    first, count, among = (each.repeat(ranks) for each in (plans[0, :-1], np.diff(plans[0]), ranks))
    return np.append(0, first - (-count * ranges(0 * ranks + 1, ranks) // among))


def _longest_runs(most: np.ndarray, runs: int) -> np.ndarray:
    edges = [0]
    for later in reversed(range(runs)):
        edges.append(min(edges[-1] + int(most[edges[-1]]), len(most) - later))
    return np.array(edges)


def _cut(
    costs: np.ndarray, most: np.ndarray, at: np.ndarray, caps: np.ndarray, ranks: np.ndarray, later: int
) -> np.ndarray:
    """One step, for many starts and caps at once: [edge, try], where each group of `ranks` has its runs."""
    # Dividing whole numbers as floats is exact at these sizes, and several times as fast.
    edges = [at]
    costs = costs.astype(float)
    caps = caps.astype(float)
    limits = len(costs) - later - (ranks.sum() - ranks.cumsum())  # every later run must still get a row
    for count, limit in zip(ranks.tolist(), limits, strict=True):
        rows = np.minimum((caps / costs[at]).astype(np.int64), most[at])
        at = np.minimum(at + rows * count, limit)
        edges.append(at)
    return np.array(edges)


def deal_like_with_like(units: np.ndarray, costs: np.ndarray, sizes: np.ndarray, padded: bool) -> list[StepBatches]:
    """Fills the batches of `sizes` from the dearest unit down, so that each step holds units of like cost."""
    units = units[np.argsort(-costs[units], kind="stable")]
    steps = []
    for chosen, step in zip(np.split(units, np.cumsum(sizes.sum(axis=1))[:-1]), sizes, strict=True):
        if not padded:  # costs add up, so the batches take turns, to and fro
            turn, batch = np.nonzero(np.arange(step.max())[:, None] < step)
            turns = batch[np.lexsort((np.where(turn % 2, -batch, batch), turn))]
            chosen = chosen[np.argsort(turns, kind="stable")]
        steps.append([chosen[start:stop] for start, stop in pairwise(offsets_of(step).tolist())])
    return steps


def deal_by_tokens(
    tokens: np.ndarray, padded: np.ndarray, world: int, room: int, padded_room: int
) -> list[StepBatches]:
    """One update's rows in as few steps as fit, with about as many tokens on each rank.

    No batch has over `room` tokens, or over `padded_room` once its rows are padded to its longest. Each row must fit.
    """
    rows = np.argsort(-tokens, kind="stable")

    def in_steps(count: int) -> list[_Step]:
        """The first `count` - 1 steps take only their share, and any others all that fits."""
        steps: list[_Step] = []
        left = rows
        while len(left):
            steps_to_go = count - len(steps)
            share = -(-int(tokens[left].sum()) // (steps_to_go * world)) if steps_to_go > 1 else room
            step = _Step(tokens, padded, world, padded_room)
            left = step.take(left, until=share, most=room)
            level = int(step.loads.max())
            left = step.take(left, until=level, most=level)
            steps.append(step)
        return steps

    # Full steps are the fewest, but may leave the last one hardly a row for each rank.
    full = in_steps(1)
    even = in_steps(len(full)) if len(full) > 1 else full
    best = min(even, full, key=lambda steps: (len(steps), sum(int(step.loads.max()) for step in steps)))
    return [step.batches() for step in best]


class _Step:
    """The batches of one step, while they are filled."""

    def __init__(self, tokens: np.ndarray, padded: np.ndarray, world: int, padded_room: int) -> None:
        self._tokens = tokens
        self._padded = padded
        self._padded_room = padded_room
        self.loads = np.zeros(world, np.int64)
        self._counts = np.zeros(world, np.int64)
        self._widths = np.zeros(world, np.int64)
        self._rows: list[np.ndarray] = []
        self._batches: list[np.ndarray] = []  # of those rows

    def take(self, rows: np.ndarray, until: int, most: int) -> np.ndarray:
        """Again and again, gives the emptiest batch the longest row that leaves it at `most` tokens or fewer.

        A batch that has `until` tokens takes no more. `rows` run from the longest down, and those left are returned.
        """
        negated = -self._tokens[rows]  # which ascend, to be searched
        open_batches = np.flatnonzero(self.loads < until)
        while len(rows) and len(open_batches):
            # All open batches choose at once, as far as that gives what turns would.
            batches = open_batches[np.argsort(self.loads[open_batches], kind="stable")]
            loads = self.loads[batches]
            turns = np.arange(len(batches))
            wanted = np.maximum.accumulate(np.searchsorted(negated, loads - most) - turns) + turns
            chosen = rows[wanted.clip(max=len(rows) - 1)]
            widths = np.maximum(self._widths[batches], self._padded[chosen])
            fits = (wanted < len(rows)) & (widths * (self._counts[batches] + 1) <= self._padded_room)
            after = np.where(fits, loads + self._tokens[chosen], until)
            has_turn = loads <= np.minimum.accumulate(after)

            takes = has_turn & fits
            self._add(batches[takes], chosen[takes], widths[takes])
            open_batches = batches[~has_turn | (after < until)]
            rows = np.delete(rows, wanted[takes])
            negated = np.delete(negated, wanted[takes])
        return rows

    def _add(self, batches: np.ndarray, rows: np.ndarray, widths: np.ndarray) -> None:
        self.loads[batches] += self._tokens[rows]
        self._counts[batches] += 1
        self._widths[batches] = widths
        self._rows.append(rows)
        self._batches.append(batches)

    def batches(self) -> StepBatches:
        rows = np.concatenate(self._rows)[np.argsort(np.concatenate(self._batches), kind="stable")]
        return [rows[start:stop] for start, stop in pairwise(offsets_of(self._counts).tolist())]
