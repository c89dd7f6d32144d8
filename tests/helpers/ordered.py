"""Repeatable data sets on real Ray, and the updates that any cluster must make of them."""

import functools
import json

import pyarrow as pa
import ray.data
import ray.train
import torch.distributed as dist

import raysplit
from raysplit.cluster.facts import ShardFacts
from raysplit.cluster.shard import BlocksInTurn
from raysplit.files.delimited import Dialect
from raysplit.files.find import find_files
from raysplit.files.pieces import FileSet
from raysplit.hf.data.replay import RecipeTransform
from raysplit.stream.batch.collate import TensorCollator
from raysplit.stream.batch.device import Placement
from raysplit.stream.inputs import Inputs, Part
from raysplit.stream.options import BatchOptions, Options, SourceOptions
from raysplit.stream.stream import Stream
from tests.helpers.jobs import logged

ROWS, GLOBAL_BATCH, PREFIX = 2100, 60, "ordered_"


class ByName(raysplit.DataConfig):
    """`repeatable=True` for the data sets whose names start with `PREFIX`, so that one job can have both kinds."""

    def configure(self, datasets, *arguments, **keywords):
        shards = []
        for name, dataset in datasets.items():
            self.repeatable = name.startswith(PREFIX) or None
            shards.append(super().configure({name: dataset}, *arguments, **keywords))
        return [
            {name: shard for each in by_rank for name, shard in each.items()} for by_rank in zip(*shards, strict=True)
        ]


def datasets(folder):
    (folder / "ordered.jsonl").write_text("".join(json.dumps({"id": row}) + "\n" for row in range(ROWS)))
    return {
        "read_files": raysplit.read_files(folder / "ordered.jsonl", shuffle=True, seed=5, shuffle_window=8192),
        f"{PREFIX}range": ray.data.range(ROWS).map_batches(lambda rows: {"id": rows["id"][rows["id"] % 5 > 0]}),
        f"{PREFIX}random": ray.data.range(99).randomize_block_order(seed=1),
    }


def _steps(stream, stop=None):
    steps = []
    for batch in stream:
        steps.append([] if stream.step.is_filler else batch["id"].tolist())
        if stream.step.index == stop:
            break
    return steps


def _epochs(shard, world):
    """An epoch and a half, and then the rest of the second from the state."""
    first, second = (raysplit.iter_torch_batches(shard, batch_size=GLOBAL_BATCH // world, timeout=90) for _ in range(2))
    steps = _steps(first) + _steps(first, stop=11)
    second.load_state_dict(first.state_dict())
    return steps + _steps(second), second.repeatable


def _batched(shard, world):
    """Ray's blocks must grow to hold the map's batch. Each batch becomes the sum of its ids."""
    data = raysplit.as_dataset(shard).map(lambda rows: {"id": [sum(rows["id"])]}, batched=True, batch_size=700)
    part = Part(data.source.open(), SourceOptions(transform=RecipeTransform(data.recipe, None)))
    options = Options(batches=BatchOptions(batch_size=GLOBAL_BATCH // world))
    stream = Stream(Inputs({"": part}), options, TensorCollator(None, None), Placement())
    return _steps(stream), stream.repeatable


def _unsteady():
    stream = raysplit.iter_torch_batches(ray.train.get_dataset_shard(f"{PREFIX}random"), timeout=90)
    with logged() as messages:
        return _steps(stream), stream.repeatable, messages


def _on_ray(function, name):
    return function(ray.train.get_dataset_shard(name), dist.get_world_size())


CASES = {
    "ordered files": functools.partial(_on_ray, _epochs, "read_files"),
    "ordered range": functools.partial(_on_ray, _epochs, f"{PREFIX}range"),
    "ordered batches": functools.partial(_on_ray, _batched, f"{PREFIX}range"),
    "unsteady": _unsteady,
}


def check(results, folder):
    """Against one process that has no Ray."""
    files = FileSet(find_files([str(folder / "ordered.jsonl")]), Dialect(), 5, 8192)
    kept = [row for row in range(ROWS) if row % 5]
    for case, tables in (("ordered files", files.tables), ("ordered range", lambda _: [pa.table({"id": kept})])):
        steps, is_repeatable = zip(*results[case], strict=True)
        alone, _ = _epochs(BlocksInTurn(tables, ShardFacts(block_rows=7)), 1)
        assert all(is_repeatable) and [sum(step, []) for step in zip(*steps, strict=True)] == alone
        assert (alone[0] == alone[len(alone) // 2]) == (case == "ordered range")
    steps, is_repeatable = zip(*results["ordered batches"], strict=True)
    assert all(is_repeatable) and sum(sum(steps, []), []) == [
        sum(kept[start : start + 700]) for start in (0, 700, 1400)
    ]
    steps, is_repeatable, messages = zip(*results["unsteady"], strict=True)
    assert sorted(sum(sum(steps, []), [])) == list(range(99)) and not any(is_repeatable)
    assert len(messages[0]) == 1 and "RandomizeBlocks depends on the cluster" in messages[0][0]
