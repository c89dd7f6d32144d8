"""Which workers a command asks for, and how it takes a signal."""

import os
import signal
import threading

import pytest

from raysplit import RaysplitError
from raysplit.cli.config.job import Job
from raysplit.cli.launch import Workers, workers_for
from raysplit.cli.train import signals


@pytest.mark.parametrize(
    ("resources", "asked", "use_gpu", "expected"),
    [
        ({"CPU": 8, "GPU": 4}, None, None, Workers(4, True, 8)),
        ({"CPU": 8, "GPU": 4}, None, False, Workers(2, False, 6)),
        ({"CPU": 2}, 4, True, Workers(4, True, 2, missing=4)),
        ({"CPU": 2, "GPU": 1}, 4, None, Workers(4, True, 2, missing=3)),
        ({"CPU": 2}, 4, None, Workers(4, False, -2, missing=2)),
    ],
)
def test_a_cluster_that_may_grow_is_asked_for_what_was_named(resources, asked, use_gpu, expected):
    assert (workers := workers_for(resources, asked, use_gpu, may_grow=True)) == expected
    workers.check()


def test_this_machine_is_not():
    with pytest.raises(RaysplitError, match="4 workers need a GPU each, and there are 0"):
        workers_for({"CPU": 8}, 4, True, may_grow=False)


def test_the_driver_builds_settings_that_only_gpus_can_use(tmp_path):
    job = Job(model="m", data=["d"], training={"output_dir": str(tmp_path), "ddp_backend": "nccl", "bf16": True})
    assert job.driver_config().device.type == "cpu"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("again", [False, True])
def test_a_first_signal_asks_the_workers_to_stop_and_a_second_does_not_wait(number, again):
    asked, release, before = threading.Event(), threading.Event(), signal.getsignal(number)

    def work():
        os.kill(os.getpid(), number)
        assert asked.wait(20)
        if again:
            os.kill(os.getpid(), number)
            release.wait(20)

    try:
        outcome = signals.run_until_signalled(work, lambda: asked.set() or True)
    except signals.Interrupted as interrupted:
        outcome = interrupted.status
    release.set()
    assert (outcome, signal.getsignal(number)) == (number + 128 * again, before)
