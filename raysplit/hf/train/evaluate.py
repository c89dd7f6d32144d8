"""Evaluation: each row is scored once, and the loss is a mean over all of them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DistributedSampler
from transformers.trainer_utils import EvalLoopOutput

from raysplit.arrow import convert
from raysplit.errors import InputError
from raysplit.hf.data import in_memory
from raysplit.hf.data.collating import model_inputs
from raysplit.hf.data.dataset import StreamDataset
from raysplit.hf.data.opening import PREDICTING, SCORING, is_streamed, open_stream
from raysplit.hf.parallel.ulysses import check_right_padded
from raysplit.hf.replacing import replacing
from raysplit.hf.train import probe
from raysplit.hf.train.context import BatchWeight
from raysplit.hf.train.loss import Weighting
from raysplit.hf.train.support import can_weigh_batches
from raysplit.stream.interface import BatchStream, Step


class EvalLoader:
    """One pass over an evaluation set. It takes the place of the data loader, also for accelerate."""

    remainder = 0  # accelerate trims nothing from the last batch

    def __init__(self, trainer: Weighting) -> None:
        self._trainer = trainer
        self.end_of_dataloader = False
        self.ids: list[Any] | None = None
        self._loss_sum = 0.0
        self._weight = 0
        self._loss_comes_next = False

    def _steps(self) -> Iterator[tuple[Any, Step]]:
        raise NotImplementedError

    def _rows(self) -> int:
        """The rows that this rank has scored, and no other has."""
        raise NotImplementedError

    def _inputs(self, batch: Any) -> Any:
        return batch

    def _batch_ids(self) -> list[Any] | None:
        return None

    def __iter__(self) -> Iterator[Any]:
        trainer, context = self._trainer, self._trainer.raysplit
        self.ids = []
        self._loss_sum = 0.0
        self._weight = 0
        for batch, step in self._steps():
            with context.at("an evaluation batch").fail_together():
                inputs = self._inputs(batch)
                weight = trainer.batch_weight(inputs, step.size)
                if context.parallelism.sequence > 1:
                    check_right_padded(inputs)
            is_copy = context.comm.rank % context.parallelism.tensor > 0  # of its group's batch
            mine = [0, []] if is_copy else [step.size, self._batch_ids()]
            everyone = context.at("an evaluation batch").gather_json(mine)
            sizes, ids = zip(*everyone, strict=True)
            if None in ids:
                self.ids = None
            elif self.ids is not None:
                self.ids.extend(each for part in ids for each in part)
            self.end_of_dataloader = step.is_last
            with trainer.weighing(BatchWeight(weight, list(sizes))):
                yield inputs
        # compute_metrics comes next, on all predictions at once.
        context.comm.pulse.enter(context.comm.pulse.phase, patient=True)

    def record(self, loss: Any) -> None:
        share = self._trainer.raysplit.batch
        self._loss_comes_next = loss is not None
        if loss is not None and share is not None and share.weight:
            self._loss_sum += float(loss) * share.weight
            self._weight += share.weight

    def gather(self, tensors: Any) -> Any:
        context = self._trainer.raysplit
        if self._loss_comes_next and context.batch is not None:
            # Trainer repeats the loss for a full batch, and compute_metrics expects one for each row.
            tensors = tensors[:1].repeat(max(1, context.batch.sizes[context.comm.rank]))
        self._loss_comes_next = False
        return self._trainer.gather_real(tensors)

    def totals(self) -> tuple[float, int]:
        """Collective. The mean loss, which is 0 if no label counts, and the rows."""
        context = self._trainer.raysplit
        mine = [self._loss_sum, self._weight, self._rows()]
        everyone = context.at("the end of an evaluation").gather_json(mine)
        loss, weight, rows = map(sum, zip(*everyone, strict=True))
        return loss / max(1, weight), rows


class StreamLoader(EvalLoader):
    def __init__(self, trainer: Weighting, data: StreamDataset | BatchStream, any_order: bool) -> None:
        super().__init__(trainer)
        self.stream = open_stream(trainer, trainer.raysplit.kind, data, SCORING if any_order else PREDICTING)
        self._id_column = (
            data.source.id_column if isinstance(data, StreamDataset) else self.stream.first_source.id_column
        )

    def _steps(self) -> Iterator[tuple[Any, Step]]:
        probe.check_stream(self._trainer, self.stream)
        for batch in self.stream:
            assert self.stream.step is not None
            yield batch, self.stream.step
        self.stream.close()

    def _rows(self) -> int:
        return self.stream.stats.rows

    def _inputs(self, batch: Any) -> Any:
        return model_inputs(self._trainer, self.stream, batch)

    def _batch_ids(self) -> list[Any] | None:
        table = self.stream.rows_of_batch()
        if self._id_column is None or (table.num_rows and self._id_column not in table.column_names):
            return None
        ids = convert.to_values(table[self._id_column]) if table.num_rows else []
        return [each if isinstance(each, int | float | str | None) else str(each) for each in ids]


class MemoryLoader(EvalLoader):
    def __init__(self, trainer: Weighting, loader: Any, any_order: bool) -> None:
        super().__init__(trainer)
        self.dataset = loader.dataset
        self._loader = loader
        self._any_order = any_order
        self._scored = 0
        comm, tensor = trainer.raysplit.comm, trainer.raysplit.parallelism.tensor
        self._part = comm.rank // tensor
        self._parts = comm.world // tensor
        self._is_copy = comm.rank % tensor > 0  # of its group's batch

    def __len__(self) -> int:
        return -(-len(self._loader) // self._parts)

    def _steps(self) -> Iterator[tuple[Any, Step]]:
        args = self._trainer.args
        packs = getattr(args, "packing", False) if getattr(args, "eval_packing", None) is None else args.eval_packing
        probe.check_rows_in_memory(self._trainer, args.per_device_eval_batch_size, packs)
        self._scored = 0
        for batch, step in in_memory.steps_of(self._loader, self._part, self._parts, self._any_order):
            self._scored += 0 if self._is_copy else step.size
            yield batch, step

    def _rows(self) -> int:
        return self._scored


class Evaluation(Weighting):
    _eval_loader: EvalLoader | None = None

    @property
    def row_ids(self) -> list[Any] | None:
        """The `id_column` value behind each prediction of the latest `evaluate` or `predict`."""
        return self.raysplit.row_ids

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data: Any = self.eval_dataset
        if isinstance(eval_dataset, str):
            data = data[eval_dataset]
        elif eval_dataset is not None:
            data = eval_dataset
        only_loss = self.compute_metrics is None or self.args.prediction_loss_only
        return self._scoring_once(data, functools.partial(super().get_eval_dataloader, eval_dataset), only_loss)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._scoring_once(test_dataset, functools.partial(super().get_test_dataloader, test_dataset), False)

    def _scoring_once(self, data: Any, get_own_loader: Callable[[], Any], any_order: bool) -> Any:
        if is_streamed(data):
            return StreamLoader(self, data, any_order)
        if not can_weigh_batches(self, self.raysplit.kind):
            return get_own_loader()
        loader, is_whole = in_memory.unprepared(self, get_own_loader)
        if is_whole:
            return MemoryLoader(self, loader, any_order)
        sampler = getattr(loader, "sampler", None)
        if isinstance(sampler, DistributedSampler) and sampler.total_size != len(data):
            raise InputError(
                f"This trainer's own sampler scores {sampler.total_size:,} rows, and its evaluation set has "
                f"{len(data):,}. Remove the sampler, and raysplit gives each row to one rank."
            )
        return get_own_loader()

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        self.raysplit.row_ids = None
        with self.raysplit.comm.pulse.during("evaluating"):
            if not isinstance(dataloader, EvalLoader):
                return super().evaluation_loop(*arguments)
            self.accelerator.gradient_state._add_dataloader(dataloader)
            try:
                with replacing(self, _eval_loader=dataloader, gather_function=dataloader.gather):
                    output = super().evaluation_loop(*arguments)
            finally:
                self.accelerator.gradient_state._remove_dataloader(dataloader)
            loss, rows = dataloader.totals()
        if output.metrics is not None and f"{metric_key_prefix}_loss" in output.metrics:
            output.metrics[f"{metric_key_prefix}_loss"] = loss
        self.raysplit.row_ids = dataloader.ids
        return output._replace(num_samples=rows)

    def prediction_step(self, *arguments: Any, **keywords: Any) -> Any:
        result = super().prediction_step(*arguments, **keywords)
        self.raysplit.comm.pulse.beat()
        if self._eval_loader is not None:
            self._eval_loader.record(result[0])
        return result
