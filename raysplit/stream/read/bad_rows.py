"""Counting each source's bad rows against `max_bad_rows`. The counts are the same on every rank."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from raysplit.errors import BadRowError
from raysplit.stream.read.skipping import SkipRules

ASSUMED_ROWS = 10_000  # what a share is taken of, until more have been read of a source whose size is not known
TO_PASS_OVER = "To pass over such rows, raise max_bad_rows (--max_bad_rows). `raysplit plan` lists them all."


@dataclass
class _Count:
    rules: SkipRules
    by_pass: Counter[int]
    rows: int = 0  # in a pass, as far as that is known


class BadRowCounts:
    """The limit holds for each pass. Of sources that share one, the worst passes are added up."""

    def __init__(self) -> None:
        self._sources: dict[str, _Count] = {}

    def begin(self, source: str, rules: SkipRules, stored: Iterable[Sequence[int]]) -> None:
        """Starts a source's count from the `stored` pairs of a pass and its bad rows."""
        self._sources[source] = _Count(rules, Counter({pair[0]: pair[1] for pair in stored}))

    def by_pass(self, source: str) -> list[tuple[int, int]]:
        return list(self._sources[source].by_pass.items())

    def note_size(self, source: str, rows: int) -> None:
        self._sources[source].rows = rows

    def over_the_limit(self, source: str, new: Counter[int]) -> int:
        """Returns how many bad rows the `new` ones would make, if that is too many, and otherwise 0."""
        own = self._sources[source]
        sharing = [each for each in self._sources.values() if each.rules is own.rules]
        counts = [each.by_pass + new if each is own else each.by_pass for each in sharing]
        bad = sum(max(each.values(), default=0) for each in counts)
        rows = sum(each.rows or ASSUMED_ROWS for each in sharing)
        return 0 if own.rules.allows(bad, rows) else bad

    def add(self, source: str, new: Counter[int]) -> None:
        counts = self._sources[source].by_pass + new
        # A mix may make endless passes over a small source. Only the worst and the latest matter.
        worst = counts.most_common(1)
        latest = sorted(counts.items())[-2:]
        self._sources[source].by_pass = Counter(dict([*worst, *latest]))

    def error(self, source: str, bad: int, first_row: str = "", trace: str = "") -> BadRowError:
        limit = self._sources[source].rules.max_bad_rows
        rows = "1 bad row" if bad == 1 else f"{bad:,} bad rows"
        said = f"That makes {rows} in this epoch, and max_bad_rows is {limit:g}. {TO_PASS_OVER}"
        if first_row:
            said = f"{first_row.rstrip('.')}. {said}"
        return BadRowError(f"{said}\n\n{trace}" if trace else said)
