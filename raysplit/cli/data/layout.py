"""Which columns make a training example, and how."""

import string
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raysplit.cli.data.formats import MAX_NESTING, too_deep
from raysplit.core.errors import InputError

_EXTRAS = ("tools", "chat_template_kwargs", "labels")  # TRL reads these where they are present


@dataclass(frozen=True)
class Layout:
    """`columns` go to TRL as they are, unless `parts` join them into one text."""

    columns: tuple[str, ...]
    parts: tuple[tuple[str, str | None], ...] = ()  # literal text, and the column after it

    @staticmethod
    def of_template(template: str) -> "Layout":
        fix = "Write a column as {name}, and a brace itself as {{ or }}."
        try:
            pieces = list(string.Formatter().parse(template.replace("\\n", "\n").replace("\\t", "\t")))
        except ValueError as error:
            raise InputError(f"The text template {template!r} cannot be read: {error}. {fix}") from error
        if not any(name for _, name, _, _ in pieces) or any(name == "" or spec or how for _, name, spec, how in pieces):
            raise InputError(f"The text template {template!r} must name columns, with no format options. {fix}")
        names = dict.fromkeys(name for _, name, _, _ in pieces if name)
        return Layout(tuple(names), tuple((literal, name) for literal, name, _, _ in pieces))

    def fits(self, found: Iterable[str]) -> bool:
        return set(map(_plain, self.columns)) <= set(map(_plain, found))

    def example(self, record: Mapping[str, Any], place: str) -> dict[str, Any] | None:
        """None if the record has no text."""
        values = {name: _look_up(record, name, place) for name in self.columns}
        _check_nesting(list(values.values()), place)
        if not any(map(_has_text, values.values())):
            return None
        if self.parts:
            texts = {name: _as_text(value, name, place) for name, value in values.items()}
            return {"text": "".join(literal + (texts[name] if name else "") for literal, name in self.parts)}
        if any(isinstance(value, list) for value in values.values()):
            values = {name: _as_list(value, name, place) for name, value in values.items()}
        elif self.columns == ("prompt", "completion"):
            values = {name: _as_text(value, name, place) for name, value in values.items()}
        else:
            _as_list(values[self.columns[0]], self.columns[0], place)
        extras = {name: record[name] for name in _EXTRAS if isinstance(record.get(name), list | dict | str)}
        if "input_ids" not in values:
            extras.pop("labels", None)
        _check_nesting(list(extras.values()), place)
        return values | extras


def candidates(template: str | None, text_column: str | None) -> Sequence[Layout]:
    """In the order in which they are tried."""
    if template is not None:
        return [Layout.of_template(template)]
    text = Layout((text_column or "text",), (("", text_column or "text"),))
    if text_column is not None:
        return [text]
    return [
        Layout(("prompt", "completion")),
        Layout(("messages",)),
        Layout(("conversations",)),
        text,
        Layout(("input_ids",)),
    ]


def _plain(name: str) -> str:
    return name.strip().casefold()


def _look_up(record: Mapping[str, Any], name: str, place: str) -> Any:
    if name in record:
        return record[name]
    near = [key for key in record if _plain(key) == _plain(name)]
    if len(near) > 1:
        raise InputError(
            f"{place} has the columns {near[0]!r} and {near[1]!r}, and either could be {name!r}. Rename one."
        )
    return record[near[0]] if near else None


def _has_text(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_has_text, value))
    if isinstance(value, dict):
        return any(_has_text(item) for key, item in value.items() if key not in ("role", "from"))
    return value is not None and value == value and bool(str(value).strip())  # NaN is how pandas saves a blank


def _as_text(value: Any, name: str, place: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise InputError(
            f"{place} has a {type(value).__name__} in column {name!r}, where text is needed. "
            'Name a column of text, or put chats in a column "messages".'
        )
    return "" if value is None or value != value else str(value).replace("\r\n", "\n")


def _as_list(value: Any, name: str, place: str) -> list[Any]:
    kind, wanted = (int, "token ids") if name == "input_ids" else (dict, '{"role": ..., "content": ...} objects')
    if not isinstance(value, list) or not all(isinstance(item, kind) for item in value):
        raise InputError(f"{place} must have a list of {wanted} in column {name!r}. Save it so, as JSON or Parquet.")
    return value


def _check_nesting(level: list[Any], place: str) -> None:
    for _ in range(MAX_NESTING + 1):
        nested = [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, list | dict)]
        if not nested:
            return
        level = [item for items in nested for item in items]
    raise too_deep(place)
