"""Finds the tokens of a chat that belong to one of its turns, by having the chat template render parts of it."""

import os
from collections.abc import Callable
from typing import Any

from raysplit.arrow.convert import Row

_STAND_IN = "\ue000"  # a character that no text has

Tokenize = Callable[[Row], Row]  # TRL's own function: from chat columns to `input_ids` and masks


def span_of_turn(chat: list[Row], index: int, made: Row, tokenize: Tokenize, tokenizer: Any) -> tuple[int, int]:
    """Returns where a turn's own tokens start and stop in `made`: its text and what ends it, and not its header."""
    ids = made["input_ids"]
    if index and chat[index]["role"] == "assistant":
        so_far = tokenize({"prompt": chat[:index], "completion": [chat[index]]})
        stop = len(so_far["input_ids"])
        if so_far["input_ids"] == ids[:stop]:
            return so_far["completion_mask"].count(0), stop

    # The template renders a turn in another way when it is the last, as those that drop earlier reasoning do.
    replaced = {"role": chat[index]["role"], "content": _STAND_IN}
    other = tokenize({"messages": [*chat[:index], replaced, *chat[index + 1 :]]})["input_ids"]
    start = len(os.path.commonprefix([ids, other]))
    stop = max(start, len(ids) - len(os.path.commonprefix([ids[::-1], other[::-1]])))
    if stop < len(ids) and ids[stop] in tokenizer.added_tokens_decoder:
        stop += 1
        while stop < len(ids) and tokenizer.decode(ids[stop]).isspace():
            stop += 1
    return start, stop
