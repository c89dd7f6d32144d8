"""Starts Ray's workers and the `raysplit` command with torch, transformers, TRL and DeepSpeed already imported.

Those imports take ten seconds, and the tests start a hundred such processes. So a new Python hands its arguments,
environment, output and namespaces to a server that has done them, and a fork of the server does the work in its place.
The one that was started stays, to pass on signals and the exit status. Ray itself is imported anew in each.
"""

import contextlib
import ctypes
import json
import os
import runpy
import select
import signal
import socket
import sys

VARIABLE = "WARM_PYTHON"  # the path of the server's socket
_SPACES = ("net", "uts", "pid", "mnt")
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


def hand_over():
    """Called as Python starts. Returns only if this process is to run by itself."""
    words = sys.orig_argv[1:]
    is_wanted = words[:2] == ["-m", "raysplit"] or os.path.basename(words[0]) in ("default_worker.py", "raysplit")
    if not (is_wanted and VARIABLE in os.environ):
        return
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(os.environ[VARIABLE])
    spaces = [os.open(f"/proc/self/ns/{name}", os.O_RDONLY) for name in _SPACES]
    request = {"words": words, "environment": dict(os.environ), "folder": os.getcwd(), "path": sys.path}
    socket.send_fds(server, [json.dumps(request).encode()], [0, 1, 2, *spaces])
    for number in _SIGNALS:
        signal.signal(number, lambda number, _: server.send(bytes([number])))
    os._exit(int(server.recv(16) or 1) % 256)


def _next_request(listener):
    """Serves until standard input closes. Returns only in a fork, with its connection."""
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if not os.fork():
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def _stand_between(connection, child):
    ended = ctypes.CDLL(None).syscall(434, child, 0)  # pidfd_open, which conda's Python lacks
    while ended not in select.select([connection, ended], [], [])[0]:
        number = connection.recv(1)
        os.kill(child, number[0] if number else signal.SIGKILL)
        if not number:
            break
    with contextlib.suppress(OSError):
        connection.send(str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])).encode())
    os._exit(0)


def _take_the_place_of(connection):
    """Returns the arguments to run, in a process that has the caller's surroundings."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, given, *_ = socket.recv_fds(connection, 1 << 20, 16)
    request, own = json.loads(message), [os.stat(f"/proc/self/ns/{name}").st_ino for name in _SPACES]
    for number, descriptor in enumerate(given[:3]):
        os.dup2(descriptor, number)
    for descriptor, inode in zip(given[3:], own, strict=True):
        assert os.fstat(descriptor).st_ino == inode or ctypes.CDLL(None).setns(descriptor, 0) == 0
    for descriptor in given:
        os.close(descriptor)
    if child := os.fork():  # a namespace of process ids is entered only by children
        _stand_between(connection, child)
    connection.close()
    os.setsid()
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.path[:] = request["path"]
    sys.modules["tempfile"].tempdir = None
    sys.modules["numpy"].random.seed()
    return request["words"]


def _serve(descriptor):
    import sitecustomize

    import tests.helpers.preload  # noqa: F401

    assert not {"ray", "raysplit"} & set(sys.modules)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    words = _take_the_place_of(_next_request(socket.socket(fileno=descriptor)))
    sitecustomize.fit_to_host()
    if words[0] == "-m":
        sys.argv[:] = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:] = words
        runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
