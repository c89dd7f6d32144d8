"""What each worker of `raysplit train` runs."""

import warnings
from dataclasses import replace
from typing import Any

import transformers
import trl

from raysplit.cli.data.corpus import Examples
from raysplit.cli.job import Job
from raysplit.core.convert import Row
from raysplit.hf.arguments import prepare_arguments
from raysplit.hf.dataset import StreamDataset
from raysplit.hf.source import Source
from raysplit.hf.trainer import prepare_trainer
from raysplit.stream.options import DEFAULT_TIMEOUT_S


class Counted:
    """A shard of a corpus as TRL's examples. It counts the rows with no text."""

    def __init__(self, examples: Examples, shard: Any) -> None:
        source = Source(shard, None, None, DEFAULT_TIMEOUT_S)
        recipe = examples.recipe(source.head)
        self._examples, self.empty = examples, 0
        self.dataset = StreamDataset(
            source, replace(recipe, calls=(replace(recipe.calls[0], keywords={"function": self._of_row}),))
        )

    def _of_row(self, row: Row) -> Row | None:
        example = self._examples.of_row(row)
        self.empty += example is None
        return example


class Telling(transformers.TrainerCallback):
    """Sends rank 0's progress to the driver, which draws the one bar."""

    def __init__(self, news: Any) -> None:
        self._news = news

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            self._news.tell.remote({"step": state.global_step, "steps": state.max_steps})

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if state.is_world_process_zero:
            self._news.tell.remote({name: logs[name] for name in ("loss", "eval_loss") if name in logs})


def train(job: Job, corpora: dict[str, Examples], use_gpu: bool, news: Any) -> None:
    import ray.train

    # DeepSpeed calls these for every layer, and torch warns every time.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # On CPUs, bf16 is slower than fp32 unless the processor has instructions for it.
    precision = {} if use_gpu or "bf16" in job.sft else {"bf16": False}
    args = prepare_arguments(job.sft_config(**precision, disable_tqdm=True))
    examples = {name: Counted(each, ray.train.get_dataset_shard(name)) for name, each in corpora.items()}
    sets = {f"{name}_dataset": each.dataset for name, each in examples.items()}
    trainer = prepare_trainer(trl.SFTTrainer(job.model, args=args, callbacks=[Telling(news)], **sets))
    trainer.remove_callback(transformers.PrinterCallback)
    examples["train"].empty = 0  # TRL has looked at the first row several times
    trainer.train(resume_from_checkpoint=job.resume or None)
    state, link = trainer.state, trainer.raysplit
    if "eval" in corpora and not any(
        "eval_loss" in each for each in state.log_history if each["step"] == state.global_step
    ):
        trainer.evaluate()
    trainer.save_model()
    empty = link.comm.gather("the summary", link.timeout, [examples["train"].empty]).sum()
    if state.is_world_process_zero:
        summary = {"by_rank": link.stats, "history": state.log_history, "empty": int(empty), "epoch": state.epoch}
        ray.get(news.tell.remote({"summary": summary}), timeout=link.timeout)
