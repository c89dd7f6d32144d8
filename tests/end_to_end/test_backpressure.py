"""A packed stream far larger than the object store, where designs that only agree on when to stop deadlock."""

import functools
import time

import numpy as np
import pyarrow as pa
import pytest
import ray
import ray.train
import torch.distributed as dist

import raysplit
from tests.helpers import ordered
from tests.helpers.jobs import run_cases
from tests.helpers.places import WORKER_ENVIRONMENT

pytestmark = pytest.mark.ray

BLOCKS, ROWS, STORE = 120, 100, 80 << 20
PREFIXES = "", ordered.PREFIX
BALLAST = 40_000  # bytes in each row that packing leaves behind, so that the data is large and the test short
SMALL = BLOCKS * ROWS + 1  # the first token of a second source, which is small and slow


def length(block):
    return 700 if block % 2 else 100


def make_block(batch):
    for block in batch["id"]:
        tokens = 1 + block * ROWS + np.repeat(np.arange(ROWS), length(block))
        lists = pa.ListArray.from_arrays(np.arange(ROWS + 1, dtype=np.int32) * length(block), tokens)
        yield pa.table({"input_ids": lists, "ballast": [bytes(BALLAST)] * ROWS})


def slow_block(batch):
    time.sleep(1)
    return {"input_ids": [[SMALL + int(row)] * 50 for row in batch["id"]]}


def count_tokens(shard):
    counts, steps = np.zeros(SMALL + 40, np.int64), 0
    stream = raysplit.iter_torch_batches(shard, batch_size=2, packing=raysplit.Packing(2048), timeout=90)
    for batch in stream:
        dist.barrier()
        steps += 1
        if not stream.step.is_filler:
            np.add.at(counts, batch["input_ids"].numpy().ravel(), 1)
    stream.close()
    return steps, counts[1:], stream.repeatable


def alone(prefix):
    return count_tokens(ray.train.get_dataset_shard(f"{prefix}large"))


def mixed(prefix):
    shards = {name: ray.train.get_dataset_shard(prefix + name) for name in ("large", "slow")}
    return count_tokens(raysplit.mix(shards, weights={"large": 9, "slow": 1}, stop="all"))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    assert BLOCKS * ROWS * BALLAST > 5 * STORE
    with raysplit.local_cluster(num_cpus=5, object_store_memory=STORE, runtime_env={"env_vars": WORKER_ENVIRONMENT}):
        large = ray.data.range(BLOCKS, override_num_blocks=BLOCKS).map_batches(make_block, batch_size=None)
        slow = ray.data.range(40, override_num_blocks=4).map_batches(slow_block, batch_size=None)
        folder = tmp_path_factory.mktemp("pressure")
        cases = {
            prefix + each.__name__: functools.partial(each, prefix) for prefix in PREFIXES for each in (alone, mixed)
        }
        datasets = {prefix + name: each for prefix in PREFIXES for name, each in (("large", large), ("slow", slow))}
        datasets |= ordered.datasets(folder)
        return run_cases(cases | ordered.CASES, folder, 2, datasets=datasets, dataset_config=ordered.ByName())


def test_two_workers_on_fewer_cpus_make_the_updates_of_one_process(results):
    ordered.check(results, results.folder)


@pytest.mark.parametrize(("case", "small_rows"), [("alone", 0), ("mixed", BLOCKS * ROWS / 9)], ids=["alone", "mixed"])
@pytest.mark.parametrize("prefix", PREFIXES)
def test_every_token_is_seen_once_under_backpressure(results, prefix, case, small_rows):
    steps, counts, is_repeatable = zip(*results[prefix + case], strict=True)
    assert is_repeatable == (bool(prefix),) * 2
    large, small = np.split(sum(counts), [BLOCKS * ROWS])
    assert steps[0] == steps[1]
    assert large.tolist() == [length(block) for block in range(BLOCKS) for _ in range(ROWS)]
    assert np.ptp(small) <= 50 and small.sum() / 50 == pytest.approx(small_rows, abs=1)
