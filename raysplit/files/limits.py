"""How large a row may be, and the errors for one that is not."""

from typing import Any

from raysplit.errors import InputError

MAX_ROW_SIZE = 16 << 20  # characters
MAX_TOKENISED = 4 << 20  # of those, the text. A tokenizer needs about 270 bytes for each character
MAX_NESTING = 32
MAX_WHOLE_FILE = 512 << 20  # for Parquet inside an archive, which cannot be read piece by piece
SAMPLE_SIZE = 1 << 20  # characters at the top of a table, from which its form is worked out
TOO_DEEP = f"has lists or objects nested more than {MAX_NESTING} deep, which is the limit. Flatten it."


def too_big(place: str) -> InputError:
    return InputError(
        f"{place} is over the limit of {MAX_ROW_SIZE:,} characters for a row. A list item counts as one. "
        "Split it, or look for a missing line break or an unclosed quote."
    )


def is_too_deep(level: list[Any]) -> bool:
    for _ in range(MAX_NESTING + 1):
        nested = [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, list | dict)]
        if not nested:
            return False
        level = [item for items in nested for item in items]
    return True
