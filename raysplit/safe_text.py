"""Makes text and settings safe to print or to store: no credentials, and no codes that a terminal would obey."""

import re
from typing import Any
from urllib.parse import quote

# `user:password@`, where the password may hold a slash or an @; or, over HTTP, a token alone.
_USER = re.compile(r"(?<=://)[^/\s@:]*:(?!\d+/)(?:[^\s/]*|[^\s@]*)@|(?:(?<=http://)|(?<=https://))[^/\s@]+@")
_OF_A_BUCKET = re.compile(r"\b((?:s3a?|gcs|gs)://)([^/\s@:]*):([^\s@]*)@")  # it has no port, so digits are a secret too
_QUERY = re.compile(r"""(://[^\s?]*)\?([\w.%-]+=[^\s'"]*?)(?=[,.:;)]*(?:[\s'"]|$))""")
# The options of Arrow's file systems that say where a store is. Any other may be a signature.
_HARMLESS_OPTIONS = ("endpoint_override", "scheme", "region", "allow_bucket_creation", "allow_bucket_deletion")
_SECRET_NAME = re.compile(r"token|(\w+_)?(hub_token|auth_token|access_token|api_key|password|secret)", re.IGNORECASE)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")
# Settings that become the text which is trained.
_TEMPLATE_NAME = re.compile(r"text|prompt|completion|chosen|rejected|label|\w*template\w*")


def without_credentials(text: str) -> str:
    """Returns the text with the passwords and signatures taken out of every URI in it."""
    return _QUERY.sub(_with_harmless_options, _OF_A_BUCKET.sub(r"\1", _USER.sub("", text)))


def with_quoted_credentials(uri: str) -> str:
    """A secret key may hold a slash. A parser would take what follows for the path, and its errors would quote that."""
    return _OF_A_BUCKET.sub(lambda found: f"{found[1]}{found[2]}:{quote(found[3], safe='%')}@", uri)


def _with_harmless_options(uri: re.Match[str]) -> str:
    place, query = uri.groups()
    kept = [option for option in query.split("&") if option.partition("=")[0] in _HARMLESS_OPTIONS]
    return f"{place}?{'&'.join(kept)}" if kept else place


def printable(message: str) -> str:
    """Returns a message without credentials or control characters. A library's may quote any URI."""
    return escaped(without_credentials(message))


def escaped(text: str) -> str:
    """Returns the user's own text, with its control characters written as Python would escape them."""
    return _CONTROL_CHARACTER.sub(lambda found: repr(found[0])[1:-1], text)


def without_secrets(settings: Any) -> Any:
    """Returns a copy of nested settings, in which tokens and passwords are None and URIs have no credentials."""
    if type(settings) is dict:
        return {name: _without_its_secrets(str(name), value) for name, value in settings.items()}
    if type(settings) is list:
        return list(map(without_secrets, settings))
    return without_credentials(settings) if type(settings) is str else settings


def _without_its_secrets(name: str, value: Any) -> Any:
    if _TEMPLATE_NAME.fullmatch(name):
        return value
    return None if _SECRET_NAME.fullmatch(name) else without_secrets(value)
