"""`raysplit train`: the driver's side."""

import argparse
import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from raysplit.background import in_background
from raysplit.cli import launch, tables
from raysplit.cli.config import rewards
from raysplit.cli.config.job import Job
from raysplit.cli.config.reading import read_job
from raysplit.cli.data.corpus import Corpus
from raysplit.cli.train import access, resuming, signals, view
from raysplit.cli.train.resuming import checkpoint_to_resume as _checkpoint_to_resume
from raysplit.cluster import storage
from raysplit.errors import InputError
from raysplit.files.published import hub_name
from raysplit.zero.comm import require_deepspeed


def run(flags: argparse.Namespace) -> int:
    launch.quiet_variables()
    launch.collect_garbage_less_often()
    return train(read_job(flags))


def train(job: Job) -> int:
    print("Checking the data and the settings.", flush=True)
    job = _with_its_first_split(
        replace(job, packed_rewards=rewards.packed(job.reward_funcs)) if job.reward_funcs else job
    )
    corpora = dict(zip(("train", "eval"), job.corpora(), strict=True))
    job = _checked(_with_full_paths(job), corpora)
    print("Connecting to Ray." if job.address else "Starting Ray.", flush=True)
    with launch.cluster(job.address, job.most_workers):
        if job.address is None:
            launch.warm_up("raysplit.files.dataset", 3)
        from ray.train import CheckpointConfig, FailureConfig
        from ray.train.torch import TorchConfig

        from raysplit.cluster.data_config import DataConfig

        workers = _workers(job)
        job.batch_sizes(workers.count)
        if job.address:
            access.check_every_node(job, corpora)
        print(f"Training {job.model} on {workers.in_words} {workers.kind} workers with {_engine(job)}.", flush=True)
        settings = {
            "storage_path": job.rays_storage,
            "failure_config": FailureConfig(max_failures=job.max_failures),
            "checkpoint_config": CheckpointConfig(num_to_keep=1),
        }
        with view.ProgressDisplay() as progress:
            examples = {kind: {name: each.examples for name, each in sets.items()} for kind, sets in corpora.items()}
            fit = functools.partial(
                launch.fit,
                functools.partial(_work, job, examples, workers.use_gpu, progress.actor, not progress.has_terminal),
                workers,
                settings,
                datasets=_datasets(job, corpora),
                dataset_config=DataConfig(repeatable=True),
                torch_config=TorchConfig(job.training.get("ddp_backend"), timeout_s=job.ddp_timeout_s),
            )
            signalled = signals.run_until_signalled(fit, progress.ask_to_stop)
    if "error" in progress.latest:
        raise InputError(progress.latest["error"])
    output = job.training["output_dir"]
    if step := progress.latest.get("stopped_at"):
        place = job.rays_storage if storage.is_uri(job.rays_storage) else f"{output}/checkpoint-{step}"
        tables.say(f"Stopped, and saved step {step} in {place}. To go on, run the same command with --resume.")
        return 128 + (signalled or 0)
    view.print_summary(progress.latest["results"])
    merged = f", and the merged model to {storage.join(output, 'merged')}" if job.merge_adapter else ""
    tables.say(f"Saved the {'adapter' if job.loader.has_adapter else 'model'} to {output}{merged}")
    return 0


def _with_its_first_split(job: Job) -> Job:
    """Returns a resumed job with the settings that its run keeps. If the driver cannot see them, the workers check."""
    stored = resuming.stored_settings(_with_full_paths(job)) if job.resume else None
    return job if stored is None else resuming.keeping(job, stored)


def _datasets(job: Job, corpora: dict[str, dict[str, Corpus]]) -> dict[str, Any]:
    from raysplit.files.dataset import to_ray

    made = {}
    for kind, sets in corpora.items():
        for name, corpus in sets.items():
            rows = to_ray(corpus.files, whole_rows=True)
            # Rows that are held out are picked once, and not from all the files again at every evaluation.
            made[_shard_name(kind, name)] = rows = rows.materialize() if kind == "eval" and job.eval_fraction else rows
            if kind == "eval":
                is_counted = job.eval_fraction or corpus.files.is_counted
                count = rows.count() if job.eval_fraction else corpus.files.rows
                rows_in_words = f"{'about ' * (not is_counted)}{count:,} row{'s' * (count != 1)}"
                print(f"The evaluation set{f' {name}' * bool(name)} has {rows_in_words}.", flush=True)
    return made


def _engine(job: Job) -> str:
    config = job.training.get("deepspeed")
    groups = job.parallelism
    if not config:
        return "FSDP2" if job.distributed_config else "DDP"
    zero = f"ZeRO-{config.get('zero_optimization', {}).get('stage', 0)}"
    kind = "AutoTP" if groups.tensor > 1 else "Ulysses"
    return f"{zero} and {kind} in groups of {groups.group_size}" if groups.group_size > 1 else zero


def _workers(job: Job) -> launch.Workers:
    backend = job.training.get("ddp_backend")
    use_gpu = False if job.training.get("use_cpu") else job.use_gpu or backend == "nccl" or None
    workers = launch.choose_workers(job.fewest_workers, use_gpu, may_grow=job.address is not None)
    if job.most_workers and job.most_workers > workers.count:
        workers = workers.growing_to(job.most_workers)
    workers.check()
    if job.address and use_gpu is None and not workers.use_gpu:
        print("The cluster has no GPUs now, so CPUs are used. To wait for GPUs from an autoscaler, pass --use_gpu.")
    if workers.missing:
        print(f"Waiting for the cluster to add {workers.missing} {workers.kind}s. Without an autoscaler it never will.")
    return workers


def _work(job: Job, examples: dict[str, Any], use_gpu: bool, progress: Any, in_lines: bool) -> None:
    import ray.data
    import ray.train

    def shards() -> dict[str, dict[str, Any]]:
        get = ray.train.get_dataset_shard
        return {kind: {name: get(_shard_name(kind, name)) for name in each} for kind, each in examples.items()}

    # Ray starts processes to split the data, which takes as long as these imports.
    coming = in_background("raysplit-shards", shards)
    job.trl_class("Trainer")
    from raysplit.cli.train import worker

    launch.collect_garbage_less_often(False)  # from here on, garbage may hold a device's memory
    with launch.telling_input_errors(progress):
        worker.train(job, examples, coming, use_gpu, progress, in_lines)


def _shard_name(kind: str, name: str) -> str:
    return f"{kind}_{name}" if name else kind


def _with_full_paths(job: Job) -> Job:
    """Workers may start in another folder."""

    def full(value: Any) -> Any:
        is_path = isinstance(value, str) and not storage.is_uri(value)
        return str(Path(value).expanduser().absolute()) if is_path else value

    def places(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: places(each) if key == "path" or "path" not in value else each for key, each in value.items()}
        if isinstance(value, list):
            return list(map(places, value))
        return value if value is None or hub_name(value) else full(value)

    def full_if_here(name: Any) -> Any:
        if isinstance(name, dict):
            return {key: full_if_here(each) for key, each in name.items()}
        return full(name) if name and Path(name).exists() else name

    named = job.training.keys() & {"chat_template_path", "teacher_model_name_or_path"}
    return replace(
        job,
        model=full_if_here(job.model),
        address=launch.cluster_address(job.address),
        resume=full(job.resume),
        exclude=full(job.exclude),
        reward_model_name_or_path=full_if_here(job.reward_model_name_or_path),
        storage_path=full(job.storage_path),
        data=places(job.data),
        eval_data=places(job.eval_data),
        training={
            **job.training,
            "output_dir": full(job.training["output_dir"]),
            **{name: full_if_here(job.training[name]) for name in named},
        },
    )


def _checked(job: Job, corpora: dict[str, dict[str, Corpus]]) -> Job:
    """What can be known to fail without a cluster."""
    if job.training.get("eval_strategy", "no") != "no" and not corpora["eval"]:
        raise InputError(
            "eval_strategy is set, and there is nothing to evaluate on. Pass --eval_data or --eval_fraction."
        )
    if job.training.get("use_cpu") and (job.use_gpu or job.training.get("ddp_backend") == "nccl"):
        raise InputError("use_cpu cannot go with use_gpu, or with ddp_backend nccl. Take one of them out.")
    if not storage.is_uri(job.training["output_dir"]) and storage.is_in_working_dir(job.training["output_dir"]):
        raise InputError(
            "output_dir is a relative path, and Ray deletes a job's working folder when the job ends. "
            "Give a URI such as s3://bucket/run, or the full path of a shared disk."
        )
    if job.address is None:
        if job.training.get("deepspeed"):
            require_deepspeed()
        job.loader.config()
    job = replace(job, resume=_checkpoint_to_resume(job))
    job.loader.check(job.merge_adapter, installed_here=job.address is None)
    job.driver_config()
    for workers in {job.fewest_workers, job.most_workers}:
        if workers:
            job.batch_sizes(workers)
    if job.eval_fraction:
        for corpus in corpora["eval"].values():
            corpus.first_table()
    if job.address is None:  # on a cluster, the model may be where only the workers can find it
        from raysplit.cli.plan.weightless import rehearse

        rehearse(job, corpora["train"])
    return job
