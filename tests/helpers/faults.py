"""Jobs that go wrong in one way each, and slow ones that do not. Each function is one rank."""

import ctypes
import faulthandler
import functools
import itertools
import logging
import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pyarrow as pa
import torch
import torch.distributed as dist
from transformers import BertForSequenceClassification, Trainer, TrainingArguments

import raysplit
import raysplit.hf.train.trainer
from raysplit.health.preflight import preflight
from tests.helpers import tiny
from tests.helpers.trainers import Kit, accuracy, classifier

TIMEOUT_S, SLOW_S = 10, 13


def mark():
    print(f"fault at {time.time()}", flush=True)


def loop(rank, fault, culprit, stays=True):
    """Six steps with a collective in each. `fault` runs in the third, and may ask for a `break` or a `continue`.

    A rank that has finished `stays` alive, as under Ray, or ends, as under torchrun.
    """
    stream = raysplit.iter_torch_batches([pa.table({"x": range(6)})], batch_size=1)
    with raysplit.watchdog(timeout_s=TIMEOUT_S):
        for _ in stream:
            action = None
            time.sleep(0.2)
            if stream.step.index == 2 and rank in culprit:
                mark()
                action = fault()
            if action == "break":
                break
            if action != "continue":
                dist.all_reduce(torch.ones(1))
    time.sleep(20 if stays else 0)


def sleep_with_ray_out_of_reach():
    """raysplit takes this for a Ray Train worker, and finds none of a worker's internals."""
    sys.modules["ray.train.v2._internal.exceptions"] = None  # as if it had moved
    raysplit.cluster.compat.in_train_worker = lambda: True
    sleep_for_ever()


def sleep_for_ever():
    time.sleep(1000)


def hold_the_gil():
    ctypes.PyDLL(None).sleep(35)


def leave():
    return "break"


def skip():
    return "continue"


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    ctypes.string_at(0)


def first_barrier(rank):
    with raysplit.watchdog(timeout_s=TIMEOUT_S, startup_timeout_s=TIMEOUT_S):
        mark()
        if rank == 2:
            sleep_for_ever()
        dist.barrier()


class Dry:
    def __iter__(self):
        yield pa.table({"x": range(40)})
        mark()
        time.sleep(1000)


def source_runs_dry(rank):
    with raysplit.watchdog(timeout_s=TIMEOUT_S):
        list(raysplit.iter_torch_batches(Dry(), batch_size=1))


def trainer_for(models, **settings):
    return classifier(Kit(models, Path(tempfile.gettempdir(), "out"), True, {"num_train_epochs": 1, **settings}))


def in_evaluation(trainer, action):
    trainer.model.register_forward_pre_hook(lambda model, _: None if model.training else action())


def segfault_in_evaluation(rank, models):
    trainer = trainer_for(models, eval_strategy="epoch")
    if rank == 1:
        in_evaluation(trainer, lambda: time.sleep(0.5) or mark() or segfault())
    trainer.train()


def slow_trainer(rank, models, where):
    trainer = trainer_for(models, eval_strategy="epoch", save_strategy="epoch")
    if where == "evaluation":
        in_evaluation(trainer, lambda: time.sleep(SLOW_S / 4))  # four batches
    if where == "compile":  # the second batch of the first update
        calls = itertools.count()
        trainer.model.register_forward_pre_hook(lambda *_: time.sleep(SLOW_S * (next(calls) == 1)))
    if where == "metrics":
        trainer.compute_metrics = lambda outputs: time.sleep(SLOW_S) or accuracy(outputs)
    if where == "save":
        save = BertForSequenceClassification.save_pretrained
        BertForSequenceClassification.save_pretrained = lambda *a, **k: time.sleep(SLOW_S) or save(*a, **k)
    with raysplit.watchdog(timeout_s=TIMEOUT_S):
        trainer.train()


def slow_loop(rank, where):
    with raysplit.watchdog(timeout_s=TIMEOUT_S) as dog:
        time.sleep(SLOW_S if where == "start" and rank == 1 else 0)
        dist.barrier()
        dog.beat()
        if where in ("slow", "last to leave") and rank == 0:
            with dog.slow("uploading"):
                time.sleep(SLOW_S)
        for _ in range(SLOW_S if where == "beats" and rank == 0 else 0):
            time.sleep(1)
            dog.beat()
        dist.barrier()
        time.sleep(3 if where == "last to leave" and rank == 1 else 0)


def slow_download(rank):
    with raysplit.watchdog(timeout_s=TIMEOUT_S, startup_timeout_s=TIMEOUT_S), tempfile.TemporaryFile() as file:
        for _ in range(SLOW_S if rank == 0 else 0):
            file.write(bytes(2 << 20))
            time.sleep(1)
        dist.barrier()


def leaves_nothing(rank):
    def traces():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        caught = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("SigCgt")]
        return threading.enumerate(), handlers, caught, faulthandler.is_enabled(), psutil.Process().children()

    before = traces()
    with raysplit.watchdog():
        assert traces() != before
        dist.barrier()
    dist.barrier()
    assert traces() == before
    assert not list(Path(tempfile.gettempdir()).glob("raysplit-*"))


def other_settings(rank, models):
    trainer_for(models, gradient_accumulation_steps=1 + (rank == 2))


def outlive_rank_0(rank):
    """Returns at once on the other ranks, and on rank 1 when rank 0 has ended."""
    pids = [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    while rank == 1 and psutil.pid_exists(pids[0]):
        time.sleep(0.2)


def late_for_the_preflight(rank):
    outlive_rank_0(rank)
    preflight({}, torch.device("cpu"), TIMEOUT_S if rank == 0 else 600)


def late_for_a_stream(rank):
    outlive_rank_0(rank)
    list(raysplit.iter_torch_batches([pa.table({"x": range(6)})], timeout=TIMEOUT_S if rank == 0 else 600))


def late_for_the_watchdog(rank):
    outlive_rank_0(rank)
    if rank == 1:
        with raysplit.watchdog():
            pass


def group_found_after_rank_0_ended(rank):
    """As if the group were made inside the watchdog, and rank 0 had finished before the watchdog's next look."""
    outlive_rank_0(rank)
    if rank == 1:
        group, dist.GroupMember.WORLD = dist.group.WORLD, None
        with raysplit.watchdog(timeout_s=TIMEOUT_S):
            dist.GroupMember.WORLD = group
            time.sleep(3)


def logs(rank):
    logging.getLogger("user").info("said once")
    logging.getLogger("user").warning("%d%% said by all", 100)
    dist.barrier()


def _set_up_logging():
    handler = logging.StreamHandler()
    handler.addFilter(raysplit.RankFilter())
    logging.basicConfig(level=logging.INFO, handlers=[handler], format="%(message)s", force=True)


logs.before_the_group = _set_up_logging


class Optional(torch.nn.Module):
    """A row may pass one more layer."""

    def __init__(self):
        super().__init__()
        self.always, self.sometimes = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)

    def forward(self, x):
        mark()
        return {"loss": (self.always(x) + (self.sometimes(x) if x[0, 0] else 0)).mean()}


def different_modules(rank):
    settings = {"max_steps": 2, "per_device_train_batch_size": 1, "dataloader_drop_last": True}
    zero = tiny.zero(3, reduce_bucket_size=1000, stage3_prefetch_bucket_size=0)
    args = raysplit.prepare_arguments(tiny.arguments(TrainingArguments, tempfile.mkdtemp(), deepspeed=zero, **settings))
    data = raysplit.as_dataset([pa.table({"x": [[float(rank == 1)] * 4] * 3})])
    trainer = raysplit.prepare_trainer(Trainer(Optional(), args, train_dataset=data))
    with raysplit.watchdog(timeout_s=TIMEOUT_S, startup_timeout_s=2 * TIMEOUT_S):
        trainer.train()


def waits_for_the_device(rank):
    """As under NCCL, where a collective returns at once and the rank blocks in native code on its result."""
    loss = SimpleNamespace(item=functools.partial(ctypes.CDLL(None).sleep, 1000))
    with raysplit.watchdog(timeout_s=TIMEOUT_S) as dog:
        dog.beat()
        mark()
        loss.item()
