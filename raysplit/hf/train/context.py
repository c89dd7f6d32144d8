"""What the parts of a prepared trainer share."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal

from transformers import Trainer

from raysplit.hf.fold.trainer import Folds
from raysplit.hf.parallel.parallelism import Parallelism
from raysplit.hf.trl.trainers import Kind
from raysplit.ranks.comm import Comm
from raysplit.ranks.meeting import Meeting

LossWeight = Literal["auto", "tokens", "rows"]


@dataclass(frozen=True)
class BatchWeight:
    """This rank's part in one batch."""

    weight: int  # what its loss is a mean over; 0 for a filler
    sizes: list[int]  # every rank's rows or packs; 0 for a filler, and for a copy of another rank's batch
    scale: float = 1.0  # turns its mean into its part of the update's mean


@dataclass
class TrainerContext:
    """`trainer.raysplit`: what lasts as long as the trainer. `call.py` has what belongs to one `train()`."""

    comm: Comm
    timeout: float
    watchdog: bool
    loss_weight: LossWeight
    parallelism: Parallelism
    kind: Kind
    folds: Folds
    began_from: dict[str, Any]  # the model's part of a run's identity
    batch: BatchWeight | None = None  # of the batch that the model is working on
    probed: bool = False  # packed documents are known to stay apart
    row_ids: list[Any] | None = None  # of the latest evaluation, in the order of its predictions
    of_the_command: dict[str, Any] = field(default_factory=dict)  # its own settings, for the manifest
    not_given: Collection[str] = ()  # the arguments that the command line has taken from the checkpoint
    in_checkpoint: bool = False  # all ranks are saving one
    is_pushing: bool = False
    model_files: list[str] = field(default_factory=list)  # that the latest save for a push wrote
    evaluating: bool = False
    stop_asked: bool = False  # any thread or signal handler may set it, on any rank

    def at(self, label: str) -> Meeting:
        return self.comm.at(label, self.timeout)


class TrainerMixin(Trainer):
    """The base of the classes that `prepare_trainer` puts in front of the trainer's own."""

    raysplit: TrainerContext
