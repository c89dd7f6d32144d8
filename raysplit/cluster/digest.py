"""A hash of the user's functions, by which a resume tells that they are the same.

If it differs, the resume reads the files again or is refused, and trains nothing wrong. So it errs on that side.
"""

import functools
import inspect
import secrets
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

from xxhash import xxh3_64_hexdigest

from raysplit.cluster.steps import RayStep

_PLAIN = (str, bytes, int, float, type(None))
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def digest_of(steps: Sequence[RayStep]) -> str:
    """Returns a hash that changes with the steps' code, and with the values that it uses."""
    described = [
        (each.kind, each.function, each.args, each.kwargs, each.constructor_args, each.constructor_kwargs)
        for each in steps
    ]
    return digest_of_value(described)


def digest_of_value(value: Any) -> str:
    try:
        return xxh3_64_hexdigest(repr(list(_parts(value, set()))).encode())
    except Exception:  # some part of it cannot be read or pickled, so nothing shows that it is the same
        return secrets.token_hex(8)


def _parts(thing: Any, seen: set[int]) -> Iterator[Any]:
    """Gives the plain values that make up a function or a value."""
    if isinstance(thing, _PLAIN):
        yield thing
    elif isinstance(thing, set | frozenset):
        yield sorted(repr(each) if isinstance(each, _PLAIN) else _pickled(each) for each in thing)
    elif type(thing).__module__ == "ray.data.expressions":
        yield repr(thing)
    elif id(thing) not in seen:
        seen.add(id(thing))
        yield type(thing).__name__
        for member in _members(thing):
            yield from _parts(member, seen)


def _members(thing: Any) -> Sequence[Any]:
    if isinstance(thing, list | tuple):
        return thing
    if isinstance(thing, dict):
        return [part for item in thing.items() for part in item]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, CodeType):
        return [thing.co_code, thing.co_consts, thing.co_names]
    if inspect.ismodule(thing):
        return [] if _is_installed(thing) else [Path(thing.__file__ or "").read_bytes()]
    if inspect.isclass(thing):
        return [each for name, each in sorted(vars(thing).items()) if inspect.isfunction(each) or name[0] != "_"]
    if inspect.ismethod(thing):
        return [thing.__func__, thing.__self__]
    if not inspect.isfunction(thing):
        return [_pickled(thing)]
    used = inspect.getclosurevars(thing)
    values = [each for _, each in sorted({**used.globals, **used.nonlocals, **_globals_inside(thing)}.items())]
    own = [each for each in values if not (_is_code(each) and _is_installed(each))]
    return [thing.__code__, thing.__defaults__, *own, *(thing.__kwdefaults__ or {}).values()]


def _globals_inside(function: Any) -> dict[str, Any]:
    """Returns the globals that its comprehensions and inner functions use."""
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    return {
        name: function.__globals__[name] for code in codes[1:] for name in code.co_names if name in function.__globals__
    }


def _is_code(thing: Any) -> bool:
    return inspect.isfunction(thing) or inspect.isclass(thing) or inspect.isbuiltin(thing)


def _is_installed(thing: Any) -> bool:
    """Whether it is a library's, and not the user's own."""
    if inspect.isfunction(thing):
        return thing.__code__.co_filename.startswith((*_INSTALLED, "<frozen"))
    module = inspect.getmodule(thing)
    if module is None or module.__name__ == "__main__":
        return inspect.ismodule(thing)
    return (getattr(module, "__file__", None) or _INSTALLED[0]).startswith(_INSTALLED)


def _pickled(thing: Any) -> str:
    """Returns a hash of any other value, such as a compiled pattern or a tokenizer."""
    from ray import cloudpickle

    return xxh3_64_hexdigest(cloudpickle.dumps(thing))
