"""What one of 1,024 ranks spends on planning and moving a repeatable stream's packs. The other ranks are simulated.

Rank 0 runs the real scheduler. The others are taken to hold rows of the same kind, and the network to take no time.
"""

import statistics
import time
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from benchmarks import data
from benchmarks.harness import Figure
from raysplit import Packing
from raysplit.cluster.facts import ShardFacts
from raysplit.cluster.shard import BlocksInTurn
from raysplit.health.pulse import Pulse
from raysplit.plan.items import ITEM, ROW, places_at
from raysplit.ranks.comm import Comm
from raysplit.ranks.groups import Groups
from raysplit.ranks.meeting import Meeting
from raysplit.stream.batch.move import move_units
from raysplit.stream.findings import Findings
from raysplit.stream.inputs import Inputs
from raysplit.stream.opening import Opening, agree
from raysplit.stream.options import BatchOptions, Options, SourceOptions
from raysplit.stream.position import Position

WORLD, BLOCK_ROWS, PACK, STEPS, TURNS = 1024, 2048, 2048, 200, 3


class Crowd:
    """Stands in for the group. The others say what rank 0 says, unless their answers have been laid out."""

    rank, world, waited_s = 0, WORLD, 0.0

    def __init__(self):
        self.pulse = Pulse()
        self.answers = []
        self.largest = 0  # bytes
        self.simulating_s = 0.0

    def all_gather(self, meeting, mine):
        everyone = np.tile(mine, (WORLD, 1))
        if self.answers:
            self.answers.pop(0)(everyone)
        self.largest = max(self.largest, everyone.nbytes)
        return everyone

    def all_to_all(self, meeting, payloads):
        self.largest = max(self.largest, sum(map(len, payloads)))
        return [payloads[0], *[b""] * (WORLD - 1)]


@dataclass(frozen=True)
class CrowdMeeting(Meeting):
    lengths: np.ndarray = None
    sources: list = None
    gathered: list = None  # the positions up to which items have been

    def gather_records(self, mine):
        """The real gather runs, with the sizes that the ranks would bring. Its result is then made up."""
        began = time.thread_time()
        self.gathered.append(self.sources[0].new_items.gathered_to.place // ROW)
        positions = np.arange(*self.gathered[-2:])
        own_blocks, ranks = np.divmod(positions // BLOCK_ROWS, WORLD)
        items = np.zeros(len(positions), ITEM)
        items["place"] = places_at(positions)
        items["slot"] = (own_blocks * BLOCK_ROWS + positions % BLOCK_ROWS) * WORLD + ranks
        items["length"] = items["total"] = self.lengths[positions % len(self.lengths)]
        counts = np.bincount(ranks, minlength=WORLD)
        self.comm.answers.append(lambda headers: headers[:, 2].__setitem__(slice(None), counts * ITEM.itemsize))
        self.comm.simulating_s += time.thread_time() - began
        super().gather_records(mine)
        return items, counts


class OwnBlocks(BlocksInTurn):
    def of_pass(self, number, block_rows, mark=0):
        return self.tables(number)


def steps(lengths):
    """Returns the training thread's CPU seconds for planning and for moving in each step, and the largest message."""

    def own_blocks(_):
        for start, _ in pairwise(range(0, 8 * WORLD * BLOCK_ROWS, WORLD * BLOCK_ROWS)):
            yield data.token_rows(lengths[np.arange(start, start + BLOCK_ROWS) % len(lengths)])

    crowd = Crowd()
    meeting = CrowdMeeting(crowd, "a benchmark", 60, lengths, [], [0])
    options = Options(batches=BatchOptions(batch_size=1, packing=Packing(PACK)))
    inputs = Inputs.of(OwnBlocks(own_blocks, ShardFacts(block_rows=BLOCK_ROWS), 0, WORLD), SourceOptions())
    inputs.parts[""].shard.describe(meeting)
    agreed = agree(Comm().at("a benchmark", 60), inputs, options, {})
    groups = Groups(np.arange(WORLD))
    opening = Opening(inputs, options, Findings([""], is_evaluation=False))
    scheduler = opening.scheduler(meeting, agreed._replace(groups=groups), inputs.fitted(Position())[0], WORLD)
    meeting.sources.extend(scheduler.sources)
    planning, moving = [], []
    began_in_all = time.process_time()
    for step in range(STEPS):
        began = time.thread_time() - crowd.simulating_s
        schedule = scheduler.next_round(meeting, step).schedule
        planned = time.thread_time() - crowd.simulating_s
        move_units(meeting, schedule._replace(sizes=schedule.sizes | 1), [scheduler.sources[0].pool], groups, True)
        moving.append(time.thread_time() - crowd.simulating_s - planned)
        planning.append(planned - began)
        scheduler.prefetch()  # the next call waits for it, as if a step had taken that long
    in_all = time.process_time() - began_in_all - crowd.simulating_s - sum(moving)
    scheduler.sources[0].close()
    return np.mean(planning), in_all / STEPS, max(np.add(planning, moving)), crowd.largest


def measure():
    lengths = np.array(list(map(len, data.tokenizer()(data.gsm8k_texts())["input_ids"])))
    planning, in_all, pause, largest = map(statistics.median, zip(*(steps(lengths) for _ in range(TURNS)), strict=True))
    name = f"planning for each step on {WORLD:,} ranks"
    yield Figure(f"{name}, on the training thread", f"{planning * 1000:.0f} ms", "under 20 ms", planning < 0.02)
    yield Figure(f"{name}, on all threads", f"{in_all * 1000:.0f} ms")
    yield Figure("the longest pause of the training thread", f"{pause:.2f} s", "under 0.3 s", pause < 0.3)
    yield Figure("the largest gather", f"{largest / 1e6:.1f} MB", "under 16 MB", largest < 16e6)
