"""Golden traces: all that a seeded draw of the crossed soak gives, on every rank and through its resumes.

`python -m tests.helpers.traces FIRST STOP` prints the digests of those seeds, to compare between two commits.
"""

import json
import random
import re
import sys
import tempfile
from dataclasses import asdict, astuple, dataclass, replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import pytest
from xxhash import xxh3_64_hexdigest

from raysplit.arrow import join
from raysplit.arrow.canonical import canonical
from raysplit.cluster.steps import RayStep
from raysplit.files import parcels, steps
from raysplit.hf.data.recipe import Call, Recipe
from raysplit.hf.data.replay import RecipeTransform
from raysplit.plan.items import UNTRACED
from raysplit.plan.pack import Packing, Wrapping
from raysplit.stream.options import SkipRules
from raysplit.stream.resume import state as states
from tests.helpers import everything
from tests.helpers.jobs import logged
from tests.helpers.records import file_shard, write_lines

FIRST_REVISED = 1000  # seeds from here on have files, Ray steps, bad rows and changes at a resume
PARTS = ("steps", "stats", "forecasts", "state", "said")
CHANGES = (None, None, "reversed", "shortened", "grown", "rewritten", "another Ray step", "another filter", "excluded")


def _by_length(batch):
    order = sorted(range(len(batch["id"])), key=lambda index: len(batch["input_ids"][index]))
    return {"input_ids": [list(batch["input_ids"][index]) for index in order], "id": [0] * len(order)}


RAY_STEPS = {
    "filter": RayStep("filter", "kept", lambda row: row["id"] // 100 % 5 != 2, {}),
    "another filter": RayStep("filter", "kept", lambda row: row["id"] // 100 % 3 != 2, {}),
    "flat_map": RayStep("flat_map", "copies", lambda row: [row] * (row["id"] // 100 % 3), {}),
    "map_batches": RayStep("map_batches", "sorted", _by_length, {}, batch_format="numpy"),
}
ANOTHER_FILTER = Call.of("filter", function=lambda row: row["input_ids"][0] // 100 % 3 != 1)


@dataclass(frozen=True)
class FileJob(everything.Job):
    """Its rows come from files, so a resume can seek."""

    folder: Path | None = None
    ray_step: str | None = None
    bad_rows: int = 0
    change: str | None = None  # that has been made at a resume

    def write(self):
        for number in range(len(self.sizes)):
            rows = [{"input_ids": row, "id": row[0]} for row in self.rows(number)]
            lines = {
                "reversed": rows[::-1],
                "shortened": rows[1:] or rows,
                "grown": [{"input_ids": [everything.SPAN * number + 99], "id": 99}, *rows],
                "rewritten": [{**row, "id": row["id"] + 1} for row in rows],
            }.get(self.change, rows)
            write_lines(self.folder / f"{number}.jsonl", [*lines[:5], *["{"] * self.bad_rows, *lines[5:]])

    def shard(self, number, rank, world):
        seed = 1 if self.shuffled else None
        shard = file_shard(self.folder / f"{number}.jsonl", rank, world, seed, self.block_rows, window=4096)
        name = "another filter" if self.change == "another Ray step" else self.ray_step
        if name is None:
            return shard
        facts = replace(shard.facts, followed_steps=name, has_fixed_blocks=name == "map_batches")
        return replace(shard, facts=facts, marked=partial(self._through, RAY_STEPS[name], shard.marked))

    def _through(self, step, marked, of_pass, mark):
        """Runs the step as Ray's tasks would."""
        rows = join.concat([canonical(table) for table in marked(of_pass, mark)])
        for start in range(0, len(rows), self.block_rows):
            parcel = parcels.sealed(rows.slice(start, self.block_rows))
            yield parcels.envelopes_in(steps.run(steps.Task(step, {}), step.function, parcel))

    def stream(self, ranks, comm):
        excluded = pa.table({"place": [f"{self.folder}/0.jsonl, line {line}" for line in (1, 20, 33)]})
        more = {"skip_rules": SkipRules.of(excluded if self.change == "excluded" else None, 3 * self.bad_rows)}
        if self.change == "another filter" and self.transform == "filter":
            more["transform"] = RecipeTransform(Recipe(calls=(ANOTHER_FILTER,)), None)
        return super().stream(ranks, comm, **more)


def draw(seed):
    pick = random.Random(seed).choice
    job = everything.Job(
        sizes=tuple(pick([1, 2, 7, 40, 101, 101, 250]) for _ in range(pick([1, 1, 2, 3]))),
        block_rows=pick([3, 8, 50, None, None]),
        shuffled=pick([False, True]),
        duplicates=pick([False, True]),
        transform=pick([None, None, *everything.TRANSFORMS]),
        buffer=pick([None, None, 5, 64]),
        packing=pick([None] * 4 + [Packing(16), Packing(16, overflow="truncate"), Packing(48), Wrapping(16)]),
        max_tokens=pick([None, None, None, 60]),
        balance=pick([None, None, "update", "window"]),
        drop_last=pick([False, False, True]),
        ids=pick([False, True]),
        weights=[tuple(pick([0, 1, 2]) for _ in range(3)) for _ in range(pick([1, 2, 3]))],
        by=pick(["rows", "tokens"]),
        stop=pick(["first", "all"]),
        is_trainer=pick([False, True]),
        keeps_sources=pick([False, True]),
    )
    legs = [
        replace(everything.Ranks(*pick(everything.SHAPES)), steps=pick(range(1, 15))) for _ in range(pick([1, 2, 3]))
    ]
    job = everything.sound(job)
    return job, everything.fitted(job, legs), bool(job.block_rows) and pick([False, False, True])


def is_repeatable(seed):
    return bool(draw(seed)[0].block_rows)


def _jobs(seed, folder):
    """Gives the job and the ranks of each leg."""
    job, legs, is_in_files = draw(seed)
    legs[-1] = replace(legs[-1], steps=None)
    if seed < FIRST_REVISED:
        job = FileJob(**vars(job), folder=folder) if is_in_files else job
        return [(job, ranks) for ranks in legs]
    pick = random.Random(-seed).choice
    job = FileJob(**vars(job), folder=folder, ray_step=pick([None, None, *RAY_STEPS]), bad_rows=pick([0, 0, 2]))
    job = replace(job, block_rows=job.block_rows or 8, is_revised=True, transform=pick([job.transform, "filter"]))
    job = replace(job, sizes=tuple(max(12, size) for size in job.sizes))  # so that the filters leave some
    changed = replace(job, change=pick(CHANGES))
    return [(job, replace(legs[0], steps=pick(range(1, 15)))), *((changed, ranks) for ranks in legs)]


def trace(seed):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr("raysplit.files.pieces._PIECES_IN_A_WINDOW", 4)
        found, state = [], None
        for job, ranks in _jobs(seed, Path(folder)):
            if isinstance(job, FileJob):
                job.write()
            try:
                with logged() as said:
                    by_rank, stats, state = everything.run_ranks(job, ranks, state)
            except ValueError as error:
                # Any rank may be the first to meet it.
                return [*found, {"steps": re.sub(r"On rank \d+: ", "", str(error)).replace(folder, "")}]
            found.append(
                {
                    "steps": [[(epoch, astuple(step), units) for epoch, step, _, units in own] for own in by_rank],
                    "stats": [[_without_times(each) for each in own] for own in stats],
                    "forecasts": [_rounded(ahead) for _, _, ahead, _ in by_rank[0]],
                    "state": json.dumps(_stored_values(state), sort_keys=True, default=str).replace(folder, ""),
                    "said": [each.replace(folder, "") for each in said],
                }
            )
        return found


def _rounded(forecast):
    return forecast and [round(each, 2) for each in forecast]


def _without_times(stats):
    return {name: value for name, value in asdict(stats).items() if not name.startswith("waited")}


def _stored_values(state):
    """All that a state holds, but for the keys of untraced rows, which are random."""
    read = pa.BufferReader(state["data"].numpy()).read

    def plain(size):
        data = read(size)
        if not data.startswith(b"\xff" * 4):  # as Arrow's streams do
            return data.hex()
        rows = [
            {name.rpartition("_item_")[2]: each for name, each in row.items()}
            for row in states.read_table(data).to_pylist()
        ]
        return [row | {"key": 0} if row.get("flags", 0) & UNTRACED else row for row in rows]

    return states._with_bytes({name: state[name] for name in state.keys() - {"data", "checksum"}}, plain)


def digests(seed):
    """One for each of `PARTS`."""
    legs = trace(seed)
    parts = ([leg.get(name) for leg in legs] for name in PARTS)
    return [xxh3_64_hexdigest(json.dumps(part, sort_keys=True).encode()) for part in parts]


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        print(seed, *digests(seed), flush=True)
