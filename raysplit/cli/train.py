"""`raysplit train`: the driver's side."""

import argparse
import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from raysplit.cli import launch, signals, train_view
from raysplit.cli.job import Job, model_errors, read_job
from raysplit.cluster import storage
from raysplit.core.errors import InputError
from raysplit.zero.comm import require_deepspeed
from raysplit.zero.config import batch_sizes


def run(flags: argparse.Namespace) -> int:
    launch.quiet_variables()
    return train(read_job(flags))


def train(job: Job) -> int:
    corpora = {"train": job.corpus(job.data)} | ({"eval": job.corpus(job.eval_data, False)} if job.eval_data else {})
    job = _checked(_with_full_paths(job))
    args = job.driver_config()
    with launch.cluster(job.address, job.workers):
        from ray.data import ExecutionOptions
        from ray.train import CheckpointConfig, FailureConfig
        from ray.train.torch import TorchConfig

        from raysplit.cluster.data_config import DataConfig
        from raysplit.files.dataset import to_ray

        workers = _workers(job)
        engine = "DDP"
        if config := job.sft.get("deepspeed"):
            batch_sizes(config, workers.count, args.per_device_train_batch_size, args.gradient_accumulation_steps)
            engine = f"ZeRO-{config.get('zero_optimization', {}).get('stage', 0)}"
        print(f"Training {job.model} on {workers.count} {workers.kind} workers with {engine}.", flush=True)
        settings = {
            "storage_path": job.storage_path,
            "failure_config": FailureConfig(max_failures=job.max_failures),
            "checkpoint_config": CheckpointConfig(num_to_keep=1),
        }
        with train_view.Progress() as progress:
            examples = {name: corpus.examples for name, corpus in corpora.items()}
            fit = functools.partial(
                launch.fit,
                functools.partial(_work, job, examples, workers.use_gpu, progress.actor),
                workers,
                settings,
                datasets={name: to_ray(corpus.files) for name, corpus in corpora.items()},
                dataset_config=DataConfig(execution_options=ExecutionOptions(preserve_order=True)),
                torch_config=TorchConfig(job.sft.get("ddp_backend"), timeout_s=int(job.collective_timeout_s)),
            )
            signalled = signals.run_until_signalled(fit, progress.ask_to_stop)
    if "error" in progress.latest:
        raise InputError(progress.latest["error"])
    output = job.sft["output_dir"]
    if step := progress.latest.get("stopped_at"):
        place = job.storage_path if storage.is_uri(job.storage_path) else f"{output}/checkpoint-{step}"
        print(f"Stopped, and saved step {step} in {place}. To go on, run the same command with --resume.")
        return 128 + (signalled or 0)
    train_view.print_summary(**progress.latest["summary"])
    print(f"Saved the model to {output}")
    return 0


def _workers(job: Job) -> launch.Workers:
    backend = job.sft.get("ddp_backend")
    use_gpu = False if job.sft.get("use_cpu") else job.use_gpu or backend == "nccl" or None
    workers = launch.choose_workers(job.workers, use_gpu, may_grow=job.address is not None)
    workers.check()
    if job.address and use_gpu is None and not workers.use_gpu:
        print("The cluster has no GPUs now, so CPUs are used. To wait for GPUs from an autoscaler, pass --use_gpu.")
    if workers.missing:
        print(f"Waiting for the cluster to add {workers.missing} {workers.kind}s. Without an autoscaler it never will.")
    return workers


def _work(job: Job, examples: dict[str, Any], use_gpu: bool, progress: Any) -> None:
    from raysplit.cli import worker

    with launch.telling_input_errors(progress):
        worker.train(job, examples, use_gpu, progress)


def _with_full_paths(job: Job) -> Job:
    """Workers may start in another folder."""

    def full(value: Any) -> Any:
        is_path = isinstance(value, str) and not storage.is_uri(value)
        return str(Path(value).expanduser().absolute()) if is_path else value

    output, template = full(job.sft["output_dir"]), job.sft.get("chat_template_path")
    return replace(
        job,
        model=full(job.model) if Path(job.model).exists() else job.model,
        address=launch.cluster_address(job.address),
        resume=full(job.resume),
        storage_path=full(job.storage_path) or storage.join(output, "ray"),
        sft={
            **job.sft,
            "output_dir": output,
            "chat_template_path": full(template) if template and Path(template).exists() else template,
        },
    )


def _checked(job: Job) -> Job:
    """What can be known to fail without a cluster."""
    from transformers import AutoConfig

    if job.sft.get("eval_strategy", "no") != "no" and not job.eval_data:
        raise InputError(
            'eval_strategy is set, and there is nothing to evaluate on. Pass --eval_data, or set it to "no".'
        )
    if job.sft.get("use_cpu") and (job.use_gpu or job.sft.get("ddp_backend") == "nccl"):
        raise InputError("use_cpu cannot go with use_gpu, or with ddp_backend nccl. Take one of them out.")
    if not storage.is_uri(job.sft["output_dir"]) and storage.is_in_working_dir(job.sft["output_dir"]):
        raise InputError(
            "output_dir is a relative path, and Ray deletes a job's working folder when the job ends. "
            "Give a URI such as s3://bucket/run, or the full path of a shared disk."
        )
    if job.address is None:
        if job.sft.get("deepspeed"):
            require_deepspeed()
        with model_errors(job.model):
            AutoConfig.from_pretrained(job.model, trust_remote_code=job.sft.get("trust_remote_code", False))
    return replace(job, resume=_checkpoint_to_resume(job))


def _checkpoint_to_resume(job: Job) -> bool | str | None:
    """True leaves it to the workers to find the latest in `output_dir`, which the driver may not see."""
    from raysplit.hf.checkpoint import latest_checkpoint

    output, kept = job.sft["output_dir"], str(job.storage_path)
    is_remote = storage.is_uri(output)
    local = None if is_remote else latest_checkpoint(output)
    # One storage_path may serve many runs, so only the checkpoints of this output_dir count.
    looks = storage.is_uri(kept) and (is_remote or job.resume is True)
    stored = storage.latest_stored(kept, job.workers_folder) if looks else None
    if not job.resume and (local or stored):
        held = local.name if local else "a checkpoint"
        raise InputError(f"{output} holds {held} from an earlier run. Add --resume, or choose another --output_dir.")
    if job.resume is not True:
        return job.resume or None
    if stored and (not local or stored[0] >= int(local.name.rpartition("-")[2])):
        return stored[1]
    if not local and (is_remote or job.address is None):
        raise InputError(f"There is no complete checkpoint in {output}. Check --output_dir, or leave out --resume.")
    return True
