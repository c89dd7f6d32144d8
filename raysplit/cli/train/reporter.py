"""What rank 0 of `raysplit train` tells the driver while it trains."""

import time
from typing import Any

import transformers
from tqdm import tqdm

from raysplit.hf.train.call import Calling

_SHOWN = ("loss", "grad_norm", "learning_rate", "epoch", "accuracy", "margin", "reward", "kl")
_SHORTER = {"rewards/accuracies": "accuracy", "rewards/margins": "margin"}


class ProgressReporter(transformers.TrainerCallback):
    """The driver draws the one bar, or prints `in_lines`."""

    def __init__(self, progress: Any, trainer: Calling, in_lines: bool) -> None:
        self._progress = progress
        self._trainer = trainer
        self._in_lines = in_lines
        # The time, the update and the tokens: of the first line, and of the latest.
        self._first = self._latest = (0.0, 0, 0)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if resume := self._trainer._stream_run.resume:
            self._progress.say.remote(f"Resuming from {resume.source}, after update {resume.step}.")
        self._progress.say.remote("Preparing the first batches.")
        self._first = self._latest = self._now(state)

    def _now(self, state: Any) -> tuple[float, int, int]:
        read = sum(each.tokens for each in self._trainer._stream_run.stats.by_rank)
        return (
            time.monotonic(),
            state.global_step,
            state.num_input_tokens_seen if self._trainer.raysplit.kind.generates else read,
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        run = self._trainer._stream_run
        self._progress.tell.remote(
            {"step": state.global_step, "steps": run.pace.shown_total, "known": run.pace.total_is_known}
        )
        if self._first[1] == state.global_step - 1 == (run.resume.step if run.resume else 0) and not control.should_log:
            self._first = self._latest = self._now(state)  # the first update holds the start of the stream

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        logs = {_SHORTER.get(name, name): value for name, value in logs.items()}
        run = self._trainer._stream_run
        self._progress.tell.remote({name: logs[name] for name in ("loss", "eval_loss") if name in logs})
        shown = [name for name in _SHOWN if logs.get(name) is not None]
        shown = [name for name in logs if name.startswith("eval_") and name.endswith("_loss")] + shown
        if self._in_lines and any(name.endswith("loss") for name in shown):
            values = [f"{name} {logs[name]:.4g}" for name in shown] + (self._speeds(state) if "loss" in logs else [])
            total = f"{'~' * (not run.pace.total_is_known)}{run.pace.shown_total or '?'}"
            self._progress.say.remote(f"step {state.global_step}/{total}: {', '.join(values)}")

    def _speeds(self, state: Any) -> list[str]:
        (then, _, earlier) = self._latest
        self._latest = self._now(state)
        (now, step, tokens) = self._latest
        (began, first, _) = self._first
        left = tqdm.format_interval((state.max_steps - step) * (now - began) / max(1, step - first))
        return [*[f"{(tokens - earlier) / (now - then):,.0f} tokens/s"] * (tokens > 0), f"{left} left"]
