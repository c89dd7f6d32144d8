"""`reward_funcs`: finding them on the driver, and taking them to the workers."""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raysplit.errors import InputError

_MADE_WITH = {
    "get_soft_overlong_punishment": {"max_completion_len": 1280, "soft_punish_cache": 256}
}  # as in `trl grpo`


def load(names: Sequence[str]) -> list[Any]:
    """Each is the name of one of TRL's rewards, or an import path, which may start in the working directory."""
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    return list(map(_load, names))


def _load(name: str) -> Any:
    import trl.rewards

    if "." not in name:
        known = [
            each
            for each in dir(trl.rewards)
            if (each.endswith("_reward") and not each.startswith("get_")) or each in _MADE_WITH
        ]
        if name not in known:
            raise InputError(f"TRL has no reward {name!r}. Name one of {', '.join(known)}, or give module.function.")
        return getattr(trl.rewards, name)(**_MADE_WITH[name]) if name in _MADE_WITH else getattr(trl.rewards, name)
    module, _, attribute = name.rpartition(".")
    try:
        function = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(
            f"The reward {name} cannot be imported from {Path.cwd()}: {error}. Write module.function."
        ) from error
    if not callable(function):
        raise InputError(f"The reward {name} is a {type(function).__name__}. Name a function.")
    return function


def packed(names: Sequence[str]) -> bytes:
    """The functions, with the code of the modules that they have brought in from the working directory."""
    from ray import cloudpickle

    before = set(sys.modules)
    functions = load(names)
    here = Path.cwd()
    own = {name.rpartition(".")[0] for name in names} | (set(sys.modules) - before)
    for module in filter(None, map(sys.modules.get, own)):
        path = Path(getattr(module, "__file__", None) or "/")
        package = module.__name__.partition(".")[0]
        if path.parent == here or (path.is_relative_to(here / package) and package != "raysplit"):
            cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(functions)
    except Exception as error:
        raise InputError(
            f"reward_funcs cannot be sent to the workers: {error}. Open clients and files inside the function, or "
            "install its module on every node."
        ) from error


def unpacked(data: bytes) -> list[Any]:
    """What this job's own driver has `packed`."""
    from ray import cloudpickle

    return cloudpickle.loads(data)
