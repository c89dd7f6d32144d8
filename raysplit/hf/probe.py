"""Finding out whether a model keeps packed documents apart."""

import pyarrow as pa
import torch

from raysplit.core.errors import InputError
from raysplit.core.packing import Packer, Wrapping, pad_packs
from raysplit.core.stats import Stats
from raysplit.core.units import Units
from raysplit.hf.link import Linked
from raysplit.hf.loader import RowCollator, model_inputs
from raysplit.stream.iterator import Stream

_LENGTH = 8
_SECOND = 32  # the second document's first token, above all of the first one's


def check_packing(trainer: Linked, stream: Stream) -> None:
    """Collective. Changes the first of two packed documents, and looks whether the second one's outputs move."""
    packing, link = stream.options.packing, trainer.raysplit
    if link.probed or packing is None or isinstance(packing, Wrapping) or packing.max_length < 4:
        return
    model, length = trainer.model_wrapped, min(_LENGTH, packing.max_length // 2)
    was_training = model.training
    model.eval()
    with link.comm.together("the check of packed attention", link.timeout):
        one, other = (_second_outputs(trainer, stream, first, length) for first in (3, 3 + _LENGTH))
        model.train(was_training)
        exact = trainer.model.dtype == torch.float32 and not (trainer.args.bf16 or trainer.args.fp16)
        # Experts and some kernels sum in an order that depends on the whole batch.
        if (one - other).abs().max() > (1e-5 if exact else 2e-2) * one.abs().max():
            raise InputError(
                f"With {type(trainer.model).__name__} and this collator, packed documents would attend to each other: "
                "changing one changed the next one's outputs. They stay apart only if the model reads position_ids "
                'and gets no attention_mask. Set packing=False, or accept it with packing_strategy="wrapped".'
            )
    link.probed = True


def _second_outputs(trainer: Linked, stream: Stream, first: int, length: int) -> torch.Tensor:
    packing = stream.options.packing
    assert packing is not None
    documents = [list(range(first, first + length)), list(range(_SECOND, _SECOND + length))]
    small = type(packing)(2 * length)
    pack = Packer(small).pack(pa.table({"input_ids": documents, "labels": documents}), Stats(), flush=True)
    packs = Units.concat([pack] * min(2, stream.options.batch_size or 1))  # flash attention treats one row differently
    if isinstance(stream.collator, RowCollator):
        batch = stream.collator.prepare(packs)(0, len(packs))
    else:
        batch = {name: torch.from_numpy(values) for name, values in pad_packs(packs, small).items()}
    inputs = trainer._prepare_inputs(model_inputs(trainer, stream, batch))
    start = inputs["input_ids"][0].tolist().index(_SECOND)
    with torch.no_grad():
        if trainer.is_trl("SFTTrainer"):
            # As in training. ZeRO-3 would remember a call of the head itself, and release its weight at the wrong time.
            return trainer.model_wrapped(**inputs, fused_lm_head=True).log_probs[0, start : start + length - 1].float()
        outputs = trainer.model_wrapped(**{name: value for name, value in inputs.items() if name != "labels"})
    return (outputs["logits"] if isinstance(outputs, dict) else outputs[0])[0, start : start + length].float()
