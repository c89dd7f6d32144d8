"""What the preflight check makes of the ranks' answers. test_watchdog.py runs it on real processes."""

import re

import pytest
import torch.distributed as dist

from raysplit import RaysplitError
from raysplit.health.preflight import find_problem
from raysplit.health.rendezvous import meet

AGREED = {"world size (torch)": "2", "world size (Ray)": "2", "torch": "2.13.0", "max_length": "64"}


def test_ranks_that_agree_pass_on_cpus_and_on_a_gpu_each():
    assert find_problem([AGREED] * 2, [None, None]) is None
    assert find_problem([AGREED] * 2, ["GPU-a on node", "GPU-b on node"]) is None


def test_two_ranks_on_one_gpu():
    problem = find_problem([AGREED] * 2, ["GPU-a on node"] * 2)
    assert re.search(r"ranks 0-1 +GPU-a on node", problem) and "Give each worker one GPU" in problem


def test_a_library_that_sees_another_world_size_on_every_rank():
    problem = find_problem([{**AGREED, "world size (DeepSpeed)": "1"}] * 2, [None, None])
    assert re.search(r"world size \(DeepSpeed\)\n +ranks 0-1 +2 +2 +1\n", problem) and "prepare_arguments" in problem


def test_versions_that_differ():
    problem = find_problem([AGREED, {**AGREED, "torch": "2.14.0"}], [None, None])
    assert re.search(r"rank 0 +2.13.0\n +rank 1 +2.14.0", problem) and "max_length" not in problem


def test_a_rank_that_comes_after_the_others_gave_up_gets_their_error_and_does_not_go_on_alone():
    store = dist.HashStore()
    for rank, timeout in ((0, 0.01), (1, 600)):
        with pytest.raises(RaysplitError, match=r"Waited 0\.01 s at the start for rank 1, which never came"):
            meet(store, rank, 2, "the start", timeout)
