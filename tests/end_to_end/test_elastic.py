"""A job on `num_workers=(2, 4)` that loses two workers and regains one, against one process that is never stopped.

Its rows come from files through Ray Data's own steps, and are packed.
"""

import os
import signal
import threading
import time
from functools import partial

import pytest
import ray
import ray.train
import torch
import torch.distributed as dist
import transformers as hf
import trl
from ray.cluster_utils import Cluster
from ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator import get_or_create_autoscaling_coordinator

import raysplit
from raysplit.cluster.local import daemon_home
from tests.end_to_end.test_recovery import IMPATIENT
from tests.helpers import pipelines, tiny
from tests.helpers.jobs import fit
from tests.helpers.places import WORKER_ENVIRONMENT
from tests.helpers.records import write_lines

pytestmark = pytest.mark.ray

# The update after which each number of workers is taken away, and the slots that the cluster then has beside its head.
CHANGES = {4: (3, 0), 2: (7, 1)}


class Interruption(hf.TrainerCallback):
    """Asks for the next size of cluster, one update after a save."""

    def __init__(self, folder):
        self._folder = folder

    def on_step_end(self, args, state, control, **_):
        world = dist.get_world_size()
        if world not in CHANGES or state.global_step != CHANGES[world][0]:
            return
        if dist.get_rank() == 0:
            ray.train.get_all_reported_checkpoints()  # Ray's controller learns of a checkpoint at its next poll
            (self._folder / f"slots.{CHANGES[world][1]}").touch()
        time.sleep(100)  # until Ray ends this group of workers
        os.kill(os.getpid(), signal.SIGKILL)


def fine_tune(models, folder, deepspeed, is_interrupted):
    learning = {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-3, "weight_decay": 0.5}
    sizes = {"packing": True, "max_length": 32, "per_device_train_batch_size": 2, "max_steps": 10}
    saving = {"save_strategy": "steps", "save_steps": 2}
    args = tiny.arguments(trl.SFTConfig, folder / "out", deepspeed=deepspeed, **saving, **learning, **sizes)
    trainer = trl.SFTTrainer(
        str(models / "llama"),
        args=raysplit.prepare_arguments(args, global_batch_size=10),
        train_dataset=raysplit.as_dataset(ray.train.get_dataset_shard("train"), timeout=120),
        callbacks=[Interruption(folder)] if is_interrupted else [],
    )
    if dist.get_rank() == 0:
        with (folder / "worlds").open("a") as file:
            print(dist.get_world_size(), file=file)
    raysplit.prepare_trainer(trainer, timeout=120).train()
    weights = tiny.weights(trainer.model)
    if dist.get_rank() == 0:
        torch.save(weights, folder / "weights.pt")


def resize_when_asked(folder, has_ended):
    """Keeps a second node with two slots for workers, then none, then one."""
    nodes = Cluster(shutdown_at_exit=False)  # or it would set signal handlers, which only the main thread may
    nodes.head_node = ray._private.worker.global_worker.node

    def add(slots):
        with daemon_home():
            return nodes.add_node(num_cpus=slots, resources={"slot": slots})

    def wait_for(name):
        while not (folder / name).exists() and not has_ended.wait(0.05):
            pass

    def follow(node):
        wait_for("slots.0")
        nodes.remove_node(node, allow_graceful=True)
        wait_for("slots.1")
        node = add(1)
        has_ended.wait()
        nodes.remove_node(node, allow_graceful=True)

    node = add(2)
    # Ray Train sizes a job by a list of nodes that is renewed every 20 s, and could start without this one.
    ray.get(get_or_create_autoscaling_coordinator()._tick.remote(), timeout=60)
    thread = threading.Thread(target=follow, args=[node])
    thread.start()
    return thread


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    made = [{"text": text, "quality": number % 3} for number, text in enumerate(tiny.texts(400, longest=24))]
    path = write_lines(tmp_path_factory.mktemp("elastic") / "rows.jsonl", made)
    head = {"num_cpus": 6, "resources": {"slot": 2}, "runtime_env": {"env_vars": WORKER_ENVIRONMENT}}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in IMPATIENT.items():
            patch.setenv(name, value)
        patch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "12")  # Ray first tries the four that it had
        with raysplit.local_cluster(**head):
            yield raysplit.read_files(path, shuffle=True, seed=0).filter(pipelines.is_good).map(pipelines.clean)


@pytest.fixture(scope="module")
def unbroken(rows, models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    fit(partial(fine_tune, models, folder, None, False), folder, 1, {"train": rows}, seconds=200)
    return torch.load(folder / "weights.pt")


@pytest.mark.parametrize("deepspeed", [None, tiny.zero(3)], ids=["ddp", "zero3"])
def test_a_run_that_loses_and_regains_workers_ends_as_an_unbroken_one(rows, unbroken, models, tmp_path, deepspeed):
    has_ended = threading.Event()
    resizing = resize_when_asked(tmp_path, has_ended)
    elastic = {"resources": {"slot": 1}, "failure_config": ray.train.FailureConfig(max_failures=3), "seconds": 240}
    try:
        fit(partial(fine_tune, models, tmp_path, deepspeed, True), tmp_path, (2, 4), {"train": rows}, **elastic)
    finally:
        has_ended.set()
        resizing.join()
    assert (tmp_path / "worlds").read_text().split() == ["4", "2", "3"]
    start = tiny.weights(hf.AutoModelForCausalLM.from_pretrained(models / "llama"))
    assert tiny.distance(torch.load(tmp_path / "weights.pt"), unbroken) < 1e-5
    assert tiny.distance(start, unbroken) > 1e-3
