"""Checks around TRL's tokenising, for rows that it would otherwise train on as something that they are not."""

import itertools
import json
from collections.abc import Callable
from functools import partial
from typing import Any

from raysplit.arrow.convert import Row
from raysplit.errors import InputError
from raysplit.files.limits import MAX_TOKENISED
from raysplit.hf.trl import chats, marks, pairs, parts
from raysplit.hf.trl.left_out import Choice, RenderingCheck, check_columns
from raysplit.hf.trl.marks import MASKS
from raysplit.hf.trl.plain_tokenizer import for_ids_alone
from raysplit.hf.trl.spans import span_of_turn
from raysplit.hf.trl.stopping import template_that_stops

_MARKED = "__raysplit_marked"  # of a chat with marks: for each token, whether they give it loss
_NO_ANSWERS = ("system", "developer", "user", *chats.TOOL_ROLES)  # roles


class Tokenizing:
    """Stands in for the `tokenize_fn` that TRL maps over the rows."""

    def __init__(self, tokenize: Callable[..., Row]) -> None:
        self._trls_tokenize = tokenize
        self._stand_in: tuple[Any, Any] = (None, None)  # a tokenizer, and what SFT gets in its place
        self._is_sft = "sft" in tokenize.__module__
        self._is_kto = "kto" in tokenize.__module__
        self._generates = "reward" not in tokenize.__module__  # the model, once it is trained
        self._check_rendering = RenderingCheck()
        self._stopping: Row | None = None  # settings with which the template ends an answer
        self.choice = Choice.GUESSED
        self._renders_objects: bool | None = None  # the template, as a tool's result

    def __call__(self, row: Row, **settings: Any) -> Row:
        row = row if self._is_sft else pairs.with_the_prompt_once(row)
        sides = [name for name in ("completion", *pairs.SIDES) if chats.is_chat(row.get(name))]
        if sides and not self._is_sft:
            row = marks.with_unmarked_sides(row, sides)
        if not self._is_kto:
            return self._tokens(row, settings)
        if "completion" in row or "chosen" not in row:
            return {**self._tokens(row, settings), "label": pairs.label_of(row)}
        rest = {name: value for name, value in row.items() if name not in pairs.SIDES}
        return pairs.as_a_pair(*(self._tokens({**rest, "completion": row[name]}, settings) for name in pairs.SIDES))

    def _tokenize(self, row: Row, processing_class: Any, **settings: Any) -> Row:
        if processing_class is not self._stand_in[0]:
            self._stand_in = processing_class, for_ids_alone(processing_class) if self._is_sft else processing_class
        return self._trls_tokenize(row, processing_class=self._stand_in[1], **settings)

    def _tokens(self, row: Row, settings: dict[str, Any]) -> Row:
        self._check_columns(row, settings.get("dataset_text_field", "text"))
        turns = chats.turns_of(row)
        return self._of_chat(row, turns, settings) if turns else self._of_text(row, settings)

    def _of_text(self, row: Row, settings: dict[str, Any]) -> Row:
        """TRL goes by the first row to add the EOS. Text that was rendered beforehand has that and the BOS already."""
        tokenizer = getattr(settings["processing_class"], "tokenizer", settings["processing_class"])
        ends = _answers(row, self._is_sft, settings.get("dataset_text_field", "text"))
        names = ["prompt", *ends] if "prompt" in row else ends
        texts = {name: parts.decoded(row[name]) if isinstance(row[name], bytes) else row[name] for name in names}
        check_size(sum(map(len, texts.values())))
        eos, bos = tokenizer.eos_token, tokenizer.bos_token
        ended = {name: texts[name] + eos for name in ends if not texts[name].rstrip().endswith(eos)}
        made = self._tokenize({**row, **texts, **ended}, **settings)
        start = texts.get("prompt") or texts[ends[0]]
        has_own_bos = bos and start.startswith(bos) and not start.startswith(bos * 2)
        firsts = ["prompt_ids"] if "prompt_ids" in made else [name for name in made if name.endswith("_ids")]
        for name in firsts:
            if has_own_bos and made[name][:2] == [tokenizer.bos_token_id] * 2:
                made |= {key: made[key][1:] for key in (name, *MASKS) if key in made}
        return made

    def _of_chat(self, row: Row, turns: list[Row], settings: dict[str, Any]) -> Row:
        processor = settings["processing_class"]
        check_size(sum(len(str(turn["content"])) for turn in turns))
        template = settings.get("chat_template") or processor.chat_template
        for turn in turns:
            check_turn(turn, str(template))
        for chat in _whole_chats(row, self._is_sft):
            marks.refuse_unknown_marks(chat, str(template))
        row = self._ending_its_answers(row, settings)
        with_loss = marks.turns_with_loss(_whole_chats(row, True)[0]) if self._is_sft else None
        if self._is_sft and "prompt" not in row and not any(with_loss or ()):
            _refuse_if_unanswered(row["messages"])
        if any(not isinstance(turn["content"], str) for turn in turns) and not self._takes_objects(row, settings):
            turns = chats.turns_of(row := chats.with_results_as_text(row))
        try:
            made = self._tokenize(dict(row), **settings)
        except TypeError:
            if not chats.functions_called(turns):
                raise
            made = self._tokenize(dict(row := chats.with_arguments_as_text(row)), **settings)
        for chat in _whole_chats(row, self._is_sft):
            self._check_rendering(chat, partial(_render, processor, row, settings))
        if with_loss is None:
            return made
        return {**made, _MARKED: self._marked_tokens(row, made, with_loss, settings)}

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

    def _check_columns(self, row: Row, text_field: str) -> None:
        whole = "messages" if chats.is_chat(row.get("messages")) else text_field
        answers = _answers(row, self._is_sft, whole)
        if not row.keys() >= set(answers):  # TRL fails on it, and that error names the missing column
            return
        names = [name for name in ("prompt", *answers, "tools") if name in row]
        example = {"text" if name == text_field else name: row[name] for name in names}
        read = (*names, *["label"] * self._is_kto, *MASKS, "labels")
        choice = Choice.NAMED if self.choice is Choice.GUESSED and text_field != "text" else self.choice
        check_columns({name: value for name, value in row.items() if name not in read}, example, choice)

    def _ending_its_answers(self, row: Row, settings: dict[str, Any]) -> Row:
        processor = settings["processing_class"]

        def render(chat: list[Row], template: str | None) -> str:
            return _render(processor, {}, {"chat_template": template} if template else settings, chat)

        if self._stopping is None:
            other = template_that_stops(processor, render) if self._generates else None
            self._stopping = {"chat_template": other} if other else {}
        if not self._stopping:
            return row
        return {**row, "chat_template_kwargs": self._stopping | (row.get("chat_template_kwargs") or {})}

    def _marked_tokens(self, row: Row, made: Row, with_loss: list[bool], settings: dict[str, Any]) -> list[bool]:
        """Returns, for each token, whether it belongs to a turn that has loss."""
        tokenizer = getattr(settings["processing_class"], "tokenizer", settings["processing_class"])
        extras = {name: row[name] for name in ("tools", "chat_template_kwargs") if name in row}

        def tokenize(part: Row) -> Row:
            return self._tokenize(part | extras, **settings | {"assistant_only_loss": False})

        (chat,) = _whole_chats(row, True)
        marked = [False] * len(made["input_ids"])
        for index in itertools.compress(range(len(chat)), with_loss):
            start, stop = span_of_turn(chat, index, made, tokenize, tokenizer)
            marked[start:stop] = [True] * (stop - start)
        return marked


def _refuse_if_unanswered(chat: list[Row]) -> None:
    if all(turn["role"] in _NO_ANSWERS for turn in chat):
        raise InputError(
            "The chat has no assistant turn, so SFT would teach the model its question. Add the answer. For rows that "
            "are prompts alone, use GRPO or RLOO."
        )


def check_size(characters: int) -> None:
    if characters > MAX_TOKENISED:
        raise InputError(
            f"has {characters:,} characters of text, over the limit of {MAX_TOKENISED:,} for a row. Split it."
        )


def check_turn(turn: Row, template: str) -> None:
    role = turn["role"]
    if role not in chats.ROLES and f"'{role}'" not in template and f'"{role}"' not in template:
        raise InputError(f"A turn has the unknown role {role!r}. Rename it to system, user, assistant or tool.")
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


class Labelling:
    """Stands in for TRL's `build_labels`, which uses the masks that it found in the first row."""

    def __init__(self, build: Callable[..., Row]) -> None:
        self._build = build

    def __call__(self, row: Row, mask_columns: list[str]) -> Row:
        for name in mask_columns:
            if not isinstance(row.get(name), list) or len(row[name]) != len(row["input_ids"]):
                raise InputError(f"The row's {name} does not have one entry for each of its input_ids. Give it one.")
        # With a prompt, the completion's mask is TRL's own, and `completion_only_loss` says whether it counts.
        for name in ("labels", "assistant_masks", *["completion_mask"] * ("prompt" not in row)):
            if name not in mask_columns and row.get(name) is not None:
                raise InputError(f"The row has {name}, and the first row had none. Give that column to every row.")
        masks = [*mask_columns, _MARKED] if _MARKED in row else mask_columns
        return self._build(row, masks) if masks else {"labels": list(row["input_ids"])}
