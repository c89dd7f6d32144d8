"""A stream's settings, checked once: those of its batches, those of each source, and the rest."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import pyarrow as pa

from raysplit.arrow.tokens import token_counts
from raysplit.errors import InputError
from raysplit.plan.backlog import Rules
from raysplit.plan.balance import CostModel
from raysplit.plan.deal import Batching, StepRoom
from raysplit.plan.mix import Mixing
from raysplit.plan.pack import Packing
from raysplit.ranks.comm import DEFAULT_TIMEOUT_S
from raysplit.record.exclusion import Exclusion, Line
from raysplit.stream.transform import Transform

StoredExclusions = Mapping[str, Sequence[Sequence[Any]]]  # by source: each `Line` as it is stored
ROUND_BYTES = 8 << 20
SMALL_BYTES = 4 << 20  # over all ranks: a source of a mix that is no larger is kept in memory
_ROUND_ROWS = 8192
_ROUND_ROWS_TRANSFORMED = 1024  # fewer, because a checkpoint may have to hold what a transform has made of them

Balance = Literal["update", "window"]
Lengths = Callable[[pa.Table], np.ndarray]  # gives one number for each row


@dataclass(frozen=True, eq=False)
class SkipRules:
    """Sources that have the very same object share its limit on bad rows."""

    exclusion: Exclusion = Exclusion()
    max_bad_rows: float = 0  # below 1 it is a share of the rows

    @staticmethod
    def of(exclude: Any, max_bad_rows: Any) -> "SkipRules":
        is_share = isinstance(max_bad_rows, Real) and 0 <= float(max_bad_rows) < 1
        is_count = isinstance(max_bad_rows, Integral) and int(max_bad_rows) >= 0
        if isinstance(max_bad_rows, bool) or not (is_share or is_count):
            raise InputError(f"max_bad_rows must be a whole number from 0, or a share below 1, not {max_bad_rows!r}.")
        return SkipRules(Exclusion.of(exclude), max_bad_rows)

    @property
    def passes_over_rows(self) -> bool:
        return bool(self.max_bad_rows or self.exclusion.lines)

    def allows(self, bad: int, rows: int) -> bool:
        """Whether so many of these `rows` may be bad."""
        if self.max_bad_rows < 1:
            return bad <= self.max_bad_rows * rows + 1e-9
        return bad <= self.max_bad_rows

    def settings(self) -> dict[str, Any]:
        """Returns what the ranks compare."""
        return {"max_bad_rows": self.max_bad_rows, "lines in exclude": len(self.exclusion.lines)}


def keeping_exclusions(by_source: Mapping[str, SkipRules], earlier: StoredExclusions) -> dict[str, SkipRules]:
    """Returns each source's rules with its `earlier` lines added. Sources that shared their rules still do."""
    first_source = next(iter(by_source))
    added: dict[SkipRules, list[Line]] = {rules: [] for rules in by_source.values()}
    for name, stored in earlier.items():
        lines = [Line.of_stored(each) for each in stored]
        if not name and first_source:  # a single data set has become a mix's first source
            name = first_source
            lines = [line._replace(source=name) for line in lines]
        if name in by_source:
            added[by_source[name]] += lines
    kept = {rules: replace(rules, exclusion=rules.exclusion.keeping(lines)) for rules, lines in added.items()}
    return {name: kept[rules] for name, rules in by_source.items()}


class Footprints(NamedTuple):
    """What each of some rows takes up in a step. The names are those of an item's fields."""

    computed: np.ndarray
    padded: np.ndarray


class FittedSteps(NamedTuple):
    """What a trainer's stream needs to cut each update into as few steps as fit."""

    room: StepRoom
    footprints: Callable[[pa.Table], Footprints] | None = None  # packs need none


def check_whole_number(name: str, value: Any, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    """How rows are put into batches, and batches into updates."""

    batch_size: int | None = 256
    drop_last: bool = False
    packing: Packing | None = None
    max_tokens: int | None = None
    balance: Balance | None = None
    cost_model: CostModel = CostModel()
    padding_free: bool = False  # the collator joins a batch's rows end to end
    steps_multiple_of: int = 1  # a torch loop's steps in an update
    accumulation: int | None = None  # a trainer's steps in an update
    global_batch: int | None = None  # the rows or packs of an update, where `batch_size` is only a ceiling
    step_room: StepRoom | None = None  # a trainer's. It changes no update, unlike `max_tokens`
    # For trainers that generate: all ranks share each batch of prompts, and train on it for so many updates.
    updates_at_once: int = 0
    is_mixed: bool = False  # the rows come from several sources

    def __post_init__(self) -> None:
        check_whole_number("steps_multiple_of", self.steps_multiple_of, 1)
        if self.batch_size is not None:
            check_whole_number("batch_size", self.batch_size, 1)
        if self.max_tokens is not None:
            check_whole_number("max_tokens", self.max_tokens, 1)
        if self.packing is not None and not isinstance(self.packing, Packing):
            raise InputError(f"packing must be raysplit.Packing(max_length=...), not {self.packing!r}.")
        if self.balance not in (None, *get_args(Balance)):
            raise InputError(f"balance must be one of {get_args(Balance)} or None, not {self.balance!r}.")
        if self.max_tokens and self.packing:
            raise InputError("max_tokens sizes batches of padded rows, and packs have a size already. Use one of them.")
        if self.whole_blocks and self.is_mixed:
            raise InputError("batch_size=None gives whole blocks, which cannot be mixed. Set batch_size.")
        if self.whole_blocks and (self.packing or self.balance):
            raise InputError("batch_size=None gives whole blocks, which cannot be packed or balanced. Set batch_size.")

    @property
    def whole_blocks(self) -> bool:
        """Whether each of the shard's blocks is a batch."""
        return self.batch_size is None and self.max_tokens is None

    @property
    def needs_lengths(self) -> bool:
        return bool(self.packing or self.balance or self.max_tokens or self.is_mixed)

    @property
    def needs_items(self) -> bool:
        """Whether the ranks must know each other's rows to place them, and not only how many there are."""
        return bool(self.packing or self.balance == "window" or self.max_tokens or self.is_mixed)

    @property
    def update_steps(self) -> int:
        return self.accumulation or self.steps_multiple_of

    @property
    def update_rows(self) -> int:
        """The rows of one source that a rank is sure to need for an update."""
        if self.packing or self.max_tokens or self.is_mixed:
            return 1
        return (self.batch_size or 1) * self.update_steps

    @property
    def counts_per_update(self) -> int:
        """How far an update moves the counter that a mix's stages go by: a trainer counts updates, and a loop steps."""
        if self.updates_at_once:
            return self.updates_at_once
        return 1 if self.accumulation else self.steps_multiple_of

    def batching(self, width: int) -> Batching:
        """Returns how `width` data-parallel ranks share an update."""
        # Dealing packs by their cost changes no update, so it needs no asking.
        deals_packs = self.packing and (self.accumulation or self.update_steps > 1)
        is_even = self.global_batch in (None, width * (self.batch_size or 1) * self.update_steps)
        return Batching(
            uneven_size=None if is_even else self.global_batch,
            width=width,
            batch_size=1 if self.max_tokens else self.batch_size or 1,
            update_steps=self.update_steps,
            multiple=self.steps_multiple_of,
            by_cost=bool(self.balance or deals_packs),
            resizes=self.balance == "update" and not self.packing,
            padding_free=self.padding_free,
            room=self.step_room,
        )

    def rules(self, mixing: Mixing, width: int, for_any_ranks: bool, seed: int = 0) -> Rules:
        """Returns the planner's rules. With `for_any_ranks` they depend on the global batch, and not on `width`."""
        return Rules(
            mixing=mixing,
            shape=self.batching(width).shape(self.drop_last, for_any_ranks and not self.updates_at_once),
            counts_per_update=self.counts_per_update,
            packing=self.packing,
            max_tokens=self.max_tokens,
            max_rows=self.batch_size if self.max_tokens else None,
            groups_by_length=self.balance == "window",
            cost=self.cost_model,
            seed=seed,
        )


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """The settings that each source of a mix may have of its own."""

    transform: Transform | None = None
    id_column: str | None = None
    shuffle_buffer: int | None = None  # rows
    shuffle_seed: int | None = None
    skip_rules: SkipRules = SkipRules()
    # Does to rows what the collator will do, so that a bad one is found while it can still be passed over.
    trial: Callable[[pa.Table], object] | None = None
    expected_rows: int | None = None  # the user's estimate
    filters: str = ""  # those of rank 0's transform, once the ranks have met
    legacy_rows: Callable[[pa.Table], pa.Table] | None = None  # is handed on to `legacy/row_keys.py`

    def __post_init__(self) -> None:
        if self.shuffle_buffer is not None:
            check_whole_number("local_shuffle_buffer_size", self.shuffle_buffer, 0)
        if self.shuffle_seed is not None:
            check_whole_number("local_shuffle_seed", self.shuffle_seed, 0)

    @property
    def seed(self) -> int:
        return self.shuffle_seed or 0

    @property
    def is_unseeded(self) -> bool:
        """Whether it has a shuffle buffer that differs from run to run."""
        return self.shuffle_buffer is not None and self.shuffle_seed is None

    def round_rows(self, batches: BatchOptions) -> int:
        """Returns the most rows that a rank prepares at a time."""
        return max(batches.update_rows, _ROUND_ROWS_TRANSFORMED if self.transform else _ROUND_ROWS)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The settings of a whole stream."""

    batches: BatchOptions = BatchOptions()
    lengths: Lengths = token_counts  # that rows are balanced by, if they are not packed
    tokens: Lengths = token_counts  # of a row as it is trained, for the stats and the record
    footprints: Callable[[pa.Table], Footprints] | None = None  # for `step_room`
    prefetch_batches: int = 1
    resumable: bool = True
    timeout: float = DEFAULT_TIMEOUT_S
    leader: int | None = None  # the first of the ranks that get the same batches as this one
    is_evaluation: bool = False  # each row comes once, also of a mix, and in whatever order is quickest

    def __post_init__(self) -> None:
        check_whole_number("prefetch_batches", self.prefetch_batches, 0)
        if not isinstance(self.timeout, Real) or not 0 < self.timeout < 1e9:
            raise InputError(f"timeout must be a number of seconds above 0, not {self.timeout!r}.")

    @property
    def keeps_order(self) -> bool:
        """Whether a source that comes in one order is to be trained in that order."""
        return not (self.is_evaluation or self.batches.whole_blocks)
