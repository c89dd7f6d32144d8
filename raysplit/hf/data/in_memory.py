"""An evaluation set in memory, dealt to the ranks with each row once and in its order.

accelerate would repeat rows to even out the last step, and `Trainer` counts those in the loss.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_pt_utils import LengthGroupedSampler

from raysplit.hf.replacing import replacing
from raysplit.stream.interface import Step


def unprepared(trainer: Any, get_loader: Callable[[], Any]) -> tuple[Any, bool]:
    """The trainer's own loader, and whether it was kept from being sharded. One that shards itself was not."""
    met = []

    def leave_whole(loader: Any, *_: Any, **__: Any) -> Any:
        met.append(loader)
        return loader

    with (
        replacing(trainer.args, dataloader_drop_last=False),
        replacing(trainer.args, dataloader_persistent_workers=False),  # with that, loaders are kept
        replacing(trainer.accelerator, prepare_data_loader=leave_whole),
    ):
        loader = get_loader()
    return loader, any(loader is each for each in met) and loader.batch_sampler is not None


def steps_of(loader: DataLoader, part: int, parts: int, any_order: bool) -> Iterator[tuple[Any, Step]]:
    """Every `parts`-th batch of `loader`, from `part` on. Where the last step has none, a filler takes its place."""
    if isinstance(loader.dataset, IterableDataset):
        for rows, step in _deal(_batches(loader.dataset, loader.batch_size), part, parts):
            yield loader.collate_fn(rows), step
        return
    by_length = isinstance(loader.sampler, LengthGroupedSampler) and not any_order
    batches = _batches(range(len(loader.dataset)), loader.batch_size) if by_length else iter(loader.batch_sampler)
    if dealt := list(_deal(batches, part, parts)):
        indices, steps = zip(*dealt, strict=True)
        kept = ("collate_fn", "num_workers", "pin_memory", "prefetch_factor", "multiprocessing_context")
        own = DataLoader(loader.dataset, batch_sampler=indices, **{name: getattr(loader, name) for name in kept})
        yield from zip(own, steps, strict=True)


def _batches(items: Any, size: int) -> Iterator[list[Any]]:
    items = iter(items)
    return iter(lambda: list(itertools.islice(items, size)), [])


def _deal(batches: Iterator[list[Any]], part: int, parts: int) -> Iterator[tuple[list[Any], Step]]:
    steps = itertools.chain(_batches(batches, parts), [[]])
    for index, (step, following) in enumerate(itertools.pairwise(steps)):
        mine = step[part] if part < len(step) else []
        yield mine or step[0][:1], Step(index, not following, len(mine), sum(map(len, step)))
