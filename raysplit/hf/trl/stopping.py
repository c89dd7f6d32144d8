"""A chat must teach the model to stop. Templates such as GLM's end an answer only with the next turn's header."""

import contextlib
from collections.abc import Callable
from typing import Any

from raysplit.arrow.convert import Row
from raysplit.errors import JobError

_ANSWER = "An answer."
_CHAT = [{"role": "user", "content": "A question?"}, {"role": "assistant", "content": _ANSWER}]

Render = Callable[[list[Row], str | None], str]  # a chat, with another template or else the run's own


def template_that_stops(processor: Any, render: Render) -> str | None:
    """Returns None if the run's template ends a last answer, and otherwise TRL's version of it that does."""
    if _ends_its_answer(render, None):
        return None
    from trl.chat_template_utils import get_training_chat_template

    with contextlib.suppress(ValueError):  # TRL has none
        if (other := get_training_chat_template(processor)) and _ends_its_answer(render, other):
            return other
    raise JobError(
        "The chat template puts nothing after the last answer, so the model would never learn to stop. Use a template "
        "that ends each of the assistant's turns with a stop token (chat_template_path)."
    )


def _ends_its_answer(render: Render, template: str | None) -> bool:
    try:
        _, answer, rest = render([dict(turn) for turn in _CHAT], template).rpartition(_ANSWER)
    except Exception:  # it takes only other kinds of chat, so this says nothing of it
        return True
    return not answer or bool(rest.strip())
