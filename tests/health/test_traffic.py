"""What counts as progress in a slow phase. In a process of its own, where no other test's thread moves bytes."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest

from raysplit.health.traffic import BytesMoved

pytestmark = pytest.mark.slow


def read_megabytes():
    with open("/dev/zero", "rb") as zeros:
        zeros.read(2 << 20)


def in_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def watch():
    """Until it has read 3 MB, as it would in a few seconds on a machine with thousands of processes."""

    def read_so_far():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    moved, until, answers = BytesMoved(), read_so_far() + (3 << 20), []
    while read_so_far() < until:
        answers.append(moved.grew())
    return any(answers)


def grows_by(work):
    moved = BytesMoved()
    work()
    return moved.grew()


def answers():
    in_child = [sys.executable, "-c", "open('/dev/zero', 'rb').read(2 << 20)"]
    return {
        "watching": watch(),
        "another watcher": grows_by(lambda: in_thread(watch)),
        "the watcher's own reading": grows_by(read_megabytes),
        "a thread": grows_by(lambda: in_thread(read_megabytes)),
        "a child": grows_by(lambda: subprocess.run(in_child, check=True)),
    }


def test_work_is_progress_and_watching_is_not(ranks):
    (found,) = ranks(answers, world=1)
    assert [name for name, grew in found.items() if grew] == ["a thread", "a child"]
