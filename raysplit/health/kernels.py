"""On a GPU, transformers fetches kernels from the Hub as a model loads or starts to train. That needs a network."""

import contextlib
import importlib.util
import os
import traceback
from collections.abc import Iterator

from raysplit.errors import InputError

FIX = "To train without them, set USE_HUB_KERNELS=NO on every node before Ray starts."
_FETCHING = ("kernelize", "get_kernel")  # functions of the library `kernels`


@contextlib.contextmanager
def naming_hub_kernels() -> Iterator[None]:
    """Turns an error that was raised while kernels were fetched into one that says how to do without."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not _was_fetching(cause):
            cause = cause.__cause__
        if cause is None or FIX in str(error):
            raise
        raise InputError(f"transformers could not fetch its kernels from the Hub: {cause}. {FIX}") from error


def _was_fetching(error: BaseException) -> bool:
    return any(
        frame.f_code.co_name in _FETCHING and frame.f_globals["__name__"].partition(".")[0] == "kernels"
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def check_hub_kernels(device: str) -> None:
    """Raises if a model on this kind of device would need the Hub, and this node cannot reach it."""
    import huggingface_hub
    from transformers.utils import ENV_VARS_TRUE_VALUES

    is_on = os.environ.get("USE_HUB_KERNELS", "YES").upper() in ENV_VARS_TRUE_VALUES
    if device == "cpu" or not is_on or importlib.util.find_spec("kernels") is None:
        return
    try:
        huggingface_hub.get_session().head(huggingface_hub.constants.ENDPOINT, timeout=10)
    except Exception as error:
        raise InputError(f"transformers would fetch kernels from the Hub, which cannot be reached. {FIX}") from error
