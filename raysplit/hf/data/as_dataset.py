"""`as_dataset`."""

import os
from dataclasses import replace
from numbers import Integral
from typing import Any

import torch.distributed as dist

from raysplit.errors import InputError, missing_column
from raysplit.files.features import Decoder, described_features
from raysplit.hf.data.dataset import MixedDataset, StreamDataset
from raysplit.hf.data.recipe import Recipe
from raysplit.hf.data.source import BEFORE_THE_GROUP, PeekedShard
from raysplit.ranks.comm import DEFAULT_TIMEOUT_S
from raysplit.stream.interface import Mix, SkipRules


def as_dataset(
    shard: Any,
    *,
    num_rows: int | None = None,
    id_column: str | None = None,
    timeout: float = DEFAULT_TIMEOUT_S,
    exclude: Any = None,
    max_bad_rows: float = 0,
) -> StreamDataset:
    """A `train_dataset` or `eval_dataset` that streams from `shard`. Call it on every rank, in the same order.

    Args:
        shard: From `ray.train.get_dataset_shard`, or a `mix` of such.
        num_rows: The rows in the whole data set, where Ray's metadata does not have them. It paces the learning rate
            and the progress bar and never ends an epoch, so an estimate will do.
        id_column: A column of unique ids. It shrinks checkpoints, and matches predictions to rows.
        timeout: Seconds to wait for data or for another rank.
        exclude: Lines from `trained_rows`, as a table or a file. Those rows are left out of every epoch.
        max_bad_rows: How many rows that cannot be read, mapped or tokenised are passed over, by all ranks in an
            epoch. A number below 1 is a share of the rows.
    """
    if num_rows is not None and (not isinstance(num_rows, Integral) or num_rows < 1):
        raise InputError(f"num_rows must be a whole number of at least 1, not {num_rows!r}.")
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError(BEFORE_THE_GROUP)
    return _opened(shard, num_rows, id_column, timeout, SkipRules.of(exclude, max_bad_rows))


def _opened(
    shard: Any, num_rows: int | None, id_column: str | None, timeout: float, skip_rules: SkipRules
) -> StreamDataset:
    if isinstance(shard, Mix):
        if num_rows is not None:
            raise InputError("A mix has no one num_rows. Call as_dataset on each source with its own, and mix those.")
        parts = {}
        for name, each in shard.sources.items():
            try:
                parts[name] = _opened(each, None, id_column, timeout, skip_rules)
            except InputError as error:
                raise InputError(f"Source {name!r} of the mix: {error}") from error
        return MixedDataset(replace(shard, sources=parts))
    source = PeekedShard(shard, num_rows, id_column, timeout, skip_rules)
    if id_column is not None and id_column not in source.names:
        raise missing_column(id_column, source.names, "Correct id_column.")
    return StreamDataset(source, Recipe(Decoder.of_schema(source.head.schema)), described_features(source.head.schema))
