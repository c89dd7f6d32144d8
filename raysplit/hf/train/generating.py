"""GRPO, RLOO and distillation on a stream. Sampling, rewards and losses stay TRL's: this keeps fillers out of them."""

import contextlib
import functools
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import datasets
import torch

from raysplit.health.logs import logger
from raysplit.hf.checkpoint.resume import Resume
from raysplit.hf.data.as_dataset import as_dataset
from raysplit.hf.replacing import replacing
from raysplit.hf.train.call import Calling
from raysplit.hf.train.context import BatchWeight
from raysplit.hf.train.evaluate import Evaluation, StreamLoader
from raysplit.hf.train.pace import Counting
from raysplit.hf.train.progress import Update
from raysplit.hf.train.run import Run
from raysplit.hf.trl import fillers
from raysplit.hf.trl.prompts import Generations, Slice
from raysplit.stream.interface import Step


class GenerationRun(Run):
    """Each batch of its stream is a generation's prompts. `Trainer` gets it once for each step that trains on it."""

    def __init__(self, trainer: Any, resume: Resume | None) -> None:
        self._sizes = Generations.of(trainer.args, trainer.raysplit.comm.world)
        self._waiting: deque[tuple[Slice, Step]] = deque()  # the steps that are left of the cycle
        self._losses: list[torch.Tensor] = []  # of its steps on one generation
        self._recorded: Step | None = None
        self._real_share = 1.0  # of the cycle's rows
        self.update_steps = 1
        super().__init__(trainer, resume)
        args, updates = trainer.args, self._sizes.cycle_updates
        saves_inside_one = args.save_strategy == "steps" and args.save_steps >= 1 and args.save_steps % updates
        if saves_inside_one and self._context.comm.rank == 0:
            logger.warning("A generation lasts %d updates, so each checkpoint waits for the end of one.", updates)

    def _counting(self) -> Counting:
        """It counts completions, fillers included, once for each iteration."""
        geometry = replace(super()._counting().geometry, multiple=1, drop_last=False)
        return Counting(geometry, self._completions)

    def _completions(self, prompts: float) -> float:
        whole = math.floor if self.stream.batches.drop_last else math.ceil
        return whole(round(prompts) / self._sizes.prompts) * self._sizes.steps * self._step_rows

    @property
    def _step_rows(self) -> int:
        return self._context.comm.world * self._trainer.args.per_device_train_batch_size

    @property
    def is_settled(self) -> bool:
        return not self._waiting

    def next_update(self, epoch: Iterator[Any], most: int) -> list[Any]:
        if not self._waiting and not self._begin_cycle(epoch):
            return []
        batches, steps = zip(*(self._waiting.popleft() for _ in range(min(most, len(self._waiting)))), strict=True)
        self.update_steps = len(steps)
        self._meet(None)
        update = Update(len(steps), len(steps) * self._step_rows, self.epoch_is_over)
        self.pace.advance(self.counting.geometry, update, waiting=len(self._waiting) * self._step_rows)
        # Which rows of a step are fillers shows only once TRL has shuffled them.
        weight = BatchWeight(1, [1] * self._context.comm.world)
        self._to_run = deque((weight, step) for step in steps)
        return list(batches)

    def _begin_cycle(self, epoch: Iterator[Any]) -> bool:
        batches, steps = self._pull(epoch, self._sizes.in_a_cycle)
        self._waiting.extend(each for each in zip(batches, steps, strict=True) for _ in range(self._sizes.steps))
        self._real_share = sum(step.total for step in steps) / max(1, len(steps) * self._sizes.prompts)
        # TRL finds its place in a generation by this count, and would work it out from the step after a resume.
        self._trainer._step = 0
        self._trainer._buffered_inputs = []
        return bool(batches)

    def row_scale(self, rows: int) -> float:
        """What turns a mean over so many real rows into its part of the update's mean."""
        return rows * self._context.comm.world / (self._real_share * self._step_rows * self.update_steps)

    def end_batch(self, loss: Any, row_losses: Any = None) -> None:
        """A prompt is recorded once, with the first update that trains on it."""
        _, step = self._to_run.popleft()
        if step is self._recorded:
            return
        self._losses.append(loss.detach())
        if not self._to_run or self._to_run[0][1] is not step:
            assert step.span is not None
            share = len(self._losses) / self.update_steps
            self.recorder.add(self.progress.updates, step.span, torch.stack(self._losses).sum(), share)
            self._losses = []
            self._recorded = step


class GenerationLoader(StreamLoader):
    def _steps(self) -> Iterator[tuple[Any, Step]]:
        return ((batch, replace(step, size=batch.real)) for batch, step in super()._steps())

    def _batch_ids(self) -> None:
        """There are no predictions to match them to."""


class Generating(Evaluation, Calling):
    """It goes in front of all other classes."""

    _metrics: dict[str, dict[str, list[Any]]]
    raysplit_slice: Slice | None = None  # that is being generated for

    @property
    def _trl(self) -> Any:
        return super()

    @property
    def _generation_run(self) -> GenerationRun:
        assert isinstance(self._stream_run, GenerationRun)
        return self._stream_run

    @property
    def _own_metrics(self) -> dict[str, list[Any]]:
        return self._metrics["train" if self.model.training else "eval"]

    def _scoring_once(self, data: Any, get_own_loader: Callable[[], Any], any_order: bool) -> Any:
        if isinstance(data, datasets.Dataset) and data.format["type"] != "custom":
            comm, step = self.raysplit.comm, self.raysplit.comm.world
            own = data.with_format("arrow")[list(range(comm.rank, len(data), step))]
            data = as_dataset([own] if len(own) else [], timeout=self.raysplit.timeout)
        return GenerationLoader(self, data, False) if hasattr(data, "is_raysplit_stream") else get_own_loader()

    def batch_weight(self, batch: Any, size: int) -> int:
        """In evaluation GRPO's losses over tokens are each rank's part of one mean, and the others are its own mean."""
        kind = self.raysplit.kind
        return batch.real_in_all if kind.mean_over == "rows" and kind.loss_is_over_generated_tokens(self.args) else size

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        context = self.raysplit
        with self._generating(), replacing(context, batch=None):
            if not (isinstance(inputs, Slice) and inputs.fillers_in_all):
                return self._trl._generate_and_score_completions(inputs)
            divergences = len(self._own_metrics.get("kl", ()))
            with replacing(self, raysplit_slice=inputs):
                made = self._trl._generate_and_score_completions(inputs)
            return fillers.taken_out(self, inputs, made, len(self._own_metrics.get("kl", ())) > divergences)

    @contextlib.contextmanager
    def _generating(self) -> Iterator[None]:
        """Each token that is sampled counts as progress. Rewards and vLLM get the watchdog's longer limit."""
        pulse = self.raysplit.comm.pulse
        model = self.accelerator.unwrap_model(self.model)
        note = torch.compiler.disable(lambda *_: pulse.note_progress())
        with pulse.during("generating", patient=True), model.get_input_embeddings().register_forward_pre_hook(note):
            yield

    def _generate(self, prompts: list[Any]) -> Any:
        if (own := self.raysplit_slice) is None:
            return self._trl._generate(prompts)
        with replacing(self.accelerator, gather=functools.partial(fillers.gather, self.accelerator.gather, own)):
            return self._trl._generate(prompts)

    def _calculate_rewards(self, *arguments: Any) -> torch.Tensor:
        if (own := self.raysplit_slice) is None:
            return self._trl._calculate_rewards(*arguments)
        with fillers.kept_from_rewards(self, own):
            rewards = self._trl._calculate_rewards(*arguments)
        rewards[own.real_in_all :] = torch.nan
        return rewards

    def _get_per_token_logps_and_entropies(self, *arguments: Any, **keywords: Any) -> Any:
        logps, *rest = self._trl._get_per_token_logps_and_entropies(*arguments, **keywords)
        if self.raysplit_slice is not None:
            logps[self.raysplit_slice.real :] = 0
        return logps, *rest

    def compute_loss(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        context = self.raysplit
        if context.batch is None:  # the rows are in memory
            return super().compute_loss(model, inputs, *arguments, **keywords)
        sizes = [len(inputs["completion_ids"])] * context.comm.world
        if fillers.IS_REAL in inputs:
            inputs, count = fillers.real_rows(inputs)
            sizes = context.at("the fillers of a generation").gather([count])[:, 0].tolist()
        count = sizes[context.comm.rank]
        scale = 1.0
        if self.model.training and not context.kind.loss_is_over_generated_tokens(self.args):
            scale = self._generation_run.row_scale(count)
        elif self.model.training and context.kind.mean_over == "rows":
            scale = 1 / self._generation_run.update_steps  # which GRPO would have divided by
        with self.weighing(BatchWeight(count, sizes, scale)), fillers.kept_from_metrics(self, self._own_metrics, sizes):
            return super().compute_loss(model, inputs, *arguments, **keywords)

    def training_step(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        loss = super().training_step(model, inputs, *arguments, **keywords)
        times = self._metrics["train"]["step_time"]
        if isinstance(inputs, Slice) and self._stream_run.update_is_over:  # TRL has taken each step for an update
            steps = self._generation_run.update_steps
            times[-steps:] = [sum(times[-steps:])]
        return loss
