"""What the parts of a prepared trainer share."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from transformers import Trainer

from raysplit.core.stats import Stats
from raysplit.stream.comm import Comm

if TYPE_CHECKING:
    from raysplit.hf.progress import Progress
    from raysplit.stream.iterator import Stream

LossWeight = Literal["auto", "tokens", "rows"]
_LOGGED = ("rows", "tokens", "fill", "moved", "dropped", "dropped_tokens", "truncated", "filler")


@dataclass(frozen=True)
class Share:
    """This rank's part in one batch."""

    weight: int  # what its loss is a mean over; 0 for a filler
    sizes: list[int]  # every rank's rows or packs; 0 for a filler
    scale: float = 1.0  # turns its mean into its part of the update's mean


@dataclass
class Link:
    """`trainer.raysplit`."""

    comm: Comm
    timeout: float
    watchdog: bool
    loss_weight: LossWeight
    share: Share | None = None  # of the batch that the model is working on
    probed: bool = False  # packed documents are known to stay apart
    stream: "Stream | None" = None  # that of the latest train(), as are the fields below
    progress: "Progress | None" = None
    stats: list[Stats] = field(default_factory=list)  # by rank, since that train() began
    earlier: Stats = field(default_factory=Stats)  # over all ranks, before the resume
    saved: dict[str, Any] | None = None  # the state being resumed from
    row_ids: list[Any] | None = None  # of the latest evaluation, in the order of its predictions

    def stream_metrics(self) -> dict[str, float]:
        if not self.stats:
            return {}
        total = Stats.total([self.earlier, *self.stats])
        counts = {f"stream/{name}": value for name in _LOGGED if (value := getattr(total, name)) is not None}
        return {**counts, "stream/waited_s": round(max(each.waited_s for each in self.stats), 3)}


class Linked(Trainer):
    """The base of the classes that `prepare_trainer` puts in front of the trainer's own."""

    raysplit: Link

    def is_trl(self, name: str) -> bool:
        return any(kind.__name__ == name and kind.__module__.startswith("trl.") for kind in type(self).__mro__)
