"""One epoch of a mix, on rows that have only their lengths. One real stream takes all the ranks' batches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from raysplit.cli.job import Job
from raysplit.cli.simulate import Steps, counted_steps, strategy_of
from raysplit.core import columns
from raysplit.core.strategy import column_lengths
from raysplit.core.units import Units
from raysplit.stream.collate import Collator, Cut
from raysplit.stream.comm import Comm
from raysplit.stream.device import Placement
from raysplit.stream.mixed_input import MixInput
from raysplit.stream.options import Options
from raysplit.stream.stream import Stream

_BLOCK_ROWS = 1024


@dataclass(frozen=True)
class _Rows:
    lengths: np.ndarray

    def __iter__(self) -> Iterator[pa.Table]:
        for start in range(0, len(self.lengths), _BLOCK_ROWS):
            offsets = columns.offsets_of(self.lengths[start : start + _BLOCK_ROWS])
            yield pa.table({"input_ids": pa.LargeListArray.from_arrays(offsets, np.zeros(offsets[-1], np.int8))})


class _AsUnits(Collator):
    def prepare(self, units: Units) -> Cut:
        return units.slice


def simulate_mix(job: Job, lengths: dict[str, np.ndarray], options: Options, width: int) -> Steps:
    """`lengths` are those of each source's rows as they go to be packed. `width` is the data-parallel size."""
    alone = Options(
        batch_size=(options.batch_size or 1) * width,
        drop_last=options.drop_last,
        packing=options.packing,
        resumable=False,
        lengths=partial(column_lengths, "input_ids"),
        accumulation=options.accumulation,
    )
    mixed, strategy = job.mixed({name: _Rows(each) for name, each in lengths.items()}), strategy_of(options)
    stream = Stream(MixInput.of_shards(mixed, alone), alone, _AsUnits(), Placement(), comm=Comm())
    rng, measure = np.random.default_rng(0), replace(strategy, lengths=alone.lengths).measure
    steps = [np.array_split(rng.permutation(measure(units)), width) for units in stream]
    stream.close()
    sizes = np.array([list(map(len, step)) for step in steps])
    return counted_steps(stream.stats, sizes, [np.concatenate(each) for each in zip(*steps, strict=True)], options)
