"""How many rows a training set has, as far as that can be known without reading it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raysplit.cluster.shard import describe
from raysplit.hf.dataset import StreamDataset
from raysplit.stream.comm import Comm
from raysplit.stream.inputs import ShardInput
from raysplit.stream.mixed_input import MixInput
from raysplit.stream.stream import Stream

_LABEL = "reading the files' row counts"


@dataclass(frozen=True)
class Size:
    rows: int | None  # in an epoch
    is_counted: bool  # and not estimated
    by_source: Mapping[str, int | None] | None = None  # of a mix

    @staticmethod
    def of(data: Any, stream: Stream, comm: Comm, footers: bool) -> "Size":
        """Collective. `footers` allows the seconds that it takes to count Parquet rows."""
        given = (
            {name: part.source.num_rows for name, part in data.parts.items()} if isinstance(data, StreamDataset) else {}
        )
        source, timeout = stream.input, stream.options.timeout
        if isinstance(source, ShardInput):
            return _of_shard(source, given.get(""), comm, timeout, footers)
        assert isinstance(source, MixInput)
        sizes = {
            name: _of_shard(shard, given.get(name), comm, timeout, footers).rows
            for name, (shard, _) in source.parts.items()
        }
        # Until rows have been read, those of all sources are taken to be of one length.
        weights = source.mix.weights_at(0)
        epochs = [
            size and size * weights.sum() / weight
            for size, weight in zip(sizes.values(), weights, strict=True)
            if weight
        ]
        known = [each for each in epochs if each]
        rows = round((min if source.mix.stop == "first" else max)(known)) if len(known) == len(epochs) else None
        return Size(rows, False, sizes)


def _of_shard(source: ShardInput, given: int | None, comm: Comm, timeout: float, footers: bool) -> Size:
    facts = source.describe(comm, _LABEL, timeout)
    counted, given = facts.rows, given or facts.estimate
    if footers and not counted and not given:
        with comm.fail_together(_LABEL, timeout):
            counted = describe(source.shard, comm.world, timeout, footers=True).rows if comm.rank == 0 else None
        counted = comm.gather_json(_LABEL, timeout, counted)[0]
    return Size(counted or given, counted is not None)
