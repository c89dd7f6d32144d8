"""`as_dataset`: a shard that `Trainer` and TRL take for a `datasets.IterableDataset`."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from numbers import Integral
from types import FrameType
from typing import Any

import datasets
import torch.distributed as dist
from datasets.features.features import require_decoding
from datasets.iterable_dataset import ExamplesIterable

from raysplit.core.convert import Row
from raysplit.core.errors import InputError, RaysplitError, missing_column
from raysplit.files.features import Decoder, decode
from raysplit.health.unprepared import FORGOT_TO_PREPARE, refuse_length
from raysplit.hf import construction  # noqa: F401 (it hooks the trainers' constructors)
from raysplit.hf.recipe import Call, Recipe
from raysplit.hf.source import BEFORE_THE_GROUP, Source
from raysplit.stream.mix import Mix
from raysplit.stream.options import DEFAULT_TIMEOUT_S


def as_dataset(
    shard: Any, *, num_rows: int | None = None, id_column: str | None = None, timeout: float = DEFAULT_TIMEOUT_S
) -> "StreamDataset":
    """A `train_dataset` or `eval_dataset` that streams from `shard`. Call it on every rank, in the same order.

    Args:
        shard: From `ray.train.get_dataset_shard`, or a `mix` of such.
        num_rows: The rows in the whole data set, where Ray's metadata does not have them. It paces the learning rate
            and the progress bar and never ends an epoch, so an estimate will do.
        id_column: A column of unique ids. It shrinks checkpoints, and matches predictions to rows.
        timeout: Seconds to wait for data or for another rank.
    """
    if num_rows is not None and (not isinstance(num_rows, Integral) or num_rows < 1):
        raise InputError(f"num_rows must be a whole number of at least 1, not {num_rows!r}.")
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError(BEFORE_THE_GROUP)
    if isinstance(shard, Mix):
        if num_rows is not None:
            raise InputError("A mix has no one num_rows. Call as_dataset on each source with its own, and mix those.")
        parts = {}
        for name, each in shard.sources.items():
            try:
                parts[name] = as_dataset(each, id_column=id_column, timeout=timeout)
            except InputError as error:
                raise InputError(f"Source {name!r} of the mix: {error}") from error
        return StreamDataset.mixed_as(replace(shard, sources=parts))
    source = Source(shard, num_rows, id_column, timeout)
    if id_column is not None and id_column not in source.names:
        raise missing_column(id_column, source.names, "Correct id_column.")
    return StreamDataset(source, Recipe(Decoder.of_schema(source.head.schema)))


def _recorded(method: str) -> Callable[..., Any]:
    def record(self: "StreamDataset", *arguments: Any, **keywords: Any) -> "StreamDataset":
        # By name, so that `batched` and the like can be read however they were passed.
        given = inspect.signature(getattr(datasets.IterableDataset, method)).bind(self, *arguments, **keywords)
        _, *named = given.arguments.items()
        return StreamDataset(self.source, self.recipe.then(Call.of(method, **dict(named))))

    return record


def _refused(method: str) -> Callable[..., Any]:
    def refuse(*_: Any, **__: Any) -> Any:
        raise InputError(f"{method}() cannot work on one worker's part of a stream. Do it in Ray Data, on the driver.")

    return refuse


class StreamDataset(datasets.IterableDataset):
    """Row-wise calls are recorded, and made on the rows as they arrive. Iterating gives the first row alone."""

    def __init__(self, source: Source, recipe: Recipe) -> None:
        super().__init__(ExamplesIterable(lambda: iter(()), {}))
        self.source, self.recipe = source, recipe

    is_raysplit_stream = True
    mix: Mix | None = None

    @property
    def parts(self) -> dict[str, "StreamDataset"]:
        """The sources of a mix, or this data set alone."""
        return self.mix.sources if self.mix else {"": self}

    @staticmethod
    def mixed_as(mix: Mix) -> "StreamDataset":
        from raysplit.hf.mixed import MixedDataset

        return MixedDataset(mix)

    map = _recorded("map")
    filter = _recorded("filter")
    select_columns = _recorded("select_columns")
    remove_columns = _recorded("remove_columns")
    rename_column = _recorded("rename_column")
    rename_columns = _recorded("rename_columns")
    cast = _recorded("cast")

    add_column = _refused("add_column")
    batch = _refused("batch")
    decode = _refused("decode")
    iter = _refused("iter")
    repeat = _refused("repeat")
    reshard = _refused("reshard")
    shard = _refused("shard")
    skip = _refused("skip")
    take = _refused("take")

    def cast_column(self, column: str, feature: Any) -> "StreamDataset":
        if column not in self.column_names:
            raise missing_column(column, self.column_names, "Correct it in cast_column.")
        if self.recipe.calls or not require_decoding(feature, ignore_decode_attribute=True):
            return self.map(lambda row: {column: decode(column, feature, row[column])})
        # The column goes on travelling as its files' bytes.
        return StreamDataset(self.source, replace(self.recipe, decoder=self.recipe.decoder.casting(column, feature)))

    def _resolve_features(self) -> Any:
        """`interleave_datasets` and `concatenate_datasets` start with this, and would then read past the stream."""
        raise InputError(
            "interleave_datasets and concatenate_datasets cannot join streams, because each rank has only its own "
            "part. Use raysplit.mix, or join the data sets on the driver with Ray Data's union()."
        )

    def shuffle(self, seed: int | None = None, *, buffer_size: int = 1000) -> "StreamDataset":
        return StreamDataset(self.source, replace(self.recipe, shuffle_buffer=buffer_size, shuffle_seed=seed))

    def with_format(self, type: str | None = None) -> "StreamDataset":
        if type not in (None, "arrow"):  # TRL asks for Arrow only to pack, which raysplit does itself
            raise InputError(f"A stream's rows are plain Python values. Convert them to {type} in the collator.")
        return self

    def head(self) -> Row:
        """The first row, as the recorded calls leave it."""
        if self.source.failure is not None:
            raise self.source.failure
        try:
            return self.recipe.preview(self.source.head)
        except KeyError as error:
            if error.args and isinstance(error.args[0], str) and error.args[0] not in self.source.names:
                raise missing_column(error.args[0], self.source.names, "Correct the function that reads it.") from error
            raise

    def _peek(self, caller: FrameType) -> Row:
        """TRL decides by the first row how to treat them all, so it sees a chat in the form that it will be given.

        It peeks while the other ranks wait at a barrier, so errors are left for `prepare_trainer` to raise.
        """
        by_trl = caller.f_globals.get("__name__", "").startswith("trl.")
        try:
            return StreamDataset(self.source, self.recipe.for_trl() if by_trl else self.recipe).head()
        except Exception as error:
            self.source.failure = error if by_trl else self.source.failure
            stand_in = {"messages": [{"role": "user", "content": ""}], "input_ids": [0], "labels": [0]}
            return stand_in if by_trl else dict.fromkeys(self.source.names)

    @property
    def column_names(self) -> list[str]:
        return list(self._peek(sys._getframe(1)))

    def __iter__(self) -> Iterator[Row]:
        yield self._peek(sys._getframe(1))
        raise RaysplitError(f"Only a prepared trainer can read past a stream's first row. {FORGOT_TO_PREPARE}")

    def __len__(self) -> int:
        return refuse_length(self)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"StreamDataset(columns={self.column_names})"
