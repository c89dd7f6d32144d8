"""The marks by which a file says what has loss: on a turn, on a whole row, or as masks beside a row's tokens."""

import itertools
from collections.abc import Sequence
from typing import Any

from raysplit.arrow.convert import Row
from raysplit.arrow.tokens import IGNORE_INDEX
from raysplit.errors import InputError

# The keys of a turn that are marks, each with the value that means "has loss".
ON_A_TURN = {
    **dict.fromkeys(("weight", "loss_weight", "train", "training", "trainable", "loss", "loss_mask"), True),
    **dict.fromkeys(("mask", "masked"), False),
}
_WORDS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}
ROW_WEIGHTS = ("weight", "sample_weight", "loss_weight")
MASKS = ("completion_mask", "assistant_masks")


def as_bool(value: Any) -> bool | None:
    """Returns what a true, a 0 or a "no" says, however a file has typed it. Anything else gives None."""
    if isinstance(value, str):
        return _WORDS.get(value.strip().casefold())
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def mark_of(turn: Row) -> bool | None:
    """Returns whether the turn is marked as having loss, or None if it has no mark."""
    said = set()
    for key, with_loss in ON_A_TURN.items():
        if (value := turn.get(key)) is None:
            continue
        if as_bool(value) is None:
            raise InputError(f"A turn has {key} {value!r}. A turn has loss or has none, so use 1 or 0.")
        said.add(as_bool(value) == with_loss)
    if len(said) > 1:
        raise InputError("A turn has one mark that gives it loss, and another that takes it away. Remove one.")
    return said.pop() if said else None


def turns_with_loss(chat: Sequence[Row]) -> list[bool] | None:
    """Returns, for each turn, whether its text has loss. A chat with no mark gives None: the trainer decides.

    Where some turns are marked as trained, only those are. Where marks only take loss away, the assistant's other
    turns keep theirs. So do those with no `weight`, which OpenAI's format takes for 1.
    """
    marks = list(map(mark_of, chat))
    if all(mark is None for mark in marks):
        return None
    picks_turns = any(mark and turn.get("weight") is None for turn, mark in zip(chat, marks, strict=True))
    return [
        turn["role"] == "assistant" and not picks_turns if mark is None else mark
        for turn, mark in zip(chat, marks, strict=True)
    ]


def refuse_unknown_marks(chat: Sequence[Row], template: str) -> None:
    """Raises if a true/false key that nothing reads sets some turns apart from the others."""
    keys = {key for turn in chat for key, value in turn.items() if isinstance(value, bool)}
    for key in sorted(keys - ON_A_TURN.keys()):
        if any(spelling in template for spelling in (f".{key}", f"'{key}'", f'"{key}"')):
            continue
        roles = {turn["role"] for turn in chat if turn.get(key) is not None}
        if len({str(turn.get(key)) for turn in chat if turn["role"] in roles}) > 1:
            raise InputError(
                f"The key {key!r} differs between the chat's turns, and may say which of them have loss. If it does, "
                f"rename it to train or masked. If not, pass --drop_columns {key}, or in a script remove it."
            )


def with_unmarked_sides(row: Row, names: Sequence[str]) -> Row:
    """Returns a pair, or a row of KTO, whose leading turns with no loss have moved from its sides to its prompt.

    The trainers count every token of a side, so a turn without loss can stand nowhere else.
    """
    sides = [row[name] for name in names]
    by_side = [turns_with_loss(side) or [True] * len(side) for side in sides]
    if not any(mark_of(turn) is False for side in sides for turn in side):
        return row
    shared = 0
    while all(len(side) > shared + 1 and side[shared] == sides[0][shared] for side in sides):
        if any(with_loss[shared] for with_loss in by_side):
            break
        shared += 1
    if any(mark_of(turn) is False for side in sides for turn in side[shared:]):
        raise InputError(
            f"A turn of {' or '.join(names)} is marked as having no loss, and this trainer counts all of a side. "
            "Only turns that start every side alike can be left out. Move it to the prompt, or remove the mark."
        )
    rests = {name: row[name][shared:] for name in names}
    return {**row, **rests, "prompt": [*(row.get("prompt") or ()), *sides[0][:shared]]}


class RowMarks:
    """Honours the marks of a whole row, before TRL prepares it. It gives None for a row that has no loss."""

    def __init__(self, args: Any) -> None:
        self._keeps_columns = not args.remove_unused_columns  # then the user's own code may read a weight
        self._is_sft = hasattr(args, "completion_only_loss")
        self._ignores_completions = getattr(args, "completion_only_loss", None) is False

    def __call__(self, row: Row) -> Row | None:
        for name in ROW_WEIGHTS:
            if (weight := row.get(name)) is None or weight == "" or weight != weight:  # pandas saves a blank as NaN
                continue
            if as_bool(weight) is False:
                return None
            if as_bool(weight) is None and not self._keeps_columns:
                raise InputError(
                    f"The row has {name} {weight}, and a row can only be trained, with 1, or left out, with 0. To "
                    f"train all rows alike, pass --drop_columns {name}, or in a script remove that column."
                )
        if not self._is_sft or not isinstance(row.get("input_ids"), list):
            return row
        if self._ignores_completions:
            row.pop("completion_mask", None)
        return _with_masks_in_labels(_without_padding(row))


def _per_token(row: Row, name: str) -> list[Any]:
    if not isinstance(row[name], list) or len(row[name]) != len(row["input_ids"]):
        raise InputError(f"The row's {name} does not have one entry for each of its input_ids. Give it one.")
    return row[name]


def _without_padding(row: Row) -> Row:
    """SFT makes its own attention mask, so it would attend to a row's padding, and train on it."""
    if row.get("attention_mask") is None or all(is_real := _per_token(row, "attention_mask")):
        return row
    names = [name for name in ("input_ids", "labels", "attention_mask", *MASKS) if row.get(name) is not None]
    return row | {name: list(itertools.compress(_per_token(row, name), is_real)) for name in names}


def _with_masks_in_labels(row: Row) -> Row:
    """SFT reads the masks only of rows that have no labels."""
    if row.get("labels") is None:
        return row
    for name in MASKS:
        if row.get(name) is not None:
            pairs = zip(_per_token(row, "labels"), _per_token(row, name), strict=True)
            row["labels"] = [label if has_loss else IGNORE_INDEX for label, has_loss in pairs]
    return row


def check_ids(vocabulary: int, row: Row) -> Row:
    """Returns a row that came with its tokens, if the model has them all."""
    labels = set(row.get("labels") or ()) - {IGNORE_INDEX}
    for name, ids in (("input_ids", row["input_ids"]), ("labels", labels)):
        if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
            raise InputError(
                f"The row's {name} hold {min(ids) if min(ids) < 0 else max(ids)}, and the model's tokens go from 0 to "
                f"{vocabulary - 1}. Tokenise the rows with this model's tokenizer."
            )
    return row
