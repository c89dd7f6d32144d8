"""Whole jobs on real Ray, with many cases to a job."""

import contextlib
import logging
import pickle
import threading
import time
import traceback
import uuid
from dataclasses import dataclass

import pyarrow as pa
import torch.distributed as dist

import raysplit


@dataclass
class Failure:
    kind: str
    message: str
    trace: str


class Results:
    ending = ""

    def __init__(self, folder, workers):
        self.folder, self._workers = folder, workers

    def raw(self, case):
        return [pickle.loads((self.folder / f"{case}.{rank}").read_bytes()) for rank in range(self._workers)]

    def __getitem__(self, case):
        """What the case returned on each rank."""
        for value in self.raw(case):
            assert not isinstance(value, Failure), value.trace
        return self.raw(case)

    def error(self, case):
        """The message that every rank stopped with."""
        failures = self.raw(case)
        assert all(isinstance(each, Failure) for each in failures), failures
        assert {each.kind for each in failures} <= {"BadRowError", "InputError", "JobError", "RaysplitError"}, failures[
            0
        ].trace
        assert len({each.message for each in failures}) == 1, failures
        return failures[0].message


def record(name, case, folder):
    """Leaves what `case` returns or raises on this rank for `Results` to read."""
    try:
        value = case()
    except Exception as error:
        value = Failure(type(error).__name__, str(error), traceback.format_exc())
    (folder / f"{name}.{dist.get_rank()}").write_bytes(pickle.dumps(value))


def fit(function, folder, workers, datasets=None, dataset_config=None, seconds=800, resources=None, **run_config):
    """Runs a Ray Train job under a deadline."""
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    scaling = ScalingConfig(num_workers=workers, resources_per_worker=resources, elastic_resize_monitor_interval_s=1)
    trainer = TorchTrainer(
        function,
        datasets=datasets,
        dataset_config=dataset_config or raysplit.DataConfig(),
        scaling_config=scaling,
        run_config=RunConfig(**{"name": uuid.uuid4().hex, "storage_path": str(folder / "ray"), **run_config}),
    )
    with deadline(seconds):
        return trainer.fit()


@contextlib.contextmanager
def deadline(seconds):
    """Ray Train takes an interrupt as the order to stop its workers."""
    import _thread

    timer = threading.Timer(seconds, _thread.interrupt_main)
    timer.start()
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        if timer.is_alive():
            raise
        raise TimeoutError(f"The job ran for more than {seconds} s.") from None
    finally:
        timer.cancel()


def run_cases(cases, folder, workers, fatal=None, **job):
    """Calls each of `cases` on every rank, in one job. Then `fatal` must fail the job, and its error is kept."""
    from ray.train import TrainingFailedError

    def main():
        for name, case in cases.items():
            began = time.monotonic()
            record(name, case, folder)
            print(f"case {name} ended after {time.monotonic() - began:.1f} s", flush=True)
        if fatal:
            fatal()

    results = Results(folder, workers)
    try:
        fit(main, folder, workers, **job)
    except TrainingFailedError as error:
        if not fatal:
            raise
        results.ending, results.ended_at = str(error), time.time()
    return results


def my_part(rows, sizes=(4, 1, 2)):
    """An uneven shard that needs no Ray Data: runs of `sizes` rows go to each rank in turn."""
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    tables, start, turn = [], 0, 0
    while start < len(rows):
        size = sizes[turn % len(sizes)]
        if turn % world == rank:
            tables.append(pa.Table.from_pylist(rows[start : start + size]))
        start, turn = start + size, turn + 1
    return tables


@contextlib.contextmanager
def logged():
    """The messages that raysplit logs inside."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("raysplit").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("raysplit").removeHandler(handler)
