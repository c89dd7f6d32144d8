"""Makes text and settings safe to print or to store: no credentials, and no codes that a terminal would obey."""

import re
from typing import Any

# `user:password@`, where the password may hold a slash or an @; or, over HTTP, a token alone.
_USER = re.compile(r"(?<=://)[^/\s@:]*:(?!\d+/)(?:[^\s/]*|[^\s@]*)@|(?:(?<=http://)|(?<=https://))[^/\s@]+@")
_QUERY = re.compile(r"""(://[^\s?]*)\?([\w.%-]+=[^\s'"]*?)(?=[,.:;)]*(?:[\s'"]|$))""")
# The options of Arrow's file systems that say where a store is. Any other may be a signature.
_HARMLESS_OPTIONS = ("endpoint_override", "scheme", "region", "allow_bucket_creation", "allow_bucket_deletion")
_SECRET_NAME = re.compile(r"token|(\w+_)?(hub_token|auth_token|access_token|api_key|password|secret)", re.IGNORECASE)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def without_credentials(text: str) -> str:
    """Returns the text with the passwords and signatures taken out of every URI in it."""
    return _QUERY.sub(_with_harmless_options, _USER.sub("", text))


def _with_harmless_options(uri: re.Match[str]) -> str:
    place, query = uri.groups()
    kept = [option for option in query.split("&") if option.partition("=")[0] in _HARMLESS_OPTIONS]
    return f"{place}?{'&'.join(kept)}" if kept else place


def printable(text: str) -> str:
    """Returns the text without credentials, and with its control characters written as Python would escape them."""
    return _CONTROL_CHARACTER.sub(lambda found: repr(found[0])[1:-1], without_credentials(text))


def without_secrets(settings: Any) -> Any:
    """Returns a copy of nested settings, in which tokens and passwords are None and URIs have no credentials."""
    if type(settings) is dict:
        return {
            name: None if _SECRET_NAME.fullmatch(str(name)) else without_secrets(value)
            for name, value in settings.items()
        }
    if type(settings) is list:
        return list(map(without_secrets, settings))
    return without_credentials(settings) if type(settings) is str else settings
