"""One call of `train()`: its checkpoint, its stream, its place among the run's starts, and its saving."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from raysplit.cluster import reporting
from raysplit.hf.checkpoint import best
from raysplit.hf.checkpoint.resume import Resume, find_resume
from raysplit.hf.checkpoint.saving import Saving, check_storage
from raysplit.hf.checkpoint.start import Start
from raysplit.hf.data.dataset import StreamDataset
from raysplit.hf.train import global_batch
from raysplit.hf.train.loss import Weighting
from raysplit.hf.train.run import Run
from raysplit.zero.modules import ModuleWatch


@dataclass
class TrainCall:
    """Every rank has one, and only the training thread uses it. It stays on the trainer once the call has ended."""

    resume: Resume | None
    run: Run | None  # None if the rows are in memory
    start: Start
    saving: Saving
    best_checkpoint: str | None = None  # from before the resume, in `output_dir`
    module_watch: ModuleWatch | None = None  # under ZeRO
    is_running: bool = True

    def end(self) -> None:
        self.is_running = False
        if self.module_watch:
            self.module_watch.close()
        self.module_watch = None


class Calling(Weighting):
    """The base of those of a trainer's classes that look at its `train()`."""

    raysplit_call: TrainCall | None = None  # the latest

    @property
    def _running_call(self) -> TrainCall | None:
        call = self.raysplit_call
        return call if call and call.is_running else None

    @property
    def _train_call(self) -> TrainCall:
        """For the methods that only `train()` reaches."""
        assert self.raysplit_call is not None
        return self.raysplit_call

    @property
    def _stream_run(self) -> Run:
        """For the methods that only a `train()` on a stream reaches."""
        assert self._train_call.run is not None
        return self._train_call.run


@contextlib.contextmanager
def calling(trainer: Calling, asked: Any, kind_of_run: type[Run] | None, is_a_trial: bool) -> Iterator[TrainCall]:
    """Collective. Finds the checkpoint that was `asked` for, opens the stream, and takes `output_dir`.

    A refusal of the settings comes before any file is changed. A trial of `hyperparameter_search` has its own folder.
    """
    with contextlib.ExitStack() as stack:
        of_ray = reporting.begin_call()
        check_storage(trainer)
        resume = find_resume(trainer, asked, of_ray, stack)
        global_batch.hold(trainer, resume.kept if resume else {}, isinstance(trainer.train_dataset, StreamDataset))
        run = kind_of_run(trainer, resume) if kind_of_run else None
        if run:
            stack.callback(run.close)
        start = Start(trainer, run, resume, of_ray.number)
        if not is_a_trial:
            stack.enter_context(start.owning_the_folder())
            start.make_room()
        call = TrainCall(resume, run, start, Saving(trainer, of_ray.number, start, run))
        if trainer.args.load_best_model_at_end:
            best.check_all_nodes_will_have_it(trainer)
            call.best_checkpoint = best.fetch(trainer, resume, of_ray) if resume else None
        trainer.raysplit_call = call
        stack.callback(call.end)
        yield call
