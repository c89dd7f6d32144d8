"""Checks around TRL's tokenising, for rows that it would otherwise train on as something that they are not."""

import json
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from raysplit.arrow.convert import Row
from raysplit.arrow.tokens import IGNORE_INDEX
from raysplit.errors import InputError, JobError
from raysplit.files.limits import MAX_TOKENISED
from raysplit.health.logs import warn_once
from raysplit.hf.trl import chats, pairs, parts
from raysplit.hf.trl.accounting import letters
from raysplit.hf.trl.parts import MEDIA

MASKS = ("completion_mask", "assistant_masks")

_NO_LOSS = "__raysplit_no_loss"  # the spans of tokens that belong to turns with `weight: 0`
_CHECKS_OF_A_SHAPE = 4  # a template treats chats of one shape alike, and rendering each again would cost too much
_PROBE = 24  # letters and digits
_STAND_IN = "\ue000"
_NO_LOSS_ELSEWHERE = {"train": False, "training": False, "loss": False, "loss_mask": 0, "masked": True}  # on a turn
_TEMPLATE_FIX = "Use a template that has a place for it (chat_template_path), or take such rows out."


def is_given(value: Any) -> bool:
    return value is not None and (not isinstance(value, str | list | dict) or bool(value))


class Tokenizing:
    """Stands in for the `tokenize_fn` that TRL maps over the rows."""

    def __init__(self, tokenize: Callable[..., Row]) -> None:
        self._tokenize, self._is_sft = tokenize, "sft" in tokenize.__module__
        self._is_kto = "kto" in tokenize.__module__
        self._checks: dict[Any, int] = {}
        self._renders_objects: bool | None = None  # the template, as a tool's result

    def __call__(self, row: Row, **settings: Any) -> Row:
        row = row if self._is_sft else pairs.with_the_prompt_once(row)
        if not self._is_kto:
            return self._tokens(row, settings)
        if "completion" in row or "chosen" not in row:
            return {**self._tokens(row, settings), "label": pairs.label_of(row)}
        rest = {name: value for name, value in row.items() if name not in pairs.SIDES}
        return pairs.as_a_pair(*(self._tokens({**rest, "completion": row[name]}, settings) for name in pairs.SIDES))

    def _tokens(self, row: Row, settings: dict[str, Any]) -> Row:
        self._check_columns(row, turns := chats.turns_of(row))
        return self._of_chat(row, turns, settings) if turns else self._of_text(row, settings)

    def _of_text(self, row: Row, settings: dict[str, Any]) -> Row:
        """TRL goes by the first row to add the EOS. Text that was rendered beforehand has that and the BOS already."""
        tokenizer = getattr(settings["processing_class"], "tokenizer", settings["processing_class"])
        has_prompt = "prompt" in row
        ends = _answers(row, self._is_sft, settings.get("dataset_text_field", "text"))
        texts = {
            name: parts.decoded(row[name]) if isinstance(row[name], bytes) else row[name]
            for name in [*["prompt"] * has_prompt, *ends]
        }
        check_size(sum(map(len, texts.values())))
        eos, bos = tokenizer.eos_token, tokenizer.bos_token
        is_ended = [name for name in ends if texts[name].rstrip().endswith(eos)]
        made = self._tokenize(
            {**row, **texts, **{name: texts[name] + eos for name in ends if name not in is_ended}}, **settings
        )
        start = texts.get("prompt") or texts[ends[0]]
        has_own_bos = bos and start.startswith(bos) and not start.startswith(bos * 2)
        for name in ["prompt_ids"] if "prompt_ids" in made else [name for name in made if name.endswith("_ids")]:
            if has_own_bos and made[name][:2] == [tokenizer.bos_token_id] * 2:
                made |= {key: made[key][1:] for key in (name, *MASKS) if key in made}
        return made

    def _of_chat(self, row: Row, turns: list[Row], settings: dict[str, Any]) -> Row:
        processor = settings["processing_class"]
        check_size(sum(len(str(turn["content"])) for turn in turns))
        template = settings.get("chat_template") or processor.chat_template
        for turn in turns:
            check_turn(turn, str(template))
        if any(not isinstance(turn["content"], str) for turn in turns) and not self._takes_objects(row, settings):
            turns = chats.turns_of(row := chats.with_results_as_text(row))
        try:
            made = self._tokenize(dict(row), **settings)
        except TypeError:
            if not chats.functions_called(turns):
                raise
            made = self._tokenize(dict(row := chats.with_arguments_as_text(row)), **settings)
        shape = frozenset((turn["role"], bool(turn["content"]), "tool_calls" in turn) for turn in turns)
        if self._checks.setdefault(shape, 0) < _CHECKS_OF_A_SHAPE:
            for chat in _whole_chats(row, self._is_sft):
                _check_rendering(chat, partial(_render, processor, row, settings))
            self._checks[shape] += 1
        if any(turn.get("weight") == 0 for turn in turns):
            if not self._is_sft:
                warn_once(
                    "`weight: 0` on a turn takes effect in SFT only. Here the chosen and rejected turns all count."
                )
                return made
            return {**made, _NO_LOSS: list(self._unweighted_spans(row, made, settings))}
        return made

    def _takes_objects(self, row: Row, settings: dict[str, Any]) -> bool:
        """Some templates write a tool's result as JSON whatever it is, and would quote JSON text a second time."""
        if self._renders_objects is None:
            probe = {"probe": ["a", 1]}
            chat = [
                turn if isinstance(turn["content"], str) else {**turn, "content": probe}
                for turn in _whole_chats(row, self._is_sft)[0]
            ]
            try:
                self._renders_objects = json.dumps(probe) in _render(settings["processing_class"], row, settings, chat)
            except Exception:
                return False
        return self._renders_objects

    def _check_columns(self, row: Row, turns: list[Row]) -> None:
        if name := next((name for name in MEDIA if is_given(row.get(name))), None):
            raise InputError(
                f"The row has {name!r}, which would be dropped: it is being trained as text alone. Use a model that "
                "takes them, with that column in the first row too, or remove the column."
            )
        if not self._is_sft:
            return
        answers = (
            "completion" in row or not turns or any(turn["role"] == "assistant" for turn in row.get("messages", ()))
        )
        for name in ("chosen", "label"):
            if is_given(row.get(name)) and not answers:
                raise InputError(f"The answer is in column {name!r}, which SFT does not read. Use DPO, or move it.")
            if is_given(row.get(name)):
                warn_once(f"SFT does not read column {name!r}, and trains on every row whatever it says there.")

    def _unweighted_spans(self, row: Row, made: Row, settings: dict[str, Any]) -> Any:
        """A turn's tokens are those that change when it is replaced, and the token that ends it."""
        ids, mask = made["input_ids"], made.get("assistant_masks")
        special = getattr(settings["processing_class"], "tokenizer", settings["processing_class"]).added_tokens_decoder
        for name in ("messages", "prompt", "completion"):
            for index, turn in enumerate(row[name] if chats.is_chat(row.get(name)) else ()):
                if turn.get("weight") != 0:
                    continue
                replaced = [*row[name][:index], {"role": turn["role"], "content": _STAND_IN}, *row[name][index + 1 :]]
                other = self._tokenize({**row, name: replaced}, **settings)["input_ids"]
                start = len(os.path.commonprefix([ids, other]))
                stop = max(start, len(ids) - len(os.path.commonprefix([ids[::-1], other[::-1]])))
                if mask and turn["role"] == "assistant":
                    while start and mask[start - 1]:
                        start -= 1
                    while stop < len(ids) and mask[stop]:
                        stop += 1
                elif stop < len(ids) and ids[stop] in special:
                    stop += 1
                yield [start, stop]


def check_size(characters: int) -> None:
    if characters > MAX_TOKENISED:
        raise InputError(
            f"has {characters:,} characters of text, over the limit of {MAX_TOKENISED:,} for a row. Split it."
        )


def check_turn(turn: Row, template: str) -> None:
    role = turn["role"]
    if role not in chats.ROLES and f"'{role}'" not in template and f'"{role}"' not in template:
        raise InputError(f"A turn has the unknown role {role!r}. Rename it to system, user, assistant or tool.")
    if role == "assistant" and turn.get("weight") != 0:
        for key in (key for key, value in _NO_LOSS_ELSEWHERE.items() if turn.get(key) == value):
            warn_once(f"{key!r} on a turn has no effect. To take a turn's loss away, give it `weight: 0`.")
    if kinds := parts.media_in(turn["content"]):
        raise InputError(f"A turn has parts of type {kinds}, and the row is being trained as text alone. Remove them.")


def _answers(row: Row, is_sft: bool, whole: str) -> list[str]:
    """The columns that end the row's sequences. An SFT row with no prompt is all in the column `whole`."""
    if is_sft:
        return ["completion" if "prompt" in row else whole]
    return ["completion"] if "completion" in row and "chosen" not in row else list(pairs.SIDES)


def _whole_chats(row: Row, is_sft: bool) -> list[list[Row]]:
    start = row["prompt"] if chats.is_chat(row.get("prompt")) else []
    return [start + row[name] for name in _answers(row, is_sft, "messages") if chats.is_chat(row.get(name))]


def _render(processor: Any, row: Row, settings: dict[str, Any], chat: list[Row]) -> str:
    if hasattr(processor, "tokenizer"):  # a vision-language model's template takes parts, as TRL gives it
        from trl.data_utils import prepare_multimodal_messages

        chat = prepare_multimodal_messages(chat)
    given = {"chat_template": settings.get("chat_template"), "tools": row.get("tools") or None}
    return processor.apply_chat_template(chat, tokenize=False, **given | row.get("chat_template_kwargs", {}))


def _check_rendering(chat: list[Row], render: Callable[[list[Row]], str]) -> None:
    """Templates trim, escape and drop earlier reasoning, so a turn counts as shown if its start or its end is."""
    shown = letters(rendered := render(chat))
    by_role: dict[str, bool] = {}
    for turn in chat:
        if isinstance(turn["content"], str) and (text := letters(turn["content"])):
            answer = letters(turn["content"].rpartition("</think>")[2])
            is_shown = text[:_PROBE] in shown or answer[-_PROBE:] in shown
            by_role[turn["role"]] = by_role.get(turn["role"], False) or is_shown
    if by_role and not any(by_role.values()):
        raise JobError(f"The chat template's rendering holds none of this chat's text. {_TEMPLATE_FIX}")
    for role in (role for role, is_shown in by_role.items() if not is_shown):
        if role not in ("system", "developer"):  # the accounting warns of those
            raise JobError(f"The chat template leaves out the text of the {role!r} turns. {_TEMPLATE_FIX}")
    if called := chats.functions_called(chat):
        try:
            without = render([{key: value for key, value in turn.items() if key != "tool_calls"} for turn in chat])
        except Exception:  # the template needs the calls, so it reads them
            return
        if without == rendered:
            raise JobError(f"The chat template cannot render the call of {called[0].get('name')!r}. {_TEMPLATE_FIX}")


class Labelling:
    """Stands in for TRL's `build_labels`, which uses the masks that it found in the first row."""

    def __init__(self, build: Callable[..., Row]) -> None:
        self._build = build

    def __call__(self, row: Row, mask_columns: list[str]) -> Row:
        for name in mask_columns:
            if not isinstance(row.get(name), list) or len(row[name]) != len(row["input_ids"]):
                raise InputError(f"The row's {name} does not have one entry for each of its input_ids. Give it one.")
        for name in ("labels", "assistant_masks"):
            if name not in mask_columns and row.get(name) is not None:
                raise InputError(f"The row has {name}, and the first row had none. Give that column to every row.")
        if "completion_mask" not in mask_columns and 0 in (row.get("completion_mask") or ()) and "prompt" not in row:
            warn_once("completion_mask is used only with completion_only_loss=True, so every token has loss.")
        if 0 in (row.get("attention_mask") or ()) and not mask_columns:
            warn_once("SFT does not read attention_mask, so the rows' padding has loss. Remove it, or give labels.")
        labels = self._build(row, mask_columns)["labels"]
        for start, stop in row.get(_NO_LOSS) or ():
            labels[start:stop] = [IGNORE_INDEX] * (stop - start)
        return {"labels": labels}
