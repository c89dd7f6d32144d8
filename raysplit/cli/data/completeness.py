"""Checks that an example holds all that its row means it to."""

import re
from collections import Counter
from collections.abc import Iterable

from raysplit.arrow.convert import Row
from raysplit.cli.data import layout as layouts
from raysplit.cli.data.layout import Layout
from raysplit.errors import InputError
from raysplit.hf.trl import chats
from raysplit.hf.trl.accounting import letters, texts_of

# Columns that are plainly part of an example, however short their text is.
_ANSWERS = ("answer", "answers", "response", "responses", "output", "completion", "reply", "solution")
_GIVENS = ("question", "instruction", "input", "prompt", "query", "context", "passage", "choices", "options")
_PARTS = (*_ANSWERS, *_GIVENS, "system", "system_prompt")
_SHORT = 20  # letters and digits. A shorter answer may turn up in its question by chance
_ENDING_TAGS = re.compile(r"(\s*<[^<>\s]+>)+\s*$")  # such as an end-of-text token
_RARELY = 0.02  # a cell that no more than this share of the rows lack is one that a row needs


def refuse_left_out_parts(row: Row, layout: Layout, example: Row) -> None:
    """Raises if raysplit has chosen the layout itself, and the example lacks the text of a column such as `answer`."""
    if layout.is_chosen or layout.keeps_rest or "input_ids" in example:
        return
    own = set(map(layouts.plain, layout.columns))
    for name, value in row.items():
        if (kind := layouts.plain(name)) not in _PARTS or kind in own or not layouts.has_text(value):
            continue
        if kind in _ANSWERS and _is_short(value):
            is_held = _ends_with(example, str(value))
        else:
            whole = letters(" ".join(_texts(example)))
            is_held = all(letters(text) in whole for text in _texts({name: value}))
        if not is_held:
            raise InputError(
                f"The row has {name!r}, which training on {list(layout.columns)} would leave out. Name all the "
                "columns to train on, with --text or with --prompt and --completion. To train without it, pass "
                f"--drop_columns {name}."
            )


def _is_short(value: object) -> bool:
    return isinstance(value, str | int | float) and len(letters(str(value))) < _SHORT


def _texts(row: Row) -> list[str]:
    return [each.value for each in texts_of(row)]


def _ends_with(example: Row, answer: str) -> bool:
    """Whether the part of the example that answers has this short answer. A plain text must end with it."""
    if "text" in example:
        return letters(_ENDING_TAGS.sub("", example["text"][-400:])).endswith(letters(answer))
    said = [turn["content"] for turn in chats.turns_of(example) if turn["role"] == "assistant"]
    said += [example[name] for name in ("completion", "chosen") if isinstance(example.get(name), str)]
    return any(letters(answer) in letters(str(each)) for each in said)


class FilledCells:
    """Counts how many of the first rows have text in each column of a layout."""

    def __init__(self, layout: Layout) -> None:
        self._names = [name for name in layout.columns if name not in layout.optional]
        self._filled: Counter[str] = Counter()
        self.rows = 0  # that have any text

    def count(self, rows: Iterable[Row]) -> None:
        for row in rows:
            by_name = {layouts.plain(name): value for name, value in row.items()}
            filled = [name for name in self._names if layouts.has_text(by_name.get(layouts.plain(name)))]
            self._filled.update(filled)
            self.rows += bool(filled)

    @property
    def always_empty(self) -> list[str]:
        return [name for name in self._names if not self._filled[name]]

    @property
    def needed(self) -> tuple[str, ...]:
        """The columns that nearly every row has. A row without one is no example, as with a sheet's line of totals."""
        least = max(2, self.rows - max(1, self.rows * _RARELY))
        return tuple(name for name in self._names if self._filled[name] >= least)


def refuse_empty_cells(row: Row, needed: Iterable[str]) -> None:
    for name in needed:
        if not layouts.has_text(layouts.look_up(row, name)):
            raise InputError(
                f"has no {name}, which the other rows have. Fill it in, or remove the row. If it may be empty, write "
                f"it as {{{name}:optional}} in --text, --prompt or --completion."
            )
