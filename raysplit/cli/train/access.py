"""Checking that every node may read what the driver may: a token for the Hugging Face Hub stays where it was set."""

import re
from pathlib import Path

from raysplit.cli.config.job import Job
from raysplit.cli.data.corpus import Corpus
from raysplit.cluster.remote import reaching
from raysplit.errors import InputError

_TIMEOUT_S = 300


def check_every_node(job: Job, corpora: dict[str, dict[str, Corpus]]) -> None:
    """Any node with CPUs or GPUs may be given a read task or a worker."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    names = (file.name for sets in corpora.values() for corpus in sets.values() for file in corpus.files.files)
    repos = {(found[1], "dataset") for name in names if (found := re.match(r"hf://datasets/([^/]+/[^/@]+)", name))}
    repos |= set() if Path(job.model).exists() else {(job.model, "model")}
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].keys() & {"CPU", "GPU"}]
    asking = ray.remote(num_cpus=0)(lacks_access)
    answers = [
        asking.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)).remote(repos)
        for node in nodes
        if repos
    ]
    if problems := list(filter(None, ray.get(answers, timeout=_TIMEOUT_S))):
        raise InputError(problems[0] + (f" {len(problems) - 1} more nodes lack it too." if problems[1:] else ""))


def lacks_access(repos: set[tuple[str, str]]) -> str | None:
    """What this node is refused for want of a token. Any other failure is left to the real read, which may get by."""
    import huggingface_hub

    if huggingface_hub.get_token() is None:
        for name, kind in sorted(repos):
            try:
                with reaching(name):
                    huggingface_hub.auth_check(name, repo_type=kind)
            except Exception as error:
                if isinstance(error, InputError) and not huggingface_hub.try_to_load_from_cache(name, "config.json"):
                    return str(error)
    return None
