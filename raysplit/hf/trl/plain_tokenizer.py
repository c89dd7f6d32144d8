"""A stand-in for a tokenizer in SFT's tokenising, which gives the same ids in about two thirds of the time.

For each row transformers also works out where every token stands in the text, and builds masks that SFT throws away.
"""

import inspect
from itertools import takewhile
from typing import Any


def for_ids_alone(tokenizer: Any) -> Any:
    """Returns the stand-in, or the tokenizer itself if its class may do anything of its own to a text."""
    from transformers import PreTrainedTokenizerFast

    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        return tokenizer
    subclasses = takewhile(lambda kind: kind is not PreTrainedTokenizerFast, type(tokenizer).__mro__)
    own = [name for kind in subclasses for name, member in vars(kind).items() if inspect.isfunction(member)]
    is_patched = any(map(inspect.isroutine, vars(tokenizer).values()))
    return tokenizer if is_patched or set(own) - {"__init__"} else _IdsAlone(tokenizer)


class _IdsAlone:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tokenizer, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _IdsAlone, (self.tokenizer,)

    def __call__(self, text: Any, add_special_tokens: bool = True, **settings: Any) -> Any:
        backend = self.tokenizer.backend_tokenizer
        # Another caller may have left its settings there. An ordinary call puts them right.
        is_as_usual = backend.encode_special_tokens == self.tokenizer.split_special_tokens
        is_plain = is_as_usual and backend.truncation is None and backend.padding is None
        if not is_plain or not isinstance(text, str) or any(settings.values()):
            return self.tokenizer(text, add_special_tokens=add_special_tokens, **settings)
        (encoding,) = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return {"input_ids": encoding.ids}

    def apply_chat_template(self, *arguments: Any, **settings: Any) -> Any:
        needs_offsets = settings.get("return_assistant_tokens_mask")
        return type(self.tokenizer).apply_chat_template(
            self.tokenizer if needs_offsets else self, *arguments, **settings
        )
