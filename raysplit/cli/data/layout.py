"""Which columns make a training example, and how."""

import contextlib
import math
import string
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from raysplit.arrow.convert import Row
from raysplit.errors import InputError
from raysplit.files.features import CHAT_COLUMNS
from raysplit.files.rows import is_turn, with_numbers
from raysplit.hf.trl import chats, marks, parts
from raysplit.hf.trl.trainers import BY_METHOD

_CHAT_EXTRAS = chats.EXTRAS
_TOKEN_EXTRAS = ("labels", *marks.MASKS, "attention_mask", "loss_mask")
_OF_EVERY_TURN = ("role", "from", "content", "value", "type", "text")  # or of its parts. They are never dropped
_OPTIONAL = "optional"  # after a colon, as in {context:optional}


@dataclass(frozen=True)
class Template:
    parts: tuple[tuple[str, str | None], ...]  # literal text, and the column after it
    optional: tuple[str, ...] = ()  # the columns that any row may leave empty

    @staticmethod
    def parse(template: str, flag: str) -> "Template":
        fix = "Write a column as {name}, and a brace itself as {{ or }}."
        try:
            pieces = list(string.Formatter().parse(template.replace("\\n", "\n").replace("\\t", "\t")))
        except ValueError as error:
            raise InputError(f"The {flag} template {template!r} cannot be read: {error}. {fix}") from error
        has_options = any(name == "" or spec not in (None, "", _OPTIONAL) or how for _, name, spec, how in pieces)
        if has_options or not any(name for _, name, _, _ in pieces):
            raise InputError(f"The {flag} template {template!r} must name columns, with no format options. {fix}")
        optional = tuple(name for _, name, spec, _ in pieces if name and spec)
        return Template(tuple((literal, name) for literal, name, _, _ in pieces), optional)

    def fill(self, values: Row) -> Any:
        """Text, or the chat in the one column that the template is."""
        (literal, column), *others = self.parts
        value = values[column] if column and not literal and not others else None
        value = chats.unwrapped(value)
        if chats.is_chat(value) or is_turn(value):
            return with_numbers(value if isinstance(value, list) else [value])
        return "".join(literal + (as_text(values[name], name) if name else "") for literal, name in self.parts)


@dataclass(frozen=True)
class Layout:
    """`columns` must be there. They go to TRL with any `extras`, unless `templates` make texts of them."""

    columns: tuple[str, ...]
    extras: tuple[str, ...] = ()
    templates: tuple[tuple[str, Template], ...] = ()  # by the column that each makes
    is_chosen: bool = False  # by the user, and not found by trying
    keeps_rest: bool = False  # all other columns go along, for reward functions

    @staticmethod
    def of_templates(**given: str) -> "Layout":
        templates = {name: Template.parse(template, name) for name, template in given.items()}
        names = dict.fromkeys(name for template in templates.values() for _, name in template.parts if name)
        return Layout(tuple(names), templates=tuple(templates.items()), is_chosen=True)

    @property
    def optional(self) -> list[str]:
        return [name for _, template in self.templates for name in template.optional]

    @property
    def is_labelled(self) -> bool:
        return self.columns[-1] == "label" and "label" in self.extras

    def fits(self, found: Iterable[str]) -> bool:
        return set(map(plain, self.columns)) <= set(map(plain, found))

    def unused(self, found: Iterable[str]) -> list[str]:
        return [
            name
            for name in found
            if not self.keeps_rest and plain(name) not in map(plain, (*self.columns, *self.extras))
        ]

    def example(self, record: Row, as_chat: bool) -> Row | None:
        """None if the record has no text. With `as_chat`, an instruction becomes a turn for the chat template."""
        values = {name: look_up(record, name) for name in self.columns}
        if not any(has_text(value) for name, value in values.items() if name != "label" or not self.is_labelled):
            return None
        if self.keeps_rest:
            prompt = self.templates[0][1].fill(values) if self.templates else values["prompt"]
            return {**with_numbers(record), "prompt": prompt if isinstance(prompt, list) else as_text(prompt, "prompt")}
        if self.is_labelled:
            label = _as_label(values.pop("label"))
            return {**_last_turn_apart(self._example(record, values, as_chat)), "label": label}
        example = self._example(record, values, as_chat)
        if "margin" in self.extras:  # TRL goes by a batch's first row, so all rows must have one
            return {**example, "margin": _as_number(margin) if has_text(margin := look_up(record, "margin")) else 0.0}
        return example

    def _example(self, record: Row, values: Row, as_chat: bool) -> Row:
        if self.templates:
            made = {name: template.fill(values) for name, template in self.templates}
            if not any(map(chats.is_chat, made.values())):
                return made
            named = {"messages" if name == "text" else name: value for name, value in made.items()}
            return _from_chats(named | _chat_extras(record))
        extras = {name: value for name in self.extras if parts.is_given(value := look_up(record, name))}
        extras = {name: value for name, value in extras.items() if name not in ("margin", "label")}
        if "instruction" in values:
            return _from_alpaca(values | extras, as_chat)
        if "input_ids" in values:
            return _from_tokens(values | extras)
        values = chats.with_usual_names(values)
        if not any(isinstance(value, list | dict) for value in values.values()) and len(values) > 1:
            return {name: as_text(value, name) for name, value in (values | extras).items() if name not in _CHAT_EXTRAS}
        return _from_chats(values | extras)


TEXT = Layout(("text",), templates=(("text", Template((("", "text"),))),))
ALPACA = Layout(("instruction", "output"), ("input", "system", "history"))
# In the order in which they are tried. As in TRL, tokens come before any text.
FOR_SFT = (
    Layout(("input_ids",), _TOKEN_EXTRAS),
    Layout(("prompt", "completion"), _CHAT_EXTRAS),
    Layout(("messages",), _CHAT_EXTRAS),
    Layout(("conversations",), _CHAT_EXTRAS),
    TEXT,
    ALPACA,
    Layout(("contents",), _CHAT_EXTRAS),
    Layout(("conversation",), _CHAT_EXTRAS),
)


FOR_PAIRS = (
    Layout(("prompt", "chosen", "rejected"), _CHAT_EXTRAS),
    Layout(("conversations", "chosen", "rejected"), _CHAT_EXTRAS),
    Layout(chats.OPENAI_PAIR, _CHAT_EXTRAS),
    Layout(("chosen", "rejected"), _CHAT_EXTRAS),
)


def candidates(templates: Mapping[str, str], text_column: str | None, method: str) -> Sequence[Layout]:
    row = BY_METHOD[method].row
    if row == "prompt":
        if templates.keys() - {"prompt"}:
            raise InputError(f"--method {method} makes its own completions. Name the columns with --prompt alone.")
        return [replace(Layout.of_templates(**templates) if templates else Layout(("prompt",)), keeps_rest=True)]
    if row == "labelled" and not templates:
        extras = (*_CHAT_EXTRAS, "label")
        return (Layout(("prompt", "completion", "label"), extras), *FOR_PAIRS, Layout(("messages", "label"), extras))
    if row == "labelled" and not templates.keys() & {"text", "chosen", "rejected"}:
        named = Layout.of_templates(**{"prompt": "{prompt}", "completion": "{completion}", **templates})
        return [replace(named, columns=(*named.columns, "label"), extras=("label",))]
    if row != "text":
        if templates.keys() & {"text", "completion"}:
            raise InputError(
                f"--text and --completion are for SFT. With {method}, use --prompt, --chosen and --rejected."
            )
        pairs = (
            [Layout.of_templates(**{"chosen": "{chosen}", "rejected": "{rejected}", **templates})]
            if templates
            else FOR_PAIRS
        )
        return [replace(each, extras=(*each.extras, "margin")) for each in pairs] if method == "reward" else pairs
    if templates.keys() & {"chosen", "rejected"}:
        raise InputError("--chosen and --rejected are for preference data. Add --method dpo, or --method reward.")
    if set(templates) not in (set(), {"text"}, {"prompt", "completion"}):
        raise InputError("Give either --text, or both --prompt and --completion.")
    if templates:
        return [Layout.of_templates(**templates)]
    if text_column is not None:
        return [Layout((text_column,), templates=(("text", Template((("", text_column),))),), is_chosen=True)]
    return FOR_SFT


def _chat_extras(record: Row) -> Row:
    return {name: with_numbers(record[name]) for name in _CHAT_EXTRAS if parts.is_given(record.get(name))}


def as_turns(example: Row, record: Row) -> Row:
    """Returns an example of plain texts as a chat, with its record's system prompt and tools."""
    texts = {name: value for name, value in example.items() if name in CHAT_COLUMNS}
    question = [{"role": "user", "content": example["prompt"]}]
    return example | _from_chats(texts | {"prompt": question} | _chat_extras(record))


def _with_whole_sides(values: Row) -> Row:
    """Beside a whole chat, a side that is plain text is another last answer."""
    for whole, other in (("chosen", "rejected"), ("rejected", "chosen")):
        if chats.is_chat(values.get(whole)) and isinstance(values.get(other), str) and not values.get("prompt"):
            return values | {other: [*values[whole][:-1], {"role": "assistant", "content": values[other]}]}
    return values


def _from_chats(values: Row) -> Row:
    values = _with_whole_sides(chats.with_usual_names(values))
    for name in values.keys() - _CHAT_EXTRAS:
        is_answer = name in ("prompt", "completion", "chosen", "rejected")
        if is_answer and isinstance(values[name], str) and (name != "prompt" or "chosen" not in values):
            values[name] = [{"role": "user" if name == "prompt" else "assistant", "content": values[name]}]
        elif not (chats.is_chat(values[name]) or is_answer and (is_turn(values[name]) or name == "prompt")):
            is_plain = isinstance(values[name], str) and not values[name].lstrip().startswith(("[", "{"))
            raise InputError(
                f'The row must have a list of {{"role": ..., "content": ...}} objects in column {name!r}. '
                "Save it so, as JSON or Parquet." + f' If it is plain text, pass --text "{{{name}}}".' * is_plain
            )
    example = chats.plain_chats(values)
    return {name: value for name, value in example.items() if name in (*CHAT_COLUMNS, "tools", "chat_template_kwargs")}


def _last_turn_apart(example: Row) -> Row:
    """A label on a whole chat judges its last turn."""
    if "messages" not in example:
        return example
    *prompt, answer = example.pop("messages")
    if not prompt or answer["role"] != "assistant":
        raise InputError("The chat must end with the assistant's turn that its label judges. Add that turn.")
    return {**example, "prompt": prompt, "completion": [answer]}


def _from_alpaca(values: Row, as_chat: bool) -> Row:
    history = values.pop("history", [])
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InputError("The row's history must be a list of [question, answer] pairs.")
    texts = {name: as_text(value, name) for name, value in values.items()}
    question = "\n\n".join(filter(str.strip, (texts["instruction"], texts.get("input", ""))))
    earlier = [as_text(text, "history") for pair in history for text in pair]
    if not as_chat:
        prompt = filter(None, (texts.get("system"), *earlier, question))
        return {"prompt": "".join(f"{text}\n\n" for text in prompt), "completion": texts["output"]}
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate([*earlier, question])]
    answer = [{"role": "assistant", "content": texts["output"]}]
    return {"prompt": chats.with_system(turns, texts.get("system")), "completion": answer}


def _from_tokens(values: Row) -> Row:
    for name, value in values.items():
        if isinstance(value, list) and float in set(map(type, value)):  # as pandas and numpy save a mask
            values[name] = value = [int(each) if type(each) is float and each.is_integer() else each for each in value]
        if not isinstance(value, list) or not set(map(type, value)) <= {int, bool}:
            raise InputError(
                f"The row must have a list of token ids in column {name!r}. Save it so, as JSON or Parquet."
            )
        if len(value) != len(values["input_ids"]):
            raise InputError(f"The row's {name} does not have one entry for each of its input_ids. Give it one.")
    return values


def _as_label(value: Any) -> Any:
    """A table has it as text. TRL's side checks what is left."""
    return marks.as_bool(value) if isinstance(value, str) and marks.as_bool(value) is not None else value


def _as_number(value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if math.isfinite(float(value)):
            return float(value)
    raise InputError(f"The row's margin is {value!r}, which is not a number. Correct it.")


def plain(name: str) -> str:
    return name.strip().casefold()


def look_up(record: Row, name: str) -> Any:
    if name in record:
        return record[name]
    near = [key for key in record if plain(key) == plain(name)]
    if len(near) > 1:
        raise InputError(
            f"The row has the columns {near[0]!r} and {near[1]!r}, and either could be {name!r}. Rename one."
        )
    return record[near[0]] if near else None


def has_text(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(has_text, value))
    if isinstance(value, dict):
        return any(has_text(item) for key, item in value.items() if key not in ("role", "from"))
    if isinstance(value, bytes):
        return bool(value.strip())
    return value is not None and value == value and bool(str(value).strip())  # NaN is how pandas saves a blank


def as_text(value: Any, name: str) -> str:
    if isinstance(value, list | dict) or hasattr(value, "__array_interface__"):
        fix = 'Name a column of text, or save it as one. A chat is a list of {"role": ..., "content": ...} objects.'
        if chats.is_chat(chats.unwrapped(value)):
            fix = f'It is a chat, so name it with nothing beside it, as "{{{name}}}".'
        raise InputError(f"The row has a {type(value).__name__} in column {name!r}, where text is needed. {fix}")
    return parts.decoded(value) if isinstance(value, bytes) else "" if value is None or value != value else str(value)


def with_plain_newlines(example: Any) -> Any:
    """For hashes, which are to be the same wherever a file was saved."""
    return example and {
        name: value.replace("\r\n", "\n") if isinstance(value, str) else value for name, value in example.items()
    }


def without(value: Any, keys: Container[str]) -> Any:
    """The value with these keys taken out of the turns in it."""
    if isinstance(value, list):
        return [without(item, keys) for item in value] if value and isinstance(value[0], dict) else value
    if not isinstance(value, dict):
        return value
    if is_turn(value):
        kept = {key: item for key, item in value.items() if key not in keys or key in _OF_EVERY_TURN}
        return kept | {key: _parts_without(kept[key], keys) for key in ("content", "value", "parts") if key in kept}
    return {key: without(item, keys) for key, item in value.items()}


def _parts_without(content: Any, keys: Container[str]) -> Any:
    if not isinstance(content, list):
        return content
    return [
        {key: item for key, item in part.items() if key not in keys or key in _OF_EVERY_TURN}
        if isinstance(part, dict) and parts.text_of(part) is not None
        else part
        for part in content
    ]
