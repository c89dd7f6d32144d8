"""Ranks as real processes over gloo, with no Ray. They fork from one that has done the slow imports."""

import functools
import multiprocessing
import os
import socket
import tempfile
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist

from tests.helpers.jobs import Failure, Results, record
from tests.helpers.places import WORKER_ENVIRONMENT

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["tests.helpers.faults", "tests.helpers.commands", "raysplit.hf.train.trainer", __name__, "tests.helpers.preload"]
)


@dataclass
class Ended:
    codes: list  # by rank; None if it had to be killed
    logs: list
    at: float


def _rank_main(function, arguments, rank, world, listener, folder):
    port = listener.getsockname()[1]
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1), os.dup2(log, 2)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    os.environ.update(WORKER_ENVIRONMENT, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    tempfile.tempdir = str(folder)
    torch.set_num_threads(1)
    getattr(function, "before_the_group", lambda: None)()
    if rank:
        listener.close()
    store = dist.TCPStore("127.0.0.1", port, world, rank == 0, master_listen_fd=None if rank else listener.detach())
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
    function(rank, *arguments)


def _start(function, arguments, world, folder):
    folder.mkdir()
    # Rank 0 gets the socket itself. A port that was only found free may be taken by another job's gloo.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        processes = [
            _context.Process(target=_rank_main, args=(function, arguments, rank, world, listener, folder))
            for rank in range(world)
        ]
        for process in processes:
            process.start()
    return processes


def launch(jobs, folder, world=3, deadline=120):
    """Runs all of `jobs`, each a function of the rank with its arguments, at the same time."""
    running = {name: _start(job[0], job[1:], world, folder / name) for name, job in jobs.items()}
    ended = {}
    limit = time.monotonic() + deadline
    while len(ended) < len(jobs):
        time.sleep(0.02)
        for name, processes in running.items():
            codes = [process.exitcode for process in processes]
            if name not in ended and (None not in codes or time.monotonic() > limit):
                for process in processes:
                    process.kill()
                logs = [(folder / name / f"{rank}.log").read_text(errors="replace") for rank in range(world)]
                ended[name] = Ended(codes, logs, time.time())
    return ended


def _case_main(rank, folder, function, *arguments):
    record("case", lambda: function(*arguments), folder)
    dist.barrier()  # the store lives in rank 0


class Ranks:
    """Runs a function on new ranks."""

    def __init__(self, folder):
        self._folder, self._runs = folder, 0

    def _run(self, function, arguments, world):
        self._runs += 1
        name = f"ranks-{self._runs}"
        ended = launch({name: (_case_main, self._folder / name, function, *arguments)}, self._folder, world)[name]
        assert ended.codes == [0] * world, "\n".join(ended.logs)
        return Results(self._folder / name, world)

    def __call__(self, function, *arguments, world=3):
        """What it returned on each rank."""
        return self._run(function, arguments, world)["case"]

    def error(self, function, *arguments, world=3):
        """The message that every rank stopped with."""
        return self._run(function, arguments, world).error("case")

    def raw(self, function, *arguments, world=3):
        return self._run(function, arguments, world).raw("case")


def _serve(rank, pipes):
    while True:
        folder, function, arguments = pipes[rank].recv()
        record("case", functools.partial(function, *arguments), folder)
        pipes[rank].send(None)


class KeptRanks(Ranks):
    """The same, on ranks that live from one call to the next, as the workers of a job with many cases do."""

    def __init__(self, folder):
        super().__init__(folder)
        self._groups = {}

    def _run(self, function, arguments, world):
        self._runs += 1
        (folder := self._folder / f"case-{self._runs}").mkdir()
        if world not in self._groups:
            ours, theirs = zip(*(_context.Pipe() for _ in range(world)), strict=True)
            logs = self._folder / f"ranks-{self._runs}"
            self._groups[world] = ours, _start(_serve, [theirs], world, logs), logs
        pipes, _, logs = self._groups[world]
        for pipe in pipes:
            pipe.send((folder, function, arguments))
        try:
            assert all(pipe.poll(120) and pipe.recv() is None for pipe in pipes), f"The ranks hang. See {logs}."
            if any(isinstance(each, Failure) for each in Results(folder, world).raw("case")):
                self.close()
        except BaseException:
            self.close()
            raise
        return Results(folder, world)

    def close(self):
        while self._groups:
            for process in self._groups.popitem()[1][1]:
                process.kill()
