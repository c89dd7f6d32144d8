"""The ways in which people write chats, turned into the one that chat templates read."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from raysplit.arrow.convert import Row
from raysplit.errors import InputError
from raysplit.files.features import CHAT_COLUMNS
from raysplit.files.rows import is_turn

ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_ALIASES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "observation": "tool"}


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_turn, value))


def turns_of(row: Row) -> list[Row]:
    return [turn for name in CHAT_COLUMNS if is_chat(row.get(name)) for turn in row[name]]


def plain_chats(row: Row) -> Row:
    """The row with `role` and `content` turns, under TRL's names. A row with no chat comes back as it is."""
    chats = {name: [row[name]] if is_turn(row[name]) else row[name] for name in CHAT_COLUMNS if name in row}
    if not (chats := {name: list(map(_turn, turns)) for name, turns in chats.items() if is_chat(turns)}):
        return row
    row = {**row, **chats}
    if "conversations" in chats:
        turns = with_system(row.pop("conversations"), row.get("system"))
        # ShareGPT's preference files keep the prompt here, and the two answers in columns of their own.
        row.setdefault("prompt" if "chosen" in chats else "messages", turns)
    if "chosen" in chats and isinstance(row.get("prompt"), str):
        # Some files repeat the prompt, as text, beside whole chats.
        prompt = row.pop("prompt")
        if row["chosen"][0]["role"] == "assistant":
            row["prompt"] = [{"role": "user", "content": prompt}]
    for name in ("tools", "chat_template_kwargs"):
        if name in row:
            row[name] = _from_json(row[name], name) if isinstance(row[name], str) and row[name].strip() else row[name]
            row[name] = _copied(row[name] or ([] if name == "tools" else {}))
    if tools := row.get("tools"):
        row["tools"] = [_from_json(tool, "tools") if isinstance(tool, str) else tool for tool in tools]
    return row


def with_system(turns: list[Row], system: Any) -> list[Row]:
    if not isinstance(system, str) or not system.strip() or turns[0]["role"] == "system":
        return turns
    return [{"role": "system", "content": system}, *turns]


def _turn(given: Any) -> Row:
    if not is_turn(given):
        raise InputError(f'A turn of the chat has no role: {str(given)[:80]}. Write {{"role": ..., "content": ...}}.')
    turn = _copied(given)
    role, content = turn.pop("from", None), turn.pop("value", None)
    role, content = turn.get("role") or role, content if turn.get("content") is None else turn["content"]
    name = str(role).strip().lower()
    role = _ALIASES.get(name, name if name in (*ROLES, "function_call") else role)
    if role == "function_call":
        calls = _from_json(content, "a function_call turn") if isinstance(content, str) else content
        turn["tool_calls"] = [{"type": "function", "function": call} for call in _listed(calls)]
        role, content = "assistant", ""
    elif call := turn.pop("function_call", None):  # OpenAI's earlier form
        turn["tool_calls"] = [{"type": "function", "function": call}]
    if calls := turn.pop("tool_calls", None):
        turn["tool_calls"] = list(
            map(_call, _listed(_from_json(calls, "tool_calls") if isinstance(calls, str) else calls))
        )
    if isinstance(content, list) and all(isinstance(part, str) or _is_text_part(part) for part in content):
        content = "".join(part if isinstance(part, str) else part["text"] for part in content)
    if content is None and not calls:
        raise InputError(f"A turn of the chat has no content. Its keys are {list(given)}. Put its text under content.")
    if turn.get("weight") not in (None, 0, 1):
        raise InputError(f"A turn has weight {turn['weight']!r}. A turn has loss or has none, so use 1 or 0.")
    return {"role": role, "content": "" if content is None else content} | {
        key: value for key, value in turn.items() if key not in ("role", "content")
    }


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str) and "text" in part.get("type", "text")


def _call(call: Any) -> Any:
    """OpenAI writes the arguments as JSON text. A template would escape that a second time."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if isinstance(function, dict) and isinstance(function.get("arguments"), str):
        with contextlib.suppress(ValueError):
            function["arguments"] = json.loads(function["arguments"])
    return call


def with_arguments_as_text(row: Row) -> Row:
    """For the few templates that take a call's arguments only so."""
    row = _copied(row)
    for function in functions_called(turns_of(row)):
        if not isinstance(function.get("arguments", ""), str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return row


def functions_called(turns: list[Row]) -> list[Row]:
    calls = [call for turn in turns for call in turn.get("tool_calls", ()) if isinstance(call, dict)]
    return [function for call in calls if isinstance(function := call.get("function", call), dict)]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _from_json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"The text in {what} is not JSON ({error}): {text[:80]!r}. Correct it.") from error


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if isinstance(value, list) else value
