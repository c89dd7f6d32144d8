"""The marks by which a file says what has loss: on a turn, on a whole row, or as masks beside a row's tokens."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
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
_PICKING = ("train", "training", "trainable")  # if only these are true, they name all the turns that have loss
_BESIDE_TOKENS = ("input_ids", "labels", "attention_mask", "loss_mask", *MASKS)
_OF_TOKENIZERS = ("token_type_ids", "mm_token_type_ids", "special_tokens_mask", "position_ids")
_OF_LOSS = re.compile(r"(no|un)?(loss|mask|weight|train).*")  # a word of a name
_OF_A_COUNT = re.compile(
    r"id|idx|index|turn|round|step|seq|pos|position|number|num|n|count|tokens|time.*|ts|.*score|rating"
)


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
    if picks_turns:
        _refuse_if_ambiguous(chat, marks)
    return [
        turn["role"] == "assistant" and not picks_turns if mark is None else mark
        for turn, mark in zip(chat, marks, strict=True)
    ]


def _refuse_if_ambiguous(chat: Sequence[Row], marks: Sequence[bool | None]) -> None:
    """Tools differ in what they make of an answer with no mark, beside one that is marked as trained."""
    of_answers = {mark for turn, mark in zip(chat, marks, strict=True) if turn["role"] == "assistant"}
    keys = {key for turn in chat for key in ON_A_TURN if turn.get(key) is not None}
    if None in of_answers and (False in of_answers or not keys <= set(_PICKING)):
        raise InputError(
            f"Some of the chat's turns have {min(keys)!r}, and one of the assistant's has no mark, so it may be meant "
            "to have loss or not. Give the mark to each of the assistant's turns."
        )


def _is_named(name: str, pattern: re.Pattern[str]) -> bool:
    return any(pattern.fullmatch(word.lower()) for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name))


def refuse_unknown_marks(chat: Sequence[Row], template: str) -> None:
    """Raises if a key of the turns looks like a mark, and neither raysplit nor the template reads it."""
    for key in sorted({key for turn in chat for key in turn} - {"role", "content", *ON_A_TURN}):
        roles = {turn["role"] for turn in chat if turn.get(key) is not None}
        if not any(spelling in template for spelling in (f".{key}", f"'{key}'", f'"{key}"')):
            _refuse_if_a_mark(key, [turn.get(key) for turn in chat if turn["role"] in roles], "turns")


def refuse_marks_on_parts(text_parts: Sequence[Mapping[str, Any]]) -> None:
    """Takes all those of one chat. Gemini's `thought` says what a part is."""
    for key in sorted({key for part in text_parts for key in part} - {"thought"}):
        _refuse_if_a_mark(key, [part.get(key) for part in text_parts], "parts")


def _refuse_if_a_mark(key: str, values: Sequence[Any], where: str) -> None:
    given = [value for value in values if value is not None]
    said = f"The key {key!r} of the chat's {where}"
    fix = "remove it, and mark whole turns with train: true or false, or give tokens with a loss_mask."
    if _is_named(key, _OF_LOSS) and any(not isinstance(each, str) or as_bool(each) is not None for each in given):
        raise InputError(f"{said} seems to say what has loss, and raysplit does not know it. Instead, {fix}")
    are_flags = all(isinstance(each, int | float) and each in (0, 1) for each in given)
    is_a_count = _is_named(key, _OF_A_COUNT) and not any(isinstance(each, bool) for each in given)
    if are_flags and not is_a_count and len(set(values)) > 1:
        raise InputError(
            f"{said} differs between them, and may say which have loss. If it does, {fix} If not, pass "
            f"--drop_columns {key}, or in a script remove it."
        )


def columns_like_marks(row: Row) -> Iterator[str]:
    """Gives those of a row's columns that are marks, or look like them."""
    tokens = row.get("input_ids")
    for name, value in row.items():
        if not isinstance(value, list):
            if name in ROW_WEIGHTS or (as_bool(value) is not None and _is_named(name, _OF_LOSS)):
                yield name
        elif isinstance(tokens, list) and name not in (*_BESIDE_TOKENS, *_OF_TOKENIZERS) and _is_a_mask(value, tokens):
            yield name


def _is_a_mask(values: list[Any], tokens: list[int]) -> bool:
    return len(values) == len(tokens) and all(each in (0, 1) for each in values) and not all(values)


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

    def __init__(self, args: Any, own_functions: Sequence[Callable[[Row], Any]]) -> None:
        """A column that one of the user's `own_functions` makes text of is no mark."""
        self._own_functions = own_functions
        self._keeps_columns = not args.remove_unused_columns  # then the user's own code may read a weight
        self._is_sft = hasattr(args, "completion_only_loss")
        self._ignores_completions = getattr(args, "completion_only_loss", None) is False

    def __call__(self, row: Row) -> Row | None:
        for name in columns_like_marks(row):
            value = row[name]
            is_weight = name in ROW_WEIGHTS
            is_blank = value is None or value == "" or value != value  # pandas saves a blank as NaN
            if is_blank or (is_weight and as_bool(value)) or self._is_content(row, name):
                continue
            if is_weight and as_bool(value) is False:
                return None
            if not self._keeps_columns:
                raise _unknown_mark(name, value)
        if not self._is_sft or not isinstance(row.get("input_ids"), list):
            return row
        if self._ignores_completions:
            row.pop("completion_mask", None)
        return _with_masks_in_labels(_without_padding(row))

    def _is_content(self, row: Row, name: str) -> bool:
        """Whether another value in that column gives other text. A function that draws at random shows nothing."""
        value = row[name]
        if isinstance(value, list) or not self._own_functions:
            return False
        one = "1" if isinstance(value, str) else 1
        other = not value if isinstance(value, bool) else value + one
        for function in self._own_functions:
            first, again, changed = (_made_beside(name, function, row | {name: each}) for each in (value, value, other))
            if first == again != changed:
                return True
        return False


def _made_beside(name: str, function: Callable[[Row], Any], row: Row) -> str | None:
    """Returns the text that a formatting function gives, or all else of the rows that a map gives."""
    try:
        made = function(row)
    except Exception:
        return None
    if isinstance(made, str):
        return made
    return repr([{key: value for key, value in each.items() if key not in (name, *ROW_WEIGHTS)} for each in made])


def _unknown_mark(name: str, value: Any) -> InputError:
    if isinstance(value, list):
        return InputError(
            f"The row's {name} is a list of 0 and 1 beside its tokens, and may say which have loss. Rename it to "
            "loss_mask if 1 means loss, and otherwise remove it from the rows."
        )
    said = "and a row can only be trained, with a weight of 1, or left out, with 0"
    if name not in ROW_WEIGHTS:
        said = "which may say whether it is trained. If it does, write that as a weight of 1 or 0"
    return InputError(
        f"The row has {name} {value}, {said}. To train all rows alike, pass --drop_columns {name}, or in a script "
        "remove that column."
    )


def _per_token(row: Row, name: str) -> list[Any]:
    if not isinstance(row[name], list) or len(row[name]) != len(row["input_ids"]):
        raise InputError(f"The row's {name} does not have one entry for each of its input_ids. Give it one.")
    return row[name]


def _without_padding(row: Row) -> Row:
    """SFT makes its own attention mask, so it would attend to a row's padding, and train on it."""
    if row.get("attention_mask") is None or all(is_real := _per_token(row, "attention_mask")):
        return row
    names = [name for name in _BESIDE_TOKENS if row.get(name) is not None]
    return row | {name: list(itertools.compress(_per_token(row, name), is_real)) for name in names}


def _with_masks_in_labels(row: Row) -> Row:
    """SFT reads its own masks only of rows that have no labels, and `loss_mask` never."""
    if row.get("labels") is None and row.get("loss_mask") is not None:
        row["labels"] = row["input_ids"]
    if row.get("labels") is None:
        return row
    for name in (*MASKS, "loss_mask"):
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
