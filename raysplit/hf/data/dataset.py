"""A shard, or a mix of them, that `Trainer` and TRL take for a `datasets.IterableDataset`."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import datasets
from datasets.features.features import require_decoding
from datasets.iterable_dataset import ExamplesIterable

from raysplit.arrow.convert import Row
from raysplit.errors import InputError, RaysplitError, missing_column
from raysplit.files.features import decode
from raysplit.health.unprepared import FORGOT_TO_PREPARE, is_trl_looking, refuse_length
from raysplit.hf.data.recipe import Call, Recipe
from raysplit.hf.data.source import PeekedShard
from raysplit.hf.trl import chats
from raysplit.stream.interface import Mix


def _recorded(method: str) -> Callable[..., Any]:
    def record(self: "StreamDataset", *arguments: Any, **keywords: Any) -> "StreamDataset":
        # By name, so that `batched` and the like can be read however they were passed.
        given = inspect.signature(getattr(datasets.IterableDataset, method)).bind(self, *arguments, **keywords)
        _, *named = given.arguments.items()
        recipe = self.recipe.then(Call.of(method, **dict(named)))
        return StreamDataset(self.source, recipe, _features_after(self.features, method, dict(named)))

    return record


def _features_after(features: datasets.Features | None, method: str, keywords: dict[str, Any]) -> Any:
    """`datasets` works them out, on a data set with no rows."""
    if features is None or method == "map":
        return keywords.get("features")
    empty = datasets.IterableDataset(ExamplesIterable(lambda: iter(()), {}), datasets.DatasetInfo(features=features))
    with contextlib.suppress(KeyError, ValueError):  # the call on the rows will name the missing column
        return getattr(empty, method)(**keywords).features
    return None


def _transformed(
    transform: Callable[[Row], Row], only: list[str] | None, keeps_rest: bool, rows: list[Row]
) -> list[Row]:
    names = only or dict.fromkeys(name for row in rows for name in row)
    made = transform({name: [row.get(name) for row in rows] for name in names})
    if any(len(values) != len(rows) for values in made.values()):
        raise InputError(
            "The function of with_transform must give one value for each row. To change the rows, use map."
        )
    rests = [{name: row[name] for name in row if keeps_rest and name not in names} for row in rows]
    return [{**{name: values[index] for name, values in made.items()}, **rest} for index, rest in enumerate(rests)]


def _refused(method: str) -> Callable[..., Any]:
    def refuse(*_: Any, **__: Any) -> Any:
        raise InputError(f"{method}() cannot work on one worker's part of a stream. Do it in Ray Data, on the driver.")

    return refuse


class StreamDataset(datasets.IterableDataset):
    """Row-wise calls are recorded, and made on the rows as they arrive. Iterating gives the first row alone."""

    def __init__(self, source: PeekedShard, recipe: Recipe, features: datasets.Features | None = None) -> None:
        super().__init__(ExamplesIterable(lambda: iter(()), {}))
        self.source = source
        self.recipe = recipe
        self._described = features

    _described: datasets.Features | None = None
    is_raysplit_stream = True
    mix: Mix | None = None

    @property
    def parts(self) -> dict[str, "StreamDataset"]:
        """The sources of a mix, or this data set alone."""
        return self.mix.sources if self.mix else {"": self}

    def each(self, function: Callable[["StreamDataset"], "StreamDataset"]) -> "StreamDataset":
        """With `function` applied to each of its parts."""
        return function(self)

    @staticmethod
    def mixed_as(mix: Mix) -> "StreamDataset":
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
            recipe = self.map(lambda row: {column: decode(column, feature, row[column])}).recipe
        else:  # the column goes on travelling as its files' bytes
            recipe = replace(self.recipe, decoder=self.recipe.decoder.casting(column, feature))
        return StreamDataset(
            self.source, recipe, self.features and datasets.Features({**self.features, column: feature})
        )

    def _resolve_features(self) -> Any:
        """`interleave_datasets` and `concatenate_datasets` start with this, and would then read past the stream."""
        raise InputError(
            "interleave_datasets and concatenate_datasets cannot join streams, because each rank has only its own "
            "part. Use raysplit.mix, or join the data sets on the driver with Ray Data's union()."
        )

    def shuffle(self, seed: int | None = None, *, buffer_size: int = 1000) -> "StreamDataset":
        recipe = replace(self.recipe, shuffle_buffer=buffer_size, shuffle_seed=seed)
        return StreamDataset(self.source, recipe, self.features)

    def with_transform(
        self, transform: Callable[[Row], Row] | None, columns: list[str] | None = None, output_all_columns: bool = False
    ) -> "StreamDataset":
        """As on a `datasets.Dataset`: `transform` gets each batch's columns, just before the collator."""
        on_rows = transform and functools.partial(_transformed, transform, columns, output_all_columns)
        return StreamDataset(self.source, replace(self.recipe, on_access=on_rows), self._described)

    def set_transform(self, *arguments: Any, **keywords: Any) -> None:
        self.__dict__.update(self.with_transform(*arguments, **keywords).__dict__)

    @property
    def features(self) -> datasets.Features | None:
        """What `datasets` wrote of the columns, for as long as the calls are known to keep it true."""
        return self._described

    def with_format(self, type: str | None = None) -> "StreamDataset":
        if type not in (None, "arrow"):  # TRL asks for Arrow only to pack, which raysplit does itself
            raise InputError(f"A stream's rows are plain Python values. Convert them to {type} in the collator.")
        return self

    def honouring_marks(self, args: Any, formatting: list[Any]) -> "StreamDataset":
        return StreamDataset(self.source, self.recipe.honouring_marks(args, formatting), self.features)

    def first_row_for_trl(self) -> Row:
        try:
            return StreamDataset(self.source, self.recipe.for_trl()).head()
        except Exception:  # `prepare_trainer` raises it, on all ranks together
            return {}

    def head(self) -> Row:
        """The first row, as the recorded calls leave it."""
        if self.source.failure is not None:
            raise self.source.failure
        return self.recipe.preview(self.source.head)

    def _peek(self) -> Row:
        """TRL decides by the first row how to treat them all, so it sees a chat in the form that it will be given.

        It peeks while the other ranks wait at a barrier, so errors are left for `prepare_trainer` to raise.
        """
        by_trl = is_trl_looking.get()
        try:
            return StreamDataset(self.source, self.recipe.for_trl() if by_trl else self.recipe).head()
        except Exception as error:
            if not by_trl:
                return dict.fromkeys(self.source.names)
            self.source.keep_failure(error)
            return {"messages": [{"role": "user", "content": ""}], "input_ids": [0], "labels": [0]}

    @property
    def column_names(self) -> list[str]:
        return list(self._peek())

    def __iter__(self) -> Iterator[Row]:
        yield self._peek()
        raise RaysplitError(
            f"Only a prepared trainer can read past a stream's first row. {FORGOT_TO_PREPARE} "
            "In a torch loop, use raysplit.iter_torch_batches(shard) in place of as_dataset."
        )

    def __len__(self) -> int:
        return refuse_length(self)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"StreamDataset(columns={self.column_names})"


def _on_each_part(method: str) -> Callable[..., Any]:
    def call(self: "MixedDataset", *arguments: Any, **keywords: Any) -> "MixedDataset":
        return self.each(lambda part: getattr(part, method)(*arguments, **keywords))

    return call


class MixedDataset(StreamDataset):
    """A mix of `as_dataset` values, each of which keeps its own calls."""

    mix: Mix

    def __init__(self, mix: Mix) -> None:
        """A peek shows a chat if any source has them, because TRL then looks up the template's special tokens."""
        shown = max(mix.sources.values(), key=lambda part: bool(chats.turns_of(part.first_row_for_trl())))
        super().__init__(shown.source, shown.recipe)
        self.mix = mix

    def each(self, function: Callable[[StreamDataset], StreamDataset]) -> "MixedDataset":
        return MixedDataset(replace(self.mix, sources={name: function(part) for name, part in self.parts.items()}))

    map = _on_each_part("map")
    filter = _on_each_part("filter")
    select_columns = _on_each_part("select_columns")
    remove_columns = _on_each_part("remove_columns")
    rename_column = _on_each_part("rename_column")
    rename_columns = _on_each_part("rename_columns")
    cast = _on_each_part("cast")
    cast_column = _on_each_part("cast_column")
    shuffle = _on_each_part("shuffle")
    with_transform = _on_each_part("with_transform")
