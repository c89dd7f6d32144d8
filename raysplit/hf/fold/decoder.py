"""The seam: hooks that fold a decoder's inputs and unfold its outputs. All that calls it still sees a padded batch."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from raysplit.arrow.tokens import IGNORE_INDEX
from raysplit.hf.fold import attention, layout, models
from raysplit.hf.fold.attention import KEYWORD, Fold
from raysplit.hf.fold.layout import Layout, NotFoldable, Rows

_ROWS = ("input_ids", "attention_mask", "position_ids")
_OF_PACKS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")  # the positions say the same
_FOR_THE_HEAD = ("labels", "shift_labels", "num_items_in_batch", "logits_to_keep")
PASSED_ON = ("output_hidden_states", "output_router_logits", "return_dict")


class Batch(NamedTuple):
    """One call of a decoder, on the host. Each array is [line, column]."""

    tokens: np.ndarray
    mask: np.ndarray | None = None
    positions: np.ndarray | None = None
    is_scored: np.ndarray | None = None  # a label is predicted from the cell

    def real_cells(self) -> np.ndarray:
        """For the logs. A pack's padding is a last document that repeats one token, and has no labels."""
        if self.mask is not None:
            return self.mask
        if self.positions is None or self.is_scored is None:
            return np.ones(self.tokens.shape, bool)
        width = self.tokens.shape[1]
        is_in_last = np.arange(width) >= width - 1 - self.positions[:, -1:]
        looks_real = self.is_scored | (self.tokens != self.tokens[:, -1:])
        return ~is_in_last | (is_in_last & looks_real).any(axis=1, keepdims=True)


def check_inputs(inputs: Mapping[str, Any]) -> None:
    """Raises if a decoder that is called with these would do anything that a fold does not."""
    given = [name for name, value in inputs.items() if value is not None and value is not False]
    known = (*_ROWS, *_FOR_THE_HEAD, *PASSED_ON, *(_OF_PACKS if "position_ids" in given else ()))
    if unknown := [name for name in given if name not in known]:
        raise NotFoldable(f"it has {unknown[0]}")
    if "input_ids" not in given or inputs.get("return_dict") is False:
        raise NotFoldable("the decoder is not called in the usual way")


def batch_of(inputs: Mapping[str, Any], on_the_host: Callable[[Any], np.ndarray], labelled: Mapping[str, Any]) -> Batch:
    """Reads a decoder's inputs. `labelled` is the collator's batch, whose labels the decoder does not get."""
    tokens, mask, positions = (None if inputs.get(name) is None else on_the_host(inputs[name]) for name in _ROWS)
    assert tokens is not None
    if positions is not None and positions.shape == (1, tokens.shape[-1]):
        positions = np.broadcast_to(positions, tokens.shape)
    if tokens.ndim != 2 or any(each is not None and each.shape != tokens.shape for each in (mask, positions)):
        raise NotFoldable("its attention_mask or position_ids have another shape than its tokens")
    if mask is not None and not np.array_equal(mask, mask != 0):
        raise NotFoldable("its attention_mask has other values than 0 and 1")

    is_scored = None
    is_shifted = "shift_labels" in labelled
    labels = labelled.get("shift_labels" if is_shifted else "labels")
    if isinstance(labels, torch.Tensor) and labels.shape == tokens.shape:
        is_scored = on_the_host(labels) != IGNORE_INDEX
        if not is_shifted:
            is_scored = np.pad(is_scored[:, 1:], ((0, 0), (0, 1)))
    return Batch(tokens, None if mask is None else mask != 0, positions, is_scored)


class FoldedDecoder:
    """One model of a run. The probe fills in what only running it can show."""

    def __init__(self, model: Any) -> None:
        model = models.without_adapters(model)
        self.module = model.base_model
        self.config = self.module.config
        self.former_attention: str = self.config._attn_implementation
        self.attention_modules: list[Any] = []
        self.blinds_padding = False  # its own kernel gives zeros for padding that comes before a row
        self._is_classifier = any(each.__name__.endswith("ForSequenceClassification") for each in type(model).__mro__)

    def layout_of(self, batch: Batch, share: bool = True) -> Layout | None:
        """Returns None if the batch would gain nothing."""
        size = batch.tokens.size
        rows = _rows_of(batch)
        if not len(rows.cells):
            return None
        if batch.positions is not None:
            positions = batch.positions.ravel()
        elif self.config.model_type in models.SEE_ONLY_DISTANCES:
            positions = layout.from_zero(rows, size)
        else:
            positions = np.arange(size) % batch.tokens.shape[1]
        found = layout.lay_out(batch.tokens.ravel(), positions, rows, share, self._read_padding(batch))
        has_packs = len(rows.bounds) - 1 > len(batch.tokens)
        return found if has_packs or len(found.tokens) < size else None

    def _read_padding(self, batch: Batch) -> np.ndarray:
        """Returns the cells of padding that the head reads. With padding on the left, one predicts the first token."""
        if batch.mask is None or batch.is_scored is None:
            return np.zeros(0, np.int64)
        is_read_padding = batch.is_scored & ~batch.mask
        follows_a_token = np.logical_or.accumulate(batch.mask, axis=1)
        if (is_read_padding & follows_a_token).any() or (is_read_padding.any() and not self.blinds_padding):
            raise NotFoldable("its loss is taken on padding too")
        return np.flatnonzero(is_read_padding)

    def as_its_head_reads(self, batch: Batch) -> Batch:
        """A classifier scores each line's last token that is not its config's padding, whatever the mask says."""
        if not self._is_classifier:
            return batch
        columns = np.arange(batch.tokens.shape[1])
        last = (columns * (batch.tokens != self.config.pad_token_id)).argmax(axis=1)
        return batch._replace(is_scored=columns == last[:, None])

    @contextlib.contextmanager
    def folding(self, fold_of: Callable[[dict[str, Any]], Fold | None]) -> Iterator[None]:
        """Inside, each call of the decoder for whose inputs `fold_of` gives a fold is computed as that.

        The backward pass must be inside too, since checkpointing calls the attention again.
        """

        def fold_inputs(module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            if len(arguments) > 1:
                return None
            inputs = {"input_ids": arguments[0], **keywords} if arguments else keywords
            fold = fold_of(inputs)
            return None if fold is None else ((), _folded_inputs(fold, inputs))

        with contextlib.ExitStack() as stack:
            stack.callback(self._use, self.former_attention)
            # These lie inside all other hooks on the decoder, so those see the padded batch.
            stack.enter_context(self.module.register_forward_pre_hook(fold_inputs, with_kwargs=True))
            stack.enter_context(self.module.register_forward_hook(_unfold_outputs, with_kwargs=True, prepend=True))
            for each in (self.module, *self.attention_modules):
                stack.enter_context(each.register_forward_pre_hook(self._switch_over, with_kwargs=True))
                stack.enter_context(each.register_forward_hook(self._switch_back, with_kwargs=True, always_call=True))
            yield

    def _switch_over(self, module: Any, arguments: Any, keywords: dict[str, Any]) -> None:
        if KEYWORD in keywords:
            self._use(attention.NAME)

    def _switch_back(self, module: Any, arguments: Any, *keywords_and_outputs: Any) -> None:
        if self.config._attn_implementation == attention.NAME:
            self._use(self.former_attention)

    def _use(self, name: str) -> None:
        self.config._attn_implementation = name


def _rows_of(batch: Batch) -> Rows:
    """As in transformers, positions keep documents apart only if there is no mask."""
    if batch.mask is None and batch.positions is not None:
        return layout.packed_rows(batch.positions)
    mask = np.ones(batch.tokens.shape, bool) if batch.mask is None else batch.mask
    if batch.positions is not None and (np.diff(batch.positions, axis=1) != 1)[mask[:, 1:] & mask[:, :-1]].any():
        raise NotFoldable("it has both packs and an attention_mask")  # kernels differ in which they go by
    return layout.padded_rows(mask)


def _folded_inputs(fold: Fold, inputs: Mapping[str, Any]) -> dict[str, Any]:
    tokens = fold.tokens.unsqueeze(0)
    return {
        **{name: inputs[name] for name in PASSED_ON if name in inputs},
        "input_ids": tokens,
        "position_ids": fold.positions.unsqueeze(0),
        # With no mask, transformers would read the positions back from the device, to look for packs.
        "attention_mask": torch.ones_like(tokens, dtype=torch.bool),
        "use_cache": False,
        KEYWORD: fold,
    }


def _unfold_outputs(module: Any, arguments: Any, keywords: dict[str, Any], outputs: Any) -> None:
    if (fold := keywords.get(KEYWORD)) is not None:
        for name, value in list(outputs.items()):
            outputs[name] = tree_map_only(torch.Tensor, fold.unfolded, value)
