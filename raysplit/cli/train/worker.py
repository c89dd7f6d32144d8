"""What each worker of `raysplit train` runs."""

import contextlib
import functools
import json
import shutil
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import asdict
from pathlib import Path
from typing import Any

import transformers

from raysplit.cli.config.job import Job
from raysplit.cli.config.reading import as_config
from raysplit.cli.data.corpus import Examples
from raysplit.cli.train.reporter import ProgressReporter
from raysplit.cluster import storage
from raysplit.cluster.manifest import START_NAME
from raysplit.cluster.remote import reaching
from raysplit.cluster.storage import CONFIG_NAME
from raysplit.errors import InputError
from raysplit.health.kernels import naming_hub_kernels
from raysplit.health.watchdog import watchdog
from raysplit.hf.checkpoint.settings import another_split
from raysplit.hf.train.arguments import prepare_arguments
from raysplit.hf.train.call import Calling
from raysplit.hf.train.context import TrainerContext
from raysplit.hf.train.trainer import prepare_trainer
from raysplit.legacy import command_settings
from raysplit.record.folder import FOLDER as RECORD_FOLDER

RESULTS_NAME = "raysplit_results.json"
MERGED = "merged"


class _Starting(transformers.TrainerCallback):
    """Does the command's part of a start, once the trainer has done its own."""

    def __init__(self, job: Job, trainer: Calling) -> None:
        self._job = job
        self._trainer = trainer
        self._context = trainer.raysplit

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        self._context.at("the start of training").transfer(functools.partial(self._begin, Path(args.output_dir)))

    def _begin(self, folder: Path) -> None:
        if self._context.comm.rank > 0:
            return
        job, resume = self._job, self._trainer._train_call.resume
        if resume and not resume.manifest.settings:  # the driver may not have seen this checkpoint
            place = storage.resolve(str(resume.original.absolute()))
            first = command_settings.of(*place, job.eval_fraction)["split"]
            is_alike = job.method == "sft" and first and first["fraction"] == job.eval_fraction  # `by` is for pairs
            if first != self._context.of_the_command["split"] and not is_alike:
                raise InputError(another_split(first))
        if storage.is_uri(output := job.training["output_dir"]):
            storage.copy_files(folder, [START_NAME], *storage.resolve(output))


@contextlib.contextmanager
def _listening(progress: Any, context: TrainerContext) -> Iterator[None]:
    """Rank 0 learns on a thread whether the driver has been told to stop, so that no step waits for the answer."""
    import ray

    def listen() -> None:
        while not done.wait(0.2):
            context.stop_asked |= "stop" in ray.get(progress.tell.remote({}))

    done = threading.Event()
    if context.comm.rank == 0:
        threading.Thread(target=listen, name="raysplit-listening", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def train(
    job: Job, corpora: dict[str, dict[str, Examples]], shards: Future[Any], use_gpu: bool, progress: Any, in_lines: bool
) -> None:
    """`corpora` are those to "train" on and to "eval" on, by name. Their `shards` are on their way."""
    import ray.train

    # DeepSpeed calls these for every layer, and torch warns every time.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    timeout = job.collective_timeout_s
    with watchdog(job.timeout_s, job.startup_timeout_s), naming_hub_kernels():
        if ray.train.get_context().get_world_rank() == 0:
            progress.say.remote("Reading the first rows, and loading the model.")
        trainer = build(job, corpora, shards.result(), use_gpu)
        if trainer.is_world_process_zero():
            trainer.add_callback(ProgressReporter(progress, trainer, in_lines))
        with _listening(progress, trainer.raysplit):
            trainer.train(resume_from_checkpoint=job.resume or None)
        stopped = trainer.raysplit_call.run.stopping
        news = {"stopped_at": trainer.state.global_step} if stopped else {"results": finish(job, trainer)}
        if trainer.is_world_process_zero():
            ray.get(progress.tell.remote(news), timeout=timeout)


def build(job: Job, corpora: dict[str, dict[str, Examples]], shards: dict[str, dict[str, Any]], use_gpu: bool) -> Any:
    """The prepared trainer."""
    # On CPUs, bf16 is slower than fp32 unless the processor has instructions for it.
    precision = {} if use_gpu or "bf16" in job.training else {"bf16": False}
    config = job.config(**precision, **job.packing_for(corpora["train"].values()), disable_tqdm=True)
    args = prepare_arguments(config, job.global_batch_size, job.max_tokens)
    timeout = job.collective_timeout_s
    args.model_init_kwargs = job.loader.init_kwargs(args.model_init_kwargs)
    trained, evaluated = (
        {name: each.dataset(shards[kind][name], timeout) for name, each in corpora[kind].items()}
        for kind in ("train", "eval")
    )
    with reaching(job.model):
        trainer = job.trl_class("Trainer")(
            **job.loader.for_trainer(args),
            **job.judges(args),
            args=args,
            train_dataset=job.mixed(trained),
            eval_dataset=evaluated.get("", evaluated or None),
        )
    trainer = prepare_trainer(trainer, fold=job.fold, timeout=timeout)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.raysplit.of_the_command = {"split": job.split and asdict(job.split), "chooses_packing": job.chooses_packing}
    trainer.raysplit.not_given = job.kept
    trainer.add_callback(_Starting(job, trainer))
    if trainer.is_world_process_zero():
        Path(args.output_dir).mkdir(parents=True, exist_ok=True)
        Path(args.output_dir, CONFIG_NAME).write_text(as_config(job), encoding="utf-8")
    return trainer


def finish(job: Job, trainer: Any) -> dict[str, Any]:
    """Evaluates, saves, and gives the results."""
    state = trainer.state
    context = trainer.raysplit
    run = trainer.raysplit_call.run
    folder = Path(trainer.args.output_dir)
    last = [entry for entry in state.log_history if entry["step"] == state.global_step]
    # The best checkpoint has been loaded, if that was asked for, so the last evaluation is not of this model.
    is_evaluated = (
        any(name.startswith("eval_") for entry in last for name in entry) and not trainer.args.load_best_model_at_end
    )
    if trainer.eval_dataset is not None and not is_evaluated:
        trainer.evaluate()
    _save_whole(trainer)
    results = {
        "version": 1,
        "updates": state.global_step,
        "epochs": state.epoch,
        "resumed_at": run.resume.step if run.resume else 0,
        "metrics": {name: value for entry in state.log_history for name, value in entry.items()},
        "by_rank": [each.state() for each in run.stats.by_rank],
        "empty_rows": sum(each.empty for each in run.stats.by_rank),
        "log_history": state.log_history,
    }
    output = job.training["output_dir"]
    leads = trainer.is_world_process_zero()
    with context.at("saving the results").working():
        if leads:
            if not any(folder.glob("*.safetensors")):
                raise InputError(f"No weights were written to {folder}. Look for Trainer's warning above.")
            (folder / RESULTS_NAME).write_text(json.dumps(results, indent=2))
    if storage.is_uri(output):  # an earlier run's record may have more parts
        stale = functools.partial(storage.remove_folder, storage.join(output, RECORD_FOLDER))
        context.at("uploading the model").transfer(stale if leads else lambda: None)
    _upload(context, folder, output)  # first, because merging may run out of memory
    if job.merge_adapter:
        with context.at("merging the adapter").working():
            if leads:
                job.loader.save_merged(folder, folder / MERGED, job.training.get("model_init_kwargs"), trainer)
        _upload(context, folder / MERGED, storage.join(output, MERGED))
    if storage.is_uri(output):
        shutil.rmtree(folder, ignore_errors=True)
    return results


def _upload(context: TrainerContext, folder: Path, target: str) -> None:
    if storage.is_uri(target):
        upload = functools.partial(storage.upload, folder, target) if context.comm.rank == 0 else lambda: None
        context.at("uploading the model").transfer(upload)


def _save_whole(trainer: Any) -> None:
    """Checkpoints may be left in shards, as the config says. The model at the end has to load."""
    if trainer.is_deepspeed_enabled:
        trainer.deepspeed._config.zero_config.gather_16bit_weights_on_model_save = True
    if trainer.is_fsdp_enabled:
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    with trainer.raysplit.at("saving the model").working():
        trainer.save_model()
