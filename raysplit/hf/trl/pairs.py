"""Preference pairs: where their prompt ends, and how KTO takes them apart."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from raysplit.arrow.convert import Row
from raysplit.errors import InputError

SIDES = ("chosen", "rejected")
_OTHER_PROMPT = "rejected_prompt_ids"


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
    return prompt, len(prompt) if is_apart else 0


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


def label_of(row: Row) -> bool:
    if (label := row.get("label")) not in (True, False):
        raise InputError(f"The row's label is {label!r}. KTO needs true or false.")
    return bool(label)


def as_a_pair(chosen: Row, rejected: Row) -> Row:
    """Two tokenised rows of KTO as one. A token may merge across the end of the prompt, so each keeps its own."""
    own = {"chosen_ids": chosen["completion_ids"], "rejected_ids": rejected["completion_ids"]}
    return {"prompt_ids": chosen["prompt_ids"], _OTHER_PROMPT: rejected["prompt_ids"], **own}


def is_to_be_unpaired(row: Row) -> bool:
    return _OTHER_PROMPT in row


def unpaired(rows: Sequence[Row]) -> tuple[list[Row], list[int]]:
    """KTO's rows, and the index of the row that each came from.

    Labels take turns, so that any batch has both. Neighbours answer other prompts, as partners for the KL term must.
    """
    found = []
    for index, row in enumerate(rows):
        found.append((_side(row, "chosen") if "chosen_ids" in row else row, index))
        if "rejected_ids" in rows[other := (index + len(rows) // 2) % len(rows)]:
            found.append((_side(rows[other], "rejected"), other))
    return [row for row, _ in found], [index for _, index in found]


def _side(pair: Row, name: str) -> Row:
    rest = {key: value for key, value in pair.items() if key not in ("chosen_ids", "rejected_ids", _OTHER_PROMPT)}
    prompt = pair["prompt_ids" if name == "chosen" else _OTHER_PROMPT]
    return {**rest, "prompt_ids": prompt, "completion_ids": pair[f"{name}_ids"], "label": name == "chosen"}


def with_kl_partners(collate: Callable[[list[Row]], Any], rows: list[Row]) -> Any:
    """As in TRL, a row's partner is the one before it in its batch."""
    return collate([{**row, "KL_completion_ids": rows[n - 1]["completion_ids"]} for n, row in enumerate(rows)])
