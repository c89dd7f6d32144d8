"""What is known of a shard before it is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

_SHUFFLE = "shuffle with raysplit.read_files(path, shuffle=True, seed=0) instead"
_FIXES = {
    **dict.fromkeys(("RandomShuffle", "RandomizeBlocks", "ShuffleBatches"), _SHUFFLE),
    **dict.fromkeys(("Union", "Mix"), "give read_files all the paths, or join the data sets with raysplit.mix"),
    **dict.fromkeys(("Repartition", "StreamingRepartition"), "leave repartition out: the stream evens out the ranks"),
    "Limit": "use random_sample or max_steps in place of limit",
    "Sort": 'leave sort out, and use train_sampling_strategy="group_by_length" if it was by length',
}
_WRITE_IT_FIRST = "save it once with write_parquet, and train on raysplit.read_files of that"


@dataclass(frozen=True)
class ShardFacts:
    rows: int | None = None  # over all ranks, where metadata has it
    ordered: bool = True  # the same blocks come in the same order on every run
    estimate: int | None = None  # of the rows, where `read_files` has not counted them
    shuffled: bool = False  # by a step of its pipeline
    reads: int = 0  # of the data set so far. Ray's shuffles seed each read with this
    metadata: Mapping[bytes, bytes] = field(default_factory=dict)  # of its source's schema, which Ray's blocks may lose
    name: str | None = None
    block_rows: int | None = None  # if it comes in one order, in blocks of this size that the ranks get in turn
    unsteady_steps: tuple[str, ...] = ()  # of its pipeline, whose order may depend on the cluster
    is_seeded: bool = True  # False if `read_files` shuffles it with no seed
    signature: str | None = None  # of its files, if a read can start from the mark of any of their rows
    can_be_shuffled: bool = False  # its files or its tables in memory are not, and a read can be told to shuffle them

    has_shares: bool = False  # its rows come in the order of `read_files`, and say how much of the files is read
    rows_at: Any = field(default=None, compare=False)  # `FileSet.rows_at`, if its rows can be followed from files
    # A hash of Ray's steps, if its rows come in envelopes with their positions. `rows` then counts the envelopes.
    followed_steps: str = ""
    keeps_the_count: bool = True  # those steps give one row for each
    has_fixed_blocks: bool = False  # a map_batches takes its batches from them
    files: str | None = None  # their signature, whatever follows. It is new in each run if chance picks the rows
    content: str | None = None  # see `identity.py` for these two
    functions: str = ""
    is_tied: bool = False  # see `stream/resume/functions.py`
    other_step: str | None = None  # the reader or the step that keeps it from having all that `read_files` gives

    def shuffled_by(self, seed: int) -> "ShardFacts":
        """Returns the facts of the reads that are told to shuffle its files."""
        signature, files = (each and f"{each} {seed}" for each in (self.signature, self.files))
        return replace(self, shuffled=True, signature=signature, files=files)

    @property
    def label(self) -> str:
        return f'Dataset "{self.name}"' if self.name else "The data set"

    @property
    def is_repeatable(self) -> bool:
        return bool(self.block_rows) and self.is_seeded and not self.unsteady_steps

    def shortfall(self) -> str | None:
        """Returns what a training set gives up for the way it is read, and how to regain it."""
        fix = _FIXES.get(self.other_step or "RandomShuffle", _WRITE_IT_FIRST)
        if self.other_step and self.other_step.startswith("Read"):
            fix = "read it with raysplit.read_files(path, shuffle=True, seed=0), and keep the row-wise steps"
        losses = []
        if self.unsteady_steps:
            steps = " and ".join(self.unsteady_steps)
            losses.append(f"is not repeatable: the order after Ray Data's {steps} depends on the cluster")
        elif self.other_step and not self.block_rows:
            losses.append("comes in another order on every run")
        if self.other_step:
            losses.append(f"must be read again from its start at a resume, because of Ray Data's {self.other_step}")
        if not losses:
            return None
        return f"{self.label} {'. It '.join(losses)}. Every row is still trained once. To regain the rest, {fix}."
