"""A packed stream far larger than the object store, where designs that only agree on when to stop deadlock."""

import numpy as np
import pyarrow as pa
import pytest
import ray
import ray.train
import torch.distributed as dist

import raysplit
from tests.helpers.jobs import run_cases
from tests.helpers.places import WORKER_ENVIRONMENT

pytestmark = pytest.mark.cluster

BLOCKS, ROWS, STORE = 120, 100, 80 << 20
BALLAST = 40_000  # bytes in each row that packing leaves behind, so that the data is large and the test short


def length(block):
    return 700 if block % 2 else 100


def make_block(batch):
    for block in batch["id"]:
        tokens = 1 + block * ROWS + np.repeat(np.arange(ROWS), length(block))
        lists = pa.ListArray.from_arrays(np.arange(ROWS + 1, dtype=np.int32) * length(block), tokens)
        yield pa.table({"input_ids": lists, "ballast": [bytes(BALLAST)] * ROWS})


def count_tokens():
    shard, counts, steps = ray.train.get_dataset_shard("train"), np.zeros(BLOCKS * ROWS + 1, np.int64), 0
    stream = raysplit.iter_torch_batches(shard, batch_size=2, packing=raysplit.Packing(2048), timeout=90)
    for batch in stream:
        dist.barrier()
        steps += 1
        if not stream.step.is_filler:
            np.add.at(counts, batch["input_ids"].numpy().ravel(), 1)
    return steps, counts[1:]


def test_every_token_is_seen_once_under_backpressure(tmp_path):
    assert BLOCKS * ROWS * BALLAST > 5 * STORE
    with raysplit.local_cluster(object_store_memory=STORE, runtime_env={"env_vars": WORKER_ENVIRONMENT}):
        dataset = ray.data.range(BLOCKS, override_num_blocks=BLOCKS).map_batches(make_block, batch_size=None)
        steps, counts = zip(
            *run_cases({"count": count_tokens}, tmp_path, 2, datasets={"train": dataset})["count"], strict=True
        )
    assert steps[0] == steps[1]
    assert sum(counts).tolist() == [length(block) for block in range(BLOCKS) for _ in range(ROWS)]
