"""How a prompt and its answer go together, where both are plain text: as the turns of a chat, or as they are."""

from raysplit.arrow.convert import Row
from raysplit.cli.data import layout as layouts
from raysplit.errors import JobError
from raysplit.hf.trl import pairs
from raysplit.hf.trl.accounting import UNSPACED

_ANSWERS = ("completion", *pairs.SIDES)


def joined(example: Row, row: Row, chat: bool | None, generates: bool) -> Row:
    """`chat` is what the user has said. If nothing, it raises where the two would run into each other."""
    if chat and "prompt" not in example and any(isinstance(example.get(name), str) for name in ("text", "chosen")):
        raise JobError("--chat needs a prompt and an answer. Name their columns with --prompt, and the other's flag.")
    if chat is False or not isinstance(example.get("prompt"), str):
        return example
    if generates:
        return example | {"prompt": [{"role": "user", "content": example["prompt"]}]} if chat else example
    once = pairs.with_the_prompt_once(example)
    if chat:
        return layouts.as_turns(once, row)
    for answer in (once[name] for name in _ANSWERS if isinstance(once.get(name), str)):
        if _run_together(once["prompt"], answer):
            seam = once["prompt"].split()[-1][-20:] + answer.split()[0][:20]
            raise JobError(
                f"The prompt and its answer would run together, as in {seam!r}. To join them as they are, pass "
                "--chat false. To make them the turns of a chat, pass --chat true."
            )
    return example


def _run_together(prompt: str, answer: str) -> bool:
    """Whether they would make one word of two, or one sentence, in a script that has spaces."""
    end, start = prompt[-1:], answer[:1]
    return bool(end) and (end.isalnum() or end in ".?!:") and start.isalnum() and not UNSPACED.search(end + start)
