"""Logging that knows its rank."""

import functools
import logging
import os
import sys
import sysconfig
import warnings
from typing import Any

from raysplit.safe_text import printable


def current_rank() -> int:
    """This process's rank as it stands now: torch's if there is a process group, else the launcher's, else 0."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and hasattr(dist, "is_initialized") and dist.is_initialized():
        return dist.get_rank()
    return max(0, int(os.environ.get("RANK", "0")))


class RankFilter(logging.Filter):
    """For a handler or a logger: routine records pass on rank 0 only, and the rest on every rank, marked with it.

    The rank is looked up for each record, so the filter can be set up before the process group exists.
    Every record also gets a `rank` attribute, for `%(rank)s` in a format.

    Args:
        level: Records at this level or above pass on every rank.
    """

    def __init__(self, level: int = logging.WARNING) -> None:
        super().__init__()
        self.level = level

    def filter(self, record: logging.LogRecord) -> bool:
        record.rank = rank = current_rank()
        if record.levelno < self.level:
            return rank == 0
        if not getattr(record, "rank_marked", False):  # a record may pass several handlers
            record.msg = f"[rank {rank}] {record.msg}"
            record.rank_marked = True
        return True


def _is_in_a_job() -> bool:
    """The driver has no rank to mark its records with."""
    dist = sys.modules.get("torch.distributed")
    return "RANK" in os.environ or (dist is not None and hasattr(dist, "is_initialized") and dist.is_initialized())


def _made_printable(record: logging.LogRecord) -> bool:
    """A message may quote a URI, or a name from a user's file."""
    record.msg = printable(record.getMessage())
    record.args = None
    return True


logger = logging.getLogger("raysplit")
logger.addFilter(_made_printable)
_by_rank = RankFilter()
logger.addFilter(lambda record: _by_rank.filter(record) if _is_in_a_job() else True)


@functools.cache
def warn_once(message: str) -> None:
    """For what would otherwise be said of every row. Each rank that meets it says it once."""
    logger.warning("%s", message)


class _OnceEach:
    """Stands in for `warnings.showwarning`."""

    def __init__(self, show: Any) -> None:
        self._show = show
        self._shown: set[str] = set()
        self._libraries = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")

    def __call__(self, message: Any, category: type, filename: str, *rest: Any, **keywords: Any) -> None:
        if filename.startswith(self._libraries):
            if str(message) in self._shown:
                return
            self._shown.add(str(message))
        self._show(message, category, filename, *rest, **keywords)


def show_libraries_warnings_once() -> None:
    """Python forgets what it has shown whenever a filter changes. Under ZeRO-3 a warning then comes for each layer."""
    if not isinstance(warnings.showwarning, _OnceEach):
        warnings.showwarning = _OnceEach(warnings.showwarning)
