"""Taking turns with a peer, on Ray Train workers or in this process. The GPU's benchmark runs without Ray."""

import statistics
import tempfile
import time
from dataclasses import dataclass

import torch.distributed as dist

import raysplit
from raysplit.cli import launch


@dataclass(frozen=True)
class Figure:
    measure: str
    result: str
    target: str = ""
    met: bool = True

    def __str__(self):
        return f"| {self.measure} | {self.result} | {self.target}{'' if self.met else ' (MISSED)'} |"


def take_turns(contenders, turns):
    """What each contender returned in each turn. The order turns round every time, so that drift favours none."""
    results = {name: [] for name in contenders}
    for turn in range(turns):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            results[name].append(contenders[name]())
    return results


def ratio(results, one, other):
    """The median over turns."""
    return statistics.median(a / b for a, b in zip(results[one], results[other], strict=True))


def spread(results, one, other):
    ratios = [a / b for a, b in zip(results[one], results[other], strict=True)]
    return f"range {min(ratios):.2f} to {max(ratios):.2f}"


def seconds(action, clock=time.perf_counter):
    """On workers, from when all start until all have finished."""
    meet = dist.barrier if dist.is_initialized() else lambda: None
    meet()
    began = clock()
    action()
    meet()
    return clock() - began


def on_workers(function, workers, datasets=None, ordered=False, config=None):
    """What `function` returns on each rank of a Ray Train job."""
    import ray.data

    progress = launch.start_progress_actor()
    config = config or raysplit.DataConfig(execution_options=ray.data.ExecutionOptions(preserve_order=ordered))
    with tempfile.TemporaryDirectory() as folder:
        launch.fit(
            lambda: ray.get(progress.tell.remote({dist.get_rank(): function()})),
            launch.choose_workers(workers, use_gpu=False),
            {"storage_path": folder},
            datasets=datasets,
            dataset_config=config,
        )
    return [value for _, value in sorted(ray.get(progress.tell.remote({})).items())]


def stream(name, **arguments):
    import ray.train

    return raysplit.iter_torch_batches(ray.train.get_dataset_shard(name), timeout=300, **arguments)
