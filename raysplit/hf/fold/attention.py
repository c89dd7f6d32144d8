"""Attention over a fold: each segment's queries meet the keys of its whole row, under a causal mask aligned to the end.

It is registered with transformers under `NAME`, which a model's config has only while it computes a fold.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AttentionInterface, AttentionMaskInterface

from raysplit.hf.fold.layout import Layout, NotFoldable
from raysplit.hf.replacing import replacing

NAME = "raysplit_fold"
KEYWORD = "raysplit_fold"  # of the decoder's `forward`. It reaches the attention, also when a layer is computed again


class Fold:
    """A layout on its device. It is a plain class, so that no wrapper of a model looks inside or casts it."""

    def __init__(self, layout: Layout, shape: torch.Size, device: torch.device, former_attention: str) -> None:
        self.layout = layout
        self.shape = shape  # of the padded batch
        self.former_attention = former_attention
        self.query_lengths: list[int] = np.diff(layout.query_bounds).tolist()
        self.key_lengths: list[int] = np.diff(layout.key_bounds).tolist()
        self.attend: Callable[..., torch.Tensor] = attend  # the probe puts its own here, to see the arguments

        on_the_host = torch.from_numpy(np.concatenate(layout))
        if device.type == "cuda":
            on_the_host = on_the_host.pin_memory()
        sent = on_the_host.to(device, non_blocking=True).split([len(each) for each in layout])
        self.tokens, self.positions, query_bounds, self.keys, key_bounds, self.cells, self.sources = sent
        self.query_bounds = query_bounds.int()
        self.key_bounds = key_bounds.int()

    def unfolded(self, values: torch.Tensor) -> torch.Tensor:
        """Gives each cell its token's values, and padding zeros. A router's logits have no dimension for the lines."""
        by_token = values if values.ndim == 2 else values.squeeze(0)
        if len(by_token) != len(self.tokens):
            raise ValueError(f"an output of shape {list(values.shape)} has no entry for each token")
        by_cell = by_token.new_zeros(self.shape.numel(), *by_token.shape[1:])
        by_cell.index_copy_(0, self.cells, by_token.index_select(0, self.sources))
        return by_cell if values.ndim == 2 else by_cell.unflatten(0, self.shape)


class AskedMask:
    """Stands in for the mask that a model has asked for. Only the probe reads it."""

    def __init__(self, *_: Any, mask_function: Callable[..., torch.Tensor], **__: Any) -> None:
        self.is_seen = mask_function  # of the line, the head, the query and the key


def _registered(module: Any, *tensors: Any, **keywords: Any) -> tuple[torch.Tensor, None]:
    if (fold := keywords.pop(KEYWORD, None)) is None:
        raise NotFoldable("its layers do not pass keywords on to the attention")
    return fold.attend(fold, module, *tensors, **keywords), None


AttentionInterface.register(NAME, _registered)
AttentionMaskInterface.register(NAME, AskedMask)


def attend(
    fold: Fold,
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> torch.Tensor:
    """Takes [1, head, token, width], and returns [1, token, head, width], as transformers' own functions do."""
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    query, key, value = (each.squeeze(0).transpose(0, 1).to(dtype) for each in (query, key, value))
    padding = len(query) - sum(fold.query_lengths)  # that the loss reads
    if padding:
        query = query[:-padding]
    if padding or fold.layout.shares:
        key = key.index_select(0, fold.keys)
        value = value.index_select(0, fold.keys)
    if sliding_window is not None and sliding_window >= max(fold.key_lengths):
        sliding_window = None

    if "flash" in fold.former_attention:
        output = _by_flash(fold, query, key, value, scaling, sliding_window, module)
    elif device == "cuda":
        output = _by_varlen(fold, query, key, value, scaling, sliding_window)
    else:
        output = by_segment(fold, query, key, value, scaling, sliding_window)
    if padding:
        output = F.pad(output, (0, 0, 0, 0, 0, padding))
    return output.unsqueeze(0)


# Each kernel takes and returns [token, head, width].


def _by_varlen(
    fold: Fold, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None, window: int | None
) -> torch.Tensor:
    from torch.nn.attention.varlen import varlen_attn

    keywords: dict[str, Any] = {"scale": scale, "window_size": (-1 if window is None else window - 1, 0)}
    if key.shape[1] != query.shape[1] and _must_ask_for_grouped_keys(varlen_attn):
        keywords["enable_gqa"] = True
    longest = max(fold.query_lengths), max(fold.key_lengths)
    return varlen_attn(query, key, value, fold.query_bounds, fold.key_bounds, *longest, **keywords)


@functools.cache
def _must_ask_for_grouped_keys(kernel: Any) -> bool:
    """torch 2.11 takes them unasked."""
    return "enable_gqa" in inspect.signature(kernel).parameters


def _by_flash(
    fold: Fold,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float | None,
    window: int | None,
    module: Any,
) -> torch.Tensor:
    """The kernel that the user has chosen. transformers finds it by the name in the config."""
    heads_first = (each.transpose(0, 1).unsqueeze(0) for each in (query, key, value))
    with replacing(module.config, _attn_implementation=fold.former_attention):
        output, _ = AttentionInterface()[fold.former_attention](
            module,
            *heads_first,
            None,
            scaling=scale,
            sliding_window=window,
            cu_seq_lens_q=fold.query_bounds,
            cu_seq_lens_k=fold.key_bounds,
            max_length_q=max(fold.query_lengths),
            max_length_k=max(fold.key_lengths),
        )
    return output.reshape(len(query), *output.shape[-2:])


def by_segment(
    fold: Fold, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None, window: int | None
) -> torch.Tensor:
    queries = query.transpose(0, 1).unsqueeze(0).split(fold.query_lengths, dim=2)
    keys, values = (each.transpose(0, 1).unsqueeze(0).split(fold.key_lengths, dim=2) for each in (key, value))
    outputs = [_of_one_segment(*own, scale, window) for own in zip(queries, keys, values, strict=True)]
    return torch.cat([each.squeeze(0).transpose(0, 1) for each in outputs])


def _of_one_segment(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None, window: int | None
) -> torch.Tensor:
    queries = query.shape[2]
    shared = key.shape[2] - queries
    if window is None and shared < queries:
        # With no mask, sdpa skips half of the square. That outweighs the empty queries that make it a square.
        square = F.pad(query, (0, 0, shared, 0))
        output = F.scaled_dot_product_attention(square, key, value, is_causal=True, scale=scale, enable_gqa=True)
        return output[:, :, shared:]
    mask = torch.ones(queries, shared + queries, dtype=torch.bool, device=query.device).tril(shared)
    if window is not None:
        mask = mask.triu(shared - window + 1)
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
