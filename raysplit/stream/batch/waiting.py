"""How much of a run's time goes to waiting for data, and why."""

import time

from raysplit.health.logs import logger
from raysplit.stream.batch.stats import Stats

_MOST = 0.1
WINDOW_S = 60.0
_ADVICE = {
    "ray": (
        "Ray Data does not deliver rows fast enough. Give the cluster more CPUs beside the workers', speed up the "
        "steps of its pipeline, or bring the files nearer."
    ),
    "preparation": (
        "this rank's own maps, tokenising or collating are too slow. Set dataloader_num_workers, or move the slow "
        "step into Ray Data."
    ),
    "ranks": "other ranks are later than this one. Look for a node that is slow to read or to prepare its rows.",
}


def causes(stats: Stats) -> dict[str, float]:
    """The seconds that were waited, by what for."""
    own = stats.waited_s - stats.waited_for_ray_s - stats.waited_for_ranks_s
    return {"ray": stats.waited_for_ray_s, "preparation": max(0.0, own), "ranks": stats.waited_for_ranks_s}


class WaitWatch:
    """Warns once, when a rank has waited for over a tenth of a minute. It starts with the first batch."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._waited = Stats()
        self._has_warned = False

    def note(self, waited: Stats) -> None:
        now = time.monotonic()
        if self._since is None or self._has_warned:
            self._since = now
            return
        self._waited.add(waited)
        if (seconds := now - self._since) < WINDOW_S:
            return
        if (share := self._waited.waited_s / seconds) > _MOST:
            self._has_warned = True
            by_cause = causes(self._waited)
            advice = _ADVICE[max(by_cause, key=by_cause.__getitem__)]
            logger.warning("%.0f%% of the last %.0f s went to waiting for data: %s", 100 * share, seconds, advice)
        self._since = now
        self._waited = Stats()
