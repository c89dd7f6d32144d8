"""Values that must be the same on every rank."""

from collections.abc import Mapping, Sequence

from raysplit.errors import InputError, name_ranks


def differences(by_rank: Sequence[Mapping[str, object]], also: Sequence[str] = ()) -> str:
    """A table by rank of the values that differ and those named in `also`. Ranks that agree share a line."""
    names = list(dict.fromkeys(name for values in by_rank for name in values))
    shown = [name for name in names if name in also or len({str(values.get(name)) for values in by_rank}) > 1]
    if not shown:
        return ""
    groups: dict[tuple[str, ...], list[int]] = {}
    for rank, values in enumerate(by_rank):
        groups.setdefault(tuple(str(values.get(name)) for name in shown), []).append(rank)
    lines = [("", *shown), *((name_ranks(ranks), *values) for values, ranks in groups.items())]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def require_agreement(by_rank: Sequence[Mapping[str, object]], fix: str) -> None:
    if table := differences(by_rank):
        raise InputError(f"The ranks disagree:\n{table}\n{fix}")
