"""Remote stores: outlasting their bad moments, and naming a failure that lasts."""

import contextlib
import re
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import pyarrow.fs

from raysplit.errors import InputError, RaysplitError, StoreError
from raysplit.safe_text import without_credentials

T = TypeVar("T")

RETRIES = 11  # the pauses start at 25 ms and double, so they add up to about 50 s
_FIRST_PAUSE_S = 0.025

# What Arrow's file systems say of a request that might succeed later.
_PASSING = re.compile(
    r"AWS Error (INTERNAL_FAILURE|NETWORK_CONNECTION|REQUEST_TIMEOUT|SERVICE_UNAVAILABLE|SLOW_DOWN|THROTTLING)"
    r"|HTTP status (429|5\d\d)|Status\((DEADLINE_EXCEEDED|INTERNAL|RESOURCE_EXHAUSTED|UNAVAILABLE)"
)
_NO_ANSWER = {"ConnectionError", "TimeoutError", "TransportError", "ClientConnectionError", "ClientPayloadError"}

# A new client opens new connections and looks its credentials up again, so each file system keeps one.
_clients: dict[int, Any] = {}  # by the id of the file system, since Arrow's cannot be hashed
_making_a_client = threading.Lock()


def retrying(filesystem: Any) -> Any:
    """The file system, with S3's own retries turned up from about a second. Those of the other stores last longer.

    Pickling a file system loses them, so call this where it is used. Ray's wrapper would retry only the opening of a
    file, and no read or write.
    """
    if not isinstance(filesystem, pyarrow.fs.S3FileSystem):
        return filesystem
    with _making_a_client:
        if id(filesystem) not in _clients:
            _, (options,) = filesystem.__reduce__()
            strategy = pyarrow.fs.AwsDefaultS3RetryStrategy(RETRIES)
            _clients[id(filesystem)] = pyarrow.fs.S3FileSystem(**options | {"retry_strategy": strategy})
            weakref.finalize(filesystem, _clients.pop, id(filesystem))
        return _clients[id(filesystem)]


def patiently(request: Callable[[], T]) -> T:
    """Makes a request over HTTP, and again after each failure that may pass, for as long as S3's client would."""
    for attempt in range(RETRIES):
        try:
            return request()
        except Exception as error:
            if not any(map(_may_pass, _causes(error))):
                raise
        time.sleep(_FIRST_PAUSE_S * 2**attempt)
    return request()


@contextlib.contextmanager
def reaching(place: str) -> Iterator[None]:
    """Tells a store that is down, and a Hub that wants a token, from a fault in what is stored at `place`."""
    try:
        yield
    except StoreError:
        raise
    except Exception as error:
        explained = _explained(error, place)
        if not any(without_credentials(str(cause)) != str(cause) for cause in _causes(error)):
            if explained is None:
                raise
            raise explained from error
        # A traceback would print the URI that the error quotes.
        raise explained or OSError(without_credentials(f"{type(error).__name__}: {error}")) from None


def _explained(error: Exception, place: str) -> RaysplitError | None:
    node = socket.gethostname()
    for cause in _causes(error):
        if _status(cause) == 401 and type(cause).__module__.startswith("huggingface_hub") and not _has_a_token():
            return InputError(
                f"{place} is gated, private or misspelt, and the node {node} has no Hugging Face token. "
                "Run `hf auth login` on every node, or set HF_TOKEN there before Ray starts."
            )
        if _may_pass(cause):
            return StoreError(
                f"The store that holds {place} kept failing on the node {node}: {cause}. Check the store and the "
                "way to it. With max_failures, Ray starts again from the last checkpoint."
            )
    return None


def _status(error: BaseException) -> Any:
    return getattr(getattr(error, "response", None), "status_code", getattr(error, "status", None))


def _may_pass(error: BaseException) -> bool:
    is_silent = any(kind.__name__ in _NO_ANSWER for kind in type(error).__mro__)
    return is_silent or _status(error) in (429, *range(500, 600)) or bool(_PASSING.search(str(error)))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _has_a_token() -> bool:
    import huggingface_hub

    return huggingface_hub.get_token() is not None
