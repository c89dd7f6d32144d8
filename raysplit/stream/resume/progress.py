"""Telling the user who waits how far a resume has got in passing over the trained rows."""

import time

from raysplit.errors import name_source
from raysplit.health.logs import logger

INTERVAL_S = 15.0


class ResumeProgress:
    def __init__(self, source: str, files_have_changed: bool) -> None:
        self._source = name_source(source)
        self._why = (
            "its files or steps have changed" if files_have_changed else "only rows from read_files can be skipped"
        )
        self._last_told: float | None = None

    def note(self, passed: int, total: int) -> None:
        """Takes in that so many of the `total` trained rows have been passed over."""
        now = time.monotonic()
        if self._last_told is None:
            self._last_told = now
        if now - self._last_told >= INTERVAL_S and passed < total:
            self._last_told = now
            counts = f"{passed:,} of the {total:,}"
            logger.warning(
                "The resume reads %s again, since %s: past %s trained rows.", self._source, self._why, counts
            )
