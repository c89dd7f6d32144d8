"""Golden traces: all that a seeded draw of the crossed soak gives, on every rank and through its resumes.

`python -m tests.helpers.traces FIRST STOP` prints the digests of those seeds, to compare between two commits.
"""

import json
import random
import sys
import tempfile
from dataclasses import asdict, astuple, dataclass, replace
from pathlib import Path

import pytest
from xxhash import xxh3_64_hexdigest

from raysplit.plan.pack import Packing, Wrapping
from tests.helpers import everything
from tests.helpers.records import file_shard, write_lines


@dataclass(frozen=True)
class FileJob(everything.Job):
    """Its rows come from files, so a resume can seek."""

    folder: Path | None = None

    def write(self):
        for number in range(len(self.sizes)):
            write_lines(
                self.folder / f"{number}.jsonl", [{"input_ids": row, "id": row[0]} for row in self.rows(number)]
            )

    def shard(self, number, rank, world):
        seed = 1 if self.shuffled else None
        return file_shard(self.folder / f"{number}.jsonl", rank, world, seed, self.block_rows, window=4096)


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


def trace(seed):
    job, legs, is_in_files = draw(seed)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        if is_in_files:
            patch.setattr("raysplit.files.pieces._PIECES_IN_A_WINDOW", 4)
            job = FileJob(**vars(job), folder=Path(folder))
            job.write()
        found, state = [], None
        for ranks in [*legs[:-1], replace(legs[-1], steps=None)]:
            try:
                by_rank, stats, state = everything.run_ranks(job, ranks, state)
            except ValueError as error:
                return [*found, {"steps": str(error)}]
            steps = [[(epoch, astuple(step), units) for epoch, step, _, units in own] for own in by_rank]
            forecasts = [_rounded(ahead) for _, _, ahead, _ in by_rank[0]]
            counts = [[_without_times(each) for each in own] for own in stats]
            found.append({"steps": steps, "stats": counts, "forecasts": forecasts})
        return found


def _rounded(forecast):
    return forecast and [round(each, 2) for each in forecast]


def _without_times(stats):
    return {name: value for name, value in asdict(stats).items() if not name.startswith("waited")}


def digests(seed):
    legs = trace(seed)
    parts = ([leg.get(name) for leg in legs] for name in ("steps", "stats", "forecasts"))
    return [xxh3_64_hexdigest(json.dumps(part, sort_keys=True).encode()) for part in parts]


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        print(seed, *digests(seed), flush=True)
