"""What a stream reads from: one shard, or a mix of several. These outlast the epochs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raysplit.arrow.tokens import token_counts
from raysplit.cluster import compat
from raysplit.cluster.shard import BlocksInTurn, ShardFacts, check_shard, describe
from raysplit.dist.meeting import Meeting
from raysplit.errors import InputError
from raysplit.health.logs import logger
from raysplit.plan.mix import ONE_SOURCE, WHOLE, Mixing
from raysplit.stream.mix import Mix
from raysplit.stream.options import Lengths, Options
from raysplit.stream.reader import Reader
from raysplit.stream.screening import StoredExclusions, keeping_exclusions
from raysplit.stream.shuffle import BUFFER_BYTES
from raysplit.stream.state import Position, SourcePosition

_BUFFER_ROWS = 8192  # of a shuffle that the user has not sized
_OF_A_SOURCE = ("transform", "id_column", "screening", "trial", "expected_rows")


class ShardInput:
    facts: ShardFacts  # once `describe` has been called

    def __init__(
        self, shard: Any, facts: ShardFacts | None = None, reader: Reader | None = None, row_bytes: float | None = None
    ) -> None:
        """The last three are for a shard that has been opened already. The first pass goes on with `reader`."""
        check_shard(shard)
        self.shard, self._reader, self._is_described = shard, reader, facts is not None
        self.facts = facts or ShardFacts()
        self._block_rows: int | None = None  # if they have been changed
        self._row_bytes = row_bytes  # in its first block
        self._seed: int | None = None  # that its files are to be shuffled by
        self._is_prepared = False  # Ray's next read would start in the middle, or shuffle the files
        self._moved = False  # to a stored position, since the last read began

    def describe(self, meeting: Meeting) -> ShardFacts:
        """Collective, the first time."""
        if not self._is_described:
            with meeting.fail_together():
                self.facts = describe(self.shard, meeting.world, meeting.timeout)
            self._is_described = True
        return self.facts

    def shuffle_files(self, seed: int) -> None:
        """Makes every later read shuffle the files, as `read_files` would have with this seed."""
        self._seed = seed
        self.facts = self.facts.shuffled_by(seed)
        if isinstance(self.shard, BlocksInTurn):
            self.shard = self.shard.shuffled_by(seed)

    @property
    def buffer_rows(self) -> int:
        """The size of a shuffle buffer that fits in memory. It must not depend on the number of ranks."""
        if not self.facts.block_rows:
            return _BUFFER_ROWS  # such a buffer holds fewer when it finds them large
        if self._row_bytes is None:
            return 4 * self.facts.block_rows
        return min(_BUFFER_ROWS, 2 ** int(math.log2(max(2, BUFFER_BYTES / max(1, self._row_bytes)))))

    def forget_preparations(self, timeout: float) -> None:
        """Call it once Ray has made its tasks, or the read is given up."""
        if self._is_prepared:
            self._is_prepared = False
            compat.forget_preparations(self.shard, timeout)

    def seek(self) -> None:
        """The next read may be of any pass."""
        self._moved = True

    def read(
        self, meeting: Meeting, number: int, first_read: int | None, block_rows: int | None, mark: int = 0
    ) -> tuple[Reader, int]:
        """Collective. Starts pass `number`, at `mark`. Also gives `first_read`, found out if it is None."""
        facts, reader, self._reader = self.facts, self._reader, None
        moved, self._moved = self._moved and first_read is not None, False
        first_read = facts.reads - number if first_read is None else first_read
        if isinstance(self.shard, BlocksInTurn):
            if reader:
                reader.close()
            return Reader(self.shard.of_pass(number, block_rows, mark)), first_read
        # Ray seeds its shuffles by counting reads. A restarted job would get its first epoch's order again.
        is_another_pass = moved and facts.shuffled and not (reader and first_read + number == facts.reads)
        has_other_blocks = block_rows not in (None, self._block_rows or facts.block_rows)
        if mark or is_another_pass or has_other_blocks or self._seed is not None:
            if reader:
                reader.close()
            meeting.gather()
            with meeting.fail_together():
                if meeting.rank == 0:
                    compat.prepare_read(self.shard, first_read + number, block_rows, mark, self._seed, meeting.timeout)
                    self._is_prepared = bool(mark) or self._seed is not None
            self._block_rows = block_rows
        return (reader if reader and not reader.closed else Reader(self.shard)), first_read


class Part(NamedTuple):
    """One source. Of its options only the shuffle and those in `_OF_A_SOURCE` count."""

    shard: ShardInput
    options: Options


@dataclass(frozen=True)
class Inputs:
    parts: Mapping[str, Part]  # by name. A data set that is no mix has the name ""
    mix: Mix | None = None

    @staticmethod
    def of(shard: Any, options: Options) -> "Inputs":
        """The sources of a mix share the shuffle buffer by their weights."""
        if not isinstance(shard, Mix):
            return Inputs({"": Part(ShardInput(shard), options)})
        shares, size = np.max(list(shard.stages.values()), axis=0) / WHOLE, options.local_shuffle_buffer_size
        own = [replace(options, local_shuffle_buffer_size=size and math.ceil(size * share)) for share in shares]
        pairs = zip(shard.sources.items(), own, strict=True)
        return Inputs({name: Part(ShardInput(source), each) for (name, source), each in pairs}, shard)

    def shuffled(self, seed: int) -> "Inputs":
        """Returns the inputs with each source shuffled that is not yet: wholly for files, and else by a buffer."""
        parts = {}
        for name, (shard, options) in self.parts.items():
            if not shard.facts.shuffled and shard.facts.can_be_shuffled:
                shard.shuffle_files(seed)
            elif not shard.facts.shuffled and options.local_shuffle_buffer_size is None:
                options = replace(options, local_shuffle_buffer_size=shard.buffer_rows, local_shuffle_seed=seed)
            parts[name] = Part(shard, options)
        return replace(self, parts=parts)

    @property
    def exclusions(self) -> StoredExclusions:
        """The lines of `exclude` of each source that has any, as plain values."""
        by_name = {name: part.options.screening.exclusion.lines_for(name) for name, part in self.parts.items()}
        return {name: list(map(list, lines)) for name, lines in by_name.items() if lines}

    def keeping_out(self, earlier: StoredExclusions) -> "Inputs":
        """Returns the inputs of a resumed run, in which the rows that were excluded before stay so."""
        screenings = {name: part.options.screening for name, part in self.parts.items()}
        kept = keeping_exclusions(screenings, earlier)
        parts = {name: Part(shard, replace(own, screening=kept[name])) for name, (shard, own) in self.parts.items()}
        return replace(self, parts=parts)

    def mixing(self, options: Options) -> Mixing:
        if self.mix is None:
            return ONE_SOURCE
        if options.is_evaluation:
            return Mixing({0: (1,) * len(self.parts)}, stop="once")
        return Mixing(self.mix.stages, self.mix.by, self.mix.stop)

    def options_of(self, name: str, options: Options, shuffle: tuple[int | None, int]) -> Options:
        """The stream's options for one source, with the size and the seed of the shuffle that the ranks agreed on."""
        own, lengths = self.parts[name].options, options.lengths
        if self.mix and self.mixing(options).by == "tokens":
            lengths = partial(_counted_for, name, lengths)
        elif not (options.balance or options.max_tokens):
            lengths = token_counts  # for the stats alone, and so rows may have none
        size, seed = shuffle
        shuffling: dict[str, Any] = {"local_shuffle_buffer_size": size, "local_shuffle_seed": seed}
        return replace(options, lengths=lengths, **shuffling, **{name: getattr(own, name) for name in _OF_A_SOURCE})

    def fitted(self, position: Position, is_first_rank: bool) -> Position:
        """A stored position with an entry for each of today's sources. Those that have left the mix keep theirs."""
        stored, said = dict(position.sources), []
        if self.mix is None and stored.keys() - {""}:
            raise InputError(
                f"The state is that of a mix of {list(stored)}. To go on with one of them, use a mix of that one."
            )
        if self.mix is None or "" in stored:
            first = next(iter(self.parts))
            said += [f"The state is that of one data set, which is taken for the mix's first source, {first!r}."]
            own = stored.pop("", SourcePosition())
            stored[first] = replace(
                own, reading=max(own.reading, position.epoch), taken=position.epoch - 1, goal=position.epoch
            )
        if stored and (new := [name for name in self.parts if name not in stored]):
            said.append(f"The sources {new} are new to the mix, and start at their first rows.")
        if gone := [name for name, each in stored.items() if name not in self.parts and each.weight]:
            said.append(f"The sources {gone} are no longer in the mix. Their state is kept, in case they come back.")
        if said and self.mix and is_first_rank:
            logger.warning("%s", " ".join(said))
        idle = {name: replace(each, weight=0, goal=-1) for name, each in stored.items() if name not in self.parts}
        return replace(position, sources={name: stored.get(name, SourcePosition()) for name in self.parts} | idle)

    def check_ids(self, position: Position) -> None:
        for name, each in position.sources.items():
            now = self.parts.get(name or next(iter(self.parts)))
            if (
                now
                and any(len(record.keys) or record.shelved for record in each.records.values())
                and each.id_column != now.options.id_column
            ):
                raise InputError(
                    f"Source {name!r} was saved with id_column {each.id_column!r}, and now it is "
                    f"{now.options.id_column!r}, so rows would be repeated. Change it back."
                )


def _counted_for(name: str, lengths: Lengths, table: pa.Table) -> np.ndarray:
    try:
        return lengths(table)
    except InputError as error:
        raise InputError(f"The tokens of source {name!r} cannot be counted. {error}") from error
