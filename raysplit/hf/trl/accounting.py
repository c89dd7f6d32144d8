"""Accounting for a row's text: all of it shows up in its tokens, or is named as left out. So does what a cut takes."""

import contextlib
import itertools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from raysplit.arrow.convert import Row
from raysplit.arrow.tokens import IGNORE_INDEX
from raysplit.files.rows import is_turn
from raysplit.hf.trl import chats, marks
from raysplit.record.notes import PROSE_MISSING, VALUE_MISSING
from raysplit.turns import users_code

_FIRST_CHECKS, _LATER_CHECKS = 4, 64  # of the rows of one shape, the first four are checked, and then every 64th
_SURELY_PROSE = 8  # words
_CONTENT = ("content", "value", "parts")
_SAID = (*_CONTENT, "text", "thinking", "reasoning", "reasoning_content")  # in a turn, all text under these counts
_STRUCTURE = ("role", "from", "type", *marks.ON_A_TURN)  # of a turn or a part
_TAKEN = ("margin", "label", "chat_template_kwargs", *marks.ROW_WEIGHTS)  # these take effect, and not as tokens
_BETWEEN_PIECES = re.compile(r"\n|</?\w+>")
_THOUGHT = re.compile(r"<think>.*?</think>", re.DOTALL)
UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")  # such as Thai and Chinese


class Text(NamedTuple):
    key: str  # its column, or its key in a turn
    role: str  # of its turn
    is_prose: bool
    value: str


def is_prose(text: str) -> bool:
    """Sentences are. Ids, names, categories, paths and numbers are not."""
    start = text[:400]
    end = text.rstrip().rstrip("\"')")[-1:]
    if not start.isascii() and (unspaced := len(UNSPACED.findall(start))):
        return unspaced >= 12 or end in "。？！?!"
    with_letters = (word for word in start.split() if word.isalpha() or any(map(str.isalpha, word)))
    words = list(itertools.islice(with_letters, _SURELY_PROSE))
    if len(words) == _SURELY_PROSE:
        return True
    small = sum(word[0].isalpha() and not word[0].isupper() for word in words)
    if len(words) >= 5 and small >= 4:
        return True
    if not words:
        return False
    is_a_short_sentence = small > 0 and len(words) > 1 and not text.endswith(" al.")
    return end == "?" or (end in ".!:" and is_a_short_sentence)


def texts_of(row: Row) -> Iterator[Text]:
    for name, value in row.items():
        yield from _texts(value, name, "", False)


def _texts(value: Any, key: str, role: str, is_said: bool, is_content: bool = False) -> Iterator[Text]:
    """In a turn and its content, a value goes by the first key that says more than that."""
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            value = value.decode()
    if isinstance(value, str):
        yield from _in_text(value, key, role, is_said)
    elif isinstance(value, list):
        if value and not isinstance(value[0], int | float):
            for item in value:
                yield from _texts(item, key, role, is_said, is_content)
    elif isinstance(value, Mapping):
        if not role and is_turn(value):
            role = str(value.get("role") or value.get("from"))
            is_content = any(name in value for name in (*_CONTENT, "tool_calls", "function_call"))
        if role and value.get("type") in ("reasoning", "thinking"):
            key = value["type"]
        for name, item in value.items():
            if not (role and name in _STRUCTURE):
                is_own = is_content and name not in (*_CONTENT, "text")
                counts = name in _SAID if role else name == "name" and key in chats.TOOL_COLUMNS
                yield from _texts(item, name if is_own else key, role, counts, is_content and not is_own)
    elif isinstance(value, int | float) and not role:
        yield Text(key, role, False, "")


def _in_text(text: str, key: str, role: str, is_said: bool) -> Iterator[Text]:
    if text[:1] in ("[", "{") and text[-1:] in ("]", "}"):
        with contextlib.suppress(ValueError, RecursionError):  # a template may write it in another way
            yield from [each for each in _texts(json.loads(text), key, role or "", False) if each.value]
            return
    if is_said and "</think>" in text:
        yield from (Text("think", role, True, each) for each in _THOUGHT.findall(text))
        text = _THOUGHT.sub("\n", text)
    if text.strip():
        is_a_system_prompt = is_said and role in ("system", "developer")
        yield Text("system" if is_a_system_prompt else key, role, is_said or is_prose(text), text)


def letters(text: str) -> str:
    """What is left of a text whatever a template escapes or trims, and a tokenizer folds."""
    return re.sub(r"\\+[nrt]|[\W_]", "", unicodedata.normalize("NFKD", text)).casefold()


class Accountant:
    """Looks for the texts of rows in their tokens."""

    def __init__(
        self, tokenizer: Any, silenced: Container[str], only: Container[str] | None, is_thorough: bool
    ) -> None:
        """If it `is_thorough`, it checks every row, and also names the values that are no prose."""
        self._tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        self._silenced = silenced
        self._only = only
        self._is_thorough = is_thorough
        self._seen: Counter[Any] = Counter()
        self._verdicts: dict[Any, list[tuple[str, str]]] = {}

    def left_out(self, given: Row, made: Row) -> list[tuple[str, str]]:
        """The kind of note and the key, for each key of `given` that has something which the tokens of `made` lack."""
        row = {
            name: value for name, value in given.items() if name not in self._silenced and name in (self._only or given)
        }
        texts = [
            each for each in texts_of(row) if each.key not in self._silenced and (each.is_prose or self._is_thorough)
        ]
        # Templates treat the last turn in ways of their own.
        shape = frozenset(each[:3] for each in texts), min(len(texts), 8)
        self._seen[shape] += 1
        if self._is_thorough or self._seen[shape] <= _FIRST_CHECKS or self._seen[shape] % _LATER_CHECKS == 0:
            with users_code:  # it uses their tokenizer
                self._verdicts[shape] = self._check(texts, made)
        return self._verdicts[shape]

    def _check(self, texts: list[Text], made: Row) -> list[tuple[str, str]]:
        shown = " ".join(letters(self._decoded(side.ids)) for side in sides_of(made))
        missing = [each for each in texts if not each.value or not self._is_in(each.value, shown)]
        prose = dict.fromkeys(each.key for each in missing if each.is_prose)
        others = dict.fromkeys(each.key for each in missing if each.key not in prose)
        return [(PROSE_MISSING, key) for key in prose] + [(VALUE_MISSING, key) for key in others if key not in _TAKEN]

    def _decoded(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _is_in(self, text: str, shown: str) -> bool:
        """A template may put its own tags between a text's lines, and a tokenizer may not know all of its letters."""
        if letters(text) in shown:
            return True
        at = 0
        for piece in _BETWEEN_PIECES.split(text):
            own = letters(piece)
            at = shown.find(own, max(0, at))
            if at < 0 and own not in shown:
                known = self._tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]
                if not known or letters(self._decoded(known)) not in shown:
                    return False
        return True


class Side(NamedTuple):
    """One sequence that the model reads."""

    ids: list[int]
    labels: list[int]

    def part(self, which: slice) -> "Side":
        return Side(self.ids[which], self.labels[which])

    @property
    def loss_tokens(self) -> int:
        return len(self.labels) - self.labels.count(IGNORE_INDEX)


def sides_of(row: Row) -> list[Side]:
    """Of a row that TRL has tokenised. A preference pair has two."""
    if "input_ids" in row and "chosen_ids" not in row:
        return [Side(row["input_ids"], row.get("labels") or row["input_ids"])]
    prompt = row.get("prompt_ids") or []
    ends = [row[name] for name in ("chosen_ids", "rejected_ids", "completion_ids") if name in row] or [[]]
    return [Side(prompt + end, [IGNORE_INDEX] * len(prompt) + end) for end in ends]


@dataclass(frozen=True)
class Cut:
    """How a trainer shortens the sequences that are too long."""

    max_length: int | None = None
    keeps_end: bool = False

    @staticmethod
    def of(args: Any, packing: Any) -> "Cut":
        if packing:
            return Cut(packing.max_length if packing.overflow == "truncate" else None)
        return Cut(getattr(args, "max_length", None), getattr(args, "truncation_mode", None) == "keep_end")

    def kept(self, side: Side) -> Side:
        if self.max_length is None:
            return side
        return side.part(slice(-self.max_length, None) if self.keeps_end else slice(self.max_length))


NO_CUT = Cut()


def with_loss(cut: Cut, row: Row) -> Row | None:
    """The row, if a token of it has loss after the cut."""
    return row if cut.kept(sides_of(row)[0]).loss_tokens else None
