"""One epoch of a run, with no Ray and no weights: the real stream, with ranks as threads that share memory."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from raysplit.core.stats import Stats
from raysplit.core.units import Units
from raysplit.hf.recipe import Call, Recipe, RecipeTransform
from raysplit.stream.collate import Collator, Cut
from raysplit.stream.comm import Comm
from raysplit.stream.device import Placement
from raysplit.stream.iterator import Stream
from raysplit.stream.options import Options
from raysplit.stream.transform import Transform


@dataclass(frozen=True)
class RankRun:
    stats: Stats
    lengths: list[int]  # of the rows that it read, before any cut


def simulate(blocks: Iterator[pa.Table], recipe: Recipe, options: Options, world: int) -> list[RankRun]:
    dealer, table, tokenizing = Dealer(blocks, world), Table(world), threading.Lock()

    def run(rank: int) -> RankRun:
        lengths: list[int] = []
        transform = OneAtATime(RecipeTransform(_measuring(recipe, lengths.append), ["input_ids"]), tokenizing)
        stream = Stream(Hand(dealer, rank), replace(options, transform=transform), NoBatches(), Placement())
        stream.comm = LocalComm(table, rank)
        try:
            deque(stream, maxlen=0)
        except BaseException:
            table.barrier.abort()
            raise
        return RankRun(stream.stats, lengths)

    with ThreadPoolExecutor(world) as pool:
        runs = [pool.submit(run, rank) for rank in range(world)]
        try:
            errors = [error for each in runs if (error := each.exception())]
        finally:
            table.barrier.abort()
    for error in sorted(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError)):
        raise error
    return [each.result() for each in runs]


def _measuring(recipe: Recipe, note: Callable[[int], None]) -> Recipe:
    calls = list(recipe.calls)
    place = next((index for index, call in enumerate(calls) if call.trl_function == "truncate"), len(calls))
    calls.insert(place, Call("map", {"function": lambda row: note(len(row["input_ids"])) or {}}))  # type: ignore[func-returns-value]
    return replace(recipe, calls=tuple(calls))


class OneAtATime(Transform):
    """The ranks share one tokenizer."""

    def __init__(self, inner: Transform, lock: threading.Lock) -> None:
        self._inner, self._lock = inner, lock

    def apply(self, rows: pa.Table, stats: Stats) -> pa.Table:
        with self._lock:
            return self._inner.apply(rows, stats)


class Dealer:
    """Gives each block to the rank that has had the fewest rows, as Ray's splitter does."""

    def __init__(self, blocks: Iterator[pa.Table], world: int) -> None:
        self._blocks, self._lock = blocks, threading.Lock()
        self._hands: list[deque[pa.Table]] = [deque() for _ in range(world)]
        self._dealt = [0] * world

    def next(self, rank: int) -> pa.Table | None:
        with self._lock:
            while not self._hands[rank] and (block := next(self._blocks, None)) is not None:
                fewest = self._dealt.index(min(self._dealt))
                self._hands[fewest].append(block)
                self._dealt[fewest] += block.num_rows
            return self._hands[rank].popleft() if self._hands[rank] else None


@dataclass(frozen=True)
class Hand:
    dealer: Dealer
    rank: int

    def __iter__(self) -> Iterator[pa.Table]:
        while (block := self.dealer.next(self.rank)) is not None:
            yield block


class Table:
    """Where the ranks lay out what they send."""

    def __init__(self, world: int) -> None:
        self.barrier, self.places = threading.Barrier(world), [None] * world

    def swap(self, rank: int, value: Any) -> list[Any]:
        self.places[rank] = value
        self.barrier.wait()
        everyone = list(self.places)
        self.barrier.wait()
        return everyone


class LocalComm(Comm):
    """gloo would need a connection for each pair of ranks."""

    def __init__(self, table: Table, rank: int) -> None:
        super().__init__(rank=rank)
        self._table, self.world = table, len(table.places)

    def gather(self, label: str, timeout: float, values: Sequence[int] = (), error: BaseException | None = None) -> Any:
        if error is not None:
            raise error
        return np.array(self._table.swap(self.rank, values), np.int64)

    def exchange(self, label: str, timeout: float, payloads: Sequence[bytes]) -> list[bytes]:
        return [sent[self.rank] for sent in self._table.swap(self.rank, payloads)]

    def gather_bytes(self, label: str, timeout: float, payload: bytes) -> list[bytes]:
        return self._table.swap(self.rank, payload)


class NoBatches(Collator):
    def prepare(self, units: Units) -> Cut:
        return lambda start, stop: None
