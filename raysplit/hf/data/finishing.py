"""The last calls on a data set's rows. They do what the trainer's own loader would, or calls that TRL has left out."""

from dataclasses import replace
from functools import partial
from typing import Any

from raysplit.hf.data.dataset import StreamDataset
from raysplit.hf.data.recipe import Call
from raysplit.hf.trl import chats, marks, pairs
from raysplit.hf.trl.prompts import Prompting
from raysplit.hf.trl.trainers import Kind

_UNPAIRED_AT_ONCE = 64


def for_the_trainer(trainer: Any, kind: Kind, data: StreamDataset) -> StreamDataset:
    """Returns the data set with the calls that a trainer of this kind needs."""
    if kind.generates:
        return _as_prompts(trainer, data)
    if kind.row == "labelled" and data.recipe.find("tokenize_fn"):
        unpair = Call("spread", {"function": pairs.unpaired, "batched": True, "batch_size": _UNPAIRED_AT_ONCE})
        return data.each(partial(_ending_with, unpair))
    if kind.mean_over == "labels":
        return data.each(partial(_with_known_tokens, trainer))
    return data


def _as_prompts(trainer: Any, data: StreamDataset) -> StreamDataset:
    prompting = Prompting(trainer, chats.is_chat(data.first_row_for_trl().get("prompt")))
    accounted = ("prompt", "system") if hasattr(trainer, "reward_funcs") else None  # those may read any other column

    def with_prompts(part: StreamDataset) -> StreamDataset:
        function = partial(prompting, part.recipe.choice)
        call = Call(
            "convert", {"function": function, "fn_kwargs": {"processing_class": prompting.tokenizer}}, "tokenize_fn"
        )
        return _ending_with(call, part, accounted=accounted, keeps_rows_whole=True)

    return data.each(with_prompts)


def _ending_with(call: Call, data: StreamDataset, **changes: Any) -> StreamDataset:
    recipe = data.recipe.settled()
    return StreamDataset(data.source, replace(recipe, calls=(*recipe.calls, call), **changes))


def _with_known_tokens(trainer: Any, data: StreamDataset) -> StreamDataset:
    """Rows that bring their own tokens are checked against the model's vocabulary."""
    if not data.recipe.calls or data.recipe.find("tokenize_fn"):
        return data
    vocabulary = trainer.model.config.get_text_config().vocab_size
    check = Call("convert", {"function": partial(marks.check_ids, vocabulary)})
    return StreamDataset(data.source, replace(data.recipe, calls=(*data.recipe.calls, check)))
