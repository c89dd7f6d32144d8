"""The state of one train() on a stream: where it stands, what it has counted, and each batch's weight."""

import math
from collections import deque
from collections.abc import Iterator
from typing import Any, Literal

from raysplit.cluster import compat
from raysplit.cluster.shard import describe
from raysplit.core.errors import InputError
from raysplit.core.stats import Stats
from raysplit.health.logs import logger
from raysplit.hf import schedule
from raysplit.hf.checkpoint import Resume
from raysplit.hf.context import BatchWeight
from raysplit.hf.dataset import StreamDataset
from raysplit.hf.loader import model_inputs, open_stream
from raysplit.hf.loss import Weighting
from raysplit.hf.probe import check_packing
from raysplit.hf.progress import BatchGeometry, Progress
from raysplit.hf.settings import order_warning
from raysplit.stream.state import Position

NO_LOSS_FIX = (
    "Every label is -100: max_length may cut each row before its answer starts, or the masks may be empty. "
    "`raysplit plan --show 3` shows which tokens have loss."
)
_PATIENCE = 50  # updates without any loss, from the start, after which a run is stopped
_LOGGED = ("rows", "tokens", "fill", "moved", "dropped", "dropped_tokens", "truncated", "filler")


class Run:
    def __init__(self, trainer: Weighting, resume: Resume | None) -> None:
        """Collective."""
        args, data = trainer.args, trainer.train_dataset
        self._trainer, self._comm, self._timeout = trainer, trainer.raysplit.comm, trainer.raysplit.timeout
        self.resume, self.stream = resume, open_stream(trainer, data, training=True)
        options, (_, facts) = self.stream.options, self.stream.connect()
        if self._comm.rank == 0 and (warning := order_warning(args, self.stream, facts)):
            logger.warning("%s", warning)
        given = (data.source.num_rows if isinstance(data, StreamDataset) else None) or facts.estimate
        counted = facts.rows or (None if given or args.max_steps > 0 else self._rows_in_footers())
        self.rows = counted or given
        self.geometry = BatchGeometry(
            self._comm.world,
            args.per_device_train_batch_size,
            args.gradient_accumulation_steps,
            options.steps_multiple_of,
            options.drop_last,
        )
        # Until rows have been packed or filtered, each is taken for one unit.
        estimate = math.ceil(args.num_train_epochs * self.geometry.updates(self.geometry.batches(self.rows or 1)))
        exact, by_steps = counted is not None and not options.derived, args.max_steps > 0
        if not by_steps:
            schedule.check_schedule(trainer, self.rows is not None, exact)
        self.updates = args.max_steps if by_steps else max(1, estimate)  # as Trainer is first told
        self.paces_schedule = schedule.follows_progress(trainer)
        warmup = args.get_warmup_steps(estimate) if exact or args.warmup_steps >= 1 else 0
        self.progress = Progress(float(args.max_steps if by_steps else args.num_train_epochs), warmup)
        self.stats: list[Stats] = []  # by rank, since this train() began
        self.earlier = Stats()  # over all ranks, before the resume
        self._past_epochs, self._this_epoch = Stats(), Stats()  # this rank's
        self.weights: deque[BatchWeight] = deque()  # of the update's batches that are still to run
        self.last_weight: BatchWeight | None = None
        self.stopping: Literal["asked", "preempted"] | None = None  # at the end of this update, on every rank
        self._had_loss = resume is not None
        if self.stream.current is not None:  # an earlier train() has read from it
            self.stream.seek(Position())

    def _rows_in_footers(self) -> int | None:
        comm, timeout, label = self._comm, self.stream.options.timeout, "reading the files' row counts"
        with comm.fail_together(label, timeout):
            rows = describe(self.stream.shard, comm.world, timeout, footers=True).rows if comm.rank == 0 else None
        return comm.gather_json(label, timeout, rows)[0]

    def restore(self) -> None:
        """Once `Trainer` has loaded its own state."""
        stream, progress, state = self.stream, self.progress, self._trainer.state
        if self.resume is not None:
            saved = self.resume.state or {}
            if saved.get("progress"):
                progress.restore(saved["progress"])
                self.earlier = Stats(**saved["stats"])
            else:
                progress.updates, progress.rebase = state.global_step, True
            if saved.get("stream") and not self._trainer.args.ignore_data_skip:
                stream.load_state_dict(saved["stream"])
            else:
                stream.seek(Position(int(state.epoch or 0), first_read=0))
                progress.epoch, progress.fraction = stream.epoch, 0.0
                progress.epoch_start, progress.epoch_units = progress.updates, 0
        if stream.position.finished:
            stream.seek(stream.position.next_epoch(stream.position.usage))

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
        return {**counts, "stream/waited_s": round(max(each.waited_s for each in self.stats), 3)}

    def next_update(self, epoch: Iterator[Any], most: int) -> list[Any]:
        """Collective. The batches of one update, which never reaches into the next epoch."""
        trainer, stream, progress = self._trainer, self.stream, self.progress
        check_packing(trainer, stream)
        batches, steps = [], []
        for batch in epoch:
            assert stream.step is not None
            batches.append(batch)
            steps.append(stream.step)
            if len(batches) == most or stream.step.is_last:
                break
        if not batches:
            return []
        progress.begin_epoch(stream.epoch)
        label = f"update {progress.updates + 1}"
        with self._comm.fail_together(label, self._timeout):
            batches = [model_inputs(trainer, stream, batch) for batch in batches]
            weights = [trainer.batch_weight(batch, step.size) for batch, step in zip(batches, steps, strict=True)]
        mine = [sum(weights), [step.size for step in steps], self._count().state(), self._reason_to_stop()]
        totals, sizes, stats, reasons = zip(*self._comm.gather_json(label, self._timeout, mine), strict=True)
        self.stats = [Stats(**each) for each in stats]
        self.stopping = next(filter(None, reasons), None)
        each = self._comm.world / max(1, sum(totals))
        by_batch = zip(weights, zip(*sizes, strict=True), strict=True)
        self.weights = deque(BatchWeight(weight, list(by_rank), weight * each) for weight, by_rank in by_batch)
        assert stream.current is not None
        left = stream.current.units_left(self.rows)
        progress.advance(self.geometry, len(steps), sum(step.total for step in steps), steps[-1].is_last, left)
        self._had_loss |= sum(totals) > 0
        ends = steps[-1].is_last or progress.finished or progress.updates in (_PATIENCE, trainer.args.max_steps)
        if ends and not self._had_loss:
            raise InputError(f"No token has had loss in {progress.updates} updates. {NO_LOSS_FIX}")
        return batches

    def _reason_to_stop(self) -> str | None:
        """It travels with the update's weights, so asking costs no message of its own."""
        if self._trainer.raysplit.stop_asked:
            return "asked"
        return "preempted" if compat.in_train_worker() and compat.is_being_preempted() else None

    def _count(self) -> Stats:
        if self._this_epoch is not self.stream.stats:
            self._past_epochs.add(self._this_epoch)
            self._this_epoch = self.stream.stats
        return Stats.total([self._past_epochs, self._this_epoch])
