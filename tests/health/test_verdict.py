"""Who is blamed, given where every rank is."""

import pytest

from raysplit.health.status import RankStatus
from raysplit.health.verdict import judge

WAITS = {"doing": "collective", "collectives": 5, "in_loop": True, "line": "train.py:9"}
RUNS = {"doing": "code", "collectives": 4, "in_loop": True, "line": "train.py:5"}
READS = {**RUNS, "doing": "data"}
CRASH = "Fatal Python error: Segmentation fault"


@pytest.mark.parametrize(
    ("ranks", "culprits", "words"),
    [
        ([WAITS, RUNS, WAITS], [1], "rank 1 is stuck in its own code"),
        ([RUNS, RUNS, WAITS], [0, 1], "rank 0 is stuck in its own code, like rank 1"),
        ([RUNS], [0], "rank 0 is stuck in its own code"),
        ([RUNS, {"doing": "dead"}, {"doing": "silent"}], [1], "left no stack"),
        ([WAITS, {"doing": "dead", "stack": CRASH}], [1], "rank 1 died of SIGSEGV"),
        ([WAITS, {"doing": "absent"}, {"doing": "silent"}], [2], "heartbeat stopped"),
        ([WAITS, {"doing": "absent"}, RUNS], [1], "rank 1 never arrived"),
        ([WAITS, WAITS, {"doing": "left"}], [2], "rank 2 left the loop early"),
        ([WAITS, {**RUNS, "in_loop": False}], [1], "rank 1 left the loop early"),
        ([WAITS, READS], [1], "rank 1 is waiting for Ray Data"),
        ([READS, READS], [], "all ranks are waiting for Ray Data"),
        ([WAITS, {**WAITS, "collectives": 4}], [1], "that it passed by"),
        ([WAITS, WAITS, {**WAITS, "line": "train.py:12"}], [2], "waits in another one"),
        ([WAITS, WAITS], [], "suspect the network"),
        ([RUNS, RUNS], [], "a disk or a service"),
    ],
)
def test_the_verdict(ranks, culprits, words):
    verdict = judge([RankStatus(rank, **each) for rank, each in enumerate(ranks)])
    assert verdict.culprits == culprits
    assert words in f"{verdict.headline} {verdict.cause}"


@pytest.mark.parametrize(("free_cpus", "words"), [(0, "hold every CPU"), (3, "stuck or slow"), (None, "stuck or slow")])
def test_starved_ranks_are_told_whether_ray_data_has_a_cpu(free_cpus, words):
    assert words in judge([RankStatus(0, **READS)], free_cpus).cause
