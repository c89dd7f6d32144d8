"""The settings `exclude` and `max_bad_rows`, which say what rows a stream may pass over."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from raysplit.errors import InputError
from raysplit.record.exclusion import Exclusion, Line

StoredExclusions = Mapping[str, Sequence[Sequence[Any]]]  # by source: each `Line` as it is stored


@dataclass(frozen=True, eq=False)
class SkipRules:
    """Sources that have the very same object share its limit on bad rows."""

    exclusion: Exclusion = Exclusion()
    max_bad_rows: float = 0  # below 1 it is a share of the rows

    @staticmethod
    def of(exclude: Any, max_bad_rows: Any) -> "SkipRules":
        is_share = isinstance(max_bad_rows, Real) and 0 <= float(max_bad_rows) < 1
        is_count = isinstance(max_bad_rows, Integral) and int(max_bad_rows) >= 0
        if isinstance(max_bad_rows, bool) or not (is_share or is_count):
            raise InputError(f"max_bad_rows must be a whole number from 0, or a share below 1, not {max_bad_rows!r}.")
        return SkipRules(Exclusion.of(exclude), max_bad_rows)

    @property
    def passes_over_rows(self) -> bool:
        return bool(self.max_bad_rows or self.exclusion.lines)

    def allows(self, bad: int, rows: int) -> bool:
        """Whether so many of these `rows` may be bad."""
        if self.max_bad_rows < 1:
            return bad <= self.max_bad_rows * rows + 1e-9
        return bad <= self.max_bad_rows

    def settings(self) -> dict[str, Any]:
        """Returns what the ranks compare."""
        return {"max_bad_rows": self.max_bad_rows, "lines in exclude": len(self.exclusion.lines)}


def keeping_exclusions(by_source: Mapping[str, SkipRules], earlier: StoredExclusions) -> dict[str, SkipRules]:
    """Returns each source's rules with its `earlier` lines added. Sources that shared their rules still do."""
    first_source = next(iter(by_source))
    added: dict[SkipRules, list[Line]] = {rules: [] for rules in by_source.values()}
    for name, stored in earlier.items():
        lines = [Line.of_stored(each) for each in stored]
        if not name and first_source:  # a single data set has become a mix's first source
            name = first_source
            lines = [line._replace(source=name) for line in lines]
        if name in by_source:
            added[by_source[name]] += lines
    kept = {rules: replace(rules, exclusion=rules.exclusion.keeping(lines)) for rules, lines in added.items()}
    return {name: kept[rules] for name, rules in by_source.items()}
