"""`raysplit train`: the driver's side."""

import argparse
import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from raysplit.cli import launch, train_view
from raysplit.cli.job import Job, model_errors, read_job
from raysplit.core.errors import InputError
from raysplit.zero.comm import require_deepspeed
from raysplit.zero.config import batch_sizes


def run(flags: argparse.Namespace) -> int:
    train(read_job(flags))
    return 0


def train(job: Job) -> None:
    corpora = {"train": job.corpus(job.data)} | ({"eval": job.corpus(job.eval_data, False)} if job.eval_data else {})
    output = Path(job.sft["output_dir"]).expanduser().absolute()
    job = _checked(job, output)
    args = job.driver_config()
    with launch.cluster(job.address, job.workers):
        from ray.data import ExecutionOptions
        from ray.train import CheckpointConfig, FailureConfig

        from raysplit.cluster.data_config import DataConfig
        from raysplit.files.dataset import to_ray

        workers = launch.choose_workers(job.workers, job.sft.get("use_cpu", False))
        workers.check()
        engine = "DDP"
        if config := job.sft.get("deepspeed"):
            batch_sizes(config, workers.count, args.per_device_train_batch_size, args.gradient_accumulation_steps)
            engine = f"ZeRO-{config.get('zero_optimization', {}).get('stage', 0)}"
        print(f"Training {job.model} on {workers.count} {'GPU' if workers.use_gpu else 'CPU'} workers with {engine}.")
        settings = {
            "storage_path": job.storage_path or str(output / "ray"),
            "failure_config": FailureConfig(max_failures=job.max_failures),
            "checkpoint_config": CheckpointConfig(num_to_keep=1),
        }
        with train_view.progress_bar() as (news, latest):
            launch.fit(
                functools.partial(
                    _work, job, {name: each.examples for name, each in corpora.items()}, workers.use_gpu, news
                ),
                workers,
                settings,
                datasets={name: to_ray(corpus.files) for name, corpus in corpora.items()},
                dataset_config=DataConfig(execution_options=ExecutionOptions(preserve_order=True)),
            )
    if "error" in latest:
        raise InputError(latest["error"])
    train_view.print_summary(**latest["summary"])
    print(f"Saved the model to {output}")


def _work(job: Job, corpora: dict[str, Any], use_gpu: bool, news: Any) -> None:
    from raysplit.cli import worker

    with launch.telling_input_errors(news):
        worker.train(job, corpora, use_gpu, news)


def _checked(job: Job, output: Path) -> Job:
    """What can be known to fail without a cluster. Paths become absolute, because workers may start elsewhere."""
    from transformers import AutoConfig

    from raysplit.hf.checkpoint import latest_checkpoint

    latest = latest_checkpoint(output)
    if latest and not job.resume:
        raise InputError(
            f"{output} holds {latest.name} from an earlier run. Add --resume, or choose another --output_dir."
        )
    if job.sft.get("eval_strategy", "no") != "no" and not job.eval_data:
        raise InputError(
            'eval_strategy is set, and there is nothing to evaluate on. Pass --eval_data, or set it to "no".'
        )
    if job.address is None:
        if job.resume is True and not latest:
            raise InputError(f"There is no complete checkpoint in {output}. Check --output_dir, or leave out --resume.")
        if job.sft.get("deepspeed"):
            require_deepspeed()
        with model_errors(job.model):
            AutoConfig.from_pretrained(job.model, trust_remote_code=job.sft.get("trust_remote_code", False))

    def absolute(value: Any) -> Any:
        return str(Path(value).absolute()) if isinstance(value, str) and "://" not in value else value

    return replace(
        job,
        model=absolute(job.model) if Path(job.model).exists() else job.model,
        resume=absolute(job.resume),
        storage_path=absolute(job.storage_path),
        sft={**job.sft, "output_dir": str(output)},
    )
