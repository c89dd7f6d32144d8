"""Lets only one thread of a process run users' code at a time.

Maps, transforms and collators are written for one thread. A fast tokenizer, for one, sets its `max_length` and then
encodes, so a second thread can cut a row to another call's length.
"""

import os
import threading

from raysplit.errors import RaysplitError

_LONGEST_WAIT_S = 1800.0


class _Turn:
    """A lock that a thread may take again while it holds it, and that goes to a waiting thread first."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        # A waiting thread holds this. Otherwise a map, which comes straight back for each row, would starve a collator.
        self._next_in_line = threading.Lock()
        self._owner: int | None = None
        self._depth = 0

    def __enter__(self) -> None:
        if self._owner != threading.get_ident():
            with self._next_in_line:
                if not self._lock.acquire(timeout=_LONGEST_WAIT_S):
                    raise RaysplitError(
                        f"A map, a transform or a collator has not returned in {_LONGEST_WAIT_S:g} s, and no other "
                        "may run beside it. Look for what it waits on."
                    )
            self._owner = threading.get_ident()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        if self._owner != threading.get_ident():  # the process was forked inside
            return
        self._depth -= 1
        if not self._depth:
            self._owner = None
            self._lock.release()


users_code = _Turn()  # use it as `with users_code:`
os.register_at_fork(after_in_child=users_code.reset)  # the thread that held it does not exist there
