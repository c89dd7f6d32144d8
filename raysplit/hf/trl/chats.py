"""The ways in which people write chats, turned into the one that chat templates read."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from raysplit.arrow.convert import Row
from raysplit.errors import InputError
from raysplit.files.features import CHAT_COLUMNS
from raysplit.files.rows import is_turn
from raysplit.hf.trl import marks, parts

TOOL_ROLES = ("tool", "function", "ipython")
ROLES = ("system", "developer", "user", "assistant", *TOOL_ROLES)
_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "chatbot", "model"), "assistant"),
    **dict.fromkeys(("observation", "tool_response"), "tool"),
    "tool_call": "function_call",
}
_JSON_CHAT = re.compile(r'\s*\[\s*\{\s*"')
_EXCHANGES = (("human", "assistant"), ("user", "assistant"), ("human", "gpt"))  # two turns in one object

# The columns that go with a chat, under TRL's names and under those of others.
TOOL_COLUMNS = ("tools", "functions", "toolConfig")
EXTRAS = (*TOOL_COLUMNS, "chat_template_kwargs", "system", "systemInstruction", "system_instruction")
OPENAI_PAIR = ("input", "preferred_output", "non_preferred_output")


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_turn, value))


def unwrapped(value: Any) -> Any:
    """Returns the list of turns that the value holds, as JSON text, under a key or in pairs. Or else the value."""
    found = value
    if isinstance(found, str) and _JSON_CHAT.match(found):
        with contextlib.suppress(ValueError, RecursionError):
            found = json.loads(found)
    if isinstance(found, Mapping):
        found = found.get("messages")
    if is_chat(found):
        return found
    if not isinstance(found, list) or not found or not all(isinstance(each, Mapping) for each in found):
        return value
    for roles in _EXCHANGES:
        if all(each.keys() == set(roles) for each in found):
            return [{"role": role, "content": each[role]} for each in found for role in roles]
    return value


def turns_of(row: Row) -> list[Row]:
    return [turn for name in CHAT_COLUMNS if is_chat(row.get(name)) for turn in row[name]]


def plain_chats(row: Row) -> Row:
    """The row with `role` and `content` turns, under TRL's names. A row with no chat comes back as it is."""
    row = with_usual_names(row)
    given = {name: [row[name]] if is_turn(row[name]) else row[name] for name in CHAT_COLUMNS if name in row}
    if not (chats := {name: _turns(turns) for name, turns in given.items() if is_chat(turns)}):
        return row
    for name in chats.keys() - {"prompt"}:
        marks.refuse_marks_on_parts(_text_parts(given[name]))
    row = {**row, **chats}
    if "conversations" in chats:
        # ShareGPT's preference files keep the prompt here, and the two answers in columns of their own.
        row.setdefault("prompt" if "chosen" in chats else "messages", row.pop("conversations"))
    if "chosen" in chats and isinstance(row.get("prompt"), str):
        # Some files repeat the prompt, as text, beside whole chats.
        prompt = row.pop("prompt")
        if row["chosen"][0]["role"] == "assistant":
            row["prompt"] = [{"role": "user", "content": prompt}]
    # A pair with no prompt of its own starts both of its sides with one.
    starts = [name for name in ("messages", "prompt") if is_chat(row.get(name))]
    for name in starts + [name for name in ("chosen", "rejected") if name in chats and "prompt" not in starts]:
        row[name] = with_system(row[name], row.get("system"))
    if "chat_template_kwargs" in row:
        row["chat_template_kwargs"] = template_settings(row)
    return _with_tools(row)


def template_settings(row: Row) -> Row:
    return _stored(row.get("chat_template_kwargs"), "chat_template_kwargs") or {}


def names_of_tools(given: Any, column: str) -> list[str]:
    tools = [each for each in _with_tools({column: given}).get("tools", ()) if isinstance(each, dict)]
    return [str(tool.get("function", tool).get("name", "")) for tool in tools]


def _text_parts(turns: list[Any]) -> list[Any]:
    contents = [
        turn.get(key) for turn in turns if turn.get("role") not in TOOL_ROLES for key in ("content", "value", "parts")
    ]
    listed = [part for content in contents if isinstance(content, list) for part in content]
    return [part for part in listed if isinstance(part, Mapping) and parts.text_of(part) is not None]


def with_usual_names(row: Row) -> Row:
    """Gemini's rows, OpenAI's pairs and chats that are wrapped in something, as lists of turns under TRL's names."""
    row = {name: unwrapped(value) if name in CHAT_COLUMNS else value for name, value in row.items()}
    if row.keys().isdisjoint(CHAT_COLUMNS) and is_chat(chat := unwrapped(row.get("conversation"))):
        row["messages"] = chat
        del row["conversation"]
    if isinstance(contents := row.get("contents"), list) and contents and isinstance(contents[0], Mapping):
        row.setdefault("messages", [{**turn, "role": turn.get("role") or "user"} for turn in row.pop("contents")])
    if isinstance(row.get("input"), Mapping) and all(row.get(name) for name in OPENAI_PAIR):
        asked, chosen, rejected = map(row.pop, OPENAI_PAIR)
        row |= {"prompt": asked.get("messages"), "chosen": chosen, "rejected": rejected}
        row |= {"tools": asked["tools"]} if asked.get("tools") else {}
    for name in ("systemInstruction", "system_instruction"):
        if system := row.get(name):
            row["system"] = system.get("parts", system) if isinstance(system, Mapping) else system
    return row


def with_system(turns: list[Row], system: Any) -> list[Row]:
    if not system or system != system or turns[0]["role"] in ("system", "developer"):
        return turns
    text = "\n".join(parts.Content.of(system).texts)
    return [{"role": "system", "content": text}, *turns] if text.strip() else turns


def _with_tools(row: Row) -> Row:
    tools = _listed(_stored(row.get("tools"), "tools") or [])
    tools = [_from_json(tool, "tools") if isinstance(tool, str) else tool for tool in tools]
    tools += (_stored(row.get("toolConfig"), "toolConfig") or {}).get("tools") or []
    tools += [{"functionDeclarations": _listed(_stored(row.get("functions"), "functions") or [])}]
    found = [each for tool in tools for each in _tools(tool)]
    return {**row, "tools": found} if found or "tools" in row else row


def _tools(tool: Any) -> list[Any]:
    """Those of Gemini, Bedrock and Anthropic, as OpenAI has them."""
    if not isinstance(tool, dict):
        return [tool]
    if (functions := tool.get("functionDeclarations", tool.get("function_declarations"))) is not None:
        return [each if "function" in each else {"type": "function", "function": each} for each in functions]
    function = tool.get("toolSpec", tool)
    if (schema := function.pop("input_schema", None) or function.pop("inputSchema", None)) is None:
        return [tool]
    return [{"type": "function", "function": {**function, "parameters": schema.get("json", schema)}}]


def _turns(given: list[Any]) -> list[Row]:
    turns: list[Row] = []
    for turn in (turn for each in given for turn in _as_turns(each)):
        only_calls = "tool_calls" in turn and not turn["content"]
        if only_calls and turns and turns[-1]["role"] == turn["role"] == "assistant":
            turns[-1] = _as_one_turn(turns[-1], turn)
        else:
            turns.append(turn)
    return turns


def _as_one_turn(before: Row, calling: Row) -> Row:
    """The model makes such calls without stopping, so no end of a turn may stand before them."""
    if marks.mark_of(before) != marks.mark_of(calling):
        raise InputError("A call of a tool has another mark than the rest of its turn. Give both the same.")
    both = {**calling, **before, "tool_calls": [*before.get("tool_calls", ()), *calling["tool_calls"]]}
    for key in ("reasoning_content", "thinking"):
        if before.get(key) and calling.get(key):
            both[key] = f"{before[key]}\n{calling[key]}"
    return both


def _is_plain(turn: Any) -> bool:
    is_role_and_text = type(turn) is dict and len(turn) == 2 and type(turn.get("content")) is str
    return is_role_and_text and turn.get("role") in ("system", "user", "assistant")


def _as_turns(given: Any) -> list[Row]:
    """One turn, but for the results of tools in it, which become turns of their own."""
    if _is_plain(given):
        return [{"role": given["role"], "content": given["content"]}]
    if not is_turn(given):
        raise InputError(f'A turn of the chat has no role: {str(given)[:80]}. Write {{"role": ..., "content": ...}}.')
    turn = _copied(given)
    roles, contents = (
        [turn.pop(key, None) for key in keys] for keys in (("role", "from"), ("content", "value", "parts"))
    )
    role = parts.text_of(roles[0] or roles[1])
    content = next((each for each in contents if each is not None), None)
    name = str(role).strip().lower()
    role = _ALIASES.get(name, name if name in (*ROLES, "function_call") else role)
    calls = _listed(_stored(turn.pop("tool_calls", None), "tool_calls") or [])
    if role == "function_call":
        calls = [{"type": "function", "function": call} for call in _listed(_stored(content, "a function_call turn"))]
        role = "assistant"
        content = ""
    elif call := turn.pop("function_call", None):  # OpenAI's earlier form
        calls = [{"type": "function", "function": call}]
    if content is None and not calls:
        raise InputError(f"A turn of the chat has no content. Its keys are {list(given)}. Put its text under content.")
    if turn.get("weight") is None and turn.get("loss_weight") is not None:
        turn["weight"] = turn.pop("loss_weight")
    marks.mark_of(turn)  # raises if it is neither true nor false
    read = _content(role, "" if content is None else content)
    if not isinstance(read, parts.Content):
        return [{"role": role, "content": read, **turn}]
    if read.thoughts:  # templates look for them under one of these
        turn |= dict.fromkeys(("reasoning_content", "thinking"), "\n".join(read.thoughts))
    turn |= {"tool_calls": list(map(_call, calls + read.calls))} if calls or read.calls else {}
    own = {"role": role, "content": "".join(read.texts), **turn}
    return [*read.results, own] if own["content"] or "tool_calls" in own or not read.results else read.results


def _content(role: str | None, given: Any) -> Any:
    """Parts with media are left for a processor to read."""
    if parts.media_in(given):
        return given
    if role not in TOOL_ROLES:
        return parts.Content.of(given)
    with contextlib.suppress(InputError):
        if (content := parts.Content.of(given)).results:
            return content
    return parts.tool_result(given)


def _stored(value: Any, what: str) -> Any:
    """A copy of a value that may be saved as JSON text."""
    if not isinstance(value, str):
        return _copied(value)
    return _from_json(value, what) if value.strip() else None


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


def with_results_as_text(row: Row) -> Row:
    """For the templates that cannot render a tool's result as an object."""
    row = _copied(row)
    for turn in turns_of(row):
        if not isinstance(turn["content"], str):
            turn["content"] = json.dumps(turn["content"], ensure_ascii=False, default=str)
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
