"""Hosts as Linux namespaces on one bridge, inside a namespace of their own that has no route out.

Each has its own /tmp, its own /mnt for output, and a host name that resolves to loopback, as on Debian and Ubuntu.
"""

import contextlib
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.helpers.places import ROOT, WORKER_ENVIRONMENT
from tests.helpers.site import warm

HEAD = "10.77.0.1"
ENVIRONMENT = {
    **WORKER_ENVIRONMENT,
    "TEST_HOST": "1",
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin",
    "HF_HUB_OFFLINE": "1",
    # As in `local_cluster()`, with the file in HOME. Each node is told its address, so it needs no route to find it.
    "HOME": "/tmp/home",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_DATA_PARQUET_FOOTER_NUM_ACTORS": "1",
    "AWS_ENDPOINT_URL": f"http://{HEAD}:9000",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_EC2_METADATA_DISABLED": "true",
}
# The tests' own files may lie in /tmp, so the checkout and the folder that they pass are mounted again in the new one.
_BOOT = """
set -e
hostname {name}
mount --bind {folder}/hosts /etc/hosts && mount --bind /dev/null /etc/resolv.conf && mount --bind {folder}/mnt /mnt
for kept in {kept}; do mkdir -p {folder}$kept && mount --rbind $kept {folder}$kept; done
mount --rbind {folder}/tmp /tmp
ip link set lo up && echo up && while :; do sleep 1 & wait; done
"""


def require_namespaces():
    if not (shutil.which("unshare") and shutil.which("ip", path=ENVIRONMENT["PATH"])):
        pytest.skip("the test hosts need unshare and ip (iproute2)")
    if os.geteuid() or subprocess.run(["unshare", "--net", "--pid", "--fork", "true"], capture_output=True).returncode:
        pytest.skip("the test hosts need root, to make namespaces")


def wait_for(condition, seconds, what):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what() if callable(what) else what}"
        time.sleep(0.2)
    return value


class Host:
    def __init__(self, switch, number, folder, shared):
        self.name, self.address, self.folder = f"host{number}", f"10.77.0.{number}", folder / f"host{number}"
        (self.folder / "tmp" / "home").mkdir(parents=True)
        (self.folder / "tmp" / "home" / "ray_bootstrap_config.yaml").write_text("{}")
        (self.folder / "mnt").mkdir()
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {self.name}\n")
        kept = [str(path) for path in (ROOT, Path(sys.prefix), *shared) if path.is_relative_to("/tmp")]
        script = _BOOT.format(name=self.name, folder=self.folder, kept=" ".join(kept))
        spaces = ["--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._init = subprocess.Popen(["unshare", *spaces, "sh", "-c", script], env=ENVIRONMENT, stdout=subprocess.PIPE)
        assert self._init.stdout.readline() == b"up\n"
        self._pid, self._started = psutil.Process(self._init.pid).children()[0].pid, []
        link = (
            f"ip link add to{number} type veth peer name eth0 netns {self._pid} && ip link set to{number} master br0 up"
        )
        subprocess.run(["nsenter", "-t", str(switch), "--net", "sh", "-c", link], env=ENVIRONMENT, check=True)
        self.run("sh", "-c", f"ip address add {self.address}/24 dev eth0 && ip link set eth0 up")
        assert "default" not in self.run("ip", "route")

    def _entering(self, words, environment, cwd):
        inside = f"cd {cwd} && exec {shlex.join(map(str, words))}"
        command = ["nsenter", "-t", str(self._pid), "--net", "--mount", "--uts", "--pid", "sh", "-c", inside]
        inherited = {name: os.environ[name] for name in [warm.VARIABLE] if name in os.environ}
        return {"args": command, "env": ENVIRONMENT | inherited | environment, "stderr": subprocess.STDOUT}

    def run(self, *words, seconds=120, cwd="/tmp", status=0, **environment):
        ended = subprocess.run(**self._entering(words, environment, cwd), stdout=subprocess.PIPE, timeout=seconds)
        assert status in (None, ended.returncode), ended.stdout.decode()[-4000:]
        return ended.stdout.decode()

    def start(self, *words, cwd="/tmp", **environment):
        """Returns the process, whose output is in its `log`."""
        log = self.folder / f"{len(self._started)}.log"
        with log.open("w") as file:
            self._started.append(process := subprocess.Popen(**self._entering(words, environment, cwd), stdout=file))
        process.log = log
        return process

    def processes(self):
        mine = os.readlink(f"/proc/{self._pid}/ns/pid")
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/ns/pid") == mine:
                    yield process

    def kill(self):
        """The end of a namespace's first process is the end of all in it."""
        self._init.kill()
        self._init.communicate()
        for process in self._started:
            process.wait(30)


@contextlib.contextmanager
def network(folder, shared=()):
    """Gives a function that adds a host. All can see the folders in `shared`."""
    require_namespaces()
    script = "ip link add br0 type bridge && ip link set br0 up && echo up && exec cat"
    pipes, hosts = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, []

    def add_host():
        hosts.append(Host(switch.pid, len(hosts) + 1, folder, shared))
        return hosts[-1]

    with subprocess.Popen(["unshare", "--net", "sh", "-c", script], env=ENVIRONMENT, **pipes) as switch:
        assert switch.stdout.readline() == b"up\n"
        try:
            yield add_host
        finally:
            for host in hosts:
                if host._init.poll() is None:
                    host.kill()
