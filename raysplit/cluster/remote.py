"""Remote stores: outlasting their bad moments, and naming a failure that lasts."""

import contextlib
import re
import socket
from collections.abc import Iterator
from typing import Any

import pyarrow.fs

from raysplit.errors import InputError, StoreError

S3_RETRIES = 11  # the pauses start at 25 ms and double, so they add up to about 50 s

# What Arrow's file systems say of a request that might succeed later.
_PASSING = re.compile(
    r"AWS Error (INTERNAL_FAILURE|NETWORK_CONNECTION|REQUEST_TIMEOUT|SERVICE_UNAVAILABLE|SLOW_DOWN|THROTTLING)"
    r"|HTTP status (429|5\d\d)|Status\((DEADLINE_EXCEEDED|INTERNAL|RESOURCE_EXHAUSTED|UNAVAILABLE)"
)
_NO_ANSWER = {"ConnectionError", "TimeoutError", "TransportError", "ClientConnectionError", "ClientPayloadError"}


def retrying(filesystem: Any) -> Any:
    """The file system, with S3's own retries turned up from about a second. Those of the other stores last longer.

    Pickling a file system loses them, so call this where it is used. Ray's wrapper would retry only the opening of a
    file, and no read or write.
    """
    if not isinstance(filesystem, pyarrow.fs.S3FileSystem):
        return filesystem
    _, (options,) = filesystem.__reduce__()
    return pyarrow.fs.S3FileSystem(**options | {"retry_strategy": pyarrow.fs.AwsDefaultS3RetryStrategy(S3_RETRIES)})


def without_credentials(place: str) -> str:
    """A path or a URI as it may be shown."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", place) if "://" in place else place


@contextlib.contextmanager
def reaching(place: str) -> Iterator[None]:
    """Tells a store that is down, and a Hub that wants a token, from a fault in what is stored at `place`."""
    try:
        yield
    except StoreError:
        raise
    except Exception as error:
        shown, node = without_credentials(place), socket.gethostname()
        for cause in _causes(error):
            status = getattr(getattr(cause, "response", None), "status_code", getattr(cause, "status", None))
            if status == 401 and type(cause).__module__.startswith("huggingface_hub") and not _has_a_token():
                raise InputError(
                    f"{shown} is gated, private or misspelt, and the node {node} has no Hugging Face token. "
                    "Run `hf auth login` on every node, or set HF_TOKEN there before Ray starts."
                ) from error
            is_silent = any(kind.__name__ in _NO_ANSWER for kind in type(cause).__mro__)
            if is_silent or status in (429, *range(500, 600)) or _PASSING.search(str(cause)):
                raise StoreError(
                    f"The store that holds {shown} kept failing on the node {node}: {cause}. Check the store and the "
                    "way to it. With max_failures, Ray starts again from the last checkpoint."
                ) from error
        raise


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _has_a_token() -> bool:
    import huggingface_hub

    return huggingface_hub.get_token() is not None
