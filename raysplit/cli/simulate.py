"""One epoch of a run, with no Ray and no weights: each rank's real feed and the real planner, in one thread."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from raysplit.cli.showing import sequences
from raysplit.core import columns
from raysplit.core.columns import EMPTY
from raysplit.core.convert import Row
from raysplit.core.packing import IGNORE_INDEX, token_counts
from raysplit.core.plan import Holding, plan_round
from raysplit.core.stats import Stats
from raysplit.core.strategy import Strategy
from raysplit.core.units import NO_UNITS, Units
from raysplit.hf.recipe import Call, Recipe
from raysplit.hf.replay import RecipeTransform
from raysplit.stream.feed import Feed, Unfinished, shuffling
from raysplit.stream.options import Options
from raysplit.stream.reader import Cursor

_TOKEN_COLUMNS = ("input_ids", "labels", "prompt_ids", "chosen_ids", "rejected_ids")


@dataclass
class Measured:
    """What the rows of one data set come to, before any cut."""

    lengths: list[list[int]]  # by rank
    loss_tokens: int = 0
    any_loss: bool = False  # after the cut


@dataclass
class Steps:
    """An epoch's steps as they are counted out, before any strategy deals them anew."""

    stats: Stats  # over all ranks, but for `steps`
    sizes: np.ndarray  # [step, rank]
    numbers: list[np.ndarray]  # by rank, in the order of its steps: what `Strategy.measure` says of each unit


def strategy_of(options: Options) -> Strategy:
    """Also where the run has none."""
    strategy = replace(options, balance=options.balance or "update").strategy()
    assert strategy is not None
    return replace(strategy, balance=options.balance or ("update" if options.packing else None))


def simulate(
    blocks: Iterator[pa.Table], recipe: Recipe, options: Options, takers: np.ndarray, world: int
) -> tuple[Measured, Steps]:
    """`takers` are the ranks that get batches of their own."""
    dealer, measured, strategy = Dealer(blocks, world), Measured([[] for _ in range(world)]), strategy_of(options)

    def feed(rank: int) -> Feed:
        def measure(row: Row) -> Row:
            sides = sequences(row)
            measured.lengths[rank].append(max(map(len, sides)))
            measured.loss_tokens += sum(has_loss for side in sides for _, has_loss in side)
            return row

        own = replace(options, transform=RecipeTransform(before_any_cut(recipe, measure), _TOKEN_COLUMNS))
        return Feed(Cursor(dealer.hand(rank)), own, None, Unfinished(NO_UNITS, EMPTY), shuffling(own, 0, rank), False)

    feeds, pools, done = list(map(feed, range(world))), [NO_UNITS] * world, [False] * world
    stats, target, sizes, numbers = Stats(), feeds[0].first_pull_limit, [], []
    while True:
        results = {rank: feeds[rank].produce(target) for rank in range(world) if not done[rank]}
        for rank, result in results.items():
            pools[rank], done[rank] = Units.concat([pools[rank], result.units]), result.exhausted
            stats.add(result.stats)
            stats.tokens += int(token_counts(result.units.table).sum())
            measured.any_loss = measured.any_loss or _has_loss(result.units.table)
        target = min((result.pull_limit for result in results.values() if not result.exhausted), default=target)
        holdings = [Holding(len(pool), pool.table.num_rows, ended) for pool, ended in zip(pools, done, strict=True)]
        plan = plan_round(holdings, options.batch_size or 1, options.steps_multiple_of, options.drop_last, takers)
        pools = [pool.open(int(more)) for pool, more in zip(pools, plan.opens, strict=True)]
        for source, to, count in plan.moves:
            pools[to] = Units.concat([pools[to], pools[source].slice(0, count)])
            pools[source] = pools[source].slice(count)
        needs = plan.sizes.sum(axis=0).tolist()
        sizes.append(plan.sizes[:, takers])
        numbers.append([strategy.measure(pools[rank].slice(0, needs[rank])) for rank in takers])
        pools = [pool.slice(needed) for pool, needed in zip(pools, needs, strict=True)]
        if plan.is_last:
            break
    for left in (pool.table for pool in pools):
        stats.dropped += int(columns.firsts(left).sum())
        stats.tokens -= int(token_counts(left).sum())
    by_rank = [np.concatenate(each) for each in zip(*numbers, strict=True)]
    return measured, counted_steps(stats, np.concatenate(sizes), by_rank, options)


def counted_steps(stats: Stats, sizes: np.ndarray, numbers: list[np.ndarray], options: Options) -> Steps:
    capacity = int(sizes.sum()) * options.packing.max_length if options.packing else 0
    return Steps(replace(stats, steps=len(sizes), filler=int((sizes == 0).sum()), capacity=capacity), sizes, numbers)


def _has_loss(table: pa.Table) -> bool:
    """A document's first token is never predicted."""
    if "labels" not in table.column_names:
        return table.num_rows > 0
    return any(label != IGNORE_INDEX for row in table["labels"].to_pylist() for label in row[1:])


def before_any_cut(recipe: Recipe, look: Callable[[Row], Row]) -> Recipe:
    calls = list(recipe.calls)
    cuts = (index for index, call in enumerate(calls) if call.trl_function == "truncate" or call.method == "filter")
    place = next(cuts, len(calls))
    calls.insert(place, Call("convert", {"function": look}))
    return replace(recipe, calls=tuple(calls))


class Dealer:
    """Gives each block to the rank that has had the fewest rows, as Ray's splitter does."""

    def __init__(self, blocks: Iterator[pa.Table], world: int) -> None:
        self._blocks = blocks
        self._hands: list[deque[pa.Table]] = [deque() for _ in range(world)]
        self._dealt = np.zeros(world, np.int64)

    def hand(self, rank: int) -> Iterator[pa.Table]:
        while True:
            while not self._hands[rank]:
                if (block := next(self._blocks, None)) is None:
                    return
                self._hands[fewest := int(self._dealt.argmin())].append(block)
                self._dealt[fewest] += block.num_rows
            yield self._hands[rank].popleft()
