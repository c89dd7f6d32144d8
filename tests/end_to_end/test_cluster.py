"""Jobs submitted to a cluster of separate hosts, with data, storage and output on S3 and no shared disk.

The head runs Ray's job server and the S3 server, and no workers. Hosts are killed and drained, and others join.
"""

import json
import re
import shutil
from collections import Counter

import pytest
import transformers as hf

from tests.end_to_end.test_docs import blocks
from tests.helpers import tiny
from tests.helpers.hosts import HEAD, network, wait_for
from tests.helpers.places import ROOT

pytestmark = [pytest.mark.ray, pytest.mark.timeout(2400)]

TEXTS = tiny.texts(330, shortest=12)
JOBS = {"RAY_API_SERVER_ADDRESS": f"http://{HEAD}:8265"}
QUICK = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.3", "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "0.3"}
S3 = """
import json, sys, pyarrow as pa, pyarrow.fs, pyarrow.parquet as pq
s3 = pa.fs.S3FileSystem(endpoint_override=f"http://{sys.argv[1]}:9000", region="us-east-1", allow_bucket_creation=True)
"""
FILL = """
s3.create_dir("bucket")
texts = json.load(open("/mnt/texts.json"))
for name, rows in {"data": texts, "project/train": texts[:41], "project/eval": texts[:7]}.items():
    pq.write_table(pa.table({"text": rows}), f"bucket/{name}/rows.parquet", filesystem=s3)
"""
FETCH = """
import pathlib
for each in s3.get_file_info(pa.fs.FileSelector(f"bucket/{sys.argv[2]}")):
    if each.is_file:
        pathlib.Path("/mnt", sys.argv[2]).mkdir(parents=True, exist_ok=True)
        pa.fs.copy_files(each.path, f"/mnt/{sys.argv[2]}/{each.base_name}", source_filesystem=s3)
"""
# `ray start --address` does not run under the setting that keeps Ray from looking for a route out, and that stays on.
JOIN = """
import sys
from ray._private.node import Node
from ray._private.parameter import RayParams
given = RayParams(gcs_address=sys.argv[1], node_ip_address=sys.argv[2], num_cpus=2, object_store_memory=200 << 20)
Node(given, head=False, shutdown_at_exit=False, spawn_reaper=False)
"""
DRAIN = """
import sys, time, ray._raylet
from ray.core.generated.autoscaler_pb2 import DrainNodeReason as Reason
gcs = ray._raylet.GcsClient(address=sys.argv[1])
(node,) = [key for key, each in gcs.get_all_node_info().items() if each.node_manager_address == sys.argv[2]]
assert gcs.drain_node(node.hex(), Reason.DRAIN_NODE_REASON_PREEMPTION, "a test", int(time.time() + 25) * 1000)[0]
"""


class Cluster:
    def __init__(self, add_host, models):
        self._add_host, self.head, self.hosts = add_host, add_host(), []
        self.head.start("moto_server", "--host", HEAD, "--port", 9000)
        self.head.run(
            *("ray", "start", "--head", "--node-ip-address", HEAD, "--dashboard-host", HEAD, "--num-cpus", 0),
            *("--object-store-memory", 200 << 20, "--disable-usage-stats"),
            *("--system-config", json.dumps({"health_check_period_ms": 1000, "health_check_timeout_ms": 2000})),
            RAY_JOB_STOP_WAIT_TIME_S="60",
        )
        self.join(), self.join()
        (self.head.folder / "mnt" / "texts.json").write_text(json.dumps(TEXTS))
        self.head.run("python", "-c", S3 + FILL, HEAD)
        self.sent = self.head.folder / "mnt" / "job"
        shutil.copytree(ROOT / "configs", self.sent / "configs")
        shutil.copytree(models / "llama", self.sent / "model")

    def join(self):
        self.hosts.append(host := self._add_host())
        host.run("python", "-c", JOIN, f"{HEAD}:6379", host.address)
        return host

    def submit(self, name, *words, **variables):
        env = {"env_vars": {**QUICK, "TOKENIZERS_PARALLELISM": "true", **variables}}
        env["worker_process_setup_hook"] = "noting.install"
        sending = "--submission-id", name, "--working-dir", ".", "--runtime-env-json", json.dumps(env)
        return self.head.start("ray", "job", "submit", *sending, "--", *words, cwd="/mnt/job", **JOBS)

    def attempts(self):
        """What each start of the workers has trained, in their order."""
        lines = (line for host in self.hosts for file in host.folder.glob("mnt/*.batches") for line in file.open())
        found = []
        for batch in sorted(map(json.loads, lines), key=lambda batch: batch["began"]):
            found += [[]] if not found or batch["began"] > found[-1][0]["began"] + 5 else []
            found[-1].append(batch)
        return found

    def wait_for_updates(self, job, attempt, count):
        def is_there():
            assert job.poll() is None, job.log.read_text()[-6000:]
            return len({each["update"] for batches in self.attempts()[attempt:][:1] for each in batches}) >= count

        wait_for(is_there, 480, lambda: job.log.read_text()[-6000:])

    def fetch(self, name):
        self.head.run("python", "-c", S3 + FETCH, HEAD, name)
        return self.head.folder / "mnt" / name


def ended(job, status=0):
    assert status in (None, job.wait(600)), job.log.read_text()[-6000:]
    return job.log.read_text()


@pytest.fixture(scope="module")
def cluster(models, tmp_path_factory):
    with network(tmp_path_factory.mktemp("hosts")) as add_host:
        yield Cluster(add_host, models)


@pytest.fixture(scope="module")
def story(cluster):
    """A host is killed. Another is drained. The job is stopped, and a new one resumes it on fewer workers."""
    command = ["raysplit", "train", "configs/zero3.yaml", "--model", "model", "--data", "s3://bucket/data"]
    command += ["--output_dir", "s3://bucket/out", "--max_length", 64, "--save_steps", 4, "--save_total_limit", 1]
    job = cluster.submit("first", *command, "--workers", 3, "--max_failures", 1)
    cluster.wait_for_updates(job, 0, 14)
    kept = [len(list(host.folder.glob("tmp/raysplit-output-*/checkpoint-*"))) for host in cluster.hosts]
    cluster.hosts[1].kill()
    cluster.join()
    cluster.wait_for_updates(job, 1, 2)
    cluster.head.run("python", "-c", DRAIN, f"{HEAD}:6379", cluster.hosts[2].address)
    cluster.join()
    cluster.wait_for_updates(job, 2, 2)
    cluster.head.run("ray", "job", "stop", "first", **JOBS)
    stopped = cluster.head.run("ray", "job", "logs", "first", **JOBS)
    resumed = ended(cluster.submit("second", *command, "--workers", 2, "--resume"))
    return {"kept": kept, "stopped": stopped, "resumed": resumed, "attempts": cluster.attempts()}


def test_the_daemons_have_the_settings_against_probing_and_no_interface_for_gloo(cluster):
    daemons = [each for host in (cluster.head, *cluster.hosts) for each in host.processes() if each.name() == "raylet"]
    assert len(daemons) == 3
    for environment in (daemon.environ() for daemon in daemons):
        assert environment["RAY_USAGE_STATS_ENABLED"] == environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        assert environment["HOME"] == "/tmp/home" and "GLOO_SOCKET_IFNAME" not in environment


def test_every_row_is_trained_once_and_the_model_loads(cluster, story, models):
    attempts = story["attempts"]
    assert [batches[0]["world"] for batches in attempts] == [3, 3, 3, 2]
    starts = [min(batch["update"] for batch in batches) for batches in attempts]
    surviving = [
        b for batches, lost in zip(attempts, [*starts[1:], 999], strict=True) for b in batches if b["update"] < lost
    ]
    assert starts[1] > 4 and Counter(text for batch in surviving for text in batch["texts"]) == Counter(TEXTS)
    trained, start = (
        hf.AutoModelForCausalLM.from_pretrained(each) for each in (cluster.fetch("out"), models / "llama")
    )
    assert 1e-5 < tiny.distance(tiny.weights(trained), tiny.weights(start)) < 1
    assert "Saved the model to s3://bucket/out" in story["resumed"]


@pytest.mark.parametrize("attempt", [1, 2], ids=["a drained node", "a stopped job"])
def test_a_notice_costs_no_finished_update(story, attempt):
    before, after = ([batch["update"] for batch in batches] for batches in story["attempts"][attempt : attempt + 2])
    assert min(after) == max(before) + 1


def test_a_stopped_job_says_what_it_saved_and_every_host_rotates_its_checkpoints(story):
    step = max(batch["update"] for batch in story["attempts"][2])
    assert re.search(rf"saved step {step} in s3://bucket/out/ray\. .* --resume", story["stopped"]), story["stopped"]
    assert set(story["kept"]) <= {1, 2}


def test_the_script_in_the_docs(cluster, story):
    """With the function of docs/trainer.md, and a DeepSpeed config and an output_dir that are relative."""
    function = blocks(ROOT / "docs" / "trainer.md")[0] + "trainer.save_model()\n"
    model = 'next(path for path in sys.path if "working_dir_files" in path) + "/model"'
    function = function.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', model)
    function = function.replace('"out",', '"out", deepspeed="configs/zero3.json", enable_jit_checkpoint=True,')
    script = "import sys, trl\ndef train():\n" + re.sub("(?m)^", "    ", function) + "\n"
    script += blocks(ROOT / "docs" / "cluster.md")[0] + 'print("rows:", result.metrics["stream/rows"])'
    (cluster.sent / "train.py").write_text(script)
    assert "rows: 82" in ended(cluster.submit("script", "python", "train.py", SHARED="s3://bucket/project"))
    assert hf.AutoModelForCausalLM.from_pretrained(cluster.fetch("project/runs/fine-tune/out")).num_parameters()


def test_doctor_opens_the_private_group_and_finds_a_disk_that_is_not_shared(cluster, story):
    words = "doctor", "--json", "--workers", 3, "--storage_path", "/mnt/runs"
    said = ended(cluster.submit("doctor", "raysplit", *words), status=1)
    report = json.JSONDecoder().raw_decode(said[said.index('{\n  "ok"') :])[0]
    checks = {check["name"]: check for check in report["checks"]}
    assert [name for name, check in checks.items() if not check["ok"]] == ["storage"] and "network" in checks
    assert "every node can read and write" in checks["storage"]["fix"]
