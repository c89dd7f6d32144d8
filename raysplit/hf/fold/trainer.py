"""Folding under a trainer: which of its models are folded, and which of its batches.

    collator -> padded batch -> [fold] -> the decoder's layers -> [unfold] -> padded states -> head, loss

All of it runs on the training thread. The hooks are on the models only during a step, so they leave no trace.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from raysplit.health.logs import logger
from raysplit.hf.fold import models
from raysplit.hf.fold.attention import Fold
from raysplit.hf.fold.decoder import Batch, FoldedDecoder, batch_of, check_inputs
from raysplit.hf.fold.layout import Layout, NotFoldable
from raysplit.hf.fold.own_loss import OwnLoss
from raysplit.hf.fold.probe import probe
from raysplit.hf.replacing import replacing
from raysplit.hf.train.overrides import has_own_loss
from raysplit.hf.trl.trainers import Kind


class Tokens(NamedTuple):
    """Those of one rank's batch."""

    real: int = 0
    shared: int = 0  # real ones that were not computed, because another row had them
    computed: int = 0  # padding included


class Folds:
    """`trainer.raysplit.folds`."""

    def __init__(self, trainer: Any, kind: Kind, is_wanted: bool) -> None:
        self.is_wanted = is_wanted
        self.decoders: list[FoldedDecoder] = []  # those that fold. The trained model's comes first
        self.folds_all_models = False
        self._trainer = trainer
        self._kind = kind
        self._has_decided = False
        self._own_loss: OwnLoss | None = None
        self._told: set[str] = set()
        # Of the step under way:
        self._from_the_host: dict[Any, tuple[torch.Tensor, int, torch.Tensor]] | None = None  # by _place_of
        self._batch: Mapping[str, Any] = {}  # as it was sent
        self._counts: list[Tokens] = []

    def decide(self) -> None:
        """Finds the models that fold, once they are on their devices. It is collective under ZeRO-3 and FSDP."""
        self._has_decided = True
        self.decoders = []
        self.folds_all_models = False
        trained = self._folded(self._trainer.model, self._trainer.model_wrapped) if self.is_wanted else None
        if trained is None:
            return
        others = [self._folded(self._trainer.accelerator.unwrap_model(each), each) for each in self._other_models()]
        self.decoders = [trained, *filter(None, others)]
        self.folds_all_models = None not in others
        self._own_loss = OwnLoss(trained.module) if has_own_loss(self._trainer, self._kind) else None

    def _other_models(self) -> list[Any]:
        """Returns the reference and the teachers, under TRL's names for them."""
        trainer = self._trainer
        named = [getattr(trainer, name, None) for name in ("ref_model", "teacher_model")]
        teachers = getattr(trainer, "teacher_models", None)
        found = [*named, *(teachers.values() if isinstance(teachers, Mapping) else ())]
        return list({each: None for each in found if isinstance(each, torch.nn.Module) and each is not trainer.model})

    def _folded(self, model: Any, wrapped: Any) -> FoldedDecoder | None:
        trainer = self._trainer
        try:
            models.check_model(model, trainer)
            decoder = FoldedDecoder(model)
            probe(decoder, wrapped, trainer.accelerator.autocast)
        except NotFoldable as reason:
            self._tell(f"{type(models.without_adapters(model)).__name__} is not folded: {reason}.")
            return None
        return decoder

    def _tell(self, news: str) -> None:
        if news not in self._told and self._trainer.is_world_process_zero():
            self._told.add(news)
            logger.warning("%s So its padding is computed, as without raysplit. fold=False leaves out this line.", news)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Inside, the trainer sends one batch to the device and runs it, forward and backward."""
        if not self._has_decided:
            self.decide()
        self._counts = []
        with replacing(self, _from_the_host={}, _batch={}), contextlib.ExitStack() as stack:
            for decoder in self.decoders:
                stack.enter_context(decoder.folding(functools.partial(self._fold_of, decoder, stack)))
            yield

    def note_sent(self, on_the_host: Any, sent: Any) -> None:
        """Keeps a batch's tensors as the host had them, so that its layout needs no read from the device."""
        if self._from_the_host is None:
            return
        if isinstance(sent, Mapping):
            self._batch = dict(sent)  # a loss may take the labels out
        elif isinstance(sent, torch.Tensor) and on_the_host.device.type == "cpu" and not sent.is_inference():
            self._from_the_host[_place_of(sent)] = sent, sent._version, on_the_host

    def _on_the_host(self, tensor: Any) -> np.ndarray:
        _, version, original = (self._from_the_host or {}).get(_place_of(tensor), (None, None, None))
        if original is not None and version == tensor._version:
            return original.numpy()
        if self._kind.generates and isinstance(tensor, torch.Tensor):  # its tokens were made on the device
            return tensor.cpu().numpy()
        raise NotFoldable("its tokens were on the device already, or were changed there")

    def _fold_of(self, decoder: FoldedDecoder, step: contextlib.ExitStack, inputs: dict[str, Any]) -> Fold | None:
        if self._is_generation(decoder, inputs):
            return None
        is_trained = decoder is self.decoders[0] and torch.is_grad_enabled()
        labelled = self._batch if self._batch.get("input_ids") is inputs.get("input_ids") else {}
        has_noise = decoder.module.training and self._trainer.neftune_noise_alpha is not None
        try:
            check_inputs(inputs)
            batch = decoder.as_its_head_reads(batch_of(inputs, self._on_the_host, labelled))
            layout = decoder.layout_of(batch, share=not has_noise)
            if layout and self._own_loss and not self._own_loss.allows(batch, is_trained, step):
                layout = None
        except NotFoldable as reason:
            self._tell(f"A batch is not folded: {reason}.")
            return None
        if is_trained and (layout or batch.mask is not None):  # otherwise only the stream knows what is padding
            self._counts.append(_tokens_of(batch, layout))
        if layout is None:
            return None
        if has_noise:
            _keep_noise(decoder, math.sqrt(len(layout.tokens) / batch.tokens.shape[1]), step)
        tokens = inputs["input_ids"]
        return Fold(layout, tokens.shape, tokens.device, decoder.former_attention)

    def _is_generation(self, decoder: FoldedDecoder, inputs: Mapping[str, Any]) -> bool:
        """Whether the call wants a cache, which a fold cannot fill."""
        wants_a_cache = inputs.get("use_cache")
        if wants_a_cache is None:
            wants_a_cache = getattr(decoder.config, "use_cache", False)
        if wants_a_cache and torch.is_grad_enabled():
            self._tell("A batch is not folded: use_cache is set.")
        return bool(wants_a_cache)

    def take_counts(self) -> Tokens | None:
        """Returns those of the latest step, if its batch was seen."""
        counts = self._counts
        self._counts = []
        return Tokens(*map(sum, zip(*counts, strict=True))) if counts else None

    def note_checkpoint(self) -> None:
        """From here on, the run must do what one that is resumed from here would."""
        if self._own_loss:
            self._own_loss.look_again()


def _tokens_of(batch: Batch, layout: Layout | None) -> Tokens:
    is_real = batch.real_cells().ravel()
    real = int(is_real.sum())
    if layout is None:
        return Tokens(real, 0, is_real.size)
    distinct = np.count_nonzero(np.bincount(layout.sources[is_real[layout.cells]]))
    return Tokens(real, real - int(distinct), len(layout.tokens))


def _keep_noise(decoder: FoldedDecoder, factor: float, step: contextlib.ExitStack) -> None:
    """NEFTune divides its noise by the root of the batch's width. For this call, that stays the padded batch's."""
    embeddings = decoder.module.get_input_embeddings()
    if not (alpha := getattr(embeddings, "neftune_noise_alpha", None)):
        return

    def put_back(*_: Any) -> None:
        embeddings.neftune_noise_alpha = alpha

    embeddings.neftune_noise_alpha = alpha * factor
    step.enter_context(embeddings.register_forward_hook(put_back, always_call=True))


def _place_of(tensor: Any) -> Any:
    """ZeRO-3 hands a module other objects for the same memory."""
    return (tensor.data_ptr(), tensor.shape, tensor.stride()) if isinstance(tensor, torch.Tensor) else None
