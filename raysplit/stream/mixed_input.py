"""A mix as a stream's input, and what becomes of stored state when its sources have changed."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from raysplit.cluster.shard import ShardFacts
from raysplit.core.columns import EMPTY
from raysplit.core.errors import InputError
from raysplit.core.mixing import WHOLE
from raysplit.core.units import Units
from raysplit.health.logs import logger
from raysplit.stream.blend import Blend
from raysplit.stream.comm import Comm
from raysplit.stream.inputs import Input, ShardInput
from raysplit.stream.mix import Mix
from raysplit.stream.mixed_source import MixedSource
from raysplit.stream.mixer import Mixer
from raysplit.stream.options import Options
from raysplit.stream.rounds import Dealer, EpochContext
from raysplit.stream.state import Position, SourcePosition


class MixInput(Input):
    def __init__(self, mix: Mix, parts: Mapping[str, tuple[ShardInput, Options]]) -> None:
        """Each source's options are the stream's, but for its own transform, shuffle and ids."""
        self.mix, self.parts = mix, parts
        for _, options in parts.values():
            if options.whole_blocks:
                raise InputError("batch_size=None gives whole blocks, which cannot be mixed. Set batch_size.")
            if options.max_tokens and len(mix.stages) > 1:
                raise InputError(
                    "Weights that change by step need steps of a known size. Use batch_size, not max_tokens."
                )
        self._blend: Blend | None = None
        self._dormant = Position()

    @staticmethod
    def of_shards(mix: Mix, options: Options) -> "MixInput":
        """The sources share the shuffle buffer by their weights."""
        shares, size = np.max(list(mix.stages.values()), axis=0) / WHOLE, options.local_shuffle_buffer_size
        own = [replace(options, local_shuffle_buffer_size=size and math.ceil(size * share)) for share in shares]
        return MixInput(
            mix, {name: (ShardInput(mix.sources[name]), each) for name, each in zip(mix.sources, own, strict=True)}
        )

    def describe(self, comm: Comm, label: str, timeout: float) -> ShardFacts:
        facts = [shard.describe(comm, label, timeout) for shard, _ in self.parts.values()]
        return ShardFacts(ordered=all(each.ordered for each in facts), shuffled=all(each.shuffled for each in facts))

    def settings(self) -> dict[str, Any]:
        return self.mix.settings()

    def amounts(self, units: Units) -> np.ndarray:
        assert self._blend is not None
        return self._blend.amounts(units)

    def seek(self, position: Position) -> None:
        self.close()
        self._blend = None
        for shard, _ in self.parts.values():
            shard.seek(position)

    def dealer(self, context: EpochContext) -> Dealer:
        comm, label, options = context.comm, context.label, context.options.for_counting()
        if self._blend is None:
            ordered, stored = self.describe(comm, label, options.timeout).ordered, self._stored(context)
            with comm.fail_together(label, options.timeout):
                sources = [
                    MixedSource(name, number, shard, _for_source(own), comm, stored.pop(name, SourcePosition()))
                    for number, (name, (shard, own)) in enumerate(self.parts.items())
                ]
            self._blend, self._dormant = Blend(self.mix, sources, options, comm, ordered), Position(sources=stored)
        self._blend.set_goals(label, anew=not context.start.step)
        return Mixer(context, self._blend, self._dormant)

    def _stored(self, context: EpochContext) -> dict[str, SourcePosition]:
        start, (first, (_, options)) = context.start, next(iter(self.parts.items()))
        stored, said = dict(start.sources), []
        if "" in stored:
            said.append(f"The state is that of one data set, which is taken for the mix's first source, {first!r}.")
            stored[first] = replace(
                stored.pop(""),
                rows=[*start.pools, *start.carries],
                reading=start.epoch,
                taken=start.epoch - 1,
                id_column=options.id_column,
            )
        if stored and (new := [name for name in self.parts if name not in stored]):
            said.append(f"The sources {new} are new to the mix, and start at their first rows.")
        if gone := [name for name, each in stored.items() if name not in self.parts and each.weight]:
            said.append(f"The sources {gone} are no longer in the mix. Their state is kept, in case they come back.")
        if said and context.comm.rank == 0:
            logger.warning("%s", " ".join(said))
        idle = {name: replace(each, weight=0, goal=-1) for name, each in stored.items() if name not in self.parts}
        return stored | idle

    def between_epochs(self, position: Position, comm: Comm, label: str) -> Position:
        if self._blend is None:
            return position
        sources = self._blend.positions(label, EMPTY, self._blend.served.tolist())
        return replace(position, sources={**self._dormant.sources, **sources})

    def close(self) -> None:
        for source in self._blend.sources if self._blend else ():
            source.close()


def _for_source(options: Options) -> Options:
    """Its feed makes rows, which the mix puts into batches."""
    return replace(options, batch_size=1, steps_multiple_of=1, max_tokens=None, mixed=True)
