"""The one check that the model gets what a row means, for the command and for scripts, under every trainer.

`_STOPS` says what may not be left out. Any other text that the tokens lack gets a warning, from `accounting.py`.
"""

import enum
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from raysplit.arrow.convert import Row
from raysplit.errors import InputError, JobError
from raysplit.hf.trl import chats, marks, parts
from raysplit.hf.trl.accounting import letters, texts_of


class Choice(enum.Enum):
    """Who has said which text is trained."""

    GUESSED = "nobody: it goes by the names of the columns"
    NAMED = "the user, by a template or dataset_text_field"
    OWN = "the user's own map or formatting_func"


class Loss(NamedTuple):
    """A kind of thing that is left out."""

    stops_under: tuple[Choice, ...]
    fix: str


_ALWAYS = tuple(Choice)
_NAME_THEM = "Name all the columns to train on, with --text or with --prompt and --completion, or in a script by a map."
_STOPS = {
    "a part of the example": Loss((Choice.GUESSED,), _NAME_THEM),
    "a pair's chat": Loss((Choice.GUESSED, Choice.NAMED), 'If that is the prompt, pass --prompt "{{{name}}}".'),
    "a pair's question": Loss((Choice.GUESSED, Choice.NAMED), 'If that is the prompt, pass --prompt "{{{name}}}\\n".'),
    "the only answer": Loss((Choice.GUESSED, Choice.OWN), "For preference data, use --method dpo, or DPOTrainer."),
    "a verdict": Loss((Choice.GUESSED,), "If it says which rows are good, filter by it."),
    "a verdict against": Loss(_ALWAYS, "SFT would teach it like any other. Use KTO, or filter such rows out."),
    "media": Loss(
        (Choice.GUESSED, Choice.OWN), "A script can train a model that takes them, if the first row has that column."
    ),
    "a second prompt": Loss((Choice.GUESSED,), 'Name the one to generate from, as in --prompt "{{{name}}}".'),
    "a prompt's tools": Loss(_ALWAYS, "This trainer renders none from rows. Write them into the system turn."),
    "a prompt's settings": Loss(_ALWAYS, "This trainer has one chat_template_kwargs for all rows. Set that to them."),
}
_TEMPLATE_FIX = "Use a template that has a place for it (chat_template_path), or take that out of the rows."

# Columns that are plainly part of an example, however short their text is.
_ANSWERS = ("answer", "answers", "response", "responses", "output", "completion", "reply", "solution")
_QUESTIONS = ("question", "instruction", "input", "prompt", "query", "context")
_RULES = ("system", "system_prompt")
_PARTS = (*_ANSWERS, *_QUESTIONS, *_RULES, "passage", "choices", "options")
_CHATS = ("messages", "conversation", "conversations")
MAY_BELONG_TO_A_PROMPT = (*_RULES, *_CHATS, *chats.TOOL_COLUMNS, "chat_template_kwargs")
_VERDICTS = ("label", "labels", "kto_tag", "loss_mask", *marks.MASKS)
_SHORT = 20  # letters and digits. A shorter answer may turn up in its question by chance
_ENDING_TAGS = re.compile(r"(\s*<[^<>\s]+>)+\s*$")  # such as an end-of-text token
_CHECKS_OF_A_SHAPE = 4  # a template treats chats of one shape alike, and rendering each again would cost too much
_PROBE = 24  # letters and digits


def check_columns(unread: Row, example: Row, choice: Choice) -> None:
    """Raises if training on the `example` would lose the meaning of one of its row's `unread` columns."""
    for name, value in unread.items():
        plain = name.strip().casefold()
        kind = _kind_of_loss(plain, value, example) if parts.is_given(value) else None
        if kind and choice in _STOPS[kind].stops_under and not _holds(example, plain, value):
            raise _error(kind, name, list(example))


def check_prompt(row: Row, prompt: Any, rendered: str, settings: Row, choice: Choice) -> None:
    """Raises if a prompt would lose part of its row. Reward functions may read any other column."""
    for name, kind in _losses_of_a_prompt(row, prompt, letters(rendered), settings):
        if choice in _STOPS[kind].stops_under:
            raise _error(kind, name, ["prompt"])


def _error(kind: str, name: str, read: list[str]) -> InputError:
    return InputError(
        f"The row has {name!r}, which training on {read} would leave out. {_STOPS[kind].fix.format(name=name)} "
        f"To train without it, pass --drop_columns {name}, or in a script remove it."
    )


def _kind_of_loss(name: str, value: Any, example: Row) -> str | None:
    """Returns what would be lost with this column, if the example does not hold it."""
    is_a_pair = "chosen" in example
    if name in parts.MEDIA:
        return "media"
    if name in ("chosen", "rejected"):
        turns = chats.turns_of(example)
        return "the only answer" if turns and turns[-1]["role"] != "assistant" else None
    if name in _VERDICTS and not is_a_pair:
        if "text" in example:
            is_its_class = name in ("label", "labels") and value is not False
            return None if is_its_class else "a verdict"
        return "a verdict against" if marks.as_bool(value) is False or value == -1 else "a verdict"
    if "input_ids" in example:
        return None
    if is_a_pair and not example.get("prompt") and name in (*_QUESTIONS, *_CHATS) and _has_no_question(example):
        return "a pair's question" if isinstance(value, str) else "a pair's chat"
    return "a part of the example" if name in _PARTS else None


def _has_no_question(pair: Row) -> bool:
    return isinstance(pair["chosen"], str) or pair["chosen"][0]["role"] == "assistant"


def _holds(example: Row, name: str, value: Any) -> bool:
    if value != value:  # pandas saves a blank as NaN
        return True
    if name not in (*_PARTS, *_CHATS):
        return False
    if name in _ANSWERS and isinstance(value, str | int | float) and len(letters(str(value))) < _SHORT:
        return _ends_with(example, str(value))
    return _are_in(value, letters(" ".join(each.value for each in texts_of(example))))


def _are_in(value: Any, shown: str) -> bool:
    return all(letters(each.value) in shown for each in texts_of({"": value}))


def _ends_with(example: Row, answer: str) -> bool:
    """Whether the part of the example that answers has this short answer. A plain text must end with it."""
    if "text" in example:
        return letters(_ENDING_TAGS.sub("", str(example["text"])[-400:])).endswith(letters(answer))
    said = [turn["content"] for turn in chats.turns_of(example) if turn["role"] == "assistant"]
    said += [example[name] for name in ("completion", "chosen") if isinstance(example.get(name), str)]
    return any(letters(answer) in letters(str(each)) for each in said)


def _losses_of_a_prompt(row: Row, prompt: Any, shown: str, settings: Row) -> Iterator[tuple[str, str]]:
    for name in _RULES:
        if not _are_in(row.get(name), shown):
            yield name, "a part of the example"
    for name in _CHATS:
        chat = chats.unwrapped(row.get(name))
        if chats.is_chat(chat) and (isinstance(prompt, str) or not _are_in(chat[:1], shown)):
            yield name, "a second prompt"
    for name in chats.TOOL_COLUMNS:
        if not _are_in(chats.names_of_tools(row.get(name), name), shown):
            yield name, "a prompt's tools"
    if not chats.template_settings(row).items() <= settings.items():
        yield "chat_template_kwargs", "a prompt's settings"


class RenderingCheck:
    """Stops the run if a chat template leaves out the text of a role, or a call of a tool."""

    def __init__(self) -> None:
        self._checks: Counter[Any] = Counter()

    def __call__(self, chat: list[Row], render: Callable[[list[Row]], str]) -> None:
        shape = frozenset((turn["role"], bool(turn["content"]), "tool_calls" in turn) for turn in chat)
        if self._checks[shape] < _CHECKS_OF_A_SHAPE:
            rendered = render(chat)
            _check_roles(chat, letters(rendered))
            _check_calls(chat, rendered, render)
            self._checks[shape] += 1


def _check_roles(chat: list[Row], shown: str) -> None:
    """Templates trim, escape and drop earlier reasoning, so a turn counts as shown if its start or its end is."""
    by_role: dict[str, bool] = {}
    for turn in chat:
        if isinstance(turn["content"], str) and (text := letters(turn["content"])):
            answer = letters(turn["content"].rpartition("</think>")[2])
            is_shown = text[:_PROBE] in shown or answer[-_PROBE:] in shown
            by_role[turn["role"]] = by_role.get(turn["role"], False) or is_shown
    if by_role and not any(by_role.values()):
        raise JobError(f"The chat template's rendering holds none of this chat's text. {_TEMPLATE_FIX}")
    for role, is_shown in by_role.items():
        if not is_shown:
            raise JobError(f"The chat template leaves out the text of the {role!r} turns. {_TEMPLATE_FIX}")


def _check_calls(chat: list[Row], rendered: str, render: Callable[[list[Row]], str]) -> None:
    if not (called := chats.functions_called(chat)):
        return
    try:
        without = render([{key: value for key, value in turn.items() if key != "tool_calls"} for turn in chat])
    except Exception:  # the template needs the calls, so it reads them
        return
    if without == rendered:
        raise JobError(f"The chat template cannot render the call of {called[0].get('name')!r}. {_TEMPLATE_FIX}")
