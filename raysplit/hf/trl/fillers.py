"""Keeping the fillers of a short generation out of TRL's rewards, losses and logs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from raysplit.arrow.convert import Row
from raysplit.hf.replacing import replacing
from raysplit.hf.trl.prompts import Slice

IS_REAL = "raysplit_is_real"  # in a generation's tensors. TRL shuffles and splits it with the others


def gather(plain: Callable[[torch.Tensor], torch.Tensor], own: Slice, values: torch.Tensor) -> torch.Tensor:
    """For the lengths of prompts and completions, of which each row has one."""
    return plain(values)[: own.real_in_all] if values.ndim == 1 else plain(values)


@contextlib.contextmanager
def kept_from_rewards(trainer: Any, own: Slice) -> Iterator[None]:
    """A reward function never sees a filler. A reward model does, since all ranks may have to run it together."""
    functions = [
        each if isinstance(each, torch.nn.Module) else _for_real_rows(each, own) for each in trainer.reward_funcs
    ]
    with replacing(trainer, reward_funcs=functions):
        yield
    for values in trainer._pending_extra_logs.values():
        values += [None] * (len(own) - own.real)


def _for_real_rows(function: Callable[..., Any], own: Slice) -> Callable[..., Any]:
    from trl.trainer.utils import is_async_callable

    def call(**columns: Any) -> Any:
        real = {name: each[: own.real] if isinstance(each, list) else each for name, each in columns.items()}
        return function(**real) if own.real else []

    def padded(**columns: Any) -> list[Any]:
        return [*call(**columns), *rest]

    async def padded_later(**columns: Any) -> list[Any]:
        return [*(await call(**columns) if own.real else []), *rest]

    rest = [0.0] * (len(own) - own.real)  # for None, TRL would warn
    return padded_later if is_async_callable(function) else padded


def taken_out(trainer: Any, own: Slice, made: Row, has_logged_kl: bool) -> Row:
    """What TRL has made of a generation, with no tokens in its fillers. Its metrics and logs are corrected too."""
    metrics = trainer._metrics["train" if trainer.model.training else "eval"]
    gather_all = trainer.accelerator.gather
    mask = made["completion_mask"]
    is_real = torch.arange(len(own), device=mask.device) < own.real
    made = {**made, "completion_mask": mask * is_real[:, None], IS_REAL: is_real}
    tokens = gather_all((made["completion_mask"] * made.get("tool_mask", 1)).sum()).sum()
    if "num_items_in_batch" in made:
        made["num_items_in_batch"] = tokens
    if has_logged_kl:  # fillers have added nothing to its sum
        metrics["kl"][-1] *= (gather_all(mask.sum()).sum() / tokens.clamp(min=1)).item()
    if shares := metrics.get("frac_reward_zero_std"):
        shares[-1] = min(1.0, shares[-1] * (1 + own.fillers_in_all / own.real_in_all))
    for logs in (each.values() if isinstance(each, dict) else [each] for each in trainer._logs.values()):
        for log in logs:
            if len(log) >= own.fillers_in_all:
                for _ in range(own.fillers_in_all):
                    log.pop()
    return made


def real_rows(inputs: Row) -> tuple[Row, int]:
    """A step's real rows, and their number. If there is none, one filler stays, so that this rank can take part."""
    from trl.trainer import utils

    # A TRL that has these joins the pictures of all rows in one tensor. One that lacks them keeps every value by row.
    split = getattr(utils, "split_pixel_values_by_grid", dict)
    unsplit = getattr(utils, "unsplit_pixel_values_by_grid", dict)
    real = inputs[IS_REAL].nonzero().flatten().tolist()
    by_row = split({name: each for name, each in inputs.items() if name != IS_REAL})
    kept = {name: _rows(each, real or [0]) for name, each in by_row.items()}
    return unsplit(kept), len(real)


def _rows(values: Any, rows: list[int]) -> Any:
    if isinstance(values, list):
        return [values[row] for row in rows]
    return values[rows] if isinstance(values, torch.Tensor) and values.ndim else values


@contextlib.contextmanager
def kept_from_metrics(trainer: Any, metrics: dict[str, list[Any]], sizes: list[int]) -> Iterator[None]:
    """A rank with no real row adds nothing to a sum, and a step with none on any rank logs nothing."""
    lengths = {name: len(values) for name, values in metrics.items()}
    reduce = trainer.accelerator.reduce
    idle = {} if sizes[trainer.raysplit.comm.rank] else {"reduce": lambda values, **how: reduce(values * 0, **how)}
    with replacing(trainer.accelerator, **idle):
        yield
    if not any(sizes):
        for name, values in metrics.items():
            del values[lengths.get(name, 0) :]
