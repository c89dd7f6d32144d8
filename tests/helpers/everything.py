"""Streams with all features at once, drawn at random, and the oracle that checks every promise on them.

Every token says which source and row it is from. A run is repeated on other ranks, with stops, and must be the same.
"""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import strategies as st

import raysplit
from raysplit.cluster.facts import ShardFacts
from raysplit.cluster.shard import BlocksInTurn
from raysplit.hf.data.recipe import Call, Recipe
from raysplit.hf.data.replay import RecipeTransform
from raysplit.plan.deal import StepRoom
from raysplit.plan.pack import Packing, Wrapping
from raysplit.stream.batch.collate import Collator
from raysplit.stream.options import FittedSteps, Footprints
from raysplit.stream.transform import ColumnTransform
from tests.helpers.streams import make_stream
from tests.helpers.threads import each, shared_comms
from tests.helpers.values import through_a_file

NAMES, SPAN, GLOBAL_BATCH = "abc", 10**7, 12
# So that a few hundred rows make many windows and rounds.
SMALL = {
    "plan.planner.FIRST_WINDOW": 16,
    "plan.planner.WINDOW": 70,
    "plan.planner._SORTED_AT_ONCE": 90,
    "plan.updates._WINDOW_UPDATES": (2, 4),
    "stream.options._ROUND_ROWS": 30,
    "stream.options._ROUND_ROWS_TRANSFORMED": 20,
}


def is_kept(tokens):
    return tokens[0] // 100 % 4 != 1


def halves(rows):
    """Opaque: it drops some rows and cuts others in two."""
    kept = [list(row) for row in rows["input_ids"] if is_kept(row)]
    return {"input_ids": [part for row in kept for part in (row[:9], row[9:]) if part]}


FILTER = Call.of("filter", function=lambda row: is_kept(row["input_ids"]))
HALVES = Call.of("map", function=halves, batched=True, batch_size=5, remove_columns=["id"])
BATCHED = Call.of("map", function=lambda rows: {"input_ids": rows["input_ids"]}, batched=True, batch_size=3)
BACKWARDS = Call.of("map", function=lambda rows: {"input_ids": rows["input_ids"][::-1]}, batched=True, batch_size=4)
TRANSFORMS = {
    None: None,
    "transform": ColumnTransform(halves),
    "filter": RecipeTransform(Recipe(calls=(FILTER,)), None),
    "traced": RecipeTransform(Recipe(calls=(FILTER, BATCHED)), None),
    "batched": RecipeTransform(Recipe(calls=(HALVES, BATCHED)), None),
    "backwards": RecipeTransform(Recipe(calls=(FILTER, BACKWARDS)), None),
}


def footprints(table):
    """As for a pair, a third of whose tokens are shared."""
    lengths = np.array([len(row) for row in table["input_ids"].to_pylist()], dtype=np.int64)
    return Footprints(lengths - lengths // 3, lengths)


class AsTokens(Collator):
    def prepare(self, units):
        rows, bounds = units.table["input_ids"].to_pylist(), units.bounds.tolist()
        return lambda start, stop: [tuple(map(tuple, rows[bounds[n] : bounds[n + 1]])) for n in range(start, stop)]


@dataclass(frozen=True)
class Ranks:
    width: int
    update_steps: int
    group: int = 1
    steps: int | None = None  # after which it stops


@dataclass(frozen=True)
class Job:
    sizes: tuple = (150,)
    block_rows: int | None = 8  # None for a source that is not repeatable
    shuffled: bool = False
    duplicates: bool = False
    transform: str | None = None
    buffer: int | None = None
    packing: Packing | None = None
    max_tokens: int | None = None
    room: StepRoom | None = None  # with it, a trainer takes as few steps as fit
    balance: str | None = None
    drop_last: bool = False
    ids: bool = False
    weights: tuple = ((1, 1, 1),)  # by stage; a stage lasts three updates
    by: str = "rows"
    stop: str = "first"
    is_trainer: bool = True  # otherwise it may stop in mid-update
    keeps_sources: bool = True  # in memory, as a mix does with small ones
    epochs: int = 2
    is_revised: bool = False  # its rows or its steps change at a resume, which may lose their order

    def rows(self, number):
        own = [row // 2 if self.duplicates and not self.ids else row for row in range(self.sizes[number])]
        return [[SPAN * number + 100 * row + place + 1 for place in range(1 + row * 7 % 23)] for row in own]

    def tokens(self, number):
        """What one pass trains."""
        most = self.packing.max_length if self.packing and self.packing.overflow == "truncate" else None
        rows = [row for row in self.rows(number) if self.transform is None or is_kept(row)]
        rows = halves({"input_ids": rows})["input_ids"] if self.transform in ("transform", "batched") else rows
        return Counter(token for row in rows for token in row[:most])

    def shard(self, number, rank, world):
        table = pa.table({"input_ids": self.rows(number), "id": [row[0] for row in self.rows(number)]})

        def tables(of_pass):
            return [table.take(np.random.default_rng(of_pass).permutation(len(table))) if self.shuffled else table]

        if self.block_rows:
            return BlocksInTurn(tables, ShardFacts(shuffled=self.shuffled, block_rows=self.block_rows), rank, world)
        blocks = [tables(world)[0].slice(start, 11) for start in range(0, len(table), 11)]
        return [block for turn, block in enumerate(blocks) if turn * turn % world == rank]

    def stream(self, ranks, comm, **more):
        shards = {NAMES[n]: self.shard(n, comm.rank, comm.world) for n in range(len(self.sizes))}
        each_update = 1 if self.is_trainer else ranks.update_steps
        stages = {3 * n * each_update: dict(zip(shards, own, strict=False)) for n, own in enumerate(self.weights)}
        source = raysplit.mix(shards, weights=stages, by=self.by, stop=self.stop) if len(shards) > 1 else shards["a"]
        stream = make_stream(
            source,
            AsTokens(),
            comm,
            batch_size=None if self.max_tokens else GLOBAL_BATCH // ranks.width // ranks.update_steps,
            **{"accumulation" if self.is_trainer else "steps_multiple_of": ranks.update_steps},
            **{name: getattr(self, name) for name in ("packing", "max_tokens", "balance", "drop_last")},
            shuffle_buffer=self.buffer,
            shuffle_seed=3,
            id_column="id" if self.ids else None,
            leader=comm.rank - comm.rank % ranks.group,
            timeout=30,
            **{"transform": TRANSFORMS[self.transform]} | more,
        )
        if self.room:
            stream.fit_steps(FittedSteps(self.room, None if self.packing else footprints))
        return stream


def left_over(stream, comm):
    """After an epoch's last batch: the tokens of this rank's that `drop_last` has left."""
    items = stream._epoch._schedule.dropped
    items = items[items["slot"] % comm.world == comm.rank]
    for number in set(items["source"].tolist()):
        rows = stream._epoch.sources[number].pool.take(items[items["source"] == number], bool(stream.batches.packing))
        yield from sum(rows["input_ids"].to_pylist(), [])


def run_ranks(job, ranks, state, dropped=None):
    """Each rank's steps, as their epoch, their `Step`, the forecast and the units. Then its stats, and the state.

    The tokens that `drop_last` leaves are added to the list `dropped`.
    """

    def rank_main(comm):
        stream, steps, stats = job.stream(ranks, comm), [], []
        if state:
            stream.load_state_dict(state)
        stream.pass_finished_epoch()
        is_over = False
        while stream.epoch < job.epochs and not is_over:
            for batch in stream:
                ahead = stream.forecast(job.sizes, 1) if stream.step.ends_update else None
                steps.append((stream.epoch, stream.step, ahead, [] if stream.step.is_filler else batch))
                if stream.step.is_last and dropped is not None:
                    dropped.extend(list(left_over(stream, comm)))
                if is_over := len(steps) >= (ranks.steps or np.inf) and (stream.step.ends_update or not job.is_trainer):
                    break
            stats.append(stream.stats)
        assert job.is_revised or stream.repeatable == bool(job.block_rows)
        saved = stream.state_dict()
        stream.close()
        return steps, stats, saved

    with pytest.MonkeyPatch.context() as patch:
        is_kept = job.keeps_sources or min(job.sizes) < 10
        for name, value in (SMALL | ({} if is_kept else {"stream.source.passes.SMALL_BYTES": 0})).items():
            patch.setattr(f"raysplit.{name}", value)
        results = each(rank_main, shared_comms(ranks.width * ranks.group))
    for error in (result for result in results if isinstance(result, Exception)):
        shared_comms.cache_clear()
        raise error
    by_rank, stats, states = zip(*results, strict=True)
    assert len({state["checksum"] for state in states}) == 1
    return by_rank, stats, through_a_file(states[0])


def fits(job, units):
    if not (units and job.room and job.room.max_tokens):
        return True
    lengths = [sum(map(len, unit)) for unit in units]
    if job.packing:
        return sum(lengths) <= job.room.max_tokens
    if not job.room.is_folded:
        return len(lengths) * max(lengths) <= job.room.max_tokens
    return sum(length - length // 3 for length in lengths) <= job.room.max_tokens


def run_leg(job, ranks, state, dropped=None):
    """The same, with all ranks' units together in each step."""
    by_rank, stats, state = run_ranks(job, ranks, state, dropped)
    steps = []
    for everyone in zip(*by_rank, strict=True):
        batches = [units for *_, units in everyone]
        assert all(units == batches[rank - rank % ranks.group] for rank, units in enumerate(batches))
        assert not job.max_tokens or all(len(b) * max(len(u[0]) for u in b) <= job.max_tokens for b in batches if b)
        assert all(fits(job, units) for units in batches)
        steps.append((*everyone[0][:3], sum(batches[:: ranks.group], [])))
    return steps, sum(stats, []), state


@dataclass
class Trained:
    updates: list  # each its epoch and its units, sorted
    forecasts: list
    tokens: int  # by the stats
    # The tokens that `drop_last` left. None if an epoch ended on no batch, and so did not show them.
    dropped: list | None

    def documents(self):
        return [(epoch, sorted(row for unit in units for row in unit)) for epoch, units in self.updates]


def train(job, legs):
    trained, state, units, lasts = Trained([], [], 0, []), None, [], Counter()
    for ranks in [*legs[:-1], replace(legs[-1], steps=None)]:
        steps, stats, state = run_leg(job, ranks, state, trained.dropped)
        trained.tokens += sum(each.tokens for each in stats)
        assert not any(each.missing for each in stats)
        for epoch, step, ahead, own in steps:
            units, lasts[epoch] = units + own, lasts[epoch] + step.is_last
            if step.ends_update:
                trained.updates.append((epoch, sorted(units)))
                trained.forecasts.append(ahead)
                units = []
    # With drop_last, a resume that packs or mixes its rows anew may find too few for another step.
    assert not units and (set(lasts.values()) == {1} or (job.drop_last and not job.block_rows))
    trained.dropped.sort()  # the ranks have added theirs in any order
    if set(lasts.values()) != {1}:
        trained.dropped = None
    return trained


def check_every_row_once(job, trained):
    seen = [Counter() for _ in range(job.epochs)]
    for epoch, rows in trained.documents():
        seen[epoch].update(token for row in rows for token in row)
    total = sum(seen, Counter())
    assert total.total() == trained.tokens
    assert job.drop_last or not trained.dropped
    if len(job.sizes) == 1:
        assert all(each <= job.tokens(0) for each in seen)
    if trained.dropped is None:
        return
    total += Counter(trained.dropped)
    if len(job.sizes) == 1:
        assert total == sum([job.tokens(0)] * job.epochs, Counter())
        return
    passes = []
    for number in range(len(job.sizes)):
        own = [total.pop(token, 0) / count for token, count in job.tokens(number).items()]
        assert max(own) - min(own) <= 1  # no token is more than a pass ahead of another
        passes += [min(own)] * any(stage[number] for stage in job.weights[-1:])
    assert not total and (job.stop == "first" or min(passes) >= 1)
    for number, (_, rows) in enumerate(trained.documents()):
        weights = job.weights[min(number // 3, len(job.weights) - 1)]
        assert all(weights[row[0] // SPAN] for row in rows)


def fitted(job, legs):
    """The legs with ranks on which this job's updates are the same."""
    if not job.is_trainer:  # a step in mid-update means the same only in updates of as many
        legs = [replace(each, width=min(each.width, 3), update_steps=2) for each in legs]
    if job.max_tokens:  # an update has as many batches
        legs = [_with_four_batches(each, job) for each in legs]
    return legs


def check(job, legs, other):
    """`other` are the ranks of the unbroken run, which also keeps the batches that it is given."""
    *legs, other = fitted(job, [*legs, other])
    try:
        broken = train(job, legs)
    except ValueError as error:
        assert job.drop_last and "There are no batches" in str(error)
        return
    check_every_row_once(job, broken)
    if job.block_rows:
        unbroken = train(replace(job, room=None), [other])
        assert broken.documents() == unbroken.documents()
        if job.is_trainer:
            assert broken.updates == unbroken.updates and broken.forecasts == unbroken.forecasts


def _with_four_batches(ranks, job):
    width = {1: 1, 2: 2, 3: 2, 4: 4, 6: 4}[ranks.width] if job.is_trainer else 2
    return replace(ranks, width=width, update_steps=4 // width)


def sound(job):
    weights = [own if any(own[: len(job.sizes)]) else (1, 1, 1) for own in job.weights]
    max_tokens = None if job.packing else job.max_tokens
    room = job.room if job.is_trainer and not max_tokens else None
    return replace(job, weights=tuple(weights), max_tokens=max_tokens, room=room)


ROOMS = [StepRoom(padded_factor=4), StepRoom(max_tokens=50, padded_factor=4), StepRoom(max_tokens=50, is_folded=False)]
SHAPES = [(1, 1), (1, 4), (2, 1), (2, 3), (3, 2), (3, 4), (4, 1), (4, 3), (6, 1), (6, 2), (1, 2, 2), (2, 2, 2)]
RANKS = st.builds(lambda shape, steps: replace(Ranks(*shape), steps=steps), st.sampled_from(SHAPES), st.integers(1, 14))
JOBS = st.builds(
    Job,
    sizes=st.lists(st.sampled_from([1, 2, 7, 40, 101, 250]), min_size=1, max_size=3).map(tuple),
    block_rows=st.sampled_from([3, 8, 50, None]),
    shuffled=st.booleans(),
    duplicates=st.booleans(),
    transform=st.sampled_from([None, *TRANSFORMS]),
    buffer=st.sampled_from([None, None, 5, 64]),
    packing=st.sampled_from([None, None, Packing(16), Packing(16, overflow="truncate"), Packing(48), Wrapping(16)]),
    max_tokens=st.sampled_from([None, None, 60]),
    room=st.sampled_from([None, None, *ROOMS]),
    balance=st.sampled_from([None, "update", "window"]),
    drop_last=st.sampled_from([False, False, True]),
    ids=st.booleans(),
    weights=st.lists(st.tuples(*[st.integers(0, 2)] * 3), min_size=1, max_size=3),
    by=st.sampled_from(["rows", "tokens"]),
    stop=st.sampled_from(["first", "all"]),
    is_trainer=st.booleans(),
    keeps_sources=st.booleans(),
).map(sound)
CYCLES = {"job": JOBS, "legs": st.lists(RANKS, min_size=1, max_size=3), "other": RANKS}
