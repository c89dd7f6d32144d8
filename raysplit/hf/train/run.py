"""One train() on a stream. It hands `Trainer` an update's batches at a time, and owns the stream meanwhile."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from raysplit.cluster import compat
from raysplit.cluster.storage import Folder
from raysplit.errors import BadRowError, InputError
from raysplit.health.logs import logger
from raysplit.hf.checkpoint.parts import GrowingFiles
from raysplit.hf.checkpoint.resume import Resume
from raysplit.hf.data.dataset import StreamDataset
from raysplit.hf.data.opening import TRAINING, data_seed, open_stream
from raysplit.hf.data.steps import fitted_steps
from raysplit.hf.fold.trainer import Tokens
from raysplit.hf.train import probe
from raysplit.hf.train.context import BatchWeight
from raysplit.hf.train.effects import order_warning, wants_random_order
from raysplit.hf.train.loss import Weighting
from raysplit.hf.train.pace import Counting, Pace
from raysplit.hf.train.progress import BatchGeometry, Progress, Update
from raysplit.hf.train.recorder import Recorder
from raysplit.hf.train.row_loss import RowLosses
from raysplit.hf.train.run_stats import RunStats
from raysplit.hf.train.source_loss import SourceLosses
from raysplit.hf.train.weighing import weigh
from raysplit.stream.interface import Step

NO_LOSS_FIX = (
    "Every label is -100: max_length may cut each row before its answer starts, or the masks may be empty. "
    "`raysplit plan --show 3` shows which tokens have loss."
)
_ONLY_A_BUFFER = (
    "Nothing shuffles the training set, so it gets a buffer, which mixes only rows that lie within some thousands of "
    "each other. To shuffle all of it, read it with raysplit.read_files(..., shuffle=True, seed=0)."
)
_PATIENCE = 50  # updates without any loss, from the start, after which a run is stopped


class Run:
    """Every rank has one, and only the training thread calls it.

    All ranks call `restore` and `fit_steps` once. Then for each update they call `next_update`, and for each of its
    batches `begin_batch`, `watching_rows`, `count_tokens` and `end_batch`, which send no message. Between two updates
    they may call `before_a_log`, `write_record` and `state`.
    """

    def __init__(self, trainer: Weighting, resume: Resume | None) -> None:
        """Collective."""
        self._trainer = trainer
        self._context = trainer.raysplit
        self.resume = resume
        self.may_shuffle = resume.kept.get("may_shuffle", True) if resume else True
        self.stream = open_stream(trainer, self._context.kind, trainer.train_dataset, TRAINING)
        self.files = GrowingFiles(Path(trainer.args.output_dir), self._context.comm.rank)
        self._set_up_stream()
        self.counting = self._counting()
        self.pace = Pace(trainer, self.stream, self.counting)
        self.stats = RunStats()
        comm = self._context.comm
        sharing = comm.world if self._context.kind.generates else self._context.parallelism.group_size
        self.recorder = Recorder(self.stream, comm.rank, sharing)
        self._row_losses = RowLosses(trainer, self.stream.batches)
        self.source_losses = SourceLosses(list(self.stream.sources)) if self.stream.batches.is_mixed else None
        self.weight: BatchWeight | None = None  # of the latest batch
        self.record_is_due = False  # by rank 0's clock
        self.can_be_saved = True  # the stream stands at the end of an update
        self.stopping: Literal["asked", "preempted"] | None = None  # at the end of this update, on every rank
        self._to_run: deque[tuple[BatchWeight, Step]] = deque()  # the update's batches that are left
        self._unfolded_tokens: deque[Tokens] = deque()  # of those batches
        self._tokens: list[Tokens] = []  # of the steps that the other ranks have not been told of
        self._has_had_loss = resume is not None
        self.stream.rewind()  # an earlier train() may have read from it

    def _set_up_stream(self) -> None:
        trainer, stream = self._trainer, self.stream
        data = trainer.train_dataset
        if isinstance(
            data, StreamDataset
        ):  # the user may take the state of a stream of their own, and that must be whole
            stream.keep_ledger_in(self.files.ledger)
        warning = order_warning(trainer, stream)  # every rank asks, since that is collective
        stream.keep_out(self.resume.kept.get("exclude", {}) if self.resume else {})
        if self.may_shuffle and wants_random_order(trainer, data):
            partly_shuffled = stream.shuffle(data_seed(trainer.args))
            warning = _ONLY_A_BUFFER if partly_shuffled else warning
        if warning and self._context.comm.rank == 0:
            logger.warning("%s", warning)

    def _counting(self) -> Counting:
        args, batches = self._trainer.args, self.stream.batches
        drops_whole_updates = self.stream.has_one_order and batches.drop_last
        geometry = BatchGeometry(
            world=self._context.parallelism.data_parallel_size(self._context.comm.world),
            batch_size=args.per_device_train_batch_size,
            accumulation=args.gradient_accumulation_steps,
            multiple=batches.update_steps if drops_whole_updates else batches.steps_multiple_of,
            drop_last=batches.drop_last,
            update_size=batches.global_batch,
        )
        return Counting(geometry)

    @property
    def progress(self) -> Progress:
        return self.pace.progress

    @property
    def is_settled(self) -> bool:
        """Whether all that the stream has given has been trained, so that its state is the run's."""
        return True

    @property
    def epoch_is_over(self) -> bool:
        return self.stream.step is not None and self.stream.step.is_last and self.is_settled

    @property
    def update_is_over(self) -> bool:
        return not self._to_run

    def restore(self, has_new_schedule: bool, has_other_data: bool) -> None:
        """Collective, once `Trainer` has loaded its own state."""
        saved = (self.resume and self.resume.state) or {}
        if self.resume:
            self.pace.restore(saved.get("progress"), has_new_schedule, has_other_data)
            self._restore_stream(saved.get("stream"))
        self.stream.pass_finished_epoch()
        self._begin_record()
        self.stats.begin(saved.get("stats"))

    def _begin_record(self) -> None:
        """Collective."""
        meeting = self._context.at("starting the record")
        if resume := self.resume:
            listed = set() if resume.manifest.is_pushed else set(resume.manifest.files or ())
            self.files.begin(meeting, resume.original, Folder.at(resume.stored_at), listed)
        else:
            self.files.begin(meeting, None, None, set())
        self.recorder.begin(self.files.record)

    def close(self) -> None:
        self.recorder.close()
        self.files.close()
        self.stream.close()

    def _restore_stream(self, saved: dict[str, Any] | None) -> None:
        args, state = self._trainer.args, self._trainer.state
        counts_updates = self.stream.batches.accumulation is not None  # a stream of the user's own counts steps
        if saved and not args.ignore_data_skip:
            self.stream.resume(saved, state.global_step if counts_updates else None)
            return
        counter = state.global_step if counts_updates else state.global_step * args.gradient_accumulation_steps
        self.stream.restart_epoch(int(state.epoch or 0), counter)
        self.progress.restart_epoch(self.stream.epoch)

    def state(self) -> dict[str, Any]:
        """Collective. Returns this run's part of a checkpoint."""
        return {
            "stream": self.stream.state_dict() if self.stream.options.resumable else None,
            "progress": self.progress.state(),
            "stats": self.stats.total.state(),
        }

    def fit_steps(self) -> None:
        """Collective, once the models have been probed and before the first batch. Lets steps hold what fits."""
        trainer, context = self._trainer, self._context
        meeting = context.at("fitting the steps")
        is_folded = all(meeting.gather_json(context.folds.folds_all_models))  # the ranks' devices may differ
        with meeting.fail_together():
            fitted = fitted_steps(trainer, context.kind, self.stream, getattr(trainer.model, "config", None), is_folded)
        if fitted:
            self.stream.fit_steps(fitted)

    def next_update(self, epoch: Iterator[Any], most: int) -> list[Any]:
        """Collective. Returns the batches of one update, which never reaches into the next epoch."""
        probe.check_stream(self._trainer, self.stream)
        batches, steps = self._pull(epoch, None if self.stream.batches.step_room else most)
        if not batches:
            return []
        weighed = weigh(self._trainer, self.stream, batches, steps, self._label, self._meet)
        self._to_run = deque(zip(weighed.weights, steps, strict=True))
        self._unfolded_tokens = deque(weighed.tokens)
        geometry = self.counting.geometry
        units = sum(step.total for step in steps)
        counted_steps = len(steps)
        if self.stream.batches.max_tokens:  # the forecast counts batches
            geometry = replace(geometry, batch_size=1)
            units = len(steps) * geometry.world
        elif self.stream.batches.step_room:  # the progress goes by the steps that the batch size would have made
            counted_steps = math.ceil(units / (geometry.world * geometry.batch_size))
        self.pace.advance(geometry, Update(counted_steps, units, self.epoch_is_over))
        self._check_loss(weighed.total)
        return weighed.inputs

    def _pull(self, epoch: Iterator[Any], most: int | None) -> tuple[list[Any], list[Step]]:
        """Collective. Returns the batches of what the stream takes for an update."""
        stream = self.stream
        batches = []
        steps = []
        try:
            for batch in epoch:
                step = stream.step
                assert step is not None
                batches.append(batch)
                steps.append(step)
                if len(batches) == most or step.is_last or (stream.batches.accumulation and step.ends_update):
                    break
        except BadRowError:
            self.can_be_saved = stream.take_back(len(batches))
            raise
        self.recorder.take_left_out(stream.epoch if steps else stream.epoch - 1)
        if steps:
            self.progress.begin_epoch(stream.epoch)
        return batches, steps

    def _check_loss(self, tokens_with_loss: int) -> None:
        """Stops a run that has had nothing to learn from, at the latest when its first epoch ends."""
        progress = self.progress
        self._has_had_loss |= tokens_with_loss > 0
        if self.epoch_is_over or progress.finished or progress.updates in (_PATIENCE, self._trainer.args.max_steps):
            self.stream.check_pairs_differ()
            if not self._has_had_loss:
                raise InputError(f"No token has had loss in {progress.updates} updates. {NO_LOSS_FIX}")

    @property
    def _label(self) -> str:
        return f"update {self.progress.updates + 1}"

    def _meet(self, value: Any) -> list[Any]:
        """Collective. Gathers `value`. The same message carries the stats, and all else that ranks agree on."""
        mine = {
            "value": value,
            "stats": self.stats.own(self.stream.stats).state(),
            "stop": self._reason_to_stop(),
            "has_paused": self.recorder.has_paused,
            "tokens": self._take_tokens(),
        }
        everyone = self._context.at(self._label).gather_json(mine)
        self.stats.take_in([each["stats"] for each in everyone])
        self._add_tokens([each["tokens"] for each in everyone])
        self.stopping = next((each["stop"] for each in everyone if each["stop"]), None)
        self.record_is_due = everyone[0]["has_paused"]
        return [each["value"] for each in everyone]

    def _take_tokens(self) -> list[Tokens]:
        tokens = self._tokens
        self._tokens = []
        return tokens

    def _add_tokens(self, by_rank: list[list[Tokens]]) -> None:
        self.stats.add_tokens(by_rank[:: self._context.parallelism.group_size])

    def _reason_to_stop(self) -> str | None:
        if self._context.stop_asked:
            return "asked"
        return "preempted" if compat.in_train_worker() and compat.is_being_preempted() else None

    def do_not_stop(self) -> None:
        """The ranks have agreed to stop, but this update is no place for it."""
        self.stopping = None

    def begin_batch(self) -> BatchWeight:
        """Returns the weight of the batch that runs next."""
        self.weight, _ = self._to_run[0]
        return self.weight

    def watching_rows(self, model: Any, inputs: Any) -> AbstractContextManager[list[Any]]:
        """Inside, the next batch runs. The list then holds its rows' own losses, if they can be had."""
        _, step = self._to_run[0]
        assert step.span is not None
        return self._row_losses.watching(model, inputs, step.span)

    def count_tokens(self) -> None:
        """Notes what the layers have computed for the batch that has just run."""
        as_it_was = self._unfolded_tokens.popleft() if self._unfolded_tokens else Tokens()
        tokens = self._context.folds.take_counts() or as_it_was
        is_filler = self.weight is not None and not self.weight.sizes[self._context.comm.rank]
        self._tokens.append(Tokens(computed=tokens.computed) if is_filler else tokens)

    def end_batch(self, loss: Any, row_losses: Any = None) -> None:
        weight, step = self._to_run.popleft()
        assert step.span is not None
        self.recorder.add(self.progress.updates, step.span, loss, weight.scale, row_losses)
        if row_losses is not None and self.source_losses:
            self.source_losses.add(step.span, row_losses)

    def before_a_log(self) -> None:
        """Collective."""
        self._add_tokens(self._context.at("the tokens for a log").gather_json(self._take_tokens()))
        if self.source_losses:
            self.source_losses.gather(self._context.at("the sources' losses"))

    def write_record(self, wait: bool = False) -> None:
        """Collective."""
        if self.source_losses:
            self.source_losses.read_from_the_device()
        step = self.stream.step
        self.recorder.take_left_out(step.span.round.epoch if step and step.span else 0)
        self.recorder.write(self._context.at("writing the record"), wait)
