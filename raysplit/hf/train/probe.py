"""Finding out whether a model, as it is without folding, keeps packed documents apart."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from accelerate.utils import send_to_device

from raysplit.arrow.units import Units
from raysplit.errors import InputError
from raysplit.hf.data.collating import RowCollator, joins_rows, model_inputs, without_a_cache
from raysplit.hf.probing import as_for_a_probe
from raysplit.hf.train.context import TrainerMixin
from raysplit.plan.pack import Packing, Wrapping
from raysplit.stream.interface import Stream, TensorCollator

_FLATTEN = "Flash attention and hybrid models need Packing(flatten=True) for that. Otherwise turn"
_WRAPPED = 'packing off, or accept it with packing_strategy="wrapped".'
_NO_JOINING = "Turn padding_free off, or use a collator that pads."
_LENGTH = 8
_SECOND = 32  # the second document's first token, above all of the first one's
_SLACK = 1e-5

Documents = list[list[int]]


def check_stream(trainer: TrainerMixin, stream: Stream) -> None:
    """Collective, before a stream's first batch."""
    batches, packing = stream.batches, stream.batches.packing
    if packing and not isinstance(packing, Wrapping) and packing.max_length >= 4:
        may_flatten = not (packing.flatten or isinstance(stream.collator, RowCollator))
        fix = f"{_FLATTEN if may_flatten else 'Turn'} {_WRAPPED}"
        _check(trainer, functools.partial(_as_packs, trainer, stream, packing), fix, packing.max_length // 2)
    elif not packing and batches.padding_free and (batches.batch_size != 1 or batches.step_room):
        _check(trainer, functools.partial(_as_rows, trainer), _NO_JOINING)


def check_rows_in_memory(trainer: TrainerMixin, batch_size: int, is_packed: bool) -> None:
    """Collective. The same for a data set in memory, which TRL may have packed."""
    if is_packed and trainer.args.packing_strategy != "wrapped":
        _check(trainer, functools.partial(_as_trls_packs, trainer, batch_size), f"Turn {_WRAPPED}")
    elif not is_packed and joins_rows(trainer) and batch_size > 1:
        _check(trainer, functools.partial(_as_rows, trainer), _NO_JOINING)


def _check(trainer: TrainerMixin, batch_of: Callable[[Documents], Any], fix: str, most: int = _LENGTH) -> None:
    """Changes the first of two documents, and looks whether the second one's outputs move."""
    context = trainer.raysplit
    if context.probed:
        return
    length = min(_LENGTH, most)
    second = list(range(_SECOND, _SECOND + length))
    name = type(trainer.model).__name__
    with context.at("the check of packed attention").fail_together(), as_for_a_probe(trainer.model_wrapped):
        batches = [batch_of([list(range(first, first + length)), second]) for first in (3, 3 + _LENGTH)]
        try:
            one, other = (_second_outputs(trainer, batch, length) for batch in batches)
        except ValueError as error:
            raise InputError(f"{name} cannot take packed documents here. {fix} transformers says: {error}") from error
        if (one - other).abs().max() > _SLACK * one.abs().max():
            raise InputError(
                f"With {name} and this collator, packed documents would attend to each other: changing one changed "
                "the next one's outputs. They stay apart only if the model reads where they start, and gets no "
                f"attention_mask. {fix}"
            )
    context.probed = True


def _as_packs(trainer: TrainerMixin, stream: Stream, packing: Packing, documents: Documents) -> Any:
    count = min(2, stream.batches.batch_size or 1)  # flash attention treats a batch of one pack differently
    packs = Units(pa.table(dict.fromkeys(("input_ids", "labels"), documents * count)), 2 * np.arange(count + 1))
    collator = stream.collator
    if not isinstance(collator, RowCollator):
        collator = TensorCollator(None, type(packing)(2 * len(documents[0]), flatten=packing.flatten))
    return model_inputs(trainer, stream, collator.prepare(packs)(0, len(packs)))


def _as_trls_packs(trainer: TrainerMixin, batch_size: int, documents: Documents) -> Any:
    tokens = [token for each in documents for token in each]
    pack = {"input_ids": tokens, "labels": tokens, "seq_lengths": list(map(len, documents))}
    return without_a_cache(trainer, trainer.data_collator([pack] * min(2, batch_size)))


def _as_rows(trainer: TrainerMixin, documents: Documents) -> Any:
    batch = trainer.data_collator([{"input_ids": each, "labels": each} for each in documents])
    return without_a_cache(trainer, batch) if trainer.raysplit.kind.is_trls else batch


def _second_outputs(trainer: TrainerMixin, batch: Any, length: int) -> torch.Tensor:
    inputs = send_to_device(dict(batch), trainer.args.device)
    start = inputs["input_ids"][0].tolist().index(_SECOND)
    if trainer.raysplit.kind.mean_over == "labels":
        # As in training. ZeRO-3 would remember a call of the head itself, and release its weight at the wrong time.
        outputs = trainer.model_wrapped(**inputs, fused_lm_head=True, output_hidden_states=True)
        log_probs = getattr(outputs, "log_probs", None)  # older releases of TRL keep none
        by_token = outputs.hidden_states[-1] if log_probs is None else log_probs
        return by_token[0, start : start + length - 1].float()
    outputs = trainer.model_wrapped(**{name: value for name, value in inputs.items() if name != "labels"})
    return (outputs["logits"] if isinstance(outputs, dict) else outputs[0])[0, start : start + length].float()
