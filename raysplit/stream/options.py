"""A stream's settings, checked once."""

from dataclasses import asdict, dataclass
from numbers import Integral, Real
from typing import Any

from raysplit.core.errors import InputError
from raysplit.core.packing import Packing
from raysplit.stream.transform import Transform

DEFAULT_TIMEOUT_S = 1800.0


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

    def __post_init__(self) -> None:
        for name, least, optional in (
            ("batch_size", 1, True),
            ("prefetch_batches", 0, False),
            ("local_shuffle_buffer_size", 0, True),
            ("local_shuffle_seed", 0, True),
            ("steps_multiple_of", 1, False),
        ):
            value = getattr(self, name)
            if not (value is None and optional) and (not isinstance(value, Integral) or int(value) < least):
                raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
        if not isinstance(self.timeout, Real) or not 0 < self.timeout < 1e9:
            raise InputError(f"timeout must be a number of seconds above 0, not {self.timeout!r}.")
        if self.packing is not None and not isinstance(self.packing, Packing):
            raise InputError(f"packing must be raysplit.Packing(max_length=...), not {self.packing!r}.")
        if self.batch_size is None and (self.packing or self.local_shuffle_buffer_size is not None):
            raise InputError("batch_size=None gives whole blocks, which cannot be packed or shuffled. Set batch_size.")

    @property
    def derived(self) -> bool:
        """Units are made from the source's rows, so they cannot be traced back to them one by one."""
        return self.transform is not None or self.packing is not None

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
            "batch_size=None": self.derived and self.batch_size is None,
        }
