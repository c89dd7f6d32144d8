"""Working out each batch's part in its update's loss, from what all ranks' batches hold."""

from collections.abc import Callable
from typing import Any, NamedTuple

from raysplit.hf.data.collating import batch_tokens, model_inputs
from raysplit.hf.fold.trainer import Tokens
from raysplit.hf.parallel.ulysses import sequence_slice
from raysplit.hf.train.context import BatchWeight
from raysplit.hf.train.loss import Weighting
from raysplit.stream.interface import Step, Stream


class Weighed(NamedTuple):
    """This rank's batches of one update."""

    inputs: list[Any]  # as the model takes them
    weights: list[BatchWeight]
    total: int  # the tokens or rows that the update's loss is a mean over
    tokens: list[Tokens]  # of each batch, unless it is folded


def weigh(
    trainer: Weighting,
    stream: Stream,
    batches: list[Any],
    steps: list[Step],
    label: str,
    gather: Callable[[Any], list[Any]],
) -> Weighed:
    """Collective. `gather` gives every rank's value. `label` names the update in errors."""
    context = trainer.raysplit
    groups = context.parallelism
    with context.at(label).fail_together():
        inputs = [model_inputs(trainer, stream, batch) for batch in batches]
        counts = [trainer.batch_weight(each, step.size) for each, step in zip(inputs, steps, strict=True)]
        tokens = [batch_tokens(each, step) for each, step in zip(inputs, steps, strict=True)]
        parts = [_own_part(trainer, each) for each in inputs]
    # Under tensor parallelism a group's ranks all see the whole batch, and only the first counts it.
    is_copy = context.comm.rank % groups.tensor > 0
    sizes = [0 if is_copy else step.size for step in steps]
    everyone = gather({"count": sum(counts), "sizes": sizes})
    leaders = everyone[:: groups.group_size]
    total = sum(each["count"] for each in leaders)
    scale_of_one = len(leaders) / max(1, total)
    weights = []
    for number, (count, (_, share)) in enumerate(zip(counts, parts, strict=True)):
        by_rank = [each["sizes"][number] for each in everyone]
        weights.append(BatchWeight(count, by_rank, count * share * scale_of_one))
    return Weighed([part for part, _ in parts], weights, total, tokens)


def _own_part(trainer: Weighting, batch: Any) -> tuple[Any, float]:
    """Returns what this rank computes of its batch, and that part's share of the loss."""
    context = trainer.raysplit
    parts = context.parallelism.sequence
    if parts == 1:
        return batch, 1
    return sequence_slice(batch, trainer.args.per_device_train_batch_size, context.comm.rank % parts, parts)
