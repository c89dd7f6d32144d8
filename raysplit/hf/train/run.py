"""The state of one train() on a stream: where it stands, what it has counted, and each batch's weight."""

import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from raysplit.cluster import compat
from raysplit.errors import BadRowError, InputError
from raysplit.health.logs import logger
from raysplit.hf.checkpoint.rates import read_schedule_again
from raysplit.hf.checkpoint.resume import Resume
from raysplit.hf.data.loader import batch_tokens, data_seed, model_inputs, open_stream
from raysplit.hf.data.sizes import Size
from raysplit.hf.parallel.ulysses import sequence_slice
from raysplit.hf.train import learning_rate
from raysplit.hf.train.context import BatchWeight
from raysplit.hf.train.loss import Weighting
from raysplit.hf.train.probe import check_packing
from raysplit.hf.train.progress import BatchGeometry, Progress
from raysplit.hf.train.recorder import Recorder
from raysplit.hf.train.settings import order_warning, wants_random_order
from raysplit.stream import shelf, waiting
from raysplit.stream.state import Position, SourcePosition
from raysplit.stream.stats import Stats
from raysplit.stream.step import Step

NO_LOSS_FIX = (
    "Every label is -100: max_length may cut each row before its answer starts, or the masks may be empty. "
    "`raysplit plan --show 3` shows which tokens have loss."
)
_ONLY_A_BUFFER = (
    "Nothing shuffles the training set, so it gets a buffer, which mixes only rows that lie within some thousands of "
    "each other. To shuffle all of it, use raysplit.read_files or Ray Data's random_shuffle()."
)
_PATIENCE = 50  # updates without any loss, from the start, after which a run is stopped
_SCHEDULE_SPENT = 0.99
_LOGGED = ("rows", "tokens", "fill", "moved", "dropped", "dropped_tokens", "truncated", "filler", "bad", "excluded")


class Run:
    def __init__(self, trainer: Weighting, resume: Resume | None) -> None:
        """Collective."""
        args, data = trainer.args, trainer.train_dataset
        self._trainer, self._context, self._comm = trainer, trainer.raysplit, trainer.raysplit.comm
        self.resume, self.stream = resume, open_stream(trainer, data, training=True)
        if self.stream is not data:  # the user may take the state of a stream of their own, and that must be whole
            self.stream.options = replace(self.stream.options, shelf=shelf.Shelf(Path(args.output_dir, shelf.FOLDER)))
        options = self.stream.options
        warning = order_warning(trainer, self.stream)  # every rank asks, since that is collective
        kept = resume.kept if resume else {}
        self.stream.inputs = self.stream.inputs.keeping_out(kept.get("exclude", {}))
        # A run that began before unshuffled data was shuffled by default keeps its order.
        self.may_shuffle = kept.get("may_shuffle", not (resume and resume.state and resume.state["version"] < 4))
        if self.may_shuffle and wants_random_order(trainer, data) and self.stream.shuffle(data_seed(args)):
            warning = _ONLY_A_BUFFER
        if warning and self._comm.rank == 0:
            logger.warning("%s", warning)
        self._size = Size.of(data, self.stream, self._context.at("reading the files' row counts"), args.max_steps <= 0)
        self._wrongly_sized: set[str] = set()  # the sources that the user has been told of
        self.rows = self._size.rows
        self._groups = trainer.raysplit.parallelism
        self.geometry = self._geometry()
        # Until rows have been packed or filtered, each is taken for one unit.
        estimate = math.ceil(
            args.num_train_epochs * self.geometry.updates(self.geometry.batches(self._units(self.rows or 1)))
        )
        exact, by_steps = (
            self._size.is_counted and not (options.transform or options.packing or options.max_tokens),
            args.max_steps > 0,
        )
        if not by_steps:
            learning_rate.check_schedule(trainer, self.rows is not None, exact)
        self.updates = args.max_steps if by_steps else max(1, estimate)  # as Trainer is first told
        needs_pacing = not (by_steps or exact) and learning_rate.deepspeed_needs_steps(trainer)
        self._deepspeed_pacing = learning_rate.DeepSpeedPacing(trainer) if needs_pacing else None
        self.paces_schedule = learning_rate.follows_progress(trainer)
        warmup = args.get_warmup_steps(estimate) if exact or args.warmup_steps >= 1 else 0
        self.progress = Progress(float(args.max_steps if by_steps else args.num_train_epochs), warmup)
        self.stats: list[Stats] = []  # by rank, since this train() began
        self.earlier = Stats()  # over all ranks, before the resume
        self._past_epochs, self._this_epoch = Stats(), Stats()  # this rank's
        self.weights: deque[BatchWeight] = deque()  # of the update's batches that are still to run
        self.last_weight: BatchWeight | None = None
        self._steps: deque[Step] = deque()  # of the same batches
        sharing = self._comm.world if options.updates_at_once else self._groups.group_size
        self.recorder = Recorder(Path(args.output_dir), self.stream.findings, self._comm.rank, sharing)
        self.record_is_due = False  # by rank 0's clock
        self.can_be_saved = True  # the stream stands at the end of an update
        self._logged = time.monotonic(), waiting.causes(Stats())  # when, and what had been waited for by then
        self._is_exact = exact or by_steps
        self.stopping: Literal["asked", "preempted"] | None = None  # at the end of this update, on every rank
        self._real = self._paid = 0  # tokens, and those that all ranks computed or waited for, since this train() began
        self._had_loss = resume is not None
        self._has_begun = False
        if self.stream.current is not None:  # an earlier train() has read from it
            self.stream.seek(Position())

    def _geometry(self) -> BatchGeometry:
        args, options = self._trainer.args, self.stream.options
        return BatchGeometry(
            self._groups.data_parallel_size(self._comm.world),
            args.per_device_train_batch_size,
            args.gradient_accumulation_steps,
            options.update_steps if self.stream.has_one_order and options.drop_last else options.steps_multiple_of,
            options.drop_last,
        )

    def _units(self, rows: float) -> float:
        """What the geometry counts of so many of the stream's rows or packs."""
        return rows

    @property
    def is_settled(self) -> bool:
        """Whether all that the stream has given has been trained, so that its state is the run's."""
        return True

    @property
    def epoch_is_over(self) -> bool:
        return self.stream.step is not None and self.stream.step.is_last and self.is_settled

    def restore(self) -> None:
        """Once `Trainer` has loaded its own state."""
        stream, progress, state = self.stream, self.progress, self._trainer.state
        if self.resume is not None:
            saved = self.resume.state or {}
            if saved.get("progress"):
                progress.restore(saved["progress"], self._context.start.has_new_schedule)
                self.earlier = Stats.of_state(saved["stats"])
            else:
                progress.updates, progress.rebase = state.global_step, True
            if saved.get("stream") and not self._trainer.args.ignore_data_skip:
                position = stream.decode(saved["stream"])
                stream.seek(replace(position, counter=state.global_step) if stream.options.accumulation else position)
            else:
                sources = {"": SourcePosition(first_read=0)}
                counter = state.global_step * (1 if stream.options.accumulation else self.geometry.accumulation)
                stream.seek(Position(epoch=int(state.epoch or 0), sources=sources, counter=counter))
                progress.epoch, progress.fraction = stream.epoch, 0.0
                progress.epoch_start, progress.epoch_units = progress.updates, 0
        stream.pass_finished_epoch()
        self.recorder.begin(self._context.at("starting the record"), self.resume.original if self.resume else None)
        self._logged = time.monotonic(), self._logged[1]

    def record(self, loss: Any) -> None:
        """Takes the loss of the batch that has just run."""
        span, weight = self._steps.popleft().span, self.last_weight
        assert span is not None and weight is not None
        self.recorder.add(self.progress.updates, span, loss, weight.scale)

    def write_record(self, wait: bool = False) -> None:
        """Collective."""
        self.recorder.take_notes(self.stream.step.span[0].epoch if self.stream.step and self.stream.step.span else 0)
        self.recorder.write(self._context.at("writing the record"), wait)

    @property
    def total_is_known(self) -> bool:
        """Whether the run's number of updates is no longer an estimate."""
        current, progress = self.stream.current, self.progress
        is_planned = current is not None and current.is_planned_to_its_end and progress.epoch + 1 >= progress.epochs
        return self._is_exact or is_planned or progress.finished

    @property
    def shown_total(self) -> int | None:
        if self._trainer.args.max_steps > 0:
            return self.updates
        return self.progress.total if self.total_is_known else self.progress.steady_total

    def waiting_shares(self) -> dict[str, float]:
        """The share of the time since the last call that the average rank has waited for data, and its parts."""
        (since, before), self._logged = self._logged, (time.monotonic(), waiting.causes(Stats.total(self.stats)))
        now, waited = self._logged
        shares = {name: (waited[name] - before[name]) / len(self.stats) / (now - since) for name in waited}
        parts = {f"stream/waiting_{name}": round(max(0, share), 4) for name, share in shares.items()}
        return {"stream/waiting": round(sum(shares.values()), 4), **parts}

    def state(self) -> dict[str, Any]:
        """Collective. This run's part of a checkpoint."""
        return {
            "stream": self.stream.state_dict() if self.stream.options.resumable else None,
            "progress": self.progress.state(),
            "stats": Stats.total([self.earlier, *self.stats]).state(),
        }

    def metrics(self) -> dict[str, float]:
        if not self.stats:
            return {}
        total = Stats.total([self.earlier, *self.stats])
        counts = {f"stream/{name}": value for name in _LOGGED if (value := getattr(total, name)) is not None}
        for source, own in total.sources.items():
            counts |= {f"stream/{source}/{name}": value for name, value in asdict(own).items()}
        if self._real:
            counts["stream/useful"] = round(self._real / self._paid, 4)
        return {**counts, "stream/waited_s": round(max(each.waited_s for each in self.stats), 3)}

    def next_update(self, epoch: Iterator[Any], most: int) -> list[Any]:
        """Collective. The batches of one update, which never reaches into the next epoch."""
        trainer, stream, progress = self._trainer, self.stream, self.progress
        check_packing(trainer, stream)
        batches, steps = self._pull(epoch, most)
        if not batches:
            return []
        self._steps = deque(steps)
        batches, weight = self._weigh(batches, steps)
        geometry, units = self.geometry, sum(step.total for step in steps)
        if stream.options.max_tokens:  # the forecast counts batches
            geometry, units = replace(geometry, batch_size=1), len(steps) * geometry.world
        self._advance(geometry, len(steps), units)
        self._had_loss |= weight > 0
        if self.epoch_is_over or progress.finished or progress.updates in (_PATIENCE, trainer.args.max_steps):
            stream.findings.check_some_differ()
            if not self._had_loss:
                raise InputError(f"No token has had loss in {progress.updates} updates. {NO_LOSS_FIX}")
        return batches

    def _pull(self, epoch: Iterator[Any], most: int) -> tuple[list[Any], list[Step]]:
        """Collective. The batches of what the stream takes for an update."""
        stream, batches, steps = self.stream, [], []
        try:
            for batch in epoch:
                step = stream.step
                assert step is not None
                batches.append(batch)
                steps.append(step)
                if len(batches) == most or step.is_last or (stream.options.accumulation and step.ends_update):
                    break
        except BadRowError:
            self.can_be_saved = stream.current is None or stream.current.take_back(len(batches))
            raise
        self.recorder.take_notes(stream.epoch if steps else stream.epoch - 1)
        if steps:
            self.progress.begin_epoch(stream.epoch)
        return batches, steps

    def _advance(self, geometry: BatchGeometry, steps: int, units: int, waiting: int = 0) -> None:
        """Moves the progress on by an update. So many units are `waiting` that the stream has given already."""
        stream, progress = self.stream, self.progress
        assert stream.current is not None
        later_epochs = math.ceil(progress.epochs - progress.epoch - 1) if stream.inputs.mix else 0
        ahead = list(map(self._units, stream.current.forecast(self._size.by_source, later_epochs) or []))
        has_new_rate = not self._has_begun and (progress.rebase or self._context.start.has_new_rates)
        self._has_begun = True
        progress.advance(geometry, steps, units, self.epoch_is_over, ahead[0] + waiting if ahead else None, ahead[1:])
        if self._deepspeed_pacing:
            self._deepspeed_pacing.pace(progress)
        if has_new_rate and (self.paces_schedule or self._deepspeed_pacing):
            self._set_first_rate()
        if self._trainer.args.max_steps <= 0:
            self._check_sizes()

    def _set_first_rate(self) -> None:
        """Only the first update after a resume shows how long the run now is, and so which rate that update has."""
        progress = self.progress
        after, progress.schedule = progress.schedule, progress.schedule_before
        read_schedule_again(self._trainer)
        progress.schedule = after

    def _check_sizes(self) -> None:
        """Stops a run whose learning rate has run out long before its rows. Smaller errors get a warning."""
        assert self.stream.current is not None
        has_run_out = (self.paces_schedule or self._deepspeed_pacing) and self.progress.schedule > _SCHEDULE_SPENT
        for error in self._size.errors(self.stream.current.rounds.sources):
            if has_run_out and error.ends_the_schedule_early and not error.is_counted:
                raise InputError(f"{error} Then start again, or resume from an earlier checkpoint.")
            if self._comm.rank == 0 and error.name not in self._wrongly_sized:
                self._wrongly_sized.add(error.name)
                logger.warning("%s", error)

    def _meet(self, mine: Any) -> list[Any]:
        """Collective. Gathers `mine`. The same message carries the stats, and whatever else an update must agree on."""
        own = [mine, self._count().state(), self._reason_to_stop(), self.recorder.has_paused]
        everyone = self._context.at(f"update {self.progress.updates + 1}").gather_json(own)
        given, stats, reasons, paused = zip(*everyone, strict=True)
        self.stats = [Stats.of_state(each) for each in stats]
        self.stopping, self.record_is_due = next(filter(None, reasons), None), paused[0]
        return list(given)

    def _weigh(self, batches: list[Any], steps: list[Step]) -> tuple[list[Any], int]:
        """Collective. The batches as the model takes them, and the update's weight."""
        trainer, stream = self._trainer, self.stream
        with self._context.at(f"update {self.progress.updates + 1}").fail_together():
            batches = [model_inputs(trainer, stream, batch) for batch in batches]
            weights = [trainer.batch_weight(batch, step.size) for batch, step in zip(batches, steps, strict=True)]
            tokens = [batch_tokens(batch, step) for batch, step in zip(batches, steps, strict=True)]
            own, shares = zip(*map(self._own_part, batches), strict=True)
        # Under tensor parallelism a group's ranks all see the whole batch, and only the first counts it.
        own_sizes = [step.size * (self._comm.rank % self._groups.tensor == 0) for step in steps]
        totals, sizes, counts = zip(*self._meet([sum(weights), own_sizes, tokens]), strict=True)
        totals, counts = totals[:: self._groups.group_size], counts[:: self._groups.group_size]
        real, padded = np.array(counts).T
        self._real += int(real.sum())
        self._paid += int(padded.max(axis=1).sum()) * len(counts)
        each = self.geometry.world / max(1, sum(totals))
        by_batch = zip(weights, zip(*sizes, strict=True), shares, strict=True)
        self.weights = deque(
            BatchWeight(count, list(by_rank), count * share * each) for count, by_rank, share in by_batch
        )
        return list(own), sum(totals)

    def _own_part(self, batch: Any) -> tuple[Any, float]:
        """What this rank computes of its batch, and that part's share of the loss."""
        if (parts := self._groups.sequence) == 1:
            return batch, 1
        return sequence_slice(batch, self.geometry.batch_size, self._comm.rank % parts, parts)

    def _reason_to_stop(self) -> str | None:
        """Why to stop, if at all. It travels with the update's weights, so asking costs no message of its own."""
        if self._trainer.raysplit.stop_asked:
            return "asked"
        return "preempted" if compat.in_train_worker() and compat.is_being_preempted() else None

    def _count(self) -> Stats:
        if self._this_epoch is not self.stream.stats:
            self._past_epochs.add(self._this_epoch)
            self._this_epoch = self.stream.stats
        return Stats.total([self._past_epochs, self._this_epoch])
