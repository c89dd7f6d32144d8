"""`iter_torch_batches` on real Ray Data."""

import functools
import sys
import threading
import time
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import ray.train
import torch
import torch.distributed as dist
from ray.data.collate_fn import ArrowBatchCollateFn, NumpyBatchCollateFn, PandasBatchCollateFn
from ray.experimental import tqdm_ray

import raysplit
from raysplit.cluster.pipeline import rows_by_footers
from raysplit.cluster.shard import checked, describe
from tests.helpers import ordered
from tests.helpers.jobs import run_cases
from tests.helpers.shuffles import check_shuffled, sorted_by_topic
from tests.helpers.threads import each, new_comms

pytestmark = pytest.mark.ray


def epochs(name, count=2, **arguments):
    """The ids of each step's real rows, for each epoch. Ranks meet in a barrier at every step."""
    stream = raysplit.iter_torch_batches(ray.train.get_dataset_shard(name), **{"timeout": 90, **arguments})
    seen = []
    for _ in range(count):
        seen.append([])
        for batch in stream:
            dist.barrier()
            assert len(batch["id"]) > 0
            seen[-1].append([] if stream.step.is_filler else batch["id"].tolist())
    return seen


def odd_row(index):
    return {
        "id": index,
        "text": None if index < 5 else f"第{index}行 🙂",
        "blob": bytes([index, 0, 255]),
        "ragged": list(range(index % 4)),
        "chat": [{"role": "user", "content": str(index)}],
    }


def odd_rows():
    stream = raysplit.iter_torch_batches(ray.train.get_dataset_shard("odd"), batch_size=2, timeout=90)
    rows = []
    for batch in stream:
        plain = {name: [v.tolist() if torch.is_tensor(v) else v for v in values] for name, values in batch.items()}
        if not stream.step.is_filler:
            rows += [dict(zip(plain, values, strict=True)) for values in zip(*plain.values(), strict=True)]
    return rows, stream.stats.moved


def break_and_start_again():
    stream = raysplit.iter_torch_batches(ray.train.get_dataset_shard("skewed"), batch_size=4, timeout=90)
    for _ in stream:
        if stream.step.index == 2:
            break
    return [value for batch in stream if not stream.step.is_filler for value in batch["id"].tolist()]


def failing(where):
    def fail_on_rank_1(batch):
        if dist.get_rank() == 1:
            raise ZeroDivisionError("in my own code")
        return batch

    return epochs("skewed", batch_size=4, **{where: fail_on_rank_1})


def resumed():
    """The rows before a stop and after it. Ray's order differs between the two reads."""
    seen, state = [], None
    for last in (5, None):
        shard = ray.train.get_dataset_shard("shuffled")
        stream = raysplit.iter_torch_batches(shard, batch_size=4, timeout=90)
        if state:
            stream.load_state_dict(state)
        for batch in stream:
            seen += [] if stream.step.is_filler else batch["id"].tolist()
            if stream.step.index == last:
                state = stream.state_dict()
                break
    return seen


def jumped():
    def opened(copy):
        return raysplit.iter_torch_batches(ray.train.get_dataset_shard(f"windows {copy}"), batch_size=1000, timeout=120)

    stream, whole = opened("whole"), [[], []]
    for epoch in whole:
        for batch in stream:
            epoch.append(batch["n"].tolist())
            if (stream.epoch, stream.step.index) == (0, 17):
                state = stream.state_dict()
    (stream := opened("resumed")).load_state_dict(state)
    rest = [batch["n"].tolist() for batch in stream]
    (source,) = stream._stream._epoch.sources
    return whole, [rest, [batch["n"].tolist() for batch in stream]], (source.reports.pulled) // 3


def restarted(name):
    """Three epochs of one job. Then a job that starts anew, as after a failure, resumes in the second of them."""

    def opened(copy):
        return raysplit.iter_torch_batches(ray.train.get_dataset_shard(f"{name} {copy}"), batch_size=500, timeout=90)

    def order(stream):
        return [value for batch in stream if not stream.step.is_filler for value in batch["n"].tolist()]

    first, second = opened("first"), opened("second")
    orders = [order(first)]
    state = first.state_dict()
    orders += [order(first), order(first)]
    second.load_state_dict(state)
    return orders, [order(second), order(second)]


def starved(folder):
    """The workers hold every CPU, so Ray Data's map step never starts."""

    @ray.remote(num_cpus=ray.cluster_resources()["CPU"] - dist.get_world_size())
    class Hog:
        pass

    if dist.get_rank() == 0:
        hog = Hog.remote()
        ray.get(hog.__ray_ready__.remote(), timeout=60)
        (folder / "stalled").write_text(str(time.time()))
    dist.barrier()
    with raysplit.watchdog(timeout_s=10, startup_timeout_s=10):
        epochs("prime")


def ids(start, stop):
    return pa.table({"id": np.arange(start, stop)})


SHAPES = {
    "a prime number of rows": ("prime", {"batch_size": 4}, range(101)),
    "batch size 1": ("prime", {"batch_size": 1}, range(101)),
    "one block": ("one_block", {"batch_size": 4}, range(50)),
    "fewer rows than ranks": ("two_rows", {"batch_size": 4}, range(2)),
    "blocks of 1 and 700": ("skewed", {"batch_size": 16, "local_shuffle_buffer_size": 64}, range(1402)),
    "a transform that starves ranks": (
        "skewed",
        {"batch_size": 4, "transform": lambda rows: {"id": rows["id"][rows["id"] >= 1390]}},
        range(1390, 1402),
    ),
    "a transform that multiplies": (
        "prime",
        {"batch_size": 4, "transform": lambda rows: {"id": np.repeat(rows["id"], rows["id"] % 4)}},
        [value for value in range(101) for _ in range(value % 4)],
    ),
}
SEEDED = {"batch_size": 4, "local_shuffle_buffer_size": 16, "local_shuffle_seed": 7}


@pytest.fixture(scope="module")
def results(cluster, tmp_path_factory):
    def with_tensors(batch):
        table = ray.data.block.BlockAccessor.batch_to_block(
            {"image": np.arange(4).reshape(1, 2, 2) + batch["id"].to_numpy()[:, None, None]}
        )
        return batch.append_column("image", table["image"])

    odd = [pa.Table.from_pylist(list(map(odd_row, span))) for span in (range(5), range(5, 30))]
    datasets = {
        "prime": ray.data.range(101, override_num_blocks=7),
        "one_block": ray.data.from_arrow(ids(0, 50)),
        "two_rows": ray.data.from_arrow(ids(0, 2)),
        "skewed": ray.data.from_arrow([ids(0, 1), ids(1, 701), ids(701, 702), ids(702, 1402)]),
        "odd": ray.data.from_arrow(list(map(with_tensors, odd))),
        "shuffled": ray.data.range(101, override_num_blocks=9).randomize_block_order(),
        "whole": ray.data.range(10),
    }
    folder = tmp_path_factory.mktemp("stream")
    topics, seed = sorted_by_topic(folder / "topics.jsonl"), ray.data.RandomSeedConfig(3)
    for copy in ("first", "second"):
        datasets[f"files {copy}"] = raysplit.read_files(topics, shuffle=True, seed=3)
        datasets[f"ray {copy}"] = ray.data.from_arrow(pa.table({"n": range(900)})).random_shuffle(seed=seed)
    cases = {name: functools.partial(epochs, data, **arguments) for name, (data, arguments, _) in SHAPES.items()}
    for copy in ("whole", "resumed"):
        datasets[f"windows {copy}"] = raysplit.read_files(topics, shuffle=True, seed=3, shuffle_window=1 << 18)
    datasets |= ordered.datasets(folder)
    cases |= {
        **ordered.CASES,
        "odd": odd_rows,
        "break": break_and_start_again,
        "seeded": lambda: [epochs("prime", **SEEDED) for _ in range(2)],
        "resumed": resumed,
        "files": lambda: restarted("files"),
        "ray": lambda: restarted("ray"),
        "jumped": jumped,
        "not_split": lambda: epochs("whole"),
        "transform": lambda: failing("transform"),
        "collate_fn": lambda: failing("collate_fn"),
    }
    config = ordered.ByName(
        datasets_to_split=[name for name in datasets if name != "whole"],
        execution_options={
            name: ray.data.ExecutionOptions(preserve_order=True) for name in datasets if name == "prime" or " " in name
        },
    )
    results = run_cases(cases, folder, 3, lambda: starved(folder), datasets=datasets, dataset_config=config)
    results.stalled_at = float((folder / "stalled").read_text())
    return results


def check_epochs(ranks, expected):
    for epoch in zip(*ranks, strict=True):
        assert len({len(steps) for steps in epoch}) == 1
        assert Counter(value for steps in epoch for batch in steps for value in batch) == Counter(expected)


@pytest.mark.parametrize("shape", SHAPES)
def test_equal_steps_and_every_row_once(results, shape):
    check_epochs(results[shape], SHAPES[shape][2])


def test_three_workers_make_the_updates_of_one_process(results):
    ordered.check(results, results.folder)


def test_every_kind_of_column_survives_the_move_between_ranks(results):
    rows = sorted((row for part, _ in results["odd"] for row in part), key=lambda row: row["id"])
    assert rows == [{**odd_row(i), "image": [[i, i + 1], [i + 2, i + 3]]} for i in range(30)]
    assert sum(moved for _, moved in results["odd"]) > 0


def test_a_new_iter_after_a_break_gives_a_whole_epoch(results):
    assert sorted(sum(results["break"], [])) == list(range(1402))


def test_a_seed_repeats_a_run_and_each_epoch_differs(results):
    for one, other in results["seeded"]:
        assert one == other
        assert one[0] != one[1]


def test_resume_holds_when_ray_reads_in_another_order(results):
    assert sorted(sum(results["resumed"], [])) == list(range(101))


def test_read_files_shuffles_a_sorted_file_whole(results):
    steps = (np.array_split(orders[0], 40) for orders, _ in results["files"])
    check_shuffled([int(value) for step in zip(*steps, strict=True) for batch in step for value in batch])


@pytest.mark.parametrize("shuffle", ["files", "ray"])
def test_each_epoch_has_its_own_order_and_a_restarted_job_goes_on_with_it(results, shuffle):
    for orders, after_the_restart in results[shuffle]:
        assert orders[0] != orders[1] != orders[2] and after_the_restart == orders[1:]


def test_a_trainer_is_told_the_rows_of_files_and_whether_anything_shuffles_them(cluster, tmp_path):
    pq.write_table(ids(0, 30), path := tmp_path / "a.parquet")
    sets = [raysplit.read_files(path), raysplit.read_files(path, shuffle=True), ray.data.range(30).random_shuffle()]
    facts = [describe(each.iterator(), 1, 60) for each in sets]
    assert [(each.rows, each.shuffled) for each in facts] == [(30, False), (30, True), (30, True)]
    for shuffle in ("files", None):
        assert describe(ray.data.read_parquet(str(path), shuffle=shuffle).iterator(), 1, 60).shuffled == bool(shuffle)


def test_a_resume_skips_finished_read_tasks_and_the_next_epoch_does_not(results):
    for whole, resumed, pulled in results["jumped"]:
        assert resumed == [whole[0][18:], whole[1]] and 0 < pulled < 2500


def test_a_data_set_that_is_not_split_is_refused(results):
    assert '"whole" is not split, so each of the 3 workers' in results.error("not_split")


@pytest.mark.parametrize("where", ["transform", "collate_fn"])
def test_one_ranks_exception_stops_all_with_its_traceback(results, where):
    message = results.error(where)
    assert message.startswith("On rank 1") and "in my own code" in message and "fail_on_rank_1" in message


def test_the_watchdog_fails_a_ray_job_whose_workers_hold_every_cpu(results):
    assert "all ranks are waiting for Ray Data" in results.ending and "The workers hold every CPU" in results.ending
    assert results.ended_at - results.stalled_at < 45


@pytest.mark.parametrize("equal", [True, False])
def test_streaming_split_outside_ray_train(cluster, equal):
    """Equal splits are what Ray's stock DataConfig makes. They would drop the remainder."""
    splits, comms = ray.data.range(101, override_num_blocks=7).streaming_split(3, equal=equal), new_comms(3)

    def rank_main(comm):
        stream = raysplit.iter_torch_batches(splits[comm.rank], batch_size=4, timeout=90)
        stream._stream._comm = comm
        return [batch["id"].tolist() for batch in stream], stream._stream.facts[0].rows

    batches, totals = zip(*each(rank_main, comms), strict=True)
    seen = [value for steps in batches for batch in steps for value in batch]
    assert len({len(steps) for steps in batches}) == 1
    assert len(seen) == len(set(seen)) == totals[0] == 101


def test_rays_push_based_split_is_refused_and_data_config_asks_for_the_other_kind(cluster):
    pushing = pytest.importorskip("ray.train._internal.push_based_data_config").PushBasedDataConfig

    class WithPushAsTheDefault(raysplit.DataConfig, pushing):
        pass

    def shard_under(config):
        return config.configure({"rows": ray.data.range(101)}, 1, None, None)[0]["rows"]

    for wrap in (raysplit.iter_torch_batches, raysplit.as_dataset):
        with pytest.raises(raysplit.RaysplitError, match=r"push-based split.*raysplit.DataConfig\(\)"):
            wrap(shard_under(pushing()))
    batches = raysplit.iter_torch_batches(shard_under(WithPushAsTheDefault()), timeout=90)
    assert sorted(value for batch in batches for value in batch["id"].tolist()) == list(range(101))


def hold_progress_bar_until_it_closes(splitter, marker):
    """Stops the rank that got a block inside the bar's update, where a busy machine can stop it too."""
    total, close, is_held = tqdm_ray.tqdm.total, tqdm_ray.tqdm.close, threading.Event()

    def close_once_held(bar):
        is_held.wait(10)  # or the bars might be closed before that rank comes to them
        is_held.set()
        close(bar)

    def read_late(bar):
        if sys._getframe(1).f_code.co_name == "update":
            give_up = time.monotonic() + 30
            is_held.set()
            while not bar._closed and time.monotonic() < give_up:
                time.sleep(0.05)
            time.sleep(0.2)
            marker.write_text(f"closed: {bar._closed}")
        return total.fget(bar)

    tqdm_ray.tqdm.total, tqdm_ray.tqdm.close = total.getter(read_late), close_once_held


def test_a_rank_keeps_its_last_block_when_another_closes_rays_progress_bar(cluster, tmp_path):
    """With one block for two ranks, one of them ends the read while the other is being served."""
    dataset, comms = ray.data.range(9, override_num_blocks=1), new_comms(2)
    dataset.context.enable_progress_bars = dataset.context.use_ray_tqdm = True
    splits = dataset.streaming_split(2)
    ray.get(splits[0]._coord_actor.__ray_call__.remote(hold_progress_bar_until_it_closes, tmp_path / "held"))

    def rank_main(comm):
        stream = raysplit.iter_torch_batches(splits[comm.rank], batch_size=4, timeout=90)
        stream._stream._comm = comm
        return [value for batch in stream for value in batch["id"].tolist()[: stream.step.size]]

    first, second = each(rank_main, comms)
    assert isinstance(first, list), first
    assert sorted(first + second) == list(range(9))
    assert (tmp_path / "held").read_text() == "closed: True"


class FromArrow(ArrowBatchCollateFn):
    def __call__(self, batch):
        return {"x": torch.tensor(batch["x"].to_pylist())}


class FromNumpy(NumpyBatchCollateFn):
    def __call__(self, batch):
        return {"t": torch.tensor(batch["t"])}


class FromPandas(PandasBatchCollateFn):
    def __call__(self, batch):
        return {"x": torch.tensor(batch["x"].to_list())}


@pytest.fixture(scope="module")
def numbers(cluster):
    def block(start, stop):
        values = np.arange(start, stop)
        columns = {"id": values, "x": values / 4, "t": np.stack([values, -values], 1).astype(np.int32)}
        return ray.data.block.BlockAccessor.batch_to_block(columns)

    dataset = ray.data.from_arrow([block(0, 300), block(300, 307), block(307, 600)])
    dataset.context.execution_options.preserve_order = True
    return dataset


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"batch_size": None},
        {"batch_size": 64, "drop_last": True, "prefetch_batches": 0},
        {"dtypes": torch.float16, "prefetch_batches": 3},
        {"dtypes": {"id": torch.int8, "x": torch.float32, "t": torch.float64}, "device": "cpu"},
        {"collate_fn": lambda batch: {"sum": torch.tensor(batch["t"].sum(0))}},
        {"collate_fn": FromArrow()},
        {"collate_fn": FromNumpy()},
        {"collate_fn": FromPandas()},
    ],
    ids=lambda arguments: "-".join(arguments) or "defaults",
)
def test_one_worker_gets_what_rays_own_iterator_gives(numbers, arguments):
    ours = list(raysplit.iter_torch_batches(numbers.iterator(), **arguments))
    torch.testing.assert_close(ours, list(numbers.iterator().iter_torch_batches(**arguments)), rtol=0, atol=0)


def test_parquet_footers_give_the_row_count(cluster, tmp_path):
    for start, stop in ((0, 30), (30, 41)):
        pq.write_table(ids(start, stop), tmp_path / f"{start}.parquet")
    rows = ray.data.read_parquet(str(tmp_path))
    kept, filtered = rows.map(lambda row: row).randomize_block_order(), rows.filter(lambda row: row["id"] < 5)
    assert [rows_by_footers(checked(each.iterator()), 60) for each in (kept, filtered)] == [(41, True), (5, False)]


def test_a_source_that_gives_nothing_ends_at_the_timeout(cluster):
    slow = ray.data.range(1).map_batches(lambda batch: time.sleep(3) or batch)
    with pytest.raises(raysplit.RaysplitError, match="No data reached rank 0 in 1 s"):
        next(iter(raysplit.iter_torch_batches(slow.iterator(), timeout=1)))
    for thread in threading.enumerate():  # Ray's executor must end before its cluster does
        if thread.name == "raysplit-feed":
            thread.join(20)


def test_rays_own_data_checkpoints_are_refused(cluster, tmp_path):
    config = ray.train.DatasetCheckpointConfig(id_column="id", checkpoint_path=str(tmp_path))
    with pytest.raises(raysplit.RaysplitError, match="marks rows as done when they are read"):
        raysplit.DataConfig(dataset_checkpoint_configs={"train": config})
