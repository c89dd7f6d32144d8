"""Giving a resumed optimizer the rates that it has been told. Loading a checkpoint puts the old ones in their place."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from raysplit.errors import InputError

Rates = Sequence[dict[str, Any]]  # of each group of parameters

_OTHERS = ("weight_decay", "betas", "eps")


def rates_of(trainer: Any) -> Rates:
    """Returns each group's learning rate before any schedule, and its other settings, as JSON has them."""
    scheduler = _scheduler(trainer)
    rates = []
    of_deepspeed = getattr(scheduler, "max_lrs", None) or getattr(scheduler, "org_lrs", None)
    for number, group in enumerate(trainer.optimizer.param_groups):
        rate = of_deepspeed[number] if of_deepspeed else group.setdefault("initial_lr", group.get("lr"))
        rates.append({"lr": rate, **{name: group[name] for name in _OTHERS if name in group}})
    return json.loads(json.dumps(rates, default=float))


def kind_of_optimizer(trainer: Any) -> str:
    """Returns what its state depends on. DeepSpeed changes the class with its offloading, and keeps the state."""
    optim = re.sub("^paged_|_fused$", "", getattr(trainer.args.optim, "value", trainer.args.optim))
    own = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    return optim if trainer.is_deepspeed_enabled else f"{optim} ({type(own).__name__})"


def check_is_the_same_kind(stored: Mapping[str, Any], kind: str, rates: Rates) -> None:
    """`stored` are a checkpoint's settings. Older ones show another optimizer only by the settings that it had."""
    before = stored.get("optimizer", kind)
    is_comparable = ("(" in before) == ("(" in kind)
    if (is_comparable and before != kind) or stored.get("rates", rates)[0].keys() != rates[0].keys():
        was = "another optimizer" if before == kind else before
        raise InputError(
            f"The new optim is refused: the checkpoint has the state of {was}, and this run has {kind}. Change it "
            "back, or load the checkpoint as the model of a new run."
        )


def apply_rates(trainer: Any, stored: Rates, given: Rates) -> None:
    """Changes what differs between the two, in an optimizer and a scheduler that have been loaded."""
    scheduler = _scheduler(trainer)
    for number, (group, old, new) in enumerate(zip(trainer.optimizer.param_groups, stored, given, strict=False)):
        _set_what_differs(group, old, new)
        if new["lr"] == old["lr"]:
            continue
        group["lr"] = group["lr"] * new["lr"] / old["lr"] if old["lr"] else new["lr"]
        group["initial_lr"] = new["lr"]
        if hasattr(scheduler, "base_lrs"):
            scheduler.base_lrs[number] = new["lr"]
            scheduler.get_last_lr()[number] = group["lr"]  # what `Trainer` logs


def tell_groups_apart(trainer: Any, rates: Rates) -> None:
    """On another number of workers, ZeRO-3 gives every group of parameters the settings of the first."""
    groups = trainer.optimizer.param_groups
    for group, own in zip(groups[1:], rates[1:], strict=False):
        _set_what_differs(group, rates[0], own)
        if own["lr"] != rates[0]["lr"]:
            share_of_the_rate = groups[0]["lr"] / rates[0]["lr"] if rates[0]["lr"] else 1
            group["lr"] = own["lr"] * share_of_the_rate
            group["initial_lr"] = own["lr"]


def _set_what_differs(group: dict[str, Any], old: dict[str, Any], new: dict[str, Any]) -> None:
    for name in _OTHERS:
        if name in new and new[name] != old.get(name):
            group[name] = tuple(new[name]) if isinstance(new[name], list) else new[name]


def read_schedule_again(trainer: Any) -> None:
    """Sets the next update's learning rate. The checkpoint has the one that the old schedule gave it."""
    scheduler = _scheduler(trainer)
    if isinstance(scheduler, LambdaLR) and scheduler.last_epoch > 0:
        scheduler.last_epoch -= 1
        scheduler.step()
    elif getattr(scheduler, "last_batch_iteration", -1) >= 0:  # one of DeepSpeed's
        scheduler.step(scheduler.last_batch_iteration)


def _scheduler(trainer: Any) -> Any:
    """Without accelerate's wrapper."""
    return getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
