"""What raysplit knows of TRL's trainers, in one table. Those that are not in it cannot run on a stream."""

from dataclasses import dataclass
from typing import Any, Literal

from raysplit.errors import InputError


@dataclass(frozen=True)
class Kind:
    """How a trainer treats its rows."""

    prefix: str  # of the names of the trainer and its config
    method: str  # on the command line
    row: Literal["text", "pair", "labelled", "prompt"]  # what it is given, which says how a row is measured
    mean_over: Literal["labels", "rows", "generated tokens"] = "rows"  # its loss
    gathers_means: bool = False  # its metrics average each rank's mean over rows
    keeps_batches: bool = False  # a row's loss depends on the others in its batch
    has_reference: bool = False  # it takes a `ref_model`
    reads_columns_in_order: bool = (
        False  # its collator takes every column for a text, and their order for their meaning
    )
    is_known: bool = True  # False for a trainer of TRL's that is not in the table

    @property
    def is_trls(self) -> bool:
        return bool(self.prefix)

    @property
    def name(self) -> str:
        return f"{self.prefix}Trainer"

    @property
    def module(self) -> str:
        return f"trl.trainer.{self.prefix.lower()}_trainer"

    @property
    def generates(self) -> bool:
        """It samples completions, in equal slices on all ranks, and trains on those for one step or more."""
        return self.row == "prompt"

    def loss_is_over_generated_tokens(self, args: Any) -> bool:
        """Then TRL has divided by their number over all ranks."""
        by_its_type = self.prefix == "GRPO" and args.loss_type in ("dapo", "cispo", "vespo")
        return by_its_type or self.mean_over == "generated tokens"

    def compares_rows(self, loss_type: Any) -> bool:
        """Whether the loss depends on how an update's rows fall into batches. `loss_type` is one name or several."""
        names = loss_type if isinstance(loss_type, list | tuple) else [loss_type]
        by_its_type = self.prefix == "DPO" and any(each in ("aot", "aot_unpaired", "sft") for each in names)
        return by_its_type or self.keeps_batches


KINDS = (
    Kind("SFT", "sft", "text", "labels"),
    Kind("DPO", "dpo", "pair", has_reference=True),
    Kind("Reward", "reward", "pair", gathers_means=True),
    Kind("KTO", "kto", "labelled", keeps_batches=True, has_reference=True),
    Kind("GRPO", "grpo", "prompt"),
    Kind("RLOO", "rloo", "prompt"),
    Kind("Distillation", "distill", "prompt", "generated tokens"),
)
BY_METHOD = {each.method: each for each in KINDS}
_PLAIN = Kind("", "", "text")  # `Trainer` itself, and subclasses of it
_SENTENCE_TRANSFORMERS = Kind("", "", "text", reads_columns_in_order=True)
_UNKNOWN = Kind("", "", "text", is_known=False)

_ROLLS_OUT = "it reads its data in one rollout worker of its own, and needs vLLM"
_GENERATES_IN_A_STEP = "it generates inside its own steps or batches, where a filler would count as a real row"
_MAPS_ALL = "it prepares the whole data set in its constructor, in ways that a stream cannot follow"
# By a word in their module's name: why, and the nearest trainer that works.
REFUSED = {
    "async_grpo": (_ROLLS_OUT, "GRPO"),
    "async_distillation": (_ROLLS_OUT, "Distillation"),
    "server_distillation": ("it asks a teacher's server about each rank's batch, fillers included", "Distillation"),
    "gkd": ("it generates inside get_batch_samples, whose place a stream takes", "Distillation"),
    "gold": (_GENERATES_IN_A_STEP, "Distillation"),
    "iw_opd": (_GENERATES_IN_A_STEP, "Distillation"),
    "sdft": (_GENERATES_IN_A_STEP, "Distillation"),
    "sdpo": (_GENERATES_IN_A_STEP, "GRPO"),
    "gmpo": ("its loss is a mean of another kind than GRPO's, so fillers cannot be taken out of it", "GRPO"),
    "online_dpo": (_GENERATES_IN_A_STEP, "RLOO"),
    "ppo": ("it has a training loop of its own", "RLOO"),
    "cpo": (_MAPS_ALL, "DPO"),
    "orpo": (_MAPS_ALL, "DPO"),
    "bco": (_MAPS_ALL, "KTO"),
    "prm": (_MAPS_ALL, "Reward"),
}


def refusal(name: str, word: str) -> InputError:
    if word not in REFUSED:
        known = ", ".join(each.name for each in KINDS)
        return InputError(f"{name} cannot run on a stream: raysplit does not know how it treats its rows. Use {known}.")
    reason, prefix = REFUSED[word]
    nearest = next(each for each in KINDS if each.prefix == prefix)
    return InputError(
        f"{name} cannot run on a stream: {reason}. The nearest that can is {nearest.name} (--method {nearest.method})."
    )


def _trls_own(trainer: type) -> list[type]:
    """The classes of TRL's that it is or extends, but for old names of them, which change nothing."""
    own = [each for each in trainer.__mro__ if each.__module__.startswith("trl.")]
    return [each for each in own if each.__name__ != getattr(each.__base__, "__name__", None)]


def kind_of(trainer: type) -> Kind:
    if own := _trls_own(trainer):
        by_class = {(each.module, each.name): each for each in KINDS}
        return by_class.get((own[0].__module__, own[0].__name__), _UNKNOWN)
    if any(each.__module__.startswith("sentence_transformers.") for each in trainer.__mro__):
        return _SENTENCE_TRANSFORMERS
    return _PLAIN


def check_kind(trainer: type) -> None:
    if not kind_of(trainer).is_known:
        own = _trls_own(trainer)[0]
        words = [part.removesuffix("_trainer") for part in own.__module__.split(".")]
        raise refusal(own.__name__, next((word for word in words if word in REFUSED), ""))


def is_sharded(model: Any) -> bool:
    """Whether the model was sharded with FSDP2, by `from_pretrained`."""
    return getattr(model, "is_distributed_loading_by_transformers", False)
