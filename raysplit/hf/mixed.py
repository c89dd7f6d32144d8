"""A mix of `as_dataset` values. Each keeps its own calls, and TRL prepares each as if it were the only one."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import wrapt

from raysplit.hf import chats
from raysplit.hf.construction import TRL_TRAINERS
from raysplit.hf.dataset import StreamDataset
from raysplit.stream.mix import Mix


def _on_each_part(method: str) -> Callable[..., Any]:
    def call(self: "MixedDataset", *arguments: Any, **keywords: Any) -> "MixedDataset":
        return self.each(lambda part: getattr(part, method)(*arguments, **keywords))

    return call


class MixedDataset(StreamDataset):
    mix: Mix

    def __init__(self, mix: Mix) -> None:
        """A peek shows a chat if any source has them, because TRL then looks up the template's special tokens."""
        shown = max(mix.sources.values(), key=lambda part: bool(chats.turns_of(_first_row(part))))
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


def _first_row(part: StreamDataset) -> dict[str, Any]:
    try:
        return StreamDataset(part.source, part.recipe.for_trl()).head()
    except Exception:  # `prepare_trainer` raises it, on all ranks together
        return {}


def _prepare_each_part(module: Any, name: str) -> None:
    kind = getattr(module, name)
    prepare = kind._prepare_dataset

    @functools.wraps(prepare)
    def prepare_dataset(trainer: Any, dataset: Any, processing_class: Any, args: Any, *rest: Any, **named: Any) -> Any:
        def prepare_part(part: StreamDataset) -> StreamDataset:
            # SFTTrainer has decided this once for all, by the first row that it saw.
            if getattr(args, "completion_only_loss", False) is None:
                trainer.completion_only_loss = {"prompt", "completion"} <= _first_row(part).keys()
            return prepare(trainer, part, processing_class, args, *rest, **named)

        if not isinstance(dataset, MixedDataset):
            return prepare(trainer, dataset, processing_class, args, *rest, **named)
        decided = getattr(trainer, "completion_only_loss", None)
        prepared = dataset.each(prepare_part)
        if decided is not None:
            trainer.completion_only_loss = decided
        return prepared

    kind._prepare_dataset = prepare_dataset


for _name in TRL_TRAINERS:
    wrapt.register_post_import_hook(
        functools.partial(_prepare_each_part, name=_name),
        f"trl.trainer.{_name.removesuffix('Trainer').lower()}_trainer",
    )
