"""`Trainer`'s own loop, run over a stream: epochs end on the batch known to be last."""

import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from transformers import ProgressCallback, TrainerCallback, TrainerControl, TrainerState

from raysplit.cluster.shard import describe
from raysplit.core.errors import InputError
from raysplit.core.stats import Stats
from raysplit.health.logs import logger
from raysplit.health.pulse import pulse
from raysplit.hf import schedule
from raysplit.hf.dataset import StreamDataset
from raysplit.hf.link import Share
from raysplit.hf.loader import model_inputs, open_stream
from raysplit.hf.loss import Weighting
from raysplit.hf.probe import check_packing
from raysplit.hf.progress import Progress, Shape
from raysplit.hf.settings import order_warning
from raysplit.stream.iterator import Stream
from raysplit.stream.state import Position

NO_LOSS_FIX = (
    "Every label is -100: max_length may cut each row before its answer starts, or the masks may be empty. "
    "`raysplit plan --show 3` shows which tokens have loss."
)
_PATIENCE = 50  # updates without any loss, from the start, after which a run is stopped
_ENDLESS = 10**12  # the updates that Trainer is told an epoch has, so that it never ends one by counting


class Training(Weighting):
    _shares: deque[Share]  # of the update's batches that are still to run
    _last_share: Share | None = None
    _counting: Stats | None  # those of the epoch under way
    lr_scheduler: Any
    _tr_loss: torch.Tensor

    def get_train_dataloader(self) -> Any:
        data: Any = self.train_dataset
        return open_stream(self, data, training=True)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[int, int, int, int, int, int, int]:
        stream: Stream = dataloader
        link, options, (comm, facts) = self.raysplit, stream.options, stream.connect()
        given = self.train_dataset.source.num_rows if isinstance(self.train_dataset, StreamDataset) else None
        counted = facts.rows or (
            None if given or facts.estimate or args.max_steps > 0 else self._rows_in_footers(stream)
        )
        self._rows = counted or given or facts.estimate
        if comm.rank == 0 and (warning := order_warning(args, stream, facts)):
            logger.warning("%s", warning)
        self._had_loss = False
        self._shape = shape = Shape(
            comm.world,
            args.per_device_train_batch_size,
            args.gradient_accumulation_steps,
            options.steps_multiple_of,
            options.drop_last,
        )
        # Until rows have been packed or filtered, each is taken for one unit.
        estimate = math.ceil(args.num_train_epochs * shape.updates(shape.batches(self._rows or 1)))
        exact = counted is not None and not options.derived
        by_steps = args.max_steps > 0
        if not by_steps:
            schedule.check_schedule(self, self._rows is not None, exact)
        self._paced = schedule.follows_progress(self)
        warmup = args.get_warmup_steps(estimate) if exact or args.warmup_steps >= 1 else 0
        link.progress = Progress(float(args.max_steps if by_steps else args.num_train_epochs), warmup)
        link.stream, link.stats, link.earlier = stream, [], Stats()
        self._past_epochs, self._counting = Stats(), None
        if stream.current is not None:  # an earlier train() has read from it
            stream.seek(Position())
        steps = args.max_steps if by_steps else max(1, estimate)
        batch = shape.world * shape.batch_size * shape.accumulation
        epochs = math.ceil(link.progress.epochs)
        return epochs, _ENDLESS, self._rows or 0, steps * batch, batch, _ENDLESS * shape.accumulation, steps

    def _rows_in_footers(self, stream: Stream) -> int | None:
        comm, timeout, label = self.raysplit.comm, stream.options.timeout, "reading the files' row counts"
        with comm.together(label, timeout):
            rows = describe(stream.shard, comm.world, timeout, footers=True).rows if comm.rank == 0 else None
        return comm.gather_json(label, timeout, rows)[0]

    def _init_training_state(self, max_steps: int, updates: int, epochs: int, checkpoint: Any, trial: Any) -> Any:
        super()._init_training_state(max_steps, updates, epochs, checkpoint, trial)
        stream, progress = self._run
        if checkpoint is not None:
            self._restore(self.raysplit.saved)
            self._had_loss = True
        if stream.position.finished:
            stream.seek(stream.position.next_epoch(stream.position.usage))
        if self.args.max_steps > 0:
            return (epochs if self.state.global_step >= max_steps else stream.epoch), 0
        self.state.max_steps = progress.total or max_steps
        return (epochs if progress.finished else stream.epoch), 0

    def _restore(self, saved: dict[str, Any] | None) -> None:
        stream, progress = self._run
        if saved and saved["progress"]:
            progress.restore(saved["progress"])
            self.raysplit.earlier = Stats(**saved["stats"])
        else:
            progress.updates, progress.rebase = self.state.global_step, True
        if saved and saved["stream"] and not self.args.ignore_data_skip:
            stream.load_state_dict(saved["stream"])
        else:
            stream.seek(Position(int(self.state.epoch or 0), first_read=0))
            progress.epoch, progress.fraction = stream.epoch, 0.0
            progress.epoch_start, progress.epoch_units = progress.updates, 0

    @property
    def _run(self) -> tuple[Stream, Progress]:
        assert self.raysplit.stream is not None and self.raysplit.progress is not None
        return self.raysplit.stream, self.raysplit.progress

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None and getattr(self, "_paced", False):
            optimizer = self.optimizer if optimizer is None else optimizer
            self.lr_scheduler = schedule.progress_scheduler(self.args, optimizer, self._run[1])
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        """The batches of one update, which never reaches into the next epoch."""
        link, (stream, progress) = self.raysplit, self._run
        check_packing(self, stream)
        batches, steps = [], []
        for batch in epoch_iterator:
            assert stream.step is not None
            batches.append(batch)
            steps.append(stream.step)
            if len(batches) == num_batches or stream.step.is_last:
                break
        progress.begin_epoch(stream.epoch if batches else progress.epoch)
        if not batches:  # a resume found nothing left in its epoch
            self.control.should_epoch_stop = True
            return [], None
        label = f"update {progress.updates + 1}"
        with link.comm.together(label, link.timeout):
            batches = [model_inputs(self, stream, batch) for batch in batches]
            weights = [self.batch_weight(batch, step.size) for batch, step in zip(batches, steps, strict=True)]
        mine = [sum(weights), [step.size for step in steps], vars(self._count(stream))]
        totals, sizes, stats = zip(*link.comm.gather_json(label, link.timeout, mine), strict=True)
        link.stats = [Stats(**each) for each in stats]
        each = link.comm.world / max(1, sum(totals))
        by_batch = zip(weights, zip(*sizes, strict=True), strict=True)
        self._shares = deque(Share(weight, list(by_rank), weight * each) for weight, by_rank in by_batch)
        assert stream.current is not None
        left = stream.current.units_left(self._rows)
        progress.advance(self._shape, len(steps), sum(step.total for step in steps), steps[-1].is_last, left)
        self._had_loss |= sum(totals) > 0
        ends = steps[-1].is_last or progress.finished or progress.updates in (_PATIENCE, self.args.max_steps)
        if ends and not self._had_loss:
            raise InputError(f"No token has had loss in {progress.updates} updates. {NO_LOSS_FIX}")
        return batches, None

    def _count(self, stream: Stream) -> Stats:
        if self._counting is not stream.stats:
            self._past_epochs.add(self._counting or Stats())
            self._counting = stream.stats
        return Stats.total([self._past_epochs, stream.stats])

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        self._last_share = self._shares.popleft()
        with self.sharing(self._last_share):
            return super().training_step(model, inputs, self._get_num_items_in_batch([inputs], self.args.device))

    def floating_point_ops(self, inputs: Any) -> int:
        is_filler = self._last_share is not None and not self._last_share.sizes[self.raysplit.comm.rank]
        return 0 if is_filler else super().floating_point_ops(inputs)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        with self.sharing(self._last_share):
            super()._track_num_input_tokens(inputs)

    def _finalize_training(self, trial: Any, num_train_samples: int, start_time: float) -> Any:
        self._run[0].close()
        self._tr_loss = self.accelerator.gather(self._tr_loss).mean()  # since the last log; one rank's is no mean
        with pulse.during("finishing", patient=True):
            return super()._finalize_training(trial, num_train_samples, start_time)

    def log(self, logs: dict[str, float], *arguments: Any, **keywords: Any) -> None:
        link = self.raysplit
        if link.stats and ("loss" in logs or "train_loss" in logs):
            logs.update(link.stream_metrics())
            if logs.get("train_runtime"):
                logs["train_samples_per_second"] = round(Stats.total(link.stats).rows / logs["train_runtime"], 3)
        super().log(logs, *arguments, **keywords)


class Pacing(TrainerCallback):
    """Tells the other callbacks, which it goes before, where the run stands."""

    def __init__(self, trainer: Training) -> None:
        self._trainer = trainer

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        stream, progress = self._trainer._run
        state.epoch = progress.epoch + progress.fraction
        if stream.step is not None and stream.step.is_last:
            control.should_epoch_stop = True
        if args.max_steps > 0:
            state.num_train_epochs = progress.epoch + 1
            return
        state.max_steps = progress.total or state.global_step + 1
        for kind, ratio in schedule.ratio_intervals(args).items():
            # Trainer acts when the step is a multiple of the interval.
            setattr(state, f"{kind}_steps", state.global_step + (not progress.is_due(kind, ratio)))
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
                callback.training_bar.total = progress.total

    def on_epoch_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._trainer._run[0].step is None:
            control.should_training_stop = False  # Trainer takes a resumed epoch with nothing left for an empty set
