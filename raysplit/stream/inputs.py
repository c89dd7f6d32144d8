"""What a stream reads from: one shard, or a mix of several, each with its own settings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from raysplit.errors import InputError
from raysplit.plan.mix import ONE_SOURCE, WHOLE, Mixing
from raysplit.stream.mix import Mix
from raysplit.stream.options import SourceOptions, StoredExclusions, keeping_exclusions
from raysplit.stream.position import Position, SourcePosition
from raysplit.stream.source.shard import ShardInput


class Part(NamedTuple):
    """One source."""

    shard: ShardInput
    options: SourceOptions


@dataclass(frozen=True)
class Inputs:
    parts: Mapping[str, Part]  # by name. A data set that is no mix has the name ""
    mix: Mix | None = None

    @staticmethod
    def of(shard: Any, options: SourceOptions) -> "Inputs":
        """Returns a shard or a mix, with the same options for each source. They share a buffer by their weights."""
        if not isinstance(shard, Mix):
            return Inputs({"": Part(ShardInput(shard), options)})
        shares = np.max(list(shard.stages.values()), axis=0) / WHOLE
        parts = {}
        for (name, source), share in zip(shard.sources.items(), shares, strict=True):
            buffer = options.shuffle_buffer and math.ceil(options.shuffle_buffer * share)
            parts[name] = Part(ShardInput(source), replace(options, shuffle_buffer=buffer))
        return Inputs(parts, shard)

    @property
    def first_name(self) -> str:
        return next(iter(self.parts))

    def shuffled(self, seed: int) -> "Inputs":
        """Returns the inputs with each source shuffled that is not yet: wholly if it can be, and else by a buffer."""
        parts = {}
        for name, (shard, options) in self.parts.items():
            needs_a_buffer = not shard.facts.shuffled and (shard.is_in_memory or not shard.facts.can_be_shuffled)
            if not shard.facts.shuffled and shard.facts.can_be_shuffled:
                shard.shuffle(seed)
            if needs_a_buffer and options.shuffle_buffer is None:
                options = replace(options, shuffle_buffer=shard.buffer_rows, shuffle_seed=seed)
            parts[name] = Part(shard, options)
        return replace(self, parts=parts)

    @property
    def exclusions(self) -> StoredExclusions:
        """The lines of `exclude` of each source that has any, as plain values."""
        by_name = {name: part.options.skip_rules.exclusion.lines_for(name) for name, part in self.parts.items()}
        return {name: [line.stored() for line in lines] for name, lines in by_name.items() if lines}

    def keeping_out(self, earlier: StoredExclusions) -> "Inputs":
        """Returns the inputs of a resumed run, in which the rows that were excluded before stay so."""
        kept = keeping_exclusions({name: part.options.skip_rules for name, part in self.parts.items()}, earlier)
        parts = {name: Part(shard, replace(own, skip_rules=kept[name])) for name, (shard, own) in self.parts.items()}
        return replace(self, parts=parts)

    def mixing(self, is_evaluation: bool) -> Mixing:
        if self.mix is None:
            return ONE_SOURCE
        if is_evaluation:
            return Mixing({0: (1,) * len(self.parts)}, stop="once")
        return Mixing(self.mix.stages, self.mix.by, self.mix.stop)

    def fitted(self, position: Position) -> tuple[Position, list[str]]:
        """Returns a stored position with an entry for each of today's sources, and what the user should be told.

        Sources that have left the mix keep their entries, with no weight.
        """
        stored = dict(position.sources)
        if self.mix is None and stored.keys() - {""}:
            raise InputError(
                f"The state is that of a mix of {list(stored)}. To go on with one of them, use a mix of that one."
            )
        news = []
        if self.mix and "" in stored:
            news.append(
                f"The state is that of one data set, which is taken for the mix's first source, {self.first_name!r}."
            )
        if self.mix is None or "" in stored:
            stored[self.first_name] = _in_epoch(stored.pop("", SourcePosition()), position.epoch)

        added = [name for name in self.parts if name not in stored]
        if stored and added:
            news.append(f"The sources {added} are new to the mix, and start at their first rows.")
        absent = {name: each for name, each in stored.items() if name not in self.parts}
        if removed := [name for name, each in absent.items() if each.weight]:
            news.append(f"The sources {removed} are no longer in the mix. Their state is kept, in case they come back.")

        sources = {name: stored.get(name, SourcePosition()) for name in self.parts}
        sources |= {name: replace(each, weight=0, goal=-1) for name, each in absent.items()}
        return replace(position, sources=sources), news

    def check_ids(self, position: Position) -> None:
        """Raises if a source's trained rows were recorded by another `id_column` than it has now."""
        for name, stored in position.sources.items():
            part = self.parts.get(name or self.first_name)
            if part and stored.has_keys and stored.id_column != part.options.id_column:
                raise InputError(
                    f"Source {name!r} was saved with id_column {stored.id_column!r}, and now it is "
                    f"{part.options.id_column!r}, so rows would be repeated. Change it back."
                )


def _in_epoch(source: SourcePosition, epoch: int) -> SourcePosition:
    """A single data set's pass is the epoch."""
    return replace(source, reading=max(source.reading, epoch), taken=epoch - 1, goal=epoch)
