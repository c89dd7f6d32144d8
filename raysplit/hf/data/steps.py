"""Whether a trainer's updates may be cut into as few steps as fit, and what each row takes up in one.

An update keeps its rows, so that is allowed wherever the loss does not depend on how they fall into batches.
"""

import random
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from raysplit.arrow import columns
from raysplit.arrow.convert import Row
from raysplit.arrow.tokens import column_lengths
from raysplit.errors import InputError
from raysplit.hf.data.collating import collate_function
from raysplit.hf.data.dataset import StreamDataset
from raysplit.hf.data.finishing import for_the_trainer
from raysplit.hf.fold.decoder import batch_of, check_inputs
from raysplit.hf.fold.layout import NotFoldable
from raysplit.hf.fold.models import without_adapters
from raysplit.hf.train.global_batch import max_tokens_of
from raysplit.hf.train.overrides import has_own_loss
from raysplit.hf.trl.trainers import Kind
from raysplit.plan.deal import StepRoom
from raysplit.stream.interface import FittedSteps, Footprints, Options, Stream
from raysplit.turns import users_code

_SIDES = ("chosen_ids", "rejected_ids")
_TRIAL_LENGTHS = (2, 3)
# With no logits, only the last hidden states have the padded shape. Those are a small part of a token's memory.
_STATES_FACTOR = 4
_UNLIMITED = 1 << 20


class KeepsBatches(Exception):
    """Its message is the reason."""


@dataclass(frozen=True)
class RowFootprints:
    """Gives what rows take up in a step. Of the prefixes that they share, it knows only those within a pair."""

    is_folded: bool
    multiple: int = 1  # that the collator pads to
    most: int | None = None  # DPO's collator cuts each side to this
    keeps_start: bool = True

    @staticmethod
    def of(trainer: Any, is_folded: bool, multiple: int = 1) -> "RowFootprints":
        collator = trainer.data_collator
        keeps_start = getattr(collator, "truncation_mode", "keep_start") == "keep_start"
        return RowFootprints(is_folded, multiple, getattr(collator, "max_length", None), keeps_start)

    def __call__(self, table: pa.Table) -> Footprints:
        if _SIDES[0] in table.column_names:
            sides, shared = self._of_pairs(table)
        else:
            sides, shared = column_lengths("input_ids", table)[None], np.int64(0)
        padded = self.padded(sides.max(axis=0), len(sides))
        return Footprints(sides.sum(axis=0) - shared if self.is_folded else padded, padded)

    def padded(self, length: Any, lines: int) -> Any:
        return lines * -(-length // self.multiple) * self.multiple

    def _of_pairs(self, table: pa.Table) -> tuple[np.ndarray, Any]:
        """Returns the length of each side, and that of what both begin with."""
        prompts = column_lengths("prompt_ids", table) if "prompt_ids" in table.column_names else 0
        whole = prompts + np.array([column_lengths(name, table) for name in _SIDES])
        sides = whole.clip(max=self.most)
        shared = np.minimum(prompts + _common_prefixes(table), sides.min(axis=0))
        return sides, shared if self.keeps_start else np.where((sides == whole).all(axis=0), shared, 0)


def _common_prefixes(table: pa.Table) -> np.ndarray:
    """Returns how many tokens the two answers of each pair begin with alike. A reward model's hold the prompt."""
    lengths = [column_lengths(name, table) for name in _SIDES]
    common = np.minimum(*lengths)
    chosen, rejected = (
        columns.whole(table[name]).flatten().to_numpy()[columns.ranges(columns.offsets_of(own)[:-1], common)]
        for name, own in zip(_SIDES, lengths, strict=True)
    )
    starts = columns.offsets_of(common)[:-1]
    differences = np.append(np.flatnonzero(chosen != rejected), len(chosen))
    return np.minimum(differences[np.searchsorted(differences, starts)] - starts, common)


def fitted_steps(trainer: Any, kind: Kind, stream: Stream, config: Any, is_folded: bool) -> FittedSteps | None:
    """Returns None if the training stream is to keep the batches of its batch size. `config` is the model's."""
    max_tokens = max_tokens_of(trainer.args)
    batches = stream.batches
    # Packs are as full as they were meant to be, and joined rows have never had to hold the longest for each row.
    if not max_tokens and (not is_folded or batches.packing or batches.padding_free):
        return None
    try:
        _check_loss(trainer, kind, config)
        if batches.packing:
            _packs_in_a_step(max_tokens or 0, batches.packing.max_length)
            return FittedSteps(StepRoom(max_tokens=max_tokens))
        return _for_rows(trainer, kind, max_tokens, is_folded, batches.padding_free)
    except KeepsBatches as reason:
        if not max_tokens:
            return None
        raise InputError(
            f"max_tokens cannot cut this run's steps: {reason}. Remove it, and set per_device_train_batch_size."
        ) from None


def _check_loss(trainer: Any, kind: Kind, config: Any) -> None:
    args = trainer.args
    is_weighed_by_rows = hasattr(trainer, "raysplit") and trainer.raysplit.loss_weight == "rows"
    reasons = {
        "the batches come from iter_torch_batches": not isinstance(trainer.train_dataset, StreamDataset),
        "it generates": kind.generates,
        "Ulysses needs batches of one size": trainer.get_sp_size() > 1,
        "its loss is your own": has_own_loss(trainer, kind) or kind.reads_columns_in_order,
        "its loss compares the rows of a batch": kind.compares_rows(getattr(args, "loss_type", None)),
        "its experts are balanced over each batch": _has_auxiliary_loss(args, config),
        "NEFTune's noise depends on a batch's width": args.neftune_noise_alpha is not None,
        'with loss_weight="rows" each batch has a mean of its own': is_weighed_by_rows and kind.row == "text",
    }
    if found := [reason for reason, holds in reasons.items() if holds]:
        raise KeepsBatches(found[0])


def _has_auxiliary_loss(args: Any, config: Any) -> bool:
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    if not hasattr(config, "output_router_logits"):
        return False
    coefficient = getattr(args, "router_aux_loss_coef", 0)  # TRL's. None means the model's
    if coefficient is None:
        coefficient = getattr(config, "router_aux_loss_coef", 0)
    return bool(config.output_router_logits or coefficient)


def _packs_in_a_step(max_tokens: int, max_length: int) -> int:
    if max_tokens < max_length:
        raise InputError(
            f"A pack has up to {max_length} tokens, more than max_tokens={max_tokens}. Change one of them."
        )
    return max_tokens // max_length


def _for_rows(trainer: Any, kind: Kind, max_tokens: int | None, is_folded: bool, are_joined: bool) -> FittedSteps:
    data = for_the_trainer(trainer, kind, trainer.train_dataset)
    collate = collate_function(trainer, kind, data, "the training set", training=True)
    trials = [_trial(collate, part, kind, are_joined) for part in data.parts.values()]
    is_folded = are_joined or (is_folded and all(can_be_folded for _, can_be_folded in trials))
    if not (is_folded or max_tokens):
        raise KeepsBatches("its batches cannot be folded")
    footprints = RowFootprints.of(trainer, is_folded, max(multiple for multiple, _ in trials))
    factor = 1
    if are_joined:
        factor = _UNLIMITED
    elif is_folded and not _makes_logits(trainer, kind):
        factor = _STATES_FACTOR
    max_length = getattr(trainer.args, "max_length", None)
    longest = max_length and footprints.padded(max_length, 2 if kind.row == "pair" else 1)
    room = StepRoom(max_tokens=max_tokens, is_folded=is_folded, padded_factor=factor, longest=longest)
    return FittedSteps(room, footprints)


def _makes_logits(trainer: Any, kind: Kind) -> bool:
    """Whether a step holds a score for each word of the vocabulary at each position of the padded batch."""
    if type(without_adapters(trainer.model)).__name__.endswith("ForSequenceClassification"):
        return False
    has_fused_head = kind.is_trls and hasattr(sys.modules[kind.module], "add_fused_lm_head")
    return not has_fused_head or trainer.label_smoother is not None


def _trial(collate: Callable[[list[Row]], Any], data: StreamDataset, kind: Kind, are_joined: bool) -> tuple[int, bool]:
    """Collates two very short rows. Returns the multiple that they were padded to, and whether they can be folded."""
    names = _SIDES if kind.row == "pair" else ("input_ids",)
    row = data.head()
    if data.recipe.on_access or not all(isinstance(row.get(name), list | np.ndarray) for name in names):
        raise KeepsBatches("its rows are not tokenised before they reach the collator")
    rows = [_shortened(row, names, length) for length in _TRIAL_LENGTHS]
    states = random.getstate(), np.random.get_state()
    try:
        with users_code, torch.random.fork_rng([]):
            batch = collate(rows)
    except Exception as error:
        raise KeepsBatches(f"its collator raised {error!r} for rows of a few tokens") from error
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
    if are_joined:
        return 1, True
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(tokens, torch.Tensor) or tokens.ndim != 2 or len(tokens) != len(names) * len(rows):
        raise KeepsBatches("its collator does not give each row a line of input_ids")
    needed = _TRIAL_LENGTHS[-1] + len(rows[-1].get("prompt_ids", ()) if kind.row == "pair" else ())
    return (tokens.shape[1] if tokens.shape[1] > needed else 1), _can_be_folded(batch, kind)


def _shortened(row: Row, names: tuple[str, ...], length: int) -> Row:
    """Returns the row with so many tokens, also in the columns that have a value for each."""
    sizes = {len(row[name]) for name in names}
    by_token = [name for name, value in row.items() if isinstance(value, list | np.ndarray) and len(value) in sizes]
    shortened = {name: np.resize(row[name], length).tolist() for name in by_token}
    if "prompt_ids" in row:
        shortened["prompt_ids"] = list(row["prompt_ids"][:1])
    return row | shortened


def _can_be_folded(batch: Mapping[str, Any], kind: Kind) -> bool:
    try:
        seen = batch_of(batch, torch.Tensor.numpy, batch)
        if kind.row != "pair":  # whose trainer takes its own columns out
            check_inputs(batch)
    except NotFoldable:
        return False
    is_padding = (
        np.arange(seen.tokens.shape[1]) >= np.array(_TRIAL_LENGTHS)[:, None] if seen.mask is None else ~seen.mask
    )
    if seen.is_scored is not None and (seen.is_scored & is_padding).any():
        raise KeepsBatches("its loss is taken on padding too, and so depends on each batch's width")
    return seen.mask is not None


def within_max_tokens(trainer: Any, options: Options) -> Options:
    """Returns the options of an evaluation, whose batches keep their order, and end early where `max_tokens` says."""
    batches = options.batches
    if not (max_tokens := max_tokens_of(trainer.args)):
        return options
    if batches.packing:
        size = min(batches.batch_size or 1, _packs_in_a_step(max_tokens, batches.packing.max_length))
        return replace(options, batches=replace(batches, batch_size=size))
    footprints = RowFootprints.of(trainer, is_folded=True)

    def lengths(table: pa.Table) -> np.ndarray:
        computed, padded = footprints(table)
        return np.maximum(computed, padded.clip(max=max_tokens))  # a pair that fits only when folded gets a batch

    return replace(options, batches=replace(batches, max_tokens=max_tokens), lengths=lengths)
