"""`exclude` and `max_bad_rows`: which rows a stream passes over, and what all ranks know of those."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
import pyarrow as pa

from raysplit.arrow.columns import SOURCE
from raysplit.dist.meeting import Meeting
from raysplit.errors import BadRowError, InputError
from raysplit.health.logs import logger, warn_once
from raysplit.record import origins
from raysplit.record.exclusion import Exclusion, Line, Matcher
from raysplit.record.folder import LEFT_OUT_LINES
from raysplit.record.notes import BAD, LEFT_OUT, SAME_SIDES, Note
from raysplit.record.remarks import Remarks
from raysplit.safe_text import printable

TO_PASS_OVER = "To pass over such rows, raise max_bad_rows (--max_bad_rows). `raysplit plan` lists them all."
ALL_THE_SAME = (
    "In all {:,} pairs that were read, chosen and rejected are equal once they are cut to max_length, so training "
    "would change nothing. Raise --max_length, or check the two columns."
)
_LOGGED = 5  # bad rows
ASSUMED_ROWS = 10_000  # what a share is taken of, until more have been read of a source whose size is not known
_ROWS_BEFORE_REMARKS = 1000  # so that a warning's count means something
_REASON = 500  # characters that are written down


StoredExclusions = Mapping[str, Sequence[Sequence[Any]]]  # by source: the fields of each `Line`


@dataclass(frozen=True, eq=False)
class Screening:
    """The sources that have the same one share its limit."""

    exclusion: Exclusion = Exclusion()
    max_bad_rows: float = 0

    @staticmethod
    def of(exclude: Any, max_bad_rows: Any) -> "Screening":
        is_share = isinstance(max_bad_rows, Real) and 0 <= float(max_bad_rows) < 1
        if isinstance(max_bad_rows, bool) or not (is_share or isinstance(max_bad_rows, Integral)) or max_bad_rows < 0:
            raise InputError(f"max_bad_rows must be a whole number from 0, or a share below 1, not {max_bad_rows!r}.")
        return Screening(Exclusion.of(exclude), max_bad_rows)

    @property
    def passes_over_rows(self) -> bool:
        return bool(self.max_bad_rows or self.exclusion.lines)

    def allows(self, bad: int, rows: int) -> bool:
        return bad <= (self.max_bad_rows * rows + 1e-9 if self.max_bad_rows < 1 else self.max_bad_rows)

    def settings(self) -> dict[str, Any]:
        return {"max_bad_rows": self.max_bad_rows, "lines in exclude": len(self.exclusion.lines)}


def keeping_exclusions(screenings: Mapping[str, Screening], earlier: StoredExclusions) -> dict[str, Screening]:
    """Returns each source's screening with its `earlier` lines added. Sources that shared one still do."""
    first = next(iter(screenings))
    lines: dict[Screening, list[Sequence[Any]]] = {each: [] for each in screenings.values()}
    for name, stored in earlier.items():
        if screening := screenings.get(name or first):  # a single data set may have become a mix's first source
            lines[screening] += stored if name or not first else [(first, *line[1:]) for line in stored]
    kept = {each: replace(each, exclusion=each.exclusion.keeping(own)) for each, own in lines.items()}
    return {name: kept[each] for name, each in screenings.items()}


class Findings:
    """What a stream has found out about its rows, over all its sources and epochs."""

    def __init__(self, sources: Sequence[str], is_evaluation: bool) -> None:
        self.sources = list(sources)
        self._warn = warn_once if is_evaluation else partial(logger.warning, "%s")  # each evaluation is a new stream
        self.kept_kinds: Sequence[str] = (BAD,)  # a trainer, which takes the notes as it goes, wants all
        self.notes: list[tuple[int, Note]] = []  # this rank's, each with the number of its source
        self.screens: dict[str, Screen] = {}  # the latest of each source
        self.remarks = {name: Remarks() for name in sources}
        self.rows_seen: Counter[str] = Counter()  # that the remarks are of
        self.is_read: set[str] = set()  # the sources that have been read to an end
        self.matched: set[Line] = set()
        self.logged = 0  # bad rows

    def keep_all(self) -> None:
        self.kept_kinds = LEFT_OUT

    def lines(self, epoch: int) -> pa.Table:
        """The notes, as lines of a record."""
        if not self.notes:
            return LEFT_OUT_LINES.empty_table()
        numbers, notes = zip(*self.notes, strict=True)
        known = origins.as_table([note.origin for note in notes])
        labels = pa.table({SOURCE: numbers, **dict(zip(known.column_names, known.columns, strict=True))})
        why = {"kind": [note.kind for note in notes], "reason": [printable(note.reason)[:_REASON] for note in notes]}
        return pa.table({"epoch": [epoch] * len(notes), **origins.as_lines(labels, self.sources), **why})

    def tell(self, rank: int, names: Iterable[str] | None = None) -> None:
        """Gives each warning that has not been given yet."""
        for name in self.sources if names is None else names:
            rows = f"the {self.rows_seen[name]:,} rows{f' of {name}' * bool(name)}"
            for warning in list(self.remarks[name].untold(rows + " read so far" * (name not in self.is_read))):
                if rank == 0:
                    self._warn(warning)

    def check_some_differ(self) -> None:
        same = sum(each.count(SAME_SIDES) for each in self.remarks.values())
        if same and not any(screen.has_sound_rows for screen in self.screens.values()):
            raise InputError(ALL_THE_SAME.format(same))


class Screen:
    """One source's count of bad rows, and its excluded rows. The counts are the same on every rank."""

    def __init__(
        self,
        name: str,
        screening: Screening,
        matcher: Matcher,
        findings: Findings,
        bad: Iterable[Sequence[int]],
        is_resumed: bool,
    ) -> None:
        """`bad` are the counts before a resume, by pass."""
        self._name, self.screening, self._findings = name, screening, findings
        self.matcher = matcher
        self.bad = Counter({of_pass: count for of_pass, count in bad})  # noqa: C416
        self.rows = 0  # that a share is taken of
        self.has_sound_rows = is_resumed or name in findings.is_read
        findings.screens[name] = self

    def judge(self, meeting: Meeting, notes: Sequence[Note], has_any: bool, used: int, size: int) -> None:
        """Collective if any rank `has_any` notes. Raises if there are too many bad rows, and else takes the notes in.

        The ranks have `used` so many more rows. A pass has `size`, as far as that is known.
        """
        findings, remarks = self._findings, self._findings.remarks[self._name]
        self.rows, bad = size, [note for note in notes if note.kind == BAD]
        # Naming a row may mean counting a file's lines, so later ones are named only if they stop the run.
        shown = bad[:_LOGGED] if findings.logged < _LOGGED else []
        mine = {
            "bad": list(Counter(note.of_pass for note in bad).items()),
            "first": [[note.position, str(note)] for note in shown],
            "remarks": remarks.summary(notes),
            "idle": sum(note.kind in (*LEFT_OUT, SAME_SIDES) for note in notes),
        }
        everyone = meeting.gather_json(mine) if has_any else []
        counts = sum((Counter(dict(each["bad"])) for each in everyone), self.bad)
        first = sorted(entry for each in everyone for entry in each["first"])
        if bad_in_all := self._over_the_limit(counts):
            where = f"On rank {meeting.rank}: " * (meeting.world > 1)  # for a fault in the user's own code
            named = meeting.gather_json(
                [[note.position, where * bool(note.trace) + str(note), note.trace] for note in bad[:1]]
            )
            raise self._error(bad_in_all, *min((entry for each in named for entry in each), default=[0, "", ""])[1:])
        # Of a mix's passes over a small source, only the worst and the latest count.
        self.bad = Counter({**dict(counts.most_common(1)), **dict(sorted(counts.items())[-2:])})
        for _, said in first[: max(0, _LOGGED - findings.logged)]:
            findings.logged += 1
            if meeting.rank == 0:
                logger.warning(
                    "A bad row is passed over. %s%s", said, " No more are logged." * (findings.logged == _LOGGED)
                )
        number = findings.sources.index(self._name)
        findings.notes += [(number, note) for note in notes if note.kind in findings.kept_kinds]
        self.has_sound_rows |= used > sum(each["idle"] for each in everyone)
        if self._name not in findings.is_read:
            findings.rows_seen[self._name] += used
            for each in everyone:
                remarks.add(each["remarks"])
            if findings.rows_seen[self._name] >= _ROWS_BEFORE_REMARKS:
                findings.tell(meeting.rank, [self._name])
                findings.check_some_differ()

    def _over_the_limit(self, counts: Counter[int]) -> int:
        """The bad rows of all sources that share the limit, if they are too many."""
        sharing = [each for each in self._findings.screens.values() if each.screening is self.screening]
        bad = sum(max((counts if each is self else each.bad).values(), default=0) for each in sharing)
        return 0 if self.screening.allows(bad, sum(each.rows or ASSUMED_ROWS for each in sharing)) else bad

    def _error(self, bad: int, said: str = "", trace: str = "") -> BadRowError:
        limit = self.screening.max_bad_rows
        count = f"That makes {bad:,} bad row{'s' * (bad > 1)} in this epoch, and max_bad_rows is {limit:g}."
        return BadRowError(
            f"{said.rstrip('.')}. {count} {TO_PASS_OVER}".lstrip(". ") + (f"\n\n{trace}" if trace else "")
        )

    def finish_read(self, meeting: Meeting, rows: int, saw_all: bool) -> None:
        """Collective. A pass of so many rows has been read. Without `saw_all`, a resume has jumped over some."""
        findings, self.rows = self._findings, max(1, rows)
        if bad := self._over_the_limit(self.bad):
            raise self._error(bad)
        if self._name in findings.is_read:
            return
        findings.is_read.add(self._name)
        findings.tell(meeting.rank, [self._name])
        findings.check_some_differ()
        if not self.screening.exclusion.lines:
            return
        parts = meeting.gather_bytes((self.matcher.has_matched | (not saw_all)).tobytes())
        has_matched = np.any([np.frombuffer(part, bool) for part in parts], axis=0)
        findings.matched |= {line for line, found in zip(self.matcher.lines, has_matched, strict=True) if found}
        sharing = [name for name, each in findings.screens.items() if each.screening is self.screening]
        if findings.is_read.issuperset(sharing) and meeting.rank == 0:
            # A source of a mix may have been given the whole mix's lines.
            others = set(findings.sources) - set(sharing)
            lines = (line for line in self.screening.exclusion.lines if line.source not in others)
            warn_of_unmatched([line for line in lines if line not in findings.matched])


def warn_of_unmatched(lines: Sequence[Line]) -> None:
    if lines:
        logger.warning(
            "%d lines of exclude match no row, such as that of %s. An edited row has a new key, and is trained.",
            len(lines),
            lines[0].name,
        )
