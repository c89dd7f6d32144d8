"""What the ranks have found out about a stream's rows in all epochs: when to stop the run, and what to warn of."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from raysplit.arrow.columns import SOURCE
from raysplit.errors import BadRowError, InputError
from raysplit.health.logs import logger, warn_once
from raysplit.ranks.meeting import Meeting
from raysplit.record import origins
from raysplit.record.exclusion import Line
from raysplit.record.folder import LEFT_OUT_LINES
from raysplit.record.notes import BAD, EQUAL_SIDES, LEFT_OUT, SAME_SIDES, Note
from raysplit.record.remarks import Remarks
from raysplit.safe_text import printable
from raysplit.stream.options import SkipRules

_REASON_LENGTH = 500
ASSUMED_ROWS = 10_000  # what a share is taken of, until more have been read of a source whose size is not known
TO_PASS_OVER = "To pass over such rows, raise max_bad_rows (--max_bad_rows). `raysplit plan` lists them all."

_MOST_LOGGED = 5  # bad rows
_ROWS_BEFORE_WARNINGS = 1000  # so that a warning's count means something


class LeftOutRows:
    """This rank's notes on the rows that it has read and will not train.

    It keeps one epoch's bad rows. Once a trainer has said that it will take them, it keeps all kinds until then.
    """

    def __init__(self, sources: Sequence[str]) -> None:
        self._sources = sources
        self._notes: list[tuple[int, Note]] = []  # each with the number of its source
        self._will_be_taken = False

    def keep_until_taken(self) -> None:
        self._will_be_taken = True

    def begin_epoch(self) -> None:
        if not self._will_be_taken:
            self._notes = []

    def add(self, source: int, notes: Iterable[Note]) -> None:
        kinds = LEFT_OUT if self._will_be_taken else (BAD,)
        self._notes += [(source, note) for note in notes if note.kind in kinds]

    def take(self, epoch: int) -> pa.Table | None:
        """Returns the lines, if there are any, and forgets them."""
        lines = self.lines(epoch) if self._notes else None
        self._notes = []
        return lines

    def lines(self, epoch: int) -> pa.Table:
        """Returns the notes as lines of a run's record."""
        if not self._notes:
            return LEFT_OUT_LINES.empty_table()
        sources, notes = zip(*self._notes, strict=True)
        known_by = origins.as_table([note.origin for note in notes])
        labels = pa.table({SOURCE: sources, **{name: known_by[name] for name in known_by.column_names}})
        return pa.table(
            {
                "epoch": [epoch] * len(notes),
                **origins.as_lines(labels, self._sources),
                "kind": [note.kind for note in notes],
                "reason": [printable(note.reason)[:_REASON_LENGTH] for note in notes],
            }
        )


@dataclass
class _OfSource:
    rules: SkipRules = field(default_factory=SkipRules)  # its own, once it has been opened
    bad: Counter[int] = field(default_factory=Counter)  # rows, by pass
    rows: int = 0  # in a pass, as far as that is known
    remarks: Remarks = field(default_factory=Remarks)
    rows_seen: int = 0  # that the remarks are about
    is_read: bool = False  # to the end of a pass
    has_sound_rows: bool = False  # that would change the model

    def add_bad(self, new: Counter[int]) -> None:
        """A mix may make endless passes over a small source. Only the worst and the latest matter."""
        counts = self.bad + new
        worst = counts.most_common(1)
        latest = sorted(counts.items())[-2:]
        self.bad = Counter(dict([*worst, *latest]))

    def error(self, bad: int, first_row: str = "", trace: str = "") -> BadRowError:
        rows = "1 bad row" if bad == 1 else f"{bad:,} bad rows"
        said = f"That makes {rows} in this epoch, and max_bad_rows is {self.rules.max_bad_rows:g}. {TO_PASS_OVER}"
        if first_row:
            said = f"{first_row.rstrip('.')}. {said}"
        return BadRowError(f"{said}\n\n{trace}" if trace else said)


class Findings:
    """But for `left_out`, it is the same on every rank. Only the training thread calls it."""

    def __init__(self, sources: Sequence[str], is_evaluation: bool) -> None:
        self.left_out = LeftOutRows(sources)
        self._sources = {name: _OfSource() for name in sources}
        self._is_evaluation = is_evaluation
        self._logged = 0  # bad rows
        self._matched: set[Line] = set()  # of `exclude`

    def begin_source(self, name: str, rules: SkipRules, bad: Iterable[Sequence[int]], is_resumed: bool) -> None:
        """A source has been opened. `bad` are pairs of a pass and its bad rows before the resume."""
        source = self._sources[name]
        source.rules = rules
        source.has_sound_rows = is_resumed or source.is_read
        source.bad = Counter({pair[0]: pair[1] for pair in bad})
        source.rows = 0

    def bad_rows_by_pass(self, name: str) -> list[tuple[int, int]]:
        return list(self._sources[name].bad.items())

    def judge(self, meeting: Meeting, name: str, notes: Sequence[Note], has_any: bool, used: int, rows: int) -> None:
        """Takes in this rank's new notes on a source's rows, or raises if too many are bad.

        It is collective if any rank `has_any`. All ranks have `used` so many more rows, of about `rows` in a pass.
        """
        source = self._sources[name]
        bad = [note for note in notes if note.kind == BAD]
        everyone = meeting.gather_json(self._summary(source, notes, bad)) if has_any else []
        new_bad = sum((Counter(dict(each["bad"])) for each in everyone), Counter[int]())
        source.rows = rows
        if too_many := self._over_the_limit(source, new_bad):
            raise source.error(too_many, *_first_of_all_ranks(meeting, bad))
        source.add_bad(new_bad)
        self._log_bad_rows(meeting.rank, sorted(entry for each in everyone for entry in each["first"]))
        self.left_out.add(list(self._sources).index(name), notes)

        if used > sum(each["useless"] for each in everyone):
            source.has_sound_rows = True
        if source.is_read:
            return
        source.rows_seen += used
        for each in everyone:
            source.remarks.add(each["remarks"])
        if source.rows_seen >= _ROWS_BEFORE_WARNINGS:
            self._warn(meeting.rank, name)
            self.check_pairs_differ()

    def _over_the_limit(self, source: _OfSource, new: Counter[int]) -> int:
        """Returns how many bad rows the `new` ones would make, if that is too many, and otherwise 0.

        The limit holds for each pass. Of sources that share one, the worst passes are added up.
        """
        sharing = [each for each in self._sources.values() if each.rules is source.rules]
        counts = [each.bad + new if each is source else each.bad for each in sharing]
        bad = sum(max(each.values(), default=0) for each in counts)
        rows = sum(each.rows or ASSUMED_ROWS for each in sharing)
        return 0 if source.rules.allows(bad, rows) else bad

    def _summary(self, source: _OfSource, notes: Sequence[Note], bad: Sequence[Note]) -> dict[str, Any]:
        # Naming a row may mean counting a file's lines, so only those are named that will be logged.
        named = bad[:_MOST_LOGGED] if self._logged < _MOST_LOGGED else []
        return {
            "bad": list(Counter(note.of_pass for note in bad).items()),
            "first": [[note.position, str(note)] for note in named],
            "remarks": source.remarks.summary(notes),
            "useless": sum(note.kind in (*LEFT_OUT, SAME_SIDES, EQUAL_SIDES) for note in notes),
        }

    def _log_bad_rows(self, rank: int, rows: Sequence[Sequence[Any]]) -> None:
        for _, said in rows[: _MOST_LOGGED - self._logged]:
            self._logged += 1
            ending = " No more are logged." if self._logged == _MOST_LOGGED else ""
            if rank == 0:
                logger.warning("A bad row is passed over. %s%s", said, ending)

    def end_read(self, meeting: Meeting, name: str, rows: int, has_matched: np.ndarray) -> None:
        """Collective. A pass of so many rows has been read. `has_matched` marks this rank's lines of `exclude`."""
        source = self._sources[name]
        source.rows = max(1, rows)
        if too_many := self._over_the_limit(source, Counter()):
            raise source.error(too_many)
        if source.is_read:
            return
        source.is_read = True
        self._warn(meeting.rank, name)
        self.check_pairs_differ()
        if source.rules.exclusion.lines:
            self._check_exclusion(meeting, name, source.rules, has_matched)

    def _check_exclusion(self, meeting: Meeting, name: str, rules: SkipRules, has_matched: np.ndarray) -> None:
        """Collective. Once all sources with these rules have been read, warns of the lines that matched no row."""
        by_rank = [np.frombuffer(part, bool) for part in meeting.gather_bytes(has_matched.tobytes())]
        own_lines = rules.exclusion.lines_for(name)
        self._matched.update(line for line, found in zip(own_lines, np.any(by_rank, axis=0), strict=True) if found)
        if meeting.rank != 0 or not all(each.is_read for each in self._sources.values() if each.rules is rules):
            return
        # A source of a mix may have been given the whole mix's lines.
        others = {other for other, each in self._sources.items() if each.rules is not rules}
        unmatched = [line for line in rules.exclusion.lines if line.source not in others and line not in self._matched]
        if unmatched:
            said = "%d lines of exclude match no row, such as that of %s. An edited row has a new key, and is trained."
            logger.warning(said, len(unmatched), unmatched[0].name)

    def warn(self, rank: int) -> None:
        """Gives each warning that has not been given yet."""
        for name in self._sources:
            self._warn(rank, name)

    def _warn(self, rank: int, name: str) -> None:
        source = self._sources[name]
        of_source = f" of {name}" if name else ""
        so_far = "" if source.is_read else " read so far"
        warnings = list(source.remarks.untold(f"the {source.rows_seen:,} rows{of_source}{so_far}"))
        if rank != 0:
            return
        for warning in warnings:
            if self._is_evaluation:  # each evaluation is a new stream
                warn_once(warning)
            else:
                logger.warning("%s", warning)

    def check_pairs_differ(self) -> None:
        """Raises if every preference pair so far has had two equal sides."""
        equal, cut = (
            sum(each.remarks.count(kind) for each in self._sources.values()) for kind in (EQUAL_SIDES, SAME_SIDES)
        )
        if equal + cut and not any(each.has_sound_rows for each in self._sources.values()):
            raise all_the_same(equal + cut, cut)


def all_the_same(pairs: int, by_the_cut: int) -> InputError:
    how = "once they are cut to max_length" if by_the_cut else "in the file"
    return InputError(
        f"In all {pairs:,} pairs that were read, chosen and rejected are equal {how}, so training would change "
        f"nothing. {'Raise --max_length' if by_the_cut else 'Check the two columns'}."
    )


def _first_of_all_ranks(meeting: Meeting, bad: Sequence[Note]) -> tuple[str, str]:
    """Collective. Returns what is wrong with the first of all ranks' bad rows, and its traceback if it has one."""
    own = []
    if bad:
        is_in_users_code = bad[0].trace and meeting.world > 1
        where = f"On rank {meeting.rank}: " if is_in_users_code else ""
        own = [[bad[0].position, f"{where}{bad[0]}", bad[0].trace]]
    everyone = [entry for each in meeting.gather_json(own) for entry in each]
    if not everyone:
        return "", ""
    _, said, trace = min(everyone)
    return said, trace
