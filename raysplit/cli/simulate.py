"""One epoch of a run, with no Ray and no weights: each rank's real feed and the real planner, in one thread."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from raysplit.core.columns import EMPTY, FIRST
from raysplit.core.convert import Row
from raysplit.core.packing import IGNORE_INDEX, token_counts
from raysplit.core.plan import Holding, plan_round
from raysplit.core.stats import Stats
from raysplit.core.units import NO_UNITS, Units
from raysplit.hf.recipe import Call, Recipe
from raysplit.hf.replay import RecipeTransform
from raysplit.stream.feed import Feed, Unfinished, shuffling
from raysplit.stream.options import Options
from raysplit.stream.reader import Cursor


@dataclass(frozen=True)
class Simulation:
    stats: Stats  # over all ranks, but for `steps`
    lengths: list[list[int]]  # by rank, of the rows that it read, before any cut
    loss_tokens: int  # before any cut
    any_loss: bool  # after it


def simulate(blocks: Iterator[pa.Table], recipe: Recipe, options: Options, world: int) -> Simulation:
    dealer, lengths, with_loss = Dealer(blocks, world), [[] for _ in range(world)], []  # type: ignore[var-annotated]

    def feed(rank: int) -> Feed:
        def measure(row: Row) -> Row:
            lengths[rank].append(len(row["input_ids"]))
            with_loss.append(len(row["labels"]) - row["labels"].count(IGNORE_INDEX))
            return row

        own = replace(options, transform=RecipeTransform(before_any_cut(recipe, measure), ["input_ids", "labels"]))
        return Feed(Cursor(dealer.hand(rank)), own, None, Unfinished(NO_UNITS, EMPTY), shuffling(own, 0, rank), False)

    feeds, pools, done = list(map(feed, range(world))), [NO_UNITS] * world, [False] * world
    stats, target, any_loss = Stats(), feeds[0].first_pull_limit, False
    while True:
        results = {rank: feeds[rank].produce(target) for rank in range(world) if not done[rank]}
        for rank, result in results.items():
            pools[rank], done[rank] = Units.concat([pools[rank], result.units]), result.exhausted
            stats.add(result.stats)
            stats.tokens += int(token_counts(result.units.table).sum())
            any_loss = any_loss or _has_loss(result.units.table)
        target = min((result.pull_limit for result in results.values() if not result.exhausted), default=target)
        holdings = [Holding(len(pool), pool.table.num_rows, ended) for pool, ended in zip(pools, done, strict=True)]
        plan = plan_round(holdings, options.batch_size or 1, options.steps_multiple_of, options.drop_last)
        pools = [pool.open(int(more)) for pool, more in zip(pools, plan.opens, strict=True)]
        for source, to, count in plan.moves:
            pools[to], pools[source] = (
                Units.concat([pools[to], pools[source].slice(0, count)]),
                pools[source].slice(count),
            )
        pools = [pool.slice(int(needed)) for pool, needed in zip(pools, plan.sizes.sum(axis=0), strict=True)]
        stats.steps += plan.steps
        stats.filler += int((plan.sizes == 0).sum())
        stats.capacity += int(plan.sizes.sum()) * options.packing.max_length if options.packing else 0
        if plan.is_last:
            break
    for left in (pool.table for pool in pools):
        stats.dropped += int(left[FIRST].to_numpy().sum()) if FIRST in left.column_names else left.num_rows
        stats.tokens -= int(token_counts(left).sum())
    return Simulation(stats, lengths, sum(with_loss), any_loss)


def _has_loss(table: pa.Table) -> bool:
    """A document's first token is never predicted."""
    labels = table["labels"].to_pylist() if table.num_rows else []
    return any(label != IGNORE_INDEX for row in labels for label in row[1:])


def before_any_cut(recipe: Recipe, look: Callable[[Row], Row]) -> Recipe:
    calls = list(recipe.calls)
    place = next((index for index, call in enumerate(calls) if call.trl_function == "truncate"), len(calls))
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
