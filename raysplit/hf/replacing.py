"""Setting attributes of another's object for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replacing(owner: Any, **values: Any) -> Iterator[None]:
    """Inside, the owner has these values. Afterwards it is as it was, also if it had one only through its class."""
    with contextlib.ExitStack() as stack:
        for name, value in values.items():
            before = getattr(owner, name, None)
            was_its_own = name in vars(owner)
            setattr(owner, name, value)
            if name in vars(owner) and not was_its_own:
                stack.callback(delattr, owner, name)
            else:
                stack.callback(setattr, owner, name, before)
        yield
