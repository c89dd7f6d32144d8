"""The content of a turn, which may come in parts: text, thoughts, calls of tools and their results."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from raysplit.arrow.convert import Row
from raysplit.errors import InputError

MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_TEXT_KEYS = ("text", "value", "content")


@dataclass
class Content:
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Row] = field(default_factory=list)  # as OpenAI has them
    results: list[Row] = field(default_factory=list)  # each a turn of the role "tool"

    @staticmethod
    def of(given: Any) -> "Content":
        content = Content()
        for part in given if isinstance(given, list) else [given]:
            content._add(part)
        return content

    def _add(self, given: Any) -> None:
        part = _present(given) if isinstance(given, Mapping) else {}
        kind = str(part.get("type", ""))
        text = text_of(given)
        if part.get("thought") is True and text is not None:  # Gemini
            self.thoughts.append(text)
        elif text is not None:
            self.texts.append(text)
        elif isinstance(thought := _thought(part, kind), str):
            self.thoughts.append(thought)
        elif "name" in (call := _call(part, kind)):
            function = {"name": call["name"], "arguments": _first(call, "input", "args", "arguments", default={})}
            self.calls.append(
                {"type": "function", "function": function, **_present({"id": _first(call, "id", "toolUseId")})}
            )
        elif result := _inner(part, "tool_result", "toolResult", "functionResponse", "function_response"):
            names = {"tool_call_id": _first(result, "tool_use_id", "toolUseId", "id"), "name": result.get("name")}
            content = tool_result(_first(result, "content", "response", default=""))
            self.results.append({"role": "tool", "content": content, **_present(names)})
        else:
            what = f"a part with the keys {list(part)}" if part else "a value"
            if kind:
                what = f"a part of type {kind!r}"
            raise InputError(
                f"A turn has {what}, where text belongs, and raysplit does not know it: {str(given)[:120]}. "
                'Write it as text, or as {"type": "text", "text": ...}.'
            )


def is_given(value: Any) -> bool:
    return value is not None and (not isinstance(value, str | list | dict) or bool(value))


def text_of(part: Any) -> str | None:
    """None unless this is plain text, or a part that holds nothing else."""
    if isinstance(part, Mapping):
        is_text = str(part.get("type") or "text") in ("text", "input_text", "output_text")
        found = [part[key] for key in _TEXT_KEYS if part.get(key) is not None]
        has_more = not part.get("type") and any(isinstance(each, Mapping | list) and each for each in part.values())
        if not is_text or not found or has_more:
            return None
        return decoded(found[0]) if isinstance(found[0], str | bytes) else None
    if type(part) in (int, float):
        return str(part)
    return decoded(part) if isinstance(part, str | bytes) else None


def decoded(text: str | bytes) -> str:
    """Some Parquet files store their text as plain bytes."""
    try:
        return text if isinstance(text, str) else text.decode()
    except UnicodeDecodeError as error:
        raise InputError(f"The row has bytes that are not UTF-8, where text is needed: {text[:20]!r}.") from error


def media_in(content: Any) -> list[str]:
    """The kinds of those parts that are pictures, sound or film."""
    if not isinstance(content, list):
        return []
    parts = [_present(part) for part in content if isinstance(part, Mapping)]
    kinds = {str(kind) for part in parts for kind in ([part["type"]] if "type" in part else part)}
    return sorted(kind for kind in kinds if any(media in kind for media in MEDIA))


def tool_result(given: Any) -> Any:
    """Text, or the object or the list that the tool gave. `guards` makes text of those for templates that need it."""
    if isinstance(given, Mapping) and given.get("type") != "text":
        return given
    parts = given if isinstance(given, list) else [given]
    if len(parts) == 1 and isinstance(parts[0], Mapping) and list(_present(parts[0])) == ["json"]:  # Bedrock
        return parts[0]["json"]
    are_parts = all(
        not isinstance(each, Mapping) or "type" in each or list(_present(each)) == ["text"] for each in parts
    )
    is_data = isinstance(given, list) and not all(isinstance(each, str | Mapping) for each in given)
    texts = list(map(text_of, parts))
    if given != [] and are_parts and not is_data and None not in texts:
        return "".join(filter(None, texts))
    return given if isinstance(given, list) else json.dumps(given)


def _thought(part: Row, kind: str) -> Any:
    if kind in ("thinking", "reasoning"):
        return _first(part, kind, *_TEXT_KEYS)
    return _inner(_inner(part, "", "reasoningContent"), "", "reasoningText").get("text")  # Bedrock


def _call(part: Row, kind: str) -> Row:
    if kind != "tool_call":
        return _inner(part, "tool_use", "toolUse", "functionCall", "function_call")
    call = _first(part, "value", kind, default=part)
    with contextlib.suppress(ValueError):  # the part is then named as unknown
        call = json.loads(call) if isinstance(call, str) else call
    return _present(call) if isinstance(call, Mapping) else {}


def _inner(part: Row, kind: str, *keys: str) -> Row:
    """Anthropic names a part's `kind` in its type. Bedrock and Gemini put the part under one of these `keys`."""
    inner = part if part.get("type") == kind else _first(part, *keys)
    return _present(inner) if isinstance(inner, Mapping) else {}


def _first(values: Row, *keys: str, default: Any = None) -> Any:
    return next((values[key] for key in keys if values.get(key) is not None), default)


def _present(values: Mapping[str, Any]) -> Row:
    return {key: value for key, value in values.items() if value is not None}
