"""Mixes whose every token says which source and row it is from, and the oracle that checks each source."""

import random
from collections import Counter
from dataclasses import dataclass

import pyarrow as pa
from hypothesis import strategies as st

import raysplit
from raysplit import Packing
from raysplit.plan.pack import Wrapping
from tests.helpers.threads import each, shared_comms
from tests.helpers.values import LEGS, through_a_file

NAMES, SPAN = "abcdefgh", 10**7


def source_rows(number, lengths):
    return [[SPAN * number + 1000 * row + place + 1 for place in range(length)] for row, length in enumerate(lengths)]


@dataclass
class Ran:
    epochs: list  # of steps, each the tokens of all ranks
    stats: list  # by epoch, over all ranks
    state: dict

    @property
    def steps(self):
        return [step for epoch in self.epochs for step in epoch]

    def rows(self, name, epoch=None):
        """The rows of one source, in the order of the steps."""
        tokens = (token for step in (self.steps if epoch is None else self.epochs[epoch]) for token in step)
        return [token % SPAN // 1000 for token in tokens if token % 1000 == 1 and NAMES[token // SPAN] == name]


def run_mix(lengths, mixing, world=2, state=None, steps=None, epochs=1, blocks=(1, 23), seed=0, **arguments):
    """`lengths` are those of each source's rows, by name. Each source has a column of its own."""
    rng, shards = random.Random(seed), [{name: [] for name in lengths} for _ in range(world)]
    for name, own in lengths.items():
        rows = source_rows(NAMES.index(name), own)
        while rows:
            size = rng.choice(blocks)
            block, rows = rows[:size], rows[size:]
            rng.choice(shards)[name].append(pa.table({"input_ids": block, name: [f"{row[0]}" for row in block]}))

    def rank_main(comm):
        stream = raysplit.iter_torch_batches(raysplit.mix(shards[comm.rank], **mixing), timeout=20, **arguments)
        stream._stream._comm, mine, stats = comm, [], []
        if state:
            stream.load_state_dict(state)
        while stream.epoch < epochs and sum(map(len, mine)) != steps:
            mine.append([])
            for batch in stream:
                rows = [] if stream.step.is_filler else [row.tolist() for row in batch["input_ids"]]
                for index, row in enumerate(rows if "packing" not in arguments else ()):
                    assert batch[NAMES[row[0] // SPAN]][index] == f"{row[0]}"
                mine[-1].append([token for row in rows for token in row if token])
                if sum(map(len, mine)) == steps:
                    break
            stats.append(stream.stats)
        return mine, stats, stream.state_dict()

    results = each(rank_main, shared_comms(world))
    for result in results:
        if isinstance(result, Exception):
            raise result
    mine, stats, states = zip(*results, strict=True)
    assert len({state["checksum"] for state in states}) == 1
    by_epoch = [[sum(step, []) for step in zip(*epoch, strict=True)] for epoch in zip(*mine, strict=True)]
    return Ran(by_epoch, [part[0].total(part) for part in zip(*stats, strict=True)], through_a_file(states[0]))


MIX_CYCLES = {
    "sizes": st.lists(st.sampled_from([1, 2, 7, 40, 90]), min_size=1, max_size=3),
    "weights": st.lists(st.lists(st.integers(1, 3), min_size=3, max_size=3), min_size=3, max_size=3),
    "by": st.sampled_from(["rows", "tokens"]),
    "stop": st.sampled_from(["first", "all"]),
    "legs": LEGS,
    "packing": st.sampled_from([None, None, Packing(16), Wrapping(16)]),
    "balance": st.sampled_from([None, None, "update", "window"]),
}


def check_mix(sizes, weights, by, stop, legs, packing, balance):
    """Two epochs with stops, and new weights after each. By an epoch's end no token is a pass ahead of another."""
    lengths = {name: [1 + row * 7 % 23 for row in range(size)] for name, size in zip(NAMES, sizes, strict=False)}
    arguments, state, seen = {"balance": balance} | ({"packing": packing} if packing else {}), None, Counter()
    counted = Counter()
    for leg, own in zip(legs, weights, strict=False):
        mixing = {"weights": dict(zip(lengths, own, strict=False)), "by": by, "stop": stop}
        steps = None if leg is legs[-1] else leg.steps
        shuffling = {"local_shuffle_buffer_size": leg.shuffle, "local_shuffle_seed": leg.seed}
        ran = run_mix(
            lengths,
            mixing,
            leg.world,
            state,
            steps,
            2,
            leg.blocks,
            leg.seed,
            batch_size=leg.batch_size,
            **shuffling,
            **arguments,
        )
        state = ran.state
        seen.update(token for step in ran.steps for token in step)
        for stats in ran.stats:
            counted.update({name: each.tokens for name, each in stats.sources.items()})
            assert stats.missing == 0
    passes = []
    for number, (name, own) in enumerate(lengths.items()):
        counts = [seen.pop(token, 0) for row in source_rows(number, own) for token in row]
        assert max(counts) - min(counts) <= 1 and sum(counts) == counted[name]
        passes.append(min(counts))
    assert not seen and (min(passes) >= 2 if stop == "all" else sum(passes) >= 2)
