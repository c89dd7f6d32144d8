"""Ranks as real processes over gloo, with no Ray. They fork from one that has done the slow imports."""

import multiprocessing
import os
import socket
import tempfile
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.faults"])


@dataclass
class Ended:
    codes: list  # by rank; None if it had to be killed
    logs: list
    at: float


def _rank_main(function, arguments, rank, world, port, folder):
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1), os.dup2(log, 2)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    tempfile.tempdir = str(folder)
    torch.set_num_threads(1)
    getattr(function, "before_the_group", lambda: None)()
    dist.init_process_group("gloo")
    function(rank, *arguments)


def launch(jobs, folder, world=3, deadline=120):
    """Runs all of `jobs`, each a function of the rank with its arguments, at the same time."""
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in jobs]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    running, ended = {}, {}
    for (name, (function, *arguments)), port in zip(jobs.items(), ports, strict=True):
        (folder / name).mkdir()
        running[name] = [
            _context.Process(target=_rank_main, args=(function, arguments, rank, world, port, folder / name))
            for rank in range(world)
        ]
        for process in running[name]:
            process.start()
    limit = time.monotonic() + deadline
    while len(ended) < len(jobs):
        time.sleep(0.1)
        for name, processes in running.items():
            codes = [process.exitcode for process in processes]
            if name not in ended and (None not in codes or time.monotonic() > limit):
                for process in processes:
                    process.kill()
                logs = [(folder / name / f"{rank}.log").read_text(errors="replace") for rank in range(world)]
                ended[name] = Ended(codes, logs, time.time())
    return ended
