"""The private group on two hosts whose names resolve to loopback, with no Ray."""

import pytest

from raysplit.ranks.connect import Route, own_address
from tests.helpers.hosts import HEAD, network

SCRIPT = """
import os, time, pyarrow, raysplit, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
if "BLOCK" in os.environ:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
stream, began = raysplit.iter_torch_batches([pyarrow.table({"x": range(6 * (1 - rank))})], timeout=20), time.time()
try:
    print("got", [batch["x"].tolist() for batch in stream])
except raysplit.RaysplitError as error:
    print("in time" if time.time() - began < 20 else "late", error)
"""


def test_a_rank_on_the_stores_host_takes_the_address_that_the_others_know_it_by():
    routes = [Route("127.0.0.1", "127.0.1.1"), Route("10.0.0.2", "10.0.0.1"), None]
    assert [own_address(routes, rank) for rank in range(3)] == ["10.0.0.1", "10.0.0.2", None]
    assert own_address(routes[:1] * 2, 1) == "127.0.0.1"


@pytest.mark.cluster
def test_ranks_on_two_hosts_connect_or_all_say_why_not(tmp_path):
    with network(tmp_path) as add_host:
        hosts = add_host(), add_host()

        def outputs(port, **extra):
            names = hosts[0].name, HEAD  # on its own host, the master's name leads to loopback
            job = {"WORLD_SIZE": "2", "MASTER_PORT": str(port), **extra}
            ranks = [hosts[n].start("python", "-c", SCRIPT, RANK=str(n), MASTER_ADDR=names[n], **job) for n in (0, 1)]
            return [rank.wait(90) is None or rank.log.read_text() for rank in ranks]

        said = outputs(29500)
        assert "got [[3, 4, 5]]" in said[0] and "got [[0, 1, 2]]" in said[1], said
        for each in outputs(29501, BLOCK="1"):
            assert "in time Every rank arrived, but they could not connect" in each, each
            assert "ranks 0-1 on interface lo" in each and "GLOO_SOCKET_IFNAME" in each
