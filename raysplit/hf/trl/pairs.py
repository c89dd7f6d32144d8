"""Where the prompt of a preference pair ends."""

import os
from collections.abc import Callable
from typing import Any

from raysplit.arrow.convert import Row

SIDES = ("chosen", "rejected")


class Extracting:
    """Stands in for TRL's `extract_prompt`, which rewrites sides that differ at once if `chosen` ends in a space."""

    def __init__(self, extract: Callable[[Row], Row]) -> None:
        self._extract = extract

    def __call__(self, row: Row) -> Row:
        if row.get("prompt") is not None:  # TRL went by the first row, which had none
            return {}
        made = self._extract(row) if all(row[name] for name in SIDES) else {}
        is_whole = made and all(made["prompt"] + made[name] == row[name] for name in SIDES)
        return made if is_whole else {"prompt": row["chosen"][:0]}


def with_the_prompt_once(row: Row) -> Row:
    """Many files have the prompt in its column, and again at the start of both sides."""
    prompt, *sides = (row.get(name) for name in ("prompt", *SIDES))
    if not prompt or any(type(side) is not type(prompt) or not side for side in sides):
        return row
    whole: list[Any] = sides
    prompt, repeated = _in_text(prompt, whole) if isinstance(prompt, str) else _in_turns(prompt, whole)
    return {**row, "prompt": prompt, **{name: row[name][repeated:] for name in SIDES}}


def _in_text(prompt: str, sides: list[str]) -> tuple[str, int]:
    """The prompt, and how much of each side repeats it. A word that only begins like it does not."""
    rests = [side.removeprefix(prompt) for side in sides if side.startswith(prompt)]
    is_apart = len(rests) == 2 and all(rest.strip() and not (prompt[-1] + rest[0]).isalnum() for rest in rests)
    return prompt, len(prompt) * is_apart


def _in_turns(prompt: list[Row], sides: list[list[Row]]) -> tuple[list[Row], int]:
    """Either may have a system turn that the other lacks."""
    asked, *said = ([(turn["role"], str(turn["content"]).strip()) for turn in each] for each in (prompt, *sides))
    shared = os.path.commonprefix([each[:-1] for each in said])
    for count in range(len(shared), 0, -1):
        if shared[:count][-len(asked) :] == asked[-count:]:
            return max(prompt, sides[0][:count], key=len), count
    return prompt, 0


def question_of(row: Row) -> Any:
    """What a pair answers, as far as its own columns tell. Pairs that share it have the same."""
    chosen, rejected = (row[name] for name in SIDES)
    if not isinstance(chosen, str):
        shared = [turn for turn, other in zip(chosen[:-1], rejected[:-1], strict=False) if turn == other]
        return [turn["content"] for turn in row.get("prompt") or shared] or row
    if row.get("prompt"):
        return row["prompt"]
    # Two answers may begin alike, so the prompt is taken to end with the last line or sentence that both have.
    shared_text = os.path.commonprefix([chosen, rejected])
    end = max(map(shared_text.rfind, "?:？：")) + 1 or shared_text.rfind("\n") + 1
    return shared_text[:end] or shared_text or row
