"""Where a stream stands, as plain values. `resume/state.py` turns these into what is stored, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

Buffer = bytes | memoryview
NOT_FOLLOWED = "not followed"  # the keys are those of the rows that came out of Ray's steps, if it had any


class BlockStart(NamedTuple):
    """The first row of a block from `read_files`. By default it is the first of a pass."""

    position: int = 0
    mark: int = 0  # by which `read_files` finds it
    line: int = 0  # in its file


class SeekPoint(NamedTuple):
    """A row of a pass from which a resume can read, because every row before it has been trained."""

    position: int
    mark: int
    line: int  # to check that it was found
    signature: str  # of the files, which must not have changed


@dataclass(frozen=True, kw_only=True)
class PassRecord:
    """The rows of one pass over a source that have been trained, or left out."""

    rows: int = 0  # how many
    keys: Buffer = b""  # their keys, as a ledger stores them
    ledger_parts: Sequence[str] = ()  # the names of files that hold more of their keys
    positions: Buffer | None = b""  # as a bitmap. None if they are not known
    seek_point: SeekPoint | None = None
    key_kind: str = ""  # empty for today's keys. `legacy/row_keys.py` knows the others


@dataclass(frozen=True, kw_only=True)
class SourcePosition:
    """Where one source stands."""

    reading: int = 0  # the first pass that has rows left
    records: Mapping[int, PassRecord] = field(default_factory=dict)  # of that pass and later ones
    pieces: Buffer = b""  # the items of the trained pieces of rows that have other pieces left
    untraced: Sequence[Buffer] = ()  # by rank: the rows that cannot be read again and are not trained yet
    held: Sequence[Buffer] = ()  # by rank: more such rows, which were waiting inside the transform
    id_column: str | None = None
    key_kind: str = ""  # that new rows get, as in `PassRecord`
    ray_steps: str = ""  # a hash of the steps in Ray Data that its rows were followed through, or `NOT_FOLLOWED`
    filters: Sequence[str] = ()  # the hashes of those that its open passes have had. See `resume/functions.py`
    files: str | None = None  # their signature, if they have one
    content: str | None = None  # a hash of what it is read from, in any order
    is_tied: bool = False  # see there too
    first_read: int | None = None  # how often Ray had read the data set before pass 0. None if not known yet
    rows: int | None = None  # in the latest pass that was read to its end
    bad: Sequence[Sequence[int]] = ()  # pairs of a pass and its bad rows so far
    # The rest matters in a mix.
    kept_from: int | None = None  # the first pass that came from memory
    goal: int = -1  # the pass whose end can end this epoch; -1 if that has not been set
    taken: int = -1  # the latest pass that rows have been trained from
    served: int = 0  # the rows or tokens that it has given since the weights last changed
    weight: int = 0

    @property
    def has_keys(self) -> bool:
        return any(len(record.keys) or record.ledger_parts for record in self.records.values())

    @property
    def is_from_a_state(self) -> bool:
        """Whether it says more than one epoch hands on to the next."""
        return bool(self.records or self.untraced or self.held or len(self.pieces) or self.content or self.files)


@dataclass(frozen=True, kw_only=True)
class StoredPlan:
    """The planner's backlog. The fields mean what they do in `plan/backlog.py`."""

    signature: str  # of the settings. A resume takes the plan up only under the same ones
    tally: Buffer
    tallied_bundles: int
    taken: int = 0
    items: Buffer = b""  # those of the queue, and then those of the carry
    sizes: Buffer = b""  # how many items each of their bundles has
    carried: int = 0  # how many of the bundles are the carry
    grouped: int = 0
    begun: int = 0
    longest: int = 0  # one of the two numbers below. A state has room for one, and never needs both
    ended: bool = False

    @property
    def longest_in_update(self) -> int:
        return self.longest if self.begun else 0

    @property
    def widest(self) -> int:
        return 0 if self.begun else self.longest


@dataclass(frozen=True, kw_only=True)
class Position:
    """Where the whole stream stands. It is the same on every rank."""

    epoch: int = 0
    step: int = 0
    finished: bool = False  # the epoch's last batch has been yielded
    counter: int = 0  # that a mix's stages go by: the run's whole updates, or their steps in a torch loop
    by: str | None = None  # what a mix's weights counted
    sources: Mapping[str, SourcePosition] = field(default_factory=dict)  # a stream that is no mix has one, named ""
    plan: StoredPlan | None = None
