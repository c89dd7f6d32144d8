"""Reading from sources round after round, with all ranks meeting in each."""

import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from raysplit.dist.meeting import POLL_S, Meeting
from raysplit.errors import RaysplitError, name_ranks
from raysplit.stream.source import Source
from raysplit.stream.source_pass import GATHERED, Header

_PATIENCE_S = 2.0
_MOST_IDLE_ROUNDS = 1000
_ROWS_AHEAD = 1024  # in a round on a rank, while a resume looks for its recorded rows


class ReadRounds:
    """The rounds that it takes until there are rows for the next step."""

    def __init__(self, meeting: Meeting) -> None:
        self._meeting, self._since = meeting, time.monotonic()
        self._latest, self._idle_rounds = b"", 0

    def read(self, wanted: Mapping[Source, int], size: int) -> np.recarray:
        """Collective. Has each rank prepare about so many rows of each source. Gives the headers by source and rank."""
        headers = self._read_once(wanted, size)
        while doubted := [number for number, source in enumerate(wanted) if source.is_in_doubt]:
            sources = [source for source in wanted if source.is_in_doubt]
            headers[doubted] = self._read_once(dict.fromkeys(sources, _ROWS_AHEAD), size)
        return headers

    def _read_once(self, wanted: Mapping[Source, int], size: int) -> np.recarray:
        for source, rows in wanted.items():
            source.open(self._meeting)
            source.request(rows, size)
        # Going on without a late rank makes the batches depend on timing, which `preserve_order` rules out.
        may_go_on = not all(source.facts.ordered for source in wanted)
        headers = _meet(self._meeting, [source.receive for source in wanted], may_go_on, self._since)
        self._since = time.monotonic() if headers.ready.all() else self._since
        for source, by_rank in zip(wanted, headers, strict=True):
            source.agree(self._meeting, by_rank)
        counts = np.stack([headers.pulled, headers.used, headers.prepared_to]).tobytes()
        self._latest, self._idle_rounds = (
            counts,
            self._idle_rounds + 1 if counts == self._latest and headers.ready.all() else 0,
        )
        if self._idle_rounds > _MOST_IDLE_ROUNDS:
            raise RaysplitError(f"In {self._meeting.label}, reading gets no further. This is a bug in raysplit.")
        return headers


def _meet(
    meeting: Meeting, receivers: Sequence[Callable[[float], Header]], may_go_on: bool, since: float
) -> np.recarray:
    """Collective. Headers by source and rank, once every rank has its rows or it is better to go on without some.

    Each receiver waits for its source until the time that it is given. All ranks last had data at the time `since`.
    """
    began, pulse = time.monotonic(), meeting.comm.pulse
    while True:
        error, until = None, time.monotonic() + POLL_S
        try:
            mine = [receive(until) for receive in receivers]
        except Exception as caught:
            error, mine = caught, [Header()] * len(receivers)
        clock = [int((time.monotonic() - began) * 1000), time.monotonic() - since > meeting.timeout]
        gathered = meeting.gather([value for header in mine for value in (*header, *clock)], error)
        by_source = np.ascontiguousarray(gathered.reshape(meeting.world, len(receivers), -1).swapaxes(0, 1))
        headers = by_source.view(GATHERED)[..., 0].view(np.recarray)
        late = headers.ready == 0
        if headers.overdue[late].any():
            raise RaysplitError(no_data(np.flatnonzero(late.any(axis=0)).tolist(), meeting.timeout))
        if not late.any():
            pulse.note_progress()
        # A late rank may be waiting for memory that only the others' progress can free.
        if not late.any() or (
            may_go_on and headers.ready.any(axis=1).all() and headers.waited_ms.max() > _PATIENCE_S * 1000
        ):
            pulse.helper = None
            return headers


def no_data(late: list[int], timeout: float) -> str:
    return (
        f"No data reached {name_ranks(late)} in {timeout:g} s. If the workers hold every CPU, Ray Data has none to "
        "read with: add CPUs or use fewer workers. If the source or the transform is only slow, raise the timeout."
    )
