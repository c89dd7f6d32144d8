"""Trying a fold on the real model and device, before the first step.

It runs the decoder a few times on some dozens of tokens, with no gradients, and leaves the random state as it was.
Under ZeRO-3 and FSDP those runs are collective. So no check raises in the middle of one.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.utils._pytree import tree_leaves

from raysplit.hf.fold import attention
from raysplit.hf.fold.attention import AskedMask, Fold
from raysplit.hf.fold.decoder import PASSED_ON, Batch, FoldedDecoder
from raysplit.hf.fold.layout import NotFoldable
from raysplit.hf.probing import as_for_a_probe
from raysplit.hf.replacing import replacing

# The size of a difference, over that of the values. Rounding alone gives about a third of this.
_TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-4, torch.float16: 2e-2, torch.bfloat16: 8e-2}
_OF_THE_KERNEL = ("scaling", "sliding_window")
_NOT_FOR_A_KERNEL = ("position_ids", *PASSED_ON)  # a model passes these on to it all the same
_FARTHEST = 1 << 20  # the position up to which masks are checked
_WIDTH = 24
_PADDING = 9  # of the rows that are padded on the left


def probe(decoder: FoldedDecoder, wrapped: Any, autocast: Callable[[], Any]) -> None:
    """Raises unless the decoder gives its own outputs when it is folded. `wrapped` is its model, as that is called."""

    def run(*_: Any) -> None:
        with autocast():
            try:
                _Probe(decoder).run()
            except NotFoldable as error:
                failures.append(error)
            except Exception as error:
                first_line = str(error).strip().partition("\n")[0]
                failures.append(NotFoldable(f"a trial raised {type(error).__name__}: {first_line[:200]}"))

    failures: list[NotFoldable] = []
    with as_for_a_probe(wrapped):
        _with_its_weights(wrapped, run)
    if failures:
        raise failures[0]


def _with_its_weights(wrapped: Any, run: Callable[..., None]) -> None:
    """FSDP gathers some of a decoder's weights only while the whole model is called.

    Under ZeRO-3 that call must not be made: it would take the probe's modules for those of every step.
    """
    root = next((each for each in wrapped.modules() if isinstance(each, FSDPModule | FullyShardedDataParallel)), None)
    if root is None:
        run()
        return
    inner = root.module if isinstance(root, FullyShardedDataParallel) else root
    with replacing(inner, forward=run):
        root(None)
    for each in root.modules():
        if isinstance(each, FSDPModule):
            each.reshard()  # some would keep their weights whole for a backward pass


class _Probe:
    def __init__(self, decoder: FoldedDecoder) -> None:
        self._decoder = decoder
        self._device = next(decoder.module.parameters()).device
        self._objections: list[str] = []
        self._tolerance = 0.0
        self._checked: set[Any] = set()

    def run(self) -> None:
        padded, packed = _batches(self._decoder.config.vocab_size)
        self._check_attention(packed)
        self._decoder.blinds_padding = True  # until it turns out otherwise
        folded = self._outputs(padded, self._fold(padded))
        as_it_was = self._outputs(padded)
        assert padded.mask is not None and padded.is_scored is not None
        if not self._agree(folded, as_it_was, padded.mask):
            raise NotFoldable("padded rows gave other outputs when they were folded")
        self._decoder.blinds_padding = self._agree(folded, as_it_was, padded.is_scored)

        folded = self._outputs(packed, self._fold(packed))
        if not self._agree(folded, self._outputs(packed), np.ones(packed.tokens.shape, bool)):
            raise NotFoldable("packed documents gave other outputs when they were folded")
        self._check_exactly(packed, folded[0])

    def _check_exactly(self, packed: Batch, states: torch.Tensor) -> None:
        """In half precision, these faults could hide in the tolerance."""
        assert packed.positions is not None
        second = int(np.flatnonzero(packed.positions[0] == 0)[1])
        tokens = packed.tokens.copy()
        tokens[0, :second] = tokens[0, :second][::-1]
        whole = self._outputs(packed, self._fold(packed, share=False))[0]
        changed = self._outputs(packed, self._fold(packed._replace(tokens=tokens), share=False))[0]
        if not torch.equal(whole[0, second:], changed[0, second:]):
            raise NotFoldable("one row changed the outputs of the next")
        fold = self._fold(packed)
        fold.positions = fold.positions // 2
        if torch.equal(states, self._outputs(packed, fold)[0]):
            raise NotFoldable("it takes no notice of position_ids")

    def _fold(self, batch: Batch, share: bool = True) -> Fold:
        layout = self._decoder.layout_of(batch, share)
        assert layout is not None
        return Fold(layout, torch.Size(batch.tokens.shape), self._device, self._decoder.former_attention)

    def _outputs(self, batch: Batch, fold: Fold | None = None) -> list[torch.Tensor]:
        """Returns all that the decoder can give for each token, as [line, column, ...]. The last states come first."""
        given = {"input_ids": batch.tokens, "attention_mask": batch.mask, "position_ids": batch.positions}
        inputs: dict[str, Any] = {
            name: torch.tensor(value, dtype=torch.int64, device=self._device)
            for name, value in given.items()
            if value is not None
        }
        if hasattr(self._decoder.config, "output_router_logits"):
            inputs["output_router_logits"] = True
        with self._decoder.folding(lambda _: fold):
            outputs = self._decoder.module(**inputs, use_cache=False)
        return [each.reshape(*batch.tokens.shape, -1) for each in tree_leaves(outputs) if each is not None]

    def _agree(self, ones: list[torch.Tensor], others: list[torch.Tensor], cells: np.ndarray) -> bool:
        where = torch.from_numpy(cells)
        return all(self._is_near(one.cpu()[where], other.cpu()[where]) for one, other in zip(ones, others, strict=True))

    def _is_near(self, one: torch.Tensor, other: torch.Tensor) -> bool:
        return bool((one.float() - other.float()).norm() <= self._tolerance * other.float().norm())

    def _check_attention(self, batch: Batch) -> None:
        """Looks at what each layer asks of the kernel: first as it is, and then as in training, with any dropout."""
        fold = self._fold(batch)
        fold.attend = self._listen
        self._outputs(batch, fold)
        for each in self._decoder.attention_modules:
            each.training = True
        self._outputs(batch, fold)
        for each in self._decoder.attention_modules:
            each.training = False
        if self._objections:
            raise NotFoldable(self._objections[0])
        if not self._checked:
            raise NotFoldable("its layers do not use transformers' attention interface")

    def _listen(self, fold: Fold, module: Any, *tensors: Any, **keywords: Any) -> torch.Tensor:
        query, key, value, *positional = tensors
        mask = positional[0] if positional else keywords.pop("attention_mask", None)
        if module not in self._decoder.attention_modules:
            self._decoder.attention_modules.append(module)
        try:
            _check_arguments(module, keywords)
            window = keywords.get("sliding_window")
            if (mask, window) not in self._checked:
                self._checked.add((mask, window))
                _check_mask(mask, window, self._device)
            if (sizes := (window, query.shape, key.shape, value.shape)) not in self._checked:
                self._checked.add(sizes)
                self._check_kernel(fold, module, [query, key, value], keywords.get("scaling"), window)
        except NotFoldable as error:
            self._objections.append(str(error))
        except Exception as error:
            self._objections.append(f"the attention kernel raised {type(error).__name__}: {str(error)[:200]}")
        return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])

    def _check_kernel(self, fold: Fold, module: Any, given: list[torch.Tensor], scale: Any, window: Any) -> None:
        """Compares the kernel's output and its three gradients with sdpa's in fp32, at this layer's sizes."""
        drawn = [torch.randn_like(each).requires_grad_() for each in given]
        window = window and min(window, _PADDING)  # or it would be longer than these rows
        with torch.enable_grad():
            got = attention.attend(fold, module, drawn[0], drawn[1], drawn[2], None, scale, window)[0]
            self._tolerance = max(self._tolerance, _TOLERANCE[got.dtype])
            query, key, value = (each[0].transpose(0, 1).float() for each in drawn)
            with torch.autocast(self._device.type, enabled=False):
                wanted = attention.by_segment(fold, query, key[fold.keys], value[fold.keys], scale, window)
            weights = torch.randn_like(wanted)
            results = [(each, *torch.autograd.grad((each * weights).sum(), drawn)) for each in (got, wanted)]
        if not all(map(self._is_near, *results)):
            raise NotFoldable("the attention kernel's outputs or gradients were wrong")


def _check_arguments(module: Any, keywords: dict[str, Any]) -> None:
    is_causal = keywords.pop("is_causal", None)
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise NotFoldable("its attention is not causal")
    for name, value in keywords.items():
        is_set = isinstance(value, torch.Tensor) or bool(value)
        if is_set and name not in (*_OF_THE_KERNEL, *_NOT_FOR_A_KERNEL):
            raise NotFoldable(f"the kernel has no {name}")


def _check_mask(mask: Any, window: int | None, device: torch.device) -> None:
    """The kernel is told of a window and of nothing else. So the model's own mask must be that, also far into a row."""
    if isinstance(mask, AskedMask):
        keys = torch.arange(_FARTHEST, device=device)
        query = keys[-2]
        wanted = (keys <= query) & (keys > query - (window or _FARTHEST))
        if torch.equal(mask.is_seen(keys[0], keys[0], query, keys), wanted):
            return
    raise NotFoldable("its attention has a mask that is neither causal nor a sliding window")


def _batches(vocabulary: int) -> tuple[Batch, Batch]:
    """Returns rows that share a prefix, padded on either side, and a pack of them."""
    tokens = np.random.default_rng(0).integers(min(4, vocabulary - 1), min(vocabulary, 1000), (4, _WIDTH))
    tokens[1, :7] = tokens[0, :7]
    tokens[2, _PADDING : _PADDING + 5] = tokens[0, :5]
    mask = np.ones(tokens.shape, bool)
    mask[1, -6:] = False
    mask[2:, :_PADDING] = False
    is_scored = np.zeros(tokens.shape, bool)
    is_scored[2:, _PADDING - 1] = True
    positions = np.concatenate([np.arange(length) for length in mask.sum(axis=1)])
    return Batch(tokens, mask, None, is_scored), Batch(tokens[mask][None], None, positions[None])
