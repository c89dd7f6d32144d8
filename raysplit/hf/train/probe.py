"""Finding out whether a model keeps packed documents apart."""

import contextlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch
from accelerate.utils import send_to_device

from raysplit.arrow.units import Units
from raysplit.errors import InputError
from raysplit.hf.data.collating import RowCollator, model_inputs
from raysplit.hf.train.context import TrainerMixin
from raysplit.plan.pack import Wrapping
from raysplit.stream.batch.collate import TensorCollator
from raysplit.stream.stream import Stream

_FLATTEN = "Flash attention and hybrid models need Packing(flatten=True) for that. "
_LENGTH = 8
_SECOND = 32  # the second document's first token, above all of the first one's


def check_packing(trainer: TrainerMixin, stream: Stream) -> None:
    """Collective. Changes the first of two packed documents, and looks whether the second one's outputs move."""
    packing, context = stream.batches.packing, trainer.raysplit
    if context.probed or packing is None or isinstance(packing, Wrapping) or packing.max_length < 4:
        return
    model = trainer.model_wrapped
    length = min(_LENGTH, packing.max_length // 2)
    modes = {each: each.training for each in model.modules()}  # in an evaluation, DDP's differs from its model's
    for each in modes:
        each.training = type(each).__name__ == "Linear4bit"  # which on CPUs would repack itself for inference, for good
    with context.at("the check of packed attention").fail_together():
        # A compiled model that met the probe's shapes would be compiled for any shape from then on.
        with torch.compiler.set_stance("force_eager"), _without_outliers(trainer.model):
            one, other = (_second_outputs(trainer, stream, first, length) for first in (3, 3 + _LENGTH))
        for each, is_training in modes.items():
            each.training = is_training
        if (one - other).abs().max() > _slack(trainer) * one.abs().max():
            flatten = "" if packing.flatten or isinstance(stream.collator, RowCollator) else _FLATTEN
            raise InputError(
                f"With {type(trainer.model).__name__} and this collator, packed documents would attend to each other: "
                "changing one changed the next one's outputs. They stay apart only if the model reads where they "
                f"start, and gets no attention_mask. {flatten}"
                'Otherwise turn packing off, or accept it with packing_strategy="wrapped".'
            )
    context.probed = True


@contextlib.contextmanager
def _without_outliers(model: torch.nn.Module) -> Iterator[None]:
    """LLM.int8 picks its outlier columns over the whole batch, which rounds one document by another's values."""
    before = [
        (each.state, each.state.threshold)
        for each in model.modules()
        if type(each).__name__ == "Linear8bitLt" and hasattr(each, "state")
    ]
    for state, _ in before:
        state.threshold = 0.0
    try:
        yield
    finally:
        for state, threshold in before:
            state.threshold = threshold


def _slack(trainer: TrainerMixin) -> float:
    """A dense model gives exactly the same outputs. Experts sum in an order that depends on the whole batch."""
    is_fp32 = trainer.model.dtype == torch.float32 and not (trainer.args.bf16 or trainer.args.fp16)
    has_experts = any("expert" in name.lower() for name, _ in trainer.model.named_modules())
    return 2e-2 if has_experts and not is_fp32 else 1e-5


def _second_outputs(trainer: TrainerMixin, stream: Stream, first: int, length: int) -> torch.Tensor:
    packing = stream.batches.packing
    assert packing is not None
    documents = [list(range(first, first + length)), list(range(_SECOND, _SECOND + length))]
    small = type(packing)(2 * length, flatten=packing.flatten)
    count = min(2, stream.batches.batch_size or 1)  # flash attention treats a batch of one pack differently
    packs = Units(pa.table(dict.fromkeys(("input_ids", "labels"), documents * count)), 2 * np.arange(count + 1))
    if isinstance(stream.collator, RowCollator):
        batch = stream.collator.prepare(packs)(0, len(packs))
    else:
        batch = TensorCollator(None, small).prepare(packs)(0, len(packs))
    inputs = send_to_device(model_inputs(trainer, stream, batch), trainer.args.device)
    start = inputs["input_ids"][0].tolist().index(_SECOND)
    with torch.no_grad():
        if trainer.raysplit.kind.mean_over == "labels":
            # As in training. ZeRO-3 would remember a call of the head itself, and release its weight at the wrong time.
            outputs = trainer.model_wrapped(**inputs, fused_lm_head=True, output_hidden_states=True)
            log_probs = getattr(outputs, "log_probs", None)  # older releases of TRL keep none
            by_token = outputs.hidden_states[-1] if log_probs is None else log_probs
            return by_token[0, start : start + length - 1].float()
        outputs = trainer.model_wrapped(**{name: value for name, value in inputs.items() if name != "labels"})
    return (outputs["logits"] if isinstance(outputs, dict) else outputs[0])[0, start : start + length].float()
