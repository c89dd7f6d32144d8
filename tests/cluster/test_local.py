"""`local_cluster()` keeps Ray on this machine. These read the daemons' settings, and provoke no look-up."""

import contextlib
import ipaddress
import os
import subprocess
from pathlib import Path

import psutil
import pytest

import raysplit
from raysplit.cluster.local import private_environment


def test_the_settings_override_the_callers_and_are_put_back(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", raising=False)
    before = dict(os.environ)
    with private_environment():
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert {name: os.environ[name] for name in before} == before
    assert "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" not in os.environ


def check_daemons(nodes):
    daemons = {}
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # it has ended, or is a zombie
            daemons[" ".join(child.cmdline())] = child
    native = {line: child for line, child in daemons.items() if "gcs_server" in line or "raylet/raylet" in line}
    python = {line: child for line, child in daemons.items() if "dashboard.py" in line or "monitor.py" in line}
    assert len(native) == 1 + nodes and python
    for line, child in (native | python).items():
        environment = child.environ()
        assert environment["RAY_USAGE_STATS_ENABLED"] == "0", line
        assert environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0", line
        assert Path(environment["HOME"]).name.startswith("raysplit-home-"), line
        assert Path(environment["HOME"], "ray_bootstrap_config.yaml").exists(), line
    peers = [each.raddr.ip for child in native.values() for each in child.net_connections("inet") if each.raddr]
    assert peers
    assert all(ipaddress.ip_address(peer.removeprefix("::ffff:")).is_loopback for peer in peers)


@pytest.mark.ray
def test_every_daemon_gets_the_settings_that_keep_it_on_this_machine(cluster):
    check_daemons(nodes=1)


@pytest.mark.ray
def test_nodes_have_the_loopback_address_and_workers_the_real_home(cluster):
    import ray

    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    assert ray.get(ray.remote(lambda: os.environ["HOME"]).remote(), timeout=60) == str(Path.home())


@pytest.mark.ray
def test_a_second_cluster_and_an_address_are_refused(cluster):
    with pytest.raises(raysplit.RaysplitError, match="already running"), raysplit.local_cluster():
        pass
    with pytest.raises(raysplit.RaysplitError, match="takes no address"), raysplit.local_cluster(address="auto"):
        pass


@pytest.mark.ray
def test_a_worker_finds_its_own_cluster_while_the_machine_seems_to_have_another(cluster):
    import ray
    from ray._private import services

    def found():
        return len(services._find_address_from_flag("--gcs-address")), services.canonicalize_bootstrap_address_or_die(
            None
        )

    words = ["raylet", "-c", "read line", "--gcs-address=127.0.0.1:1"]  # a shell that only looks like one of Ray's
    with subprocess.Popen(words, executable="/bin/sh", stdin=subprocess.PIPE):
        clusters, address = ray.get(ray.remote(found).remote(), timeout=60)
    assert clusters > 1 and address == ray.get_runtime_context().gcs_address
