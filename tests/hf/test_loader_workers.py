"""The processes of `dataloader_num_workers`, and the ways in which they end."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

import raysplit
from raysplit.hf.data.workers import LoaderWorkers


def workers_of(function, count=2, context="fork", timeout=60):
    return closing(LoaderWorkers(function, count, context, timeout, [0]))


def slow_if_even(number):
    time.sleep(0.01 * (number % 2 == 0))
    return -number


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_each_thread_gets_its_own_results_in_order(context):
    asked = [range(start, start + size) for start, size in ((0, 9), (100, 0), (200, 1), (300, 20))]
    with workers_of(slow_if_even, context=context) as workers, ThreadPoolExecutor(4) as threads:
        assert list(threads.map(workers.map, asked)) == [[-number for number in each] for each in asked]


def test_closed_workers_leave_no_thread_or_process_for_the_exit_to_meet():
    threads, processes = set(threading.enumerate()), set(multiprocessing.active_children())
    with workers_of(abs) as workers:
        assert workers.map([-1, -2]) == [1, 2]
        assert set(threading.enumerate()) <= threads
    assert set(multiprocessing.active_children()) <= processes


def test_a_timeout_may_be_years():
    with workers_of(abs, timeout=1e9) as workers:
        assert workers.map([-1]) == [1]


def die_while_sending(_):
    write = os.write

    def write_half(self, data):
        write(self.fileno(), data[: len(data) // 2])
        os.kill(os.getpid(), signal.SIGKILL)

    multiprocessing.connection.Connection._send = write_half
    return bytes(1000)


def test_a_worker_that_is_killed_as_it_sends_is_missed_at_once():
    with workers_of(die_while_sending, timeout=10) as workers, workers_of(abs) as later:
        with pytest.raises(raysplit.RaysplitError, match="has died"):
            workers.map([0])
        assert later.map([-1]) == [1]


def test_an_interrupted_map_leaves_no_result_for_the_next():
    def interrupt(number):
        if number == 0:
            time.sleep(0.2)
            os.kill(os.getppid(), signal.SIGINT)
            time.sleep(0.2)
        return number

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with workers_of(interrupt, count=1) as workers:
            with pytest.raises(KeyboardInterrupt):
                workers.map([0])
            with pytest.raises(raysplit.RaysplitError):
                workers.map([1])
    finally:
        signal.signal(signal.SIGINT, earlier)


@pytest.mark.slow
def test_a_process_exits_quietly_with_workers_that_are_sending_hung_or_never_closed():
    code = """
import contextlib, threading, time
from raysplit.hf.data.workers import LoaderWorkers
def use(workers):
    with contextlib.suppress(Exception):
        workers.map([0] * 500)
sending = LoaderWorkers(lambda _: bytes(5_000_000), 2, "fork", 999, [0])
hung = LoaderWorkers(lambda _: time.sleep(999), 2, "fork", 999, [0])
for each in (sending, hung):
    threading.Thread(target=use, args=(each,), daemon=True).start()
time.sleep(0.2)
sending.close()
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=90)
    assert ended.returncode == 0 and "Traceback" not in ended.stderr


def test_a_hung_loader_worker_ends_with_its_parent():
    code = """
import os, re
from raysplit.hf.data.workers import LoaderWorkers
LoaderWorkers(lambda _: (print(os.getpid(), flush=True), re.match("(a+)+b", "a" * 99)), 2, "fork", 99, [0]).map([0])
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        workers = psutil.Process(parent.pid).children()
        parent.kill()
    alive = [each for each in psutil.wait_procs(workers, 10)[1] if each.status() != psutil.STATUS_ZOMBIE]
    for each in alive:
        each.kill()
    assert len(workers) == 2 and not alive
