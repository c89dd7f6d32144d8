"""What each worker of `raysplit train` runs."""

import contextlib
import functools
import shutil
import threading
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers
import trl

from raysplit.cli.data.corpus import Examples
from raysplit.cli.job import Job
from raysplit.cluster import storage
from raysplit.core.convert import Row
from raysplit.health.watchdog import watchdog
from raysplit.hf.arguments import prepare_arguments
from raysplit.hf.context import TrainerContext
from raysplit.hf.dataset import StreamDataset
from raysplit.hf.source import Source
from raysplit.hf.trainer import prepare_trainer
from raysplit.stream.options import DEFAULT_TIMEOUT_S


class Counted:
    """A shard of a corpus as TRL's examples. It counts the rows with no text."""

    def __init__(self, examples: Examples, shard: Any, timeout: float = DEFAULT_TIMEOUT_S) -> None:
        source = Source(shard, None, None, timeout)
        recipe = examples.recipe(source.head)
        self._examples, self.empty = examples, 0
        self.dataset = StreamDataset(
            source, replace(recipe, calls=(replace(recipe.calls[0], keywords={"function": self._of_row}),))
        )

    def _of_row(self, row: Row) -> Row | None:
        example = self._examples.of_row(row)
        self.empty += example is None
        return example


class ProgressReporter(transformers.TrainerCallback):
    """Sends rank 0's progress to the driver, which draws the one bar."""

    def __init__(self, progress: Any) -> None:
        self._progress = progress

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            self._progress.tell.remote({"step": state.global_step, "steps": state.max_steps})

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if state.is_world_process_zero:
            self._progress.tell.remote({name: logs[name] for name in ("loss", "eval_loss") if name in logs})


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


def train(job: Job, corpora: dict[str, Examples], use_gpu: bool, progress: Any) -> None:
    import ray.train

    # DeepSpeed calls these for every layer, and torch warns every time.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # On CPUs, bf16 is slower than fp32 unless the processor has instructions for it.
    precision = {} if use_gpu or "bf16" in job.sft else {"bf16": False}
    with watchdog(job.timeout_s, job.startup_timeout_s):
        args = prepare_arguments(job.sft_config(**precision, disable_tqdm=True))
        timeout = job.collective_timeout_s
        examples = {name: Counted(each, ray.train.get_dataset_shard(name), timeout) for name, each in corpora.items()}
        sets = {f"{name}_dataset": each.dataset for name, each in examples.items()}
        trainer = trl.SFTTrainer(job.model, args=args, callbacks=[ProgressReporter(progress)], **sets)
        trainer = prepare_trainer(trainer, timeout=timeout)
        trainer.remove_callback(transformers.PrinterCallback)
        examples["train"].empty = 0  # TRL has looked at the first row several times
        with _listening(progress, trainer.raysplit):
            trainer.train(resume_from_checkpoint=job.resume or None)
        news = (
            {"stopped_at": trainer.state.global_step}
            if trainer.raysplit.run.stopping
            else _finish(job, trainer, examples)
        )
        if trainer.state.is_world_process_zero:
            ray.get(progress.tell.remote(news), timeout=timeout)


def _finish(job: Job, trainer: Any, examples: dict[str, Counted]) -> dict[str, Any]:
    state, context = trainer.state, trainer.raysplit
    is_evaluated = any("eval_loss" in each for each in state.log_history if each["step"] == state.global_step)
    if "eval" in examples and not is_evaluated:
        trainer.evaluate()
    trainer.save_model()
    if storage.is_uri(output := job.sft["output_dir"]):
        folder = Path(trainer.args.output_dir)
        upload = functools.partial(storage.upload, folder, output) if context.comm.rank == 0 else lambda: None
        context.comm.transfer("uploading the model", context.timeout, upload)
        shutil.rmtree(folder, ignore_errors=True)
    empty = int(context.comm.gather("the summary", context.timeout, [examples["train"].empty]).sum())
    return {
        "summary": {"by_rank": context.run.stats, "history": state.log_history, "empty": empty, "epoch": state.epoch}
    }
