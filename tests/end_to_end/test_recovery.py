"""One Ray Train job on two nodes that share no output folder, which is killed three times and finishes by itself.

Each attempt runs the same three fine-tunes in order, and each of them loses a worker once, in its second epoch.
The last one loses a whole node, and goes on with two workers.
"""

import contextlib
import json
import os
import signal
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import ray
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
import transformers as hf
import trl
from ray.cluster_utils import Cluster

import raysplit
from raysplit.cluster.local import daemon_home
from tests.cluster.test_local import check_daemons
from tests.helpers import tiny
from tests.helpers.jobs import fit
from tests.helpers.places import WORKER_ENVIRONMENT
from tests.helpers.vision import photo
from tests.helpers.watching import watch_gradients

pytestmark = pytest.mark.ray

TEXTS = tiny.texts(48, shortest=8)
RUNS = {"ddp": None, "zero3": tiny.zero(3), "shrinks": tiny.zero(3)}
SAVE_STEPS, PICTURES = 3, 61
# Ray would wait a minute for three workers on the node that it has just lost.
IMPATIENT = {"RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "25", "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.3"}


def shard(name):
    return raysplit.as_dataset(ray.train.get_dataset_shard(name), timeout=120)


def fine_tune(models, folder, name, attempt, deepspeed, kills=False, save_strategy="steps"):
    """Writes down each batch that sends a gradient, as it happens, and at the end the weights."""
    rank, node = dist.get_rank(), ray.get_runtime_context().get_node_id()
    sizes = {"max_length": 64, "per_device_train_batch_size": 1, "num_train_epochs": 2}
    saving = {"save_strategy": save_strategy, "save_steps": SAVE_STEPS, "eval_strategy": save_strategy}
    learning = {"optim": "adamw_torch", "learning_rate": 1e-2, "warmup_steps": 2, "eval_steps": SAVE_STEPS}
    output = folder / node / f"{name}-{attempt}"
    args = tiny.arguments(trl.SFTConfig, output, packing=True, deepspeed=deepspeed, **sizes, **saving, **learning)
    sets = {"train_dataset": shard("train"), "eval_dataset": shard("eval")}
    trainer = trl.SFTTrainer(str(models / "llama"), args=raysplit.prepare_arguments(args), **sets)

    def on_batch(batch):
        with (folder / f"{name}.{attempt}.{rank}.batches").open("a") as file:
            print(json.dumps(vars(batch)), file=file)
        # One update after a save, so that there is always work to lose.
        if kills and rank == 2 and batch.epoch == 1 and batch.update % SAVE_STEPS == 2 and batch.update > 10:
            ray.train.get_all_reported_checkpoints()  # Ray's controller learns of a checkpoint at its next poll
            (folder / f"{name}.killed").write_text(str(attempt))
            os.kill(os.getpid(), signal.SIGKILL)

    watch_gradients(raysplit.prepare_trainer(trainer, timeout=120), on_batch)
    trainer.train()
    ending = {
        "weights": tiny.weights(trainer.model),
        "history": trainer.state.log_history,
        "epoch": trainer.state.epoch,
    }
    torch.save({**ending, "node": node, "world": dist.get_world_size()}, folder / f"{name}.{attempt}.{rank}.end")


def picture_loop(folder, attempt):
    """A torch loop over pictures of several sizes. Every attempt goes on from the last one's state, and is killed."""
    shard, saved = ray.train.get_dataset_shard("pictures"), folder / "pictures.pt"
    stream, model = raysplit.iter_torch_batches(shard, batch_size=2, timeout=120), torch.nn.Linear(3, 1)
    model = ray.train.torch.prepare_model(model)
    optimizer, seen = torch.optim.SGD(model.parameters(), 1e-6), []
    if saved.exists():
        stream.load_state_dict(torch.load(saved, weights_only=True))
    for count, batch in enumerate(stream):
        model(torch.stack([image.float().mean((0, 1)) for image in batch["image"]])).mean().backward()
        optimizer.step(), optimizer.zero_grad()
        seen += list(zip(batch["path"], (image.clone() for image in batch["image"]), strict=True))[: stream.step.size]
        if count == 1 and attempt < len(RUNS):
            break
    torch.save((dist.get_world_size(), seen), folder / f"{attempt}.{dist.get_rank()}.pictures")
    state = stream.state_dict()
    if dist.get_rank() == 0:
        torch.save(state, saved)


def attempt_all(models, folder):
    attempt = len(list(folder.glob("*.killed")))
    dist.barrier()
    if dist.get_rank() == 0:
        with (folder / "attempts").open("a") as file:
            print(attempt, file=file)
    picture_loop(folder, attempt)
    for number, (name, deepspeed) in enumerate(RUNS.items()):
        # A run that has resumed is repeated without a break by the next attempt, as its reference.
        saves = "steps" if number >= attempt - 1 else "no"
        fine_tune(models, folder, name, attempt, deepspeed, kills=number == attempt, save_strategy=saves)


@contextlib.contextmanager
def second_node(lost_when):
    """Joins the node of `local_cluster()`, and is removed once the file `lost_when` exists."""
    nodes, done = Cluster(), threading.Event()
    nodes.head_node = ray._private.worker.global_worker.node
    with daemon_home():
        second = nodes.add_node(num_cpus=1, resources={"slot": 1})

    def lose_it():
        while not lost_when.exists() and not done.is_set():
            time.sleep(0.05)
        nodes.remove_node(second, allow_graceful=True)

    remover = threading.Thread(target=lose_it)
    remover.start()
    try:
        yield
    finally:
        done.set()
        remover.join()


@pytest.fixture(scope="module")
def job(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recovery")
    head = {"num_cpus": 6, "resources": {"slot": 2}, "runtime_env": {"env_vars": WORKER_ENVIRONMENT}}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in IMPATIENT.items():
            patch.setenv(name, value)
        with raysplit.local_cluster(**head), second_node(lost_when=folder / "shrinks.killed"):
            check_daemons(nodes=2)
            rows = [{"text": text} for text in TEXTS]
            (folder / "pictures").mkdir()
            for number in range(PICTURES):
                photo(number).save(folder / "pictures" / f"{number}.png")
            pictures = ray.data.read_images(str(folder / "pictures"), include_paths=True, override_num_blocks=9)
            result = fit(
                lambda: attempt_all(models, folder),
                folder,
                (2, 3),
                {
                    "train": ray.data.from_items(rows, override_num_blocks=6),
                    "eval": ray.data.from_items(rows[:3]),
                    "pictures": pictures,
                },
                raysplit.DataConfig(execution_options=ray.data.ExecutionOptions(preserve_order=True)),
                resources={"slot": 1},
                failure_config=ray.train.FailureConfig(max_failures=4),
                checkpoint_config=ray.train.CheckpointConfig(2, "eval_loss", "min"),
            )
    return folder, result


def batches(folder, name, attempt):
    files = folder.glob(f"{name}.{attempt}.*.batches")
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def endings(folder, name, attempt):
    return [torch.load(file) for file in sorted(folder.glob(f"{name}.{attempt}.*.end"))]


def rates(ending):
    return [entry["learning_rate"] for entry in ending["history"] if "learning_rate" in entry]


def test_the_job_starts_again_only_when_it_is_killed(job):
    """The other tests rest on this. If it fails, the cause is in the log of Ray Train's controller."""
    assert (job[0] / "attempts").read_text().split() == ["0", "1", "2", "3"]


@pytest.mark.parametrize(("attempt", "name", "world"), [(0, "ddp", 3), (1, "zero3", 3), (2, "shrinks", 2)])
def test_the_updates_that_survive_a_kill_cover_each_row_once_an_epoch(job, attempt, name, world):
    before, after = batches(job[0], name, attempt), batches(job[0], name, attempt + 1)
    resumed_at = min(batch["update"] for batch in after)
    assert {batch["epoch"] for batch in after} == {1}
    assert max(batch["update"] for batch in before) > resumed_at
    surviving = [batch for batch in before if batch["update"] < resumed_at] + after
    for epoch in (0, 1):
        trained = [text for batch in surviving if batch["epoch"] == epoch for text in batch["texts"]]
        assert Counter(trained) == Counter(TEXTS)
    ranks = endings(job[0], name, attempt + 1)
    assert [(each["world"], each["epoch"]) for each in ranks] == [(world, 2)] * world
    assert len({each["node"] for each in ranks}) == world - 1
    falling = rates(ranks[0])[2:]
    assert len(falling) + 2 == max(batch["update"] for batch in after)
    assert all(0 < one - next_one < 2e-3 for one, next_one in zip(falling, falling[1:], strict=False))


@pytest.mark.parametrize(("attempt", "name"), [(1, "ddp"), (2, "zero3")])
def test_the_resumed_weights_equal_an_unbroken_runs_where_every_row_had_been_read(job, models, attempt, name):
    unbroken = endings(job[0], "ddp", 2)[0]["weights"]
    start = tiny.weights(hf.AutoModelForCausalLM.from_pretrained(models / "llama"))
    apart, moved = tiny.distance(endings(job[0], name, attempt)[0]["weights"], unbroken), tiny.distance(start, unbroken)
    assert apart < 1e-6 and moved > 1e-2


def test_a_torch_loop_sees_each_picture_once_with_its_pixels_across_kills_and_worker_counts(job):
    worlds, parts = zip(*map(torch.load, job[0].glob("*.pictures")), strict=True)
    seen = [(int(Path(path).stem), image) for part in parts for path, image in part]
    assert set(worlds) == {2, 3} and sorted(number for number, _ in seen) == list(range(PICTURES))
    assert all(np.array_equal(image, photo(number)) for number, image in seen)


def test_rays_result_has_whole_checkpoints_kept_by_their_score(job):
    folder, result = job
    assert len(result.best_checkpoints) <= 3 and result.metrics["epoch"] == 2
    assert result.get_best_checkpoint("eval_loss", "min")
    saved = Path(result.checkpoint.path, "checkpoint")
    assert not any(path.is_symlink() for path in saved.rglob("*"))
    assert len(list(saved.glob("global_step*/*optim_states.pt"))) == len(list(saved.glob("rng_state_*"))) == 2
    loaded = hf.AutoModelForCausalLM.from_pretrained(saved)
    assert tiny.distance(tiny.weights(loaded), endings(folder, "shrinks", 3)[0]["weights"]) == 0
