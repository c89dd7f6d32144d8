"""A stream's settings, checked once."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from numbers import Integral, Real
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa

from raysplit.arrow.tokens import token_counts
from raysplit.dist.comm import DEFAULT_TIMEOUT_S
from raysplit.errors import InputError
from raysplit.plan.backlog import Rules
from raysplit.plan.balance import CostModel
from raysplit.plan.deal import Batching
from raysplit.plan.mix import Mixing
from raysplit.plan.pack import Packing
from raysplit.stream.screening import Screening
from raysplit.stream.shelf import Shelf
from raysplit.stream.transform import Transform

Balance = Literal["update", "window"]
Lengths = Callable[[pa.Table], np.ndarray]

_ROUND_ROWS = 8192
_ROUND_ROWS_TRANSFORMED = 1024  # what an opaque transform has made and is not yet trained is stored in checkpoints


@dataclass(frozen=True, kw_only=True)
class Options:
    batch_size: int | None = 256
    prefetch_batches: int = 1
    drop_last: bool = False
    local_shuffle_buffer_size: int | None = None
    local_shuffle_seed: int | None = None
    transform: Transform | None = None
    packing: Packing | None = None
    steps_multiple_of: int = 1
    id_column: str | None = None
    resumable: bool = True
    timeout: float = DEFAULT_TIMEOUT_S
    balance: Balance | None = None
    max_tokens: int | None = None
    lengths: Lengths = token_counts  # of rows that are not packed
    cost_model: CostModel = CostModel()
    padding_free: bool = False  # the collator joins a batch's rows end to end
    accumulation: int | None = None  # a trainer's steps in an update
    updates_at_once: int = 0  # if not 0, a batch holds the prompts that all ranks share, and its "update" lasts so many
    leader: int | None = None  # the first of the ranks that get the same batches as this one
    is_evaluation: bool = False  # each row comes once, also of a mix, and in whatever order is quickest
    is_mixed: bool = False
    screening: Screening = Screening()
    tokens: Lengths = token_counts  # of a row as it is trained, for the stats and the record
    trial: Callable[[pa.Table], object] | None = None  # does what may fail for a row only once it is in a batch
    shelf: Shelf | None = None  # without one, the state holds all of the ledger
    expected_rows: int | None = None  # the user's estimate

    def __post_init__(self) -> None:
        for name, least, optional in (
            ("batch_size", 1, True),
            ("prefetch_batches", 0, False),
            ("local_shuffle_buffer_size", 0, True),
            ("local_shuffle_seed", 0, True),
            ("steps_multiple_of", 1, False),
            ("max_tokens", 1, True),
        ):
            value = getattr(self, name)
            if not (value is None and optional) and (not isinstance(value, Integral) or int(value) < least):
                raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
        if not isinstance(self.timeout, Real) or not 0 < self.timeout < 1e9:
            raise InputError(f"timeout must be a number of seconds above 0, not {self.timeout!r}.")
        if self.packing is not None and not isinstance(self.packing, Packing):
            raise InputError(f"packing must be raysplit.Packing(max_length=...), not {self.packing!r}.")
        if self.balance not in (None, *get_args(Balance)):
            raise InputError(f"balance must be one of {get_args(Balance)} or None, not {self.balance!r}.")
        if self.max_tokens and self.packing:
            raise InputError("max_tokens sizes batches of padded rows, and packs have a size already. Use one of them.")
        if self.whole_blocks and self.is_mixed:
            raise InputError("batch_size=None gives whole blocks, which cannot be mixed. Set batch_size.")
        if self.whole_blocks and (self.packing or self.balance or self.local_shuffle_buffer_size is not None):
            raise InputError(
                "batch_size=None gives whole blocks, which cannot be packed, balanced or shuffled. Set batch_size."
            )

    @property
    def whole_blocks(self) -> bool:
        return self.batch_size is None and self.max_tokens is None

    @property
    def keeps_order(self) -> bool:
        """Whether rows are placed by their positions, where a source has them."""
        return not (self.is_evaluation or self.whole_blocks)

    @property
    def needs_lengths(self) -> bool:
        return bool(self.packing or self.balance or self.max_tokens or self.is_mixed)

    @property
    def needs_items(self) -> bool:
        """Whether the ranks must know each other's rows to place them, and not only how many there are."""
        return bool(self.packing or self.balance == "window" or self.max_tokens or self.is_mixed)

    @property
    def shuffle_seed(self) -> int:
        return self.local_shuffle_seed or 0

    @property
    def update_steps(self) -> int:
        return self.accumulation or self.steps_multiple_of

    @property
    def update_rows(self) -> int:
        """The rows that a rank is sure to need for an update."""
        return 1 if self.packing or self.max_tokens or self.is_mixed else (self.batch_size or 1) * self.update_steps

    @property
    def round_rows(self) -> int:
        """The rows that a rank prepares in a round, once rounds have grown."""
        return max(self.update_rows, _ROUND_ROWS_TRANSFORMED if self.transform else _ROUND_ROWS)

    def batching(self, width: int) -> Batching:
        """How `width` data-parallel ranks share an update."""
        deals_packs = self.packing and (self.accumulation or self.update_steps > 1)  # that changes no update
        return Batching(
            width=width,
            batch_size=1 if self.max_tokens else self.batch_size or 1,
            update_steps=self.update_steps,
            multiple=self.steps_multiple_of,
            by_cost=bool(self.balance or deals_packs),
            resizes=self.balance == "update" and not self.packing,
            padding_free=self.padding_free,
        )

    def rules(self, mixing: Mixing, width: int, for_any_ranks: bool) -> Rules:
        """The planner's rules. With `for_any_ranks`, only the global batch shows in them."""
        return Rules(
            mixing=mixing,
            shape=self.batching(width).shape(self.drop_last, for_any_ranks and not self.updates_at_once),
            counts_per_update=self.updates_at_once or (1 if self.accumulation else self.steps_multiple_of),
            packing=self.packing,
            max_tokens=self.max_tokens,
            max_rows=self.batch_size if self.max_tokens else None,
            groups_by_length=self.balance == "window",
            cost=self.cost_model,
            seed=self.shuffle_seed,
        )

    def resume_settings(self) -> dict[str, Any]:
        """What must stay the same for stored state to mean the same."""
        packing = self.packing and {
            **asdict(self.packing),
            "columns": self.packing.columns and sorted(self.packing.columns),
            "strategy": type(self.packing).__name__,
        }
        return {
            "id_column": self.id_column,
            "transform": self.transform is not None,
            "packing": packing
            and {name: value for name, value in packing.items() if name not in ("pad_token_id", "flatten")},
            "batch_size=None": self.transform is not None and self.whole_blocks,
        }
