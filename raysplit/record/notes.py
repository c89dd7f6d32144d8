"""Notes on rows: why one is not trained, or what of it is not. And telling a bad row from a bad job."""

import errno
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from raysplit.errors import InputError, JobError, RaysplitError
from raysplit.files.rows import UnreadableRowError
from raysplit.record.origins import Origin

T = TypeVar("T")

# The kinds of note. A row with one of these is not trained:
BAD = "bad"
EXCLUDED = "excluded"
EMPTY_TEXT = "empty"
NO_LOSS = "no_loss"
TOO_LONG = "too_long"
DROPPED = "dropped"
LEFT_OUT = (BAD, EXCLUDED, EMPTY_TEXT, NO_LOSS, TOO_LONG, DROPPED)
# A row with one of these is. The reason of the last two is the key whose value is not in the row's tokens.
SAME_SIDES = "same_sides"  # once they are cut
EQUAL_SIDES = "equal_sides"
PROSE_MISSING = "prose_missing"
VALUE_MISSING = "value_missing"

_OUT_OF_ROOM = (errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE)
_OF_THE_JOB = ("OutOfMemory", "Connect", "Timeout")  # in the name of an error's class. Each library has its own
_SAID_OF_THE_JOB = (
    "allocate memory",
    "out of memory",
    "NETWORK_CONNECTION",
    "SERVICE_UNAVAILABLE",
    "SLOW_DOWN",
    "re-initialize CUDA",
)


class Note(NamedTuple):
    kind: str
    reason: str
    origin: Origin
    of_pass: int = 0
    position: int = 0  # orders the notes of a pass, where rows have positions
    values: str = ""  # the row's first, if it has no other name
    trace: str = ""  # of an error in the user's own code

    @property
    def row_name(self) -> str:
        return self.origin.name(self.values)

    def __str__(self) -> str:
        return about_a_row(self.row_name, self.reason)


def about_a_row(name: str, reason: str) -> str:
    return f"{name}{' ' if reason.startswith(('is ', 'has ')) else ': '}{reason}"


def reason_and_trace(error: Exception) -> tuple[str, str]:
    if isinstance(error, RaysplitError):
        return error.args[1] if isinstance(error, UnreadableRowError) else str(error), ""
    return f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error))


def is_of_the_job(error: BaseException | None) -> bool:
    """Whether this error, or one that caused it, says nothing against the row that met it."""
    if error is None:
        return False
    return (
        isinstance(error, JobError | MemoryError | ImportError | NameError)
        or (isinstance(error, RaysplitError) and not isinstance(error, InputError))
        or getattr(error, "errno", None) in _OUT_OF_ROOM
        or getattr(error, "code", None) in (429, 502, 503, 504)
        or getattr(getattr(error, "response", None), "status_code", None) in (401, 429, 502, 503, 504)
        or any(word in kind.__name__ for kind in type(error).__mro__ for word in _OF_THE_JOB)
        or (isinstance(error, RuntimeError | OSError) and any(each in str(error) for each in _SAID_OF_THE_JOB))
        or is_of_the_job(
            error.__cause__ or (reason if isinstance(reason := vars(error).get("reason"), OSError) else None)
        )
    )


def sift(count: int, attempt: Callable[[Sequence[int]], T]) -> tuple[T | None, dict[int, Exception]]:
    """What `attempt` gives for the indices of the rows that it can take, if any. And the error of each other row.

    An error that no single row causes is raised.
    """
    try:
        return attempt(range(count)), {}
    except Exception as error:
        if is_of_the_job(error) or not (failures := _failures(range(count), error, attempt)):
            raise
    good = [index for index in range(count) if index not in failures]
    return attempt(good) if good else None, failures


def _failures(rows: range, error: Exception, attempt: Callable[[range], object]) -> dict[int, Exception]:
    """Halves rows that have failed together, until those are left that fail alone."""
    if len(rows) <= 1:
        return dict.fromkeys(rows, error)
    found: dict[int, Exception] = {}
    for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
        try:
            attempt(half)
        except Exception as caught:
            if is_of_the_job(caught):
                raise
            found |= _failures(half, caught, attempt)
    return found
