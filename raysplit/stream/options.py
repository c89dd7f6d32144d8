"""A stream's settings, checked once."""

from dataclasses import asdict, dataclass, replace
from numbers import Integral, Real
from typing import Any, get_args

from raysplit.core.balance import CostModel
from raysplit.core.errors import InputError
from raysplit.core.packing import Packing, token_counts
from raysplit.core.strategy import Balance, Lengths, Strategy
from raysplit.stream.transform import Transform

DEFAULT_TIMEOUT_S = 1800.0
_COUNTED_AT_ONCE = 16  # with `max_tokens`, rows reach the planner in plain batches of this size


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
    leader: int | None = None  # the first of the ranks that get the same batches as this one
    mixed: bool = False  # these are the options of one source of a mix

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
        if self.whole_blocks and (self.packing or self.balance or self.local_shuffle_buffer_size is not None):
            raise InputError(
                "batch_size=None gives whole blocks, which cannot be packed, balanced or shuffled. Set batch_size."
            )

    @property
    def whole_blocks(self) -> bool:
        return self.batch_size is None and self.max_tokens is None

    def strategy(self) -> Strategy | None:
        """None where the steps stay as they were counted out."""
        update_steps = self.accumulation or self.steps_multiple_of
        deals_packs = self.packing and (self.accumulation or update_steps > 1)  # that changes no update
        if not (self.balance or self.max_tokens or deals_packs):
            return None
        return Strategy(
            balance=self.balance or ("update" if deals_packs else None),
            batch_size=self.batch_size,
            update_steps=update_steps,
            max_tokens=self.max_tokens,
            drop_last=self.drop_last,
            packed=bool(self.packing) or self.padding_free,
            lengths=token_counts if self.packing else self.lengths,
            model=self.cost_model,
        )

    def for_counting(self) -> "Options":
        """For the rounds that a strategy deals anew."""
        if self.max_tokens is None:
            return self
        return replace(self, batch_size=_COUNTED_AT_ONCE, max_tokens=None, steps_multiple_of=1, drop_last=False)

    @property
    def derived(self) -> bool:
        """Rows are recorded as they are read, and the state holds what has been made of them and not yet yielded."""
        return self.transform is not None or self.packing is not None or self.mixed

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
            "batch_size=None": self.derived and self.whole_blocks,
        }
