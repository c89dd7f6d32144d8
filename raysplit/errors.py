"""The package's errors, and the words that they share."""

from collections.abc import Iterable
from itertools import groupby

from raysplit.safe_text import printable


class RaysplitError(RuntimeError):
    """A job cannot go on. The message names the cause and the fix."""

    def __str__(self) -> str:
        return printable(super().__str__())  # it may quote a URI, or a name from a user's file


class InputError(RaysplitError, ValueError):
    """Data, settings or stored state that raysplit cannot use."""


class JobError(InputError):
    """A fault that a row has shown, and that lies in the job. It is never passed over as a bad row."""


class BadRowError(InputError):
    """A run has stopped on a row. All that it trained before is sound."""


class StoreError(RaysplitError):
    """A remote store did not answer. The data may be sound, so starting again may help."""


def name_ranks(ranks: Iterable[int]) -> str:
    """`[0, 1, 2, 5]` as "ranks 0-2, 5", so that a thousand ranks fit in a message."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    listed = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"rank {listed}" if len(ordered) == 1 else f"ranks {listed}"


def missing_column(name: str, found: Iterable[str], fix: str) -> InputError:
    return InputError(f"There is no column {name!r}. The columns are {list(found)}. {fix}")


def name_source(name: str) -> str:
    """Returns what a message calls a stream's source. Only those of a mix have names."""
    return f"source {name!r}" if name else "the data set"
